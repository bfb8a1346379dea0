import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

import ehrbert
from ehrbert import EHRBertError
from tests.study.conftest import shown

SCORES = [
    "n",
    "rmse",
    "mae",
    "rmse_low",
    "rmse_high",
    "difference",
    "difference_low",
    "difference_high",
    "over_ehrbert_low",
]


@pytest.fixture(scope="module")
def compared(events, index, tmp_path_factory):
    """A way to run one comparison again, its folder, and its own forecasts of one model under another name."""
    folder = tmp_path_factory.mktemp("compare")

    def compare(models="ehrbert,mean,last_value", **options):
        options = {"cohort": index.drop(columns="split"), "folds": 2, "max_steps": 2} | options
        return ehrbert.compare(events, folder / "out", models=models, **options).set_index(["model", "target"])

    compare(predictions=folder / "each.csv")
    each = pd.read_csv(folder / "each.csv").query("model == 'last_value'").assign(model="mine")
    return (
        compare,
        folder / "out",
        each[["person_id", "as_of", "age", "model", "target", "forecast"]].reset_index(drop=True),
    )


def test_added_forecasts_get_the_same_scores_and_intervals(compared, tmp_path):
    compare, out, mine = compared
    name = "=<b>mine</b>"
    shuffled = (
        mine.drop(columns="age").assign(model=name, target=mine["target"].str.upper()).sample(frac=1, random_state=0)
    )
    shuffled.to_csv(tmp_path / "mine.csv", sep=";", decimal=",", index=False)
    by_age = mine.drop(columns="as_of").query("target == 'sbp'").round({"age": 2})
    metrics = compare(add=[tmp_path / "mine.csv", by_age])
    pd.testing.assert_frame_equal(metrics.loc[name, SCORES], metrics.loc["last_value", SCORES])
    pd.testing.assert_frame_equal(metrics.loc["mine", SCORES], metrics.loc["last_value", SCORES][:1])
    assert set(shown(out, "the-added-models")["Section"]) == {"mine", f"'{name}"}
    page = (out / "report.html").read_text("utf-8")
    assert "<b>mine</b>" not in page.replace("<li><b>mine</b>", "") and "--add mine.csv --add FORECASTS_FILE" in page


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t[t["person_id"] != "p7"], "no forecast of sbp for 2 of the"),
        (lambda t: t.assign(as_of="2006-12-31").drop_duplicates(["person_id", "target"]), "no forecast of sbp for"),
        (lambda t: t.replace({"person_id": {"p7": "p599"}}), r"row \d+ .* cover other people"),
        (lambda t: t.assign(forecast=t["forecast"].mask(t.index == 4)), "row 5 .* has no forecast"),
        (lambda t: t.assign(forecast=t["forecast"].astype(str).mask(t.index == 4, "high")), "row 5 .* no plain number"),
        (lambda t: pd.concat([t, t[:1].assign(forecast=1)]), "a second forecast"),
        (lambda t: t.assign(target="pulse"), "row 1 .* a target that is none of"),
        (lambda t: t.assign(model="ridge"), "the name of another model"),
        (lambda t: t.drop(columns=["as_of", "age"]), "several cut-offs"),
        (lambda t: t.drop(columns="model"), "need the columns"),
    ],
)
def test_forecasts_of_other_people_or_with_gaps_are_refused(compared, spoil, message):
    compare, _, mine = compared
    with pytest.raises(EHRBertError, match=message) as refusal:
        compare(add=spoil(mine))
    assert not any(part in str(refusal.value) for part in ("\n", "p7", "p599"))


def test_scikit_learn_regressors_are_fitted_inside_the_folds(compared):
    compare, out, _ = compared
    forest = RandomForestRegressor(5, max_features=0.1)
    models = ["mean", "last_value", Ridge(100), {"flat": DummyRegressor(), "forest": forest}]
    metrics, again = compare(models)["rmse"], compare(models)["rmse"]
    np.testing.assert_allclose(metrics["flat"], metrics["mean"])
    assert 6 < metrics["Ridge", "sbp"] < metrics["last_value", "sbp"]  # the noise of a reading is 6
    assert metrics["forest", "sbp"] == again["forest", "sbp"] > 6 and not hasattr(forest, "estimators_")
    assert "Ridge (added)" in set(shown(out, "the-models-over-all")["Model"])
    for wrong in ([Ridge], [Ridge(), Ridge()], [{"ridge": Ridge()}], [3]):
        with pytest.raises(EHRBertError, match="models: "):
            compare(wrong)
