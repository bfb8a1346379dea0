from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from ehrbert.baselines import codes
from ehrbert.baselines.tabular import forecast_baselines
from ehrbert.cohort.design import Design
from ehrbert.cohort.splits import assign_splits
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import FORECAST
from tests.records import cohort_table


def test_ridge_and_trees_see_codes_beyond_the_commonest():
    """400 common codes mean nothing, and each of 40 rarer ones raises blood pressure."""
    rng, ids = np.random.default_rng(0), np.arange(4000)
    rows = [
        {
            "person_id": ids.repeat(12),
            "age": 30,
            "code": rng.integers(400, size=48_000).astype(str).astype(object) + "x",
        },
        {"person_id": ids[::2], "age": 30, "code": [f"rare{number % 40}" for number in range(2000)]},
        {"person_id": ids, "age": 35, "code": "sbp", "value": 140 - 20 * (ids % 2) + rng.normal(size=4000)},
    ]
    study = open_study(read(pd.concat(map(pd.DataFrame, rows))), Design())
    rows = np.flatnonzero(study.split[study.cohort.windows.person] == "held_out")
    for size, is_seen in ((20_000, True), (400, False)):
        settings = replace(FORECAST, vocabulary_size=size)
        for found in forecast_baselines(
            study, study.split != "held_out", rows, ["ridge", "trees"], settings, 0
        ).values():
            assert (np.sqrt(np.nanmean((found.mean - study.cohort.labels[rows]) ** 2)) < 5) == is_seen


def test_conjugate_gradients_give_each_fold_s_ridge_solution(monkeypatch):
    monkeypatch.setattr(codes, "PENALTIES", (5.0,))
    monkeypatch.setattr(codes, "ITERATIONS", 60)
    rng = np.random.default_rng(0)
    table, related, labels = (rng.normal(size=shape).astype(np.float32) for shape in ((200, 12), (3, 2), 200))
    sex, fold = rng.choice(np.float32([-1, 1]), 200), np.sort(np.arange(200) % codes.FOLDS)
    found = codes._fit_target(codes.CodeTable(sparse.csr_array(table), sex, table[:, :0]), labels, fold, related)

    centring = np.eye(200) - 1 / (200 + codes.SUMMARY_PENALTY)
    design, wanted = (centring @ np.hstack([table, table * sex[:, None]]))[fold != 1], (centring @ labels)[fold != 1]
    by_code = np.kron(np.eye(3) + codes.BY_COMPANY**2 * related @ related.T, np.eye(codes.NUM_TIMINGS))
    prior = np.kron(np.diag([1, codes.BY_SEX**2]), by_code)
    expected = np.linalg.solve(design.T @ design + 5 * np.linalg.inv(prior), design.T @ wanted)
    assert found[:, [1, codes.FOLDS + 1]].T.ravel() == pytest.approx(expected, abs=2e-3)


def test_the_later_readings_of_held_out_people_change_no_baseline():
    events = cohort_table(300)
    later = events["date"] > events.groupby("person_id")["date"].transform("max") - pd.Timedelta(days=1400)
    changed = events.assign(value=events["value"] + 30 * (later & (assign_splits(events["person_id"]) == "held_out")))
    found = []
    for study in (open_study(read(table), Design()) for table in (events, changed)):
        rows = np.flatnonzero(study.split[study.cohort.windows.person] == "held_out")
        found.append(forecast_baselines(study, study.split != "held_out", rows, ["ridge"], FORECAST, 0)["ridge"].mean)
    np.testing.assert_array_equal(*found)
