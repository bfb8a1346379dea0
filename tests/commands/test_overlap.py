"""`evaluate` and `train --init` know the people whom a model was fitted to."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import ehrbert
from ehrbert import EHRBertError
from ehrbert.checkpoint import load_checkpoint
from ehrbert.cohort.design import Design
from ehrbert.cohort.splits import HELD_OUT, assign_splits
from ehrbert.evaluation.overlap import find_overlap
from ehrbert.readers import read
from ehrbert.study import open_study
from tests.records import cohort_table


@pytest.fixture(scope="module")
def overlap(table_run):
    config = load_checkpoint(table_run)[0].config
    return lambda source: find_overlap(config, open_study(read(source), Design()))


def renamed(table):
    return table.assign(person_id="new " + table["person_id"])


def shifted(table):
    shift = pd.to_timedelta(table["person_id"].str[1:].astype(int) % 700, "D")
    return table.assign(date=table["date"] + shift, birth_date=table["birth_date"] + shift)


def strangers(people=1500):
    return cohort_table(people, seed=1)  # whose ids are the same


def test_the_same_people_under_the_same_ids_are_recognised(table, overlap):
    some = table[table["person_id"].str[1:].astype(int) < 500]
    for source in (table[1:], table[table["date"] < "2012"], some, pd.concat([table, renamed(strangers())])):
        assert overlap(source).is_own


def test_the_same_people_under_other_ids_stop_the_run(table, overlap):
    half = table[table["person_id"].str[1:].astype(int) < 750]
    later, earlier = table[table["date"] > "2007"], table[table["date"] < "2012"]
    for source in (table, shifted(table), later, earlier):
        with pytest.raises(EHRBertError, match="nobody in it is known to be held out"):
            overlap(renamed(source))
    with pytest.raises(EHRBertError, match="nobody in it is known to be held out"):
        overlap(pd.concat([renamed(half), strangers(750)]))


def test_other_people_under_the_same_ids_are_not_taken_for_them(table, overlap):
    for source in (strangers(), renamed(table[assign_splits(table["person_id"]) == HELD_OUT])):
        found = overlap(source)
        assert found.is_checked and not found.is_own and found.at_most < 0.7


def test_with_a_row_less_the_same_held_out_people_are_scored(table, table_run, tmp_path):
    scores = ehrbert.evaluate(table_run, table[:-1], tmp_path)
    assert set(scores["n"]) == set(pd.read_csv(table_run / "metrics.csv")["n"])
    assert "Only held-out people are scored" in (tmp_path / "report.html").read_text()


def test_fine_tuning_cannot_score_training_people_either(table, table_run, tmp_path):
    with pytest.raises(EHRBertError, match="nobody in it is known to be held out"):
        ehrbert.train(renamed(table), tmp_path, init=table_run)


@pytest.mark.parametrize("command", ["evaluate", "recalibrate", "train"])
def test_where_it_cannot_know_it_does_not_say_held_out(table_run, tmp_path, caplog, command):
    shutil.copytree(table_run / "model", old := tmp_path / "old")
    (old / "config.json").write_text(
        json.dumps(json.loads((old / "config.json").read_text()) | {"fitted_people": None})
    )
    with caplog.at_level("INFO", "ehrbert"):
        if command == "train":
            ehrbert.train(strangers(300), tmp_path / "out", init=old, max_steps=1)
        else:
            ehrbert.evaluate(old, strangers(300), tmp_path / "out", recalibrate=command == "recalibrate")
    pages = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.suffix in (".html", ".svg", ".md")]
    assert "is not known" in (tmp_path / "out" / "report.html").read_text()
    for text in (*pages, *caplog.messages):
        assert "held out" not in text.lower().replace("-", " ")
    if command != "evaluate":  # and the new model does not forget that
        assert load_checkpoint(tmp_path / "out")[0].config.fitted_on


def test_the_sums_have_far_fewer_numbers_than_people(table_run):
    (sketch,) = load_checkpoint(table_run)[0].config.fitted_people
    for sums in sketch.values():
        numbers = np.array(sums.split(), int)
        assert len(numbers) <= 1200 / 7 and 25 < numbers.std() < 45  # the root of 1,200
