from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal, norm

import ehrbert
from ehrbert import EHRBertError, EHRBertProcessor
from ehrbert.events.conditions import Rules, conditions_of
from ehrbert.fitting.bends import with_bends
from ehrbert.fitting.intervals import with_correlations
from ehrbert.forecast.calibration import ERROR_LEVELS, Calibration, logit
from ehrbert.forecast.forecasts import CRPS_LEVELS, crps
from ehrbert.forecast.joint import JointForecast

PEOPLE = pd.DataFrame(
    {
        "person_id": np.repeat(["a", "b"], 5),
        "age": 30,
        "sex": "F",
        "code": ["sbp", "dbp", "bmi", "total_cholesterol", "hdl"] * 2,
        "value": [126, 77, 28, 215, 48, 150, 95, 36, 180, 60],
        "unit": ["mmHg", "mmHg", "kg/m2", "mg/dL", "mg/dL"] * 2,
    }
)


@pytest.fixture
def normal(run):
    """The trained model's calibration, with normal errors."""
    found = Calibration.of(EHRBertProcessor.from_pretrained(run / "model"))
    found.targets = [replace(fit, quantiles=norm.ppf(ERROR_LEVELS).tolist(), bends=None) for fit in found.targets]
    return found


@pytest.mark.parametrize("correlation", [-0.5, 0, 0.8])
def test_a_rule_s_chance_is_that_of_the_bivariate_normal(normal, correlation):
    names = normal.processor.target_names
    normal.targets = [replace(fit, correlations=dict.fromkeys(names, 0.0)) for fit in normal.targets]
    normal.targets[0].correlations["dbp"] = normal.targets[1].correlations["sbp"] = correlation
    more = {"either": "sbp >= 130 or dbp >= 80", "both": "sbp >= 130 and dbp < 80", "rare": "sbp >= 175"}
    rules = Rules(conditions_of({"targets": normal.processor.catalogue["targets"]}, more), names)
    mean, spread = np.full((300, len(names)), 100.0), np.full((300, len(names)), 10.0)
    mean[:, :2] = np.random.default_rng(0).normal([125, 76], 5, (300, 2))
    found = JointForecast(normal).chances(mean, spread, rules.clauses, rules.counted(np.zeros((300, 4))))
    scores = ([130, 80] - mean[:, :2]) / 10
    neither = multivariate_normal(cov=[[1, correlation], [correlation, 1]]).cdf(scores)
    np.testing.assert_allclose(found[:, 0], 1 - neither, atol=0.01)
    np.testing.assert_allclose(found[:, 1], norm.cdf(scores[:, 1]) - neither, atol=0.01)
    np.testing.assert_allclose(found[:, 2], 1 - normal.targets[0].share_below(175, mean[:, 0], spread[:, 0]))


def test_correlations_and_heaped_readings_are_learnt(normal):
    rng, size, targets = np.random.default_rng(0), 20_000, len(normal.targets)
    evidence, logits = np.zeros((size, targets, 6)), rng.normal(0, 0.3, (size, targets))
    mean, spread = normal.centre_and_spread(evidence, logits)
    errors = rng.normal(size=(size, targets))
    errors[:, 1] = 0.6 * errors[:, 0] + 0.8 * errors[:, 1]
    values = mean + spread * errors
    values[:, 1] = np.round(values[:, 1] / 5) * 5  # so 78 is written down as 80
    labels = normal.processor.scale(values)
    correlation = JointForecast(with_correlations(normal, evidence, logits, labels, np.arange(size))).correlation
    assert correlation[0, 1] == pytest.approx(0.6, abs=0.03)
    assert abs(correlation[0, 2]) < 0.03
    assert with_correlations(normal, evidence, logits, labels, np.arange(size) % 19).targets == normal.targets
    bent = with_bends(normal, evidence, logits, labels, mean, np.ones(mean.shape), np.zeros(size, bool))
    before, after = (one.distributions(mean, spread).probabilities["p_ge_80 dbp"].mean() for one in (normal, bent))
    assert before < 0.9 * (values[:, 1] >= 80).mean()
    assert after == pytest.approx((values[:, 1] >= 80).mean(), rel=0.03)
    shares, own = np.linspace(0.001, 0.999, 50), (np.array(75.0), np.array(8.0))
    np.testing.assert_allclose(
        bent.targets[1].share_below(bent.targets[1].values_at(logit(shares), *own), *own), shares
    )


def test_the_crps_of_a_normal_forecast_is_its_closed_form():
    z = np.array([-2.5, -1, 0, np.nan, 0.4, 2])
    exact = z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5
    np.testing.assert_allclose(crps(lambda rows: norm.ppf(CRPS_LEVELS), z), exact, atol=0.003)


def test_draws_match_the_intervals_and_the_risks_and_agree(run):
    draws = ehrbert.predict(run, PEOPLE, draws=10_000)
    for row in ehrbert.predict(run, PEOPLE).dropna(subset="forecast").itertuples():
        own = draws[row.target][draws["person_id"] == row.person_id]
        # These two follow from the other lipids.
        assert own.between(row.lower, row.upper).mean() == pytest.approx(
            0.9, abs=0.06 if row.target in ("non_hdl", "ldl") else 0.015
        )
    assert (draws["sbp"] - draws["dbp"]).min() > 9.999
    assert (draws["total_cholesterol"] - draws["hdl"] - draws["non_hdl"]).abs().quantile(0.995) < 3.001
    assert draws[draws["person_id"] == "a"][["sbp", "dbp"]].corr().iloc[0, 1] > 0.3
    risks = ehrbert.risks(run, PEOPLE).query("condition == 'hypertension'")
    shares = ((draws["sbp"] >= 130) | (draws["dbp"] >= 80)).groupby(draws["person_id"], sort=False).mean()
    np.testing.assert_allclose(shares, risks["probability"], atol=0.015)


def test_a_person_s_draws_follow_the_seed_and_nobody_else(run, tmp_path):
    both = ehrbert.predict(run, PEOPLE, tmp_path / "draws.csv", draws=20, years=[2, 3])
    assert both.groupby(["person_id", "years"]).size().tolist() == [20] * 4
    np.testing.assert_allclose(pd.read_csv(tmp_path / "draws.csv")["sbp"], both["sbp"])
    alone, other = (ehrbert.predict(run, PEOPLE[5:], draws=20, seed=seed)["sbp"] for seed in (0, 1))
    np.testing.assert_allclose(alone, both.query("person_id == 'b' and years == 3")["sbp"], atol=0.011)
    assert (alone - other).abs().mean() > 1
    ehrbert.predict(run, PEOPLE, tmp_path / "draws.csv", draws=2, overwrite=True)


@pytest.mark.parametrize("years", [[3, 1, 2], "1,2,3", np.arange(1, 4)])
def test_several_horizons_are_each_horizon_s_forecasts(run, years):
    each = pd.concat(ehrbert.predict(run, PEOPLE, years=one) for one in (1, 2, 3))
    found = ehrbert.predict(run, PEOPLE, years=years)
    assert found["years"][:33].tolist() == np.repeat([1, 2, 3], 11).tolist()
    tables = (table.sort_values("person_id", kind="stable", ignore_index=True) for table in (found, each))
    pd.testing.assert_frame_equal(*tables, atol=0.011)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"years": "soon"}, "--years"),
        ({"years": []}, "--years"),
        ({"years": [1, 40]}, "40 years"),
        ({"draws": 0}, "--draws"),
    ],
)
def test_a_wrong_request_is_refused(run, options, message):
    with pytest.raises(EHRBertError, match=message):
        ehrbert.predict(run, PEOPLE, **options)


def test_too_many_draws_for_memory_are_refused_before_a_file_is_written(run, export, tmp_path):
    with pytest.raises(EHRBertError, match="24,000,000 rows"):
        ehrbert.predict(run, export, tmp_path / "draws.csv", draws=10_000, years=[1, 2, 3, 4])
    assert not list(tmp_path.iterdir())
