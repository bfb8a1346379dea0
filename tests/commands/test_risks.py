import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers

import ehrbert
from ehrbert import EHRBertError
from ehrbert.clinical.catalogue import Catalogue, load_catalogue
from ehrbert.readers import read

ROWS = [
    ("healthy", 28, "sbp", 150),
    ("healthy", 30, "sbp", 129),
    ("healthy", 30, "dbp", 70),
    ("healthy", 29, "bmi", 29.5),
    ("by_dbp", 30, "sbp", 118),
    ("by_dbp", 30, "dbp", 80),
    ("by_dbp", 30, "bmi", 27),
    ("has_all", 30, "sbp", 160),
    ("child", 17, "sbp", 140),
]
EVENTS = pd.DataFrame(ROWS, columns=["person_id", "age", "code", "value"]).assign(sex="F")


def test_today_follows_the_last_readings_and_any_is_of_what_is_absent(run):
    table = ehrbert.risks(run, EVENTS)
    assert list(table) == ["person_id", "as_of", "age", "condition", "years", "today", "probability", "note"]
    today, chance, note = (
        table.pivot(index="person_id", columns="condition", values=name) for name in list(table)[-3:]
    )
    assert today["hypertension"][["healthy", "by_dbp", "has_all"]].tolist() == [False, True, True]
    assert today["diabetes"].isna().all()
    assert "today is not known" in note["diabetes"]["healthy"]
    assert chance["any"]["by_dbp"] == chance["obesity"]["by_dbp"]
    parts = chance.loc["healthy", ["hypertension", "obesity"]]
    assert parts.max() < chance["any"]["healthy"] < parts.sum()
    assert note["any"]["healthy"] == "any of hypertension, obesity"
    assert np.isnan(chance["any"]["has_all"])
    assert chance.loc["child"].isna().all()
    assert note.loc["child"].str.contains("under 18").all()
    assert note["diabetes"]["healthy"].startswith("uses only hba1c")  # the model has no fasting glucose

    forecasts = ehrbert.predict(run, EVENTS).set_index(["target", "person_id"])
    assert forecasts["p_ge_30"]["bmi"]["healthy"] == chance["obesity"]["healthy"]
    assert forecasts.loc[("bmi", "healthy"), ["last_value", "years_since_last"]].tolist() == [29.5, 1]
    assert forecasts["last_value"]["sbp"]["healthy"] == 129


def test_nothing_after_the_date_is_read(run, export):
    events = read(export).events()
    earlier = events[~(events["time"] >= "2015-01-01")]
    whole, cut = (
        ehrbert.risks(run, source, as_of="2014-12-31").dropna(subset="probability") for source in (events, earlier)
    )
    assert len(whole) > 500
    pd.testing.assert_frame_equal(whole.reset_index(drop=True), cut.reset_index(drop=True), atol=2e-3)


def test_the_file_the_function_and_the_pipeline_agree(run, tmp_path):
    options = {"conditions": {"isolated": "SBP ≥ 130 AND dbp<80"}, "years": [1, 3]}
    table = ehrbert.risks(run, EVENTS, tmp_path / "risks.csv", **options)
    assert table.query("condition == 'isolated'")["probability"].count() == 6
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "risks.csv")["probability"], table["probability"])
    pipe = transformers.pipeline("ehr-forecast", model=str(run / "model"))
    pd.testing.assert_frame_equal(pipe(EVENTS, risks=True, **options), table)
    pd.testing.assert_frame_equal(pipe(EVENTS, draws=3), ehrbert.predict(run, EVENTS, draws=3))
    with pytest.raises(EHRBertError):
        ehrbert.predict(run, EVENTS, tmp_path / "risks.csv", overwrite=True)


def test_a_released_checkpoint_gets_the_default_conditions_and_correlated_draws():
    old = Path(__file__).parents[1] / "data" / "release-0.2.0" / "model"
    assert "conditions" not in json.loads((old / "processor_config.json").read_text())["catalogue"]
    assert ehrbert.risks(old, EVENTS).query("condition == 'hypertension'")["probability"].count() == 3
    draws = ehrbert.predict(old, EVENTS[:4], draws=500)
    assert draws["sbp"].notna().all() and draws["glucose"].notna().all()
    assert abs(draws.groupby("person_id")[["sbp", "glucose"]].corr().iloc[0, 1]) > 0.1


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"x": "sbp = 130"}, "write its rule like"),
        ({"x": "(sbp > 1 or dbp > 2) and bmi > 3"}, "without brackets"),
        ({"x": "pulse > 90"}, "pulse is none of the targets"),
        ({"any": "sbp > 1"}, "other than 'any'"),
        ({"x": " or ".join(["sbp > 1"] * 21)}, "20 comparisons"),
        ("sbp > 1", "by name"),
    ],
)
def test_a_wrong_rule_is_refused_before_the_source_is_read(run, conditions, message):
    with pytest.raises(EHRBertError, match=message):
        ehrbert.risks(run, "no such export", conditions=conditions)


def test_a_catalogue_adds_to_the_default_conditions_or_replaces_one(tmp_path):
    (file := tmp_path / "own.toml").write_text(
        'include_default = true\n[[conditions]]\nname = "obesity"\nrule = "bmi >= 27.5"\n'
        '[[conditions]]\nname = "thin"\nrule = "bmi<18.5"\n'
    )
    rules = {entry["name"]: entry["rule"] for entry in load_catalogue(file).conditions}
    assert (len(rules), rules["obesity"], rules["thin"]) == (6, "bmi >= 27.5", "bmi < 18.5")
    assert read(EVENTS, targets=file).catalogue.conditions == load_catalogue(file).conditions


def test_a_default_rule_is_not_applied_in_another_unit():
    targets = [
        {"name": name, "code": name, "unit": unit, "range": [0, 300]}
        for name, unit in (("hdl", "mmol/L"), ("ldl", "mg/dL"))
    ]
    assert [entry["rule"] for entry in Catalogue.from_dict({"targets": targets}).conditions] == ["ldl >= 160"]
