"""On records whose best forecast is known, the transformer and the baselines learn what only the codes tell."""

import re

import numpy as np
import pytest

import ehrbert
from ehrbert.cohort.splits import HELD_OUT, assign_splits
from ehrbert.simulation.known_best import INDEX_DATE, known_best

WORLD = {"seed": 1, "causes": 20, "idle_codes": 350}


def test_the_known_best_forecast_cannot_be_improved_by_a_line():
    _, truth = known_best(12_000, **WORLD)
    for _, rows in truth.groupby("target"):
        error = rows["label"] - rows["best"]
        assert abs(error.mean()) < 0.03 * error.std()
        assert np.polyfit(rows["best"], rows["label"], 1)[0] == pytest.approx(1, abs=0.03)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    (events, truth), folder = known_best(3000, **WORLD), tmp_path_factory.mktemp("known") / "run"
    metrics = ehrbert.train(events, folder, index_date=INDEX_DATE, max_steps=600)
    truth = truth[assign_splits(truth["person_id"]) == HELD_OUT]
    floor = ((truth["label"] - truth["best"]) ** 2).groupby(truth["target"]).mean()
    return folder, metrics.pivot(index="model", columns="target", values="rmse"), floor


def test_the_transformer_takes_away_much_of_the_error_that_can_be(trained):
    _, rmse, floor = trained
    above = (rmse**2 / floor - 1).mean(axis=1)
    assert 0 < above["ehrbert"] < 0.7 * above["no_transformer"]


def test_the_methods_say_what_the_transformer_added(trained):
    folder, rmse, _ = trained
    said = re.search(r"RMSE changed by −([0-9.]+)% .*? It helped", (folder / "report.html").read_text())
    assert float(said[1]) == pytest.approx(
        100 - 100 * (rmse.loc["ehrbert"] / rmse.loc["no_transformer"]).mean(), abs=0.06
    )
