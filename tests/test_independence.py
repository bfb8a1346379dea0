"""A person's forecast depends neither on who else is in the source, nor on any row after `as_of`."""

import numpy as np
import pandas as pd
import pytest

from ehrbert import EHRBertError
from ehrbert.checkpoint import load_checkpoint
from ehrbert.forecast.forecaster import Forecaster
from ehrbert.forecast.outlook import Outlook
from ehrbert.forecast.table import forecasts_table
from ehrbert.readers import read
from ehrbert.timeline.records import Records
from tests.worlds import FORMATS, draw_world

SEEDS = 12


@pytest.fixture(scope="module")
def checkpoint(run):
    return load_checkpoint(run)


def inputs_and_forecasts(checkpoint, source, person, as_of):
    """Every tensor that the model is given for one person, and all their numbers; None if there is no forecast."""
    model, processor = checkpoint
    try:
        data = read(source)
    except EHRBertError:
        return None
    records = Records.from_shards(data.shards(), processor.readings)
    forecaster = Forecaster(model, processor, data.dated, as_of)
    table = forecasts_table(Outlook.of(forecaster, forecaster(records)[0], data.people))
    table = table[table["person_id"] == str(person)]
    if table["forecast"].isna().all():
        return None
    windows = records.windows_as_of(as_of, processor.windows["gap_years"], dated=data.dated)
    encoded = processor.encode(records, windows)
    row = np.flatnonzero(records.subject_id[windows.person] == person)
    found = {name: tensor.numpy() for name, tensor in encoded.batch(row).items()}
    return found | {"evidence": encoded.evidence[row], "table": table.select_dtypes("number").to_numpy()}


def assert_alike(found, expected):
    assert found.keys() == expected.keys() >= {"input_ids", "values", "times", "summaries", "sex_ids"}
    for name in expected:  # the size of a batch changes the rounding
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("write", FORMATS)
def test_other_people_and_later_rows_change_nothing(checkpoint, write, tmp_path_factory):
    conditions = [entry["token"] for entry in checkpoint[1].codes if entry["kind"] == "conditions"][:5]
    compared = 0
    for seed in range(SEEDS):
        world, person = draw_world(seed, conditions), 1 + seed % 6
        dates = world.date[world.person == person].unique()
        as_of = dates[np.random.default_rng(seed).integers(1, len(dates) - 1)]
        earlier = world[world.date <= as_of].assign(death=world.death.where(world.death <= as_of))
        whole, *others = (
            inputs_and_forecasts(checkpoint, write(rows, tmp_path_factory.mktemp("world")), person, as_of)
            for rows in (world, world[world.person == person], earlier[earlier.person == person])
        )
        for other in others:
            if whole and other:
                assert_alike(other, whole)
                compared += 1
    assert compared > 1.5 * SEEDS


def test_so_it_is_with_ages_alone(checkpoint):
    """Such a table takes no `as_of`, so only other people can be taken away."""
    for seed in range(SEEDS):
        world = draw_world(seed, ["flu"]).query("kind == 'measurement'")
        table = world.assign(age=(world.date - world.birth) / pd.Timedelta(days=365.25))
        table = table[["person", "age", "sex", "code", "value", "unit"]]
        assert_alike(*(inputs_and_forecasts(checkpoint, rows, 1, None) for rows in (table[table.person == 1], table)))
