import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import ehrbert
from ehrbert.baselines.logistic import Logistic
from ehrbert.clinical.catalogue import load_catalogue
from ehrbert.evaluation.crossing import Crossing, crossing_tables
from ehrbert.evaluation.disclosure import Disclosure
from ehrbert.evaluation.prevention import Prevention
from ehrbert.events.conditions import Rules, conditions_of
from ehrbert.fitting.ridge import _ridge


def crossing(size, seed=0, times=1):
    rng = np.random.default_rng(seed)
    chance = rng.beta(1, 4, size).round(2)
    columns = np.arange(size), rng.random(size) < chance, chance, chance
    one = Crossing("ehrbert", "obesity", None, *(column.repeat(times) for column in columns), "bmi >= 30")
    return one.beside((chance + rng.uniform(0, 0.3, size)).clip(0, 1).repeat(times))


def test_scores_follow_their_definitions():
    one = crossing(2000)
    tables = crossing_tables([one])
    own, other = tables["conditions"].itertuples()
    assert own.auroc == pytest.approx(roc_auc_score(one.case, one.probability))
    assert own.over_logistic == pytest.approx(own.auroc - other.auroc)
    assert own.expected_over_observed == pytest.approx(one.probability.sum() / one.case.sum())
    hits = one.case[np.argsort(-one.logistic.probability)[:200]].sum()
    assert (other.found_in_top_10, other.yield_in_top_10) == pytest.approx((hits / one.case.sum(), hits / 200))
    acted = one.probability >= 0.2
    benefit = tables["decision_curves"].query("model == 'ehrbert' and cut == 0.2")["net_benefit"].item()
    assert benefit == pytest.approx(((acted & one.case).sum() - (acted & ~one.case).sum() / 4) / 2000)


@pytest.mark.parametrize("score", ["auroc", "over_logistic", "expected_over_observed"])
def test_an_interval_is_as_wide_as_the_score_varies_and_counts_people_not_rows(score):
    table = pd.DataFrame([crossing(1000, seed, times=3).scores for seed in range(600)])
    assert (table[f"{score}_high"] - table[f"{score}_low"]).mean() == pytest.approx(3.92 * table[score].std(), rel=0.15)


def test_a_report_shows_nothing_that_rests_on_few_cases():
    small, large = (Prevention.of([crossing(size)], "ehrbert", Disclosure()) for size in (80, 1000))
    assert (small.too_few, len(small.scores), len(small.decisions), len(small.calibration)) == (["obesity"], 0, 0, 0)
    assert (large.scores[["n", "cases"]] % 25 == 0).all(axis=None)
    assert large.scores["found_in_top_20"].notna().all()
    assert large.scores["found_in_top_5"].isna().all()  # 50 people cannot hold 25 of each, and leave 25 for the next
    assert len(Prevention.of([crossing(80)], "ehrbert", Disclosure(1)).scores) == 2


def test_the_logistic_regression_never_sees_whom_it_scores():
    rng = np.random.default_rng(0)
    inputs, fold = rng.normal(size=(900, 3)), np.arange(900) % 3 - 1
    case, everyone = inputs[:, 0] + rng.normal(size=900) > 0, np.ones(900, bool)
    inputs[::7, 1] = np.nan
    found, changed = (Logistic(inputs, fold)(everyone, labels) for labels in (case, case ^ (fold == 0)))
    np.testing.assert_array_equal(found[fold == 0], changed[fold == 0])
    assert roc_auc_score(case[fold >= 0], found[fold >= 0]) > 0.75


def test_the_scores_are_of_what_risks_gives_among_those_without_the_condition(run, export, tmp_path):
    metrics = ehrbert.evaluate(run, export, tmp_path / "out", predictions=tmp_path / "each.csv")
    each = pd.read_csv(tmp_path / "each.csv", dtype={"person_id": str})
    own = each.query("model == 'ehrbert' and target == 'bmi' and age >= 18 and last_value < 30")
    index = own[["person_id", "as_of"]].rename(columns={"as_of": "index_date"})
    chance = ehrbert.risks(run, export, as_of=index).query("condition == 'obesity'")["probability"]
    by_rule = pd.read_csv(tmp_path / "out" / "conditions.csv").query("model == 'ehrbert' and condition == 'obesity'")
    by_threshold = pd.read_csv(tmp_path / "out" / "thresholds.csv").query(
        "model == 'ehrbert' and threshold == 'p_ge_30' and people == 'normal today'"
    )
    assert own["last_value"].between(25, 30).any()
    for scores in (by_rule, by_threshold):
        assert scores[["n", "events"]].to_numpy().tolist() == [[len(own), (own["label"] >= 30).sum()]]
        assert scores["expected"].item() == pytest.approx(chance.mean(), abs=1e-3)
    sbp = metrics.query("target == 'sbp'").set_index("model")
    np.testing.assert_allclose(each.query("target == 'sbp'").groupby("model")["crps"].mean()[sbp.index], sbp["crps"])
    assert sbp["coverage"].between(0.78, 0.98).all()
    assert (sbp["crps"] / sbp["mae"]).between(0.55, 0.8).all()  # 0.71 for normal errors


def test_one_strong_input_does_not_let_in_the_noise_of_many_weak_ones():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(400, 120))
    table = np.column_stack([inputs, np.ones(400), 3 * inputs[:, 0] + rng.normal(size=400)])
    weights = _ridge([part.T @ part for part in np.split(table, 4)], np.zeros(120, bool), np.arange(120) // 4)
    assert weights[0] == pytest.approx(3, abs=0.2)
    assert np.linalg.norm(weights[4:120]) < 0.25  # one penalty for all leaves 0.6


def test_any_is_not_judged_where_a_condition_was_not_measured_again():
    rules = Rules(conditions_of(load_catalogue().to_dict()), ["sbp", "bmi"])
    last = np.array([[120, 25], [120, 25], [120, 25], [150, 25], [np.nan, 25]])
    labels = np.array([[120, 25], [np.nan, 25], [np.nan, 31], [np.nan, 25], [np.nan, 31]])
    np.testing.assert_array_equal(rules.later(rules.today(last), labels)[:, -1], [0, np.nan, np.nan, 0, 1])
