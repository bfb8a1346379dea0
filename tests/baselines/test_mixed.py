import numpy as np
import pandas as pd
import pytest

from ehrbert.baselines.mixed import MixedModel, Series
from ehrbert.baselines.tabular import Problem, forecast_baselines, ridge
from ehrbert.cohort.design import Design
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import FORECAST

COVARIANCE = np.array([[100.0, -20], [-20, 64]])


def drawn(people, seed):
    rng = np.random.default_rng(seed)
    owner = np.arange(people).repeat(rng.integers(1, 9, people))
    time, own = 2 * rng.random(len(owner)), rng.multivariate_normal([0, 0], COVARIANCE, people)[owner]
    fixed = np.column_stack([np.ones(len(owner)), time, rng.normal(size=len(owner))])
    return Series(
        owner, fixed, time, fixed @ [120, 5, 2] + own[:, 0] + own[:, 1] * time + rng.normal(0, 5, len(owner)), people
    )


def test_it_recovers_the_parameters_and_forecasts_by_the_textbook_formula():
    model, new = MixedModel.fit(drawn(8000, 0)), drawn(1, 3)
    covariance = model.root @ model.root.T * model.noise
    np.testing.assert_allclose(model.effects, [120, 5, 2], atol=0.3)
    np.testing.assert_allclose(covariance, COVARIANCE, atol=5)
    assert model.noise == pytest.approx(25, abs=0.7)
    z, at = new.fixed[:, :2], np.array([[1, 3.0, 0]])
    spread = z @ covariance @ z.T + model.noise * np.eye(len(z))
    own = covariance @ z.T @ np.linalg.solve(spread, new.value - new.fixed @ model.effects)
    assert model.forecast(new, at, at[:, 1])[0] == pytest.approx(at @ model.effects + at[:, :2] @ own)


def test_it_follows_each_persons_slope_and_reads_nothing_after_the_cut_off():
    rng, year = np.random.default_rng(0), np.tile(np.arange(12), 400)
    start, level, slope = (rng.normal(*shape, 400).repeat(12) for shape in ((45, 6), (130, 10), (0, 2)))
    events = pd.DataFrame({"id": np.arange(400).repeat(12), "age": start + year * 0.999})
    events["sbp"] = level + slope * year + rng.normal(0, 2, len(year))

    def forecasts(table):
        study = open_study(read(table), Design(index_visit=8, gap_years=2.5))
        rows = np.flatnonzero(study.split[study.cohort.windows.person] == "held_out")
        found = forecast_baselines(study, study.split != "held_out", rows, ["mixed", "last_value"], FORECAST, 0)
        return study, {name: own.mean[:, 0] for name, own in found.items()}, study.cohort.labels[rows, 0]

    study, found, labels = forecasts(events)
    errors = {name: np.sqrt(np.mean((mean - labels) ** 2)) for name, mean in found.items()}
    assert errors["mixed"] < 3.6 < 5.5 < errors["last_value"]
    is_later = events["id"].astype(str).isin(study.person_ids[study.split == "held_out"]) & (year > 7)
    np.testing.assert_array_equal(
        forecasts(events.assign(sbp=events["sbp"] + 40 * is_later))[1]["mixed"], found["mixed"]
    )


def test_the_ridge_is_not_fooled_by_a_persons_repeated_rows():
    rng = np.random.default_rng(0)
    table, labels, person = rng.normal(size=(400, 80)), rng.normal(size=400), np.arange(100).repeat(4)

    def error(**more):
        forecast = ridge(Problem(table[person], labels[person], np.zeros(80, bool), 0, **more))
        return np.mean((forecast.forecast(table[100:], None) - labels[100:]) ** 2)

    assert error(person=person) < 1.1 * labels[100:].var() < 0.5 * error()
