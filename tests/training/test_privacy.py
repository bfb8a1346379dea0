"""Nothing in a checkpoint singles out a person."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ehrbert
from ehrbert.cohort.design import Design
from ehrbert.fitting.vocabulary import fit_processor, measurement_scales
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import PAPER
from tests.test_formats import WHOLE

PEOPLE = 200


def planted():
    rng, people = np.random.default_rng(0), [f"patient{number:03d}" for number in range(PEOPLE)]
    age = dict(zip(people, rng.uniform(30, 50, PEOPLE), strict=True)) | {people[0]: 103}

    def rows(who, code, value=np.nan, later=0, unit=None):
        ages = [age[person] + later for person in who]
        return pd.DataFrame({"person_id": who, "age": ages, "code": code, "value": value, "unit": unit})

    pressure, marker = rng.normal(120, 8, PEOPLE), rng.normal(5, 1, 45)
    pressure[0], marker[0] = 247, 987_654
    table = pd.concat(
        [
            *(rows(people, "sbp", pressure, later) for later in (0, 1, 6)),
            rows(people[:45], "marker", marker, unit="mg/L"),
            rows(people[:20], "marker", 1.0, unit="rareunit"),
            rows(people[:20], "rarelab", 1.0),
            rows(people[:100], "common"),
            *(rows(people[:20], "rarecode", later=later / 10) for later in range(5)),
        ]
    )
    return table.assign(sex="F", race=np.where(table["person_id"].isin(people[:20]), "rarerace", "white"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("planted")
    ehrbert.train(planted(), out, max_steps=2)
    return out / "model"


def test_no_file_names_a_person_or_anything_rare(folder):
    text = b"".join(path.read_bytes() for path in folder.iterdir()).lower()
    assert b'"common"' in text
    for secret in (b"rarecode", b"rarelab", b"rareunit", b"rarerace", b"patient0", b"patient1"):
        assert secret not in text


@pytest.mark.parametrize("scaling", ["minmax", "standard"])
def test_no_bound_is_the_extreme_of_one_person(scaling):
    study = open_study(read(planted()), Design())
    processor = fit_processor(study, np.ones(PEOPLE, bool), replace(PAPER, scaling=scaling))
    (target,), (pressure, marker) = processor.targets, processor.measurements
    assert processor.ages[1] < 60
    assert target["offset"] + target["scale"] < 150
    assert max(pressure["edges"]) < 150
    assert max(marker["mean"], marker["std"], *marker["edges"]) < 8


@given(st.lists(st.floats(-100, 100), min_size=20, max_size=300), st.floats(1e3, 1e9))
def test_scales_do_not_move_with_an_extreme_value(values, extreme):
    assert measurement_scales(np.array([*values, extreme])) == measurement_scales(np.array([*values, 101]))


def members(data):
    processor = fit_processor(open_study(data, Design()), np.ones(len(data.people), bool), PAPER)
    return {code for entry in processor.codes for code in entry["members"]}


@pytest.mark.parametrize("unused", [0, 50])
def test_a_hierarchy_is_stored_only_as_far_as_it_shows_nothing_of_who_holds_what(unused):
    codes = ["common", "rarecode", *(f"unused{number}" for number in range(unused))]
    edges = pd.DataFrame({"code": codes, "concept_id": range(len(codes)), "parent": "root", "kind": "condition"})
    edges.loc[1:, "parent"] = "common"
    found = members(replace(read(planted()), load_hierarchy=lambda: edges))
    assert found & set(codes) == (set(codes) if unused else {"common"})


@pytest.mark.parametrize("first_id", [0, 2_000_000_000])
def test_nothing_shows_that_a_rare_code_of_a_cut_down_or_local_vocabulary_was_seen(first_id):
    table = planted()
    first = table.drop_duplicates("person_id").assign(value=np.nan, unit=None)
    leaves = first[:61].assign(code=[f"leaf{number // 10}" for number in range(61)])  # leaf6 is one person's
    codes = [f"leaf{number}" for number in range(100 if first_id else 7)]
    edges = pd.DataFrame({"code": codes, "concept_id": first_id + np.arange(len(codes)), "parent": "common"})

    def stored(events):
        data = replace(read(events), load_hierarchy=lambda: edges.assign(kind="condition"))
        return fit_processor(open_study(data, Design()), np.ones(PEOPLE, bool), PAPER).codes

    assert stored(pd.concat([table, leaves])) == stored(
        pd.concat([table, leaves[-1:].assign(code="leaf0"), leaves[:2].assign(code=["leaf1", "leaf2"])])
    )
    assert "leaf" not in json.dumps(stored(pd.concat([table, leaves])))


def test_fine_tuning_drops_the_digests_of_an_old_checkpoint(tmp_path):
    assert '"#' in (WHOLE / "model" / "processor_config.json").read_text()
    ehrbert.train(planted(), tmp_path, init=WHOLE / "model", max_steps=1)
    assert '"#' not in (tmp_path / "model" / "processor_config.json").read_text()


def test_every_code_of_a_model_of_a_cut_down_vocabulary_is_common(run, export):
    stored = json.loads((run / "model" / "processor_config.json").read_text())
    holders = read(export).events().groupby("code")["subject_id"].nunique()
    parents = set(read(export).hierarchy["parent"])
    listed = {code for entry in stored["codes"] for code in entry["members"]} - parents
    assert (holders <= 20).any()
    assert holders[holders.index.isin(listed)].min() > 20
