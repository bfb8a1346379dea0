import base64
import html
import re

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import ehrbert
from ehrbert.checkpoint import load_checkpoint
from ehrbert.cli import build_app
from ehrbert.evaluation import attribution
from ehrbert.readers import read
from ehrbert.report.person import _notes

CAUSES = {
    "Familial hypercholesterolemia": ("condition_occurrence", "condition_concept_id", "ldl"),
    "Type 1 diabetes mellitus": ("condition_occurrence", "condition_concept_id", "hba1c"),
    "olanzapine": ("drug_exposure", "drug_concept_id", "bmi"),
}


@pytest.fixture(scope="module")
def data(export):
    return read(export)


@pytest.fixture(scope="module")
def person(data):
    """Someone with an average number of events."""
    sizes = data.events()["subject_id"].value_counts()
    return data.people.set_index("subject_id")["person_id"][sizes.index[len(sizes) // 2]]


def table(*rows):
    return pd.DataFrame([("p", *row) for row in rows], columns=["person_id", "age", "code", "value"])


def test_the_effects_add_up_to_what_predict_gives(run, data, person):
    found = ehrbert.explain(run / "model", data, person, years=2)
    predicted = ehrbert.predict(run / "model", data, years=2).query("person_id == @person").dropna(subset="forecast")
    totals = found.groupby("target").agg(effects=("attribution", "sum"), baseline=("baseline", "first"))
    assert set(totals.index) == set(predicted["target"])
    assert totals.sum(axis=1)[predicted["target"]].tolist() == pytest.approx(predicted["forecast"].tolist(), abs=0.01)
    assert not found[found["kind"] != "measurement"].duplicated(["target", "code"]).any()


def test_a_high_reading_is_named_in_its_unit_and_raises_the_forecast(run):
    found = ehrbert.explain(run / "model", table((28, "sbp", 116), (30, "bmi", 44.2)), "p")
    top = found[found["target"] == "bmi"].iloc[0]
    assert top["event"] == "Body mass index 44.2 kg/m² at age 30.0"
    assert 5 < top["attribution"] < 25


def test_nothing_after_the_date_is_read(run):
    rows = [("p", "1990-01-01", date, "sbp", value) for date, value in [("2019-03-05", 150), ("2021-03-05", 190)]]
    events = pd.DataFrame(rows, columns=["person_id", "birth_date", "date", "code", "value"])
    both, one = (ehrbert.explain(run / "model", some, "p", as_of="2020-01-01") for some in (events, events[:1]))
    pd.testing.assert_frame_equal(both, one)
    assert set(both["event"]) == {"Systolic blood pressure 150 mmHg in March 2019"}


def test_the_weakest_parts_of_a_long_record_are_pooled(run, data, person, monkeypatch):
    whole = ehrbert.explain(run / "model", data, person).query("target == 'bmi'")
    monkeypatch.setattr(attribution, "MOST_PARTS", 10)
    pooled = ehrbert.explain(run / "model", data, person).query("target == 'bmi'")
    assert len(pooled) == 10 < len(whole)
    assert pooled["kind"].tolist().count("other") == 1
    assert pooled["attribution"].sum() == pytest.approx(whole["attribution"].sum(), abs=0.01)
    assert whole["event"].iloc[0] in set(pooled["event"])


def test_the_command_writes_one_page_and_nothing_else(run, tmp_path):
    person, source, out = "<script>007", tmp_path / "events.csv", tmp_path / "out" / "person.html"
    table((28, "sbp", 128), (30, "sbp", 136)).assign(person_id=person).to_csv(source, index=False)
    arguments = ["explain", str(run / "model"), str(source), "--person", person, "--out", str(out)]
    assert CliRunner().invoke(build_app(), arguments).exit_code == 0
    page = out.read_text(encoding="utf-8")
    assert list(out.parent.iterdir()) == [out]
    assert "<script" not in page
    for words in (html.escape(person), "holds personal data", "associations, not causes", "136 mmHg at age 30.0"):
        assert words in page
    assert b"Stage 1" in base64.b64decode(re.search(r'base64,([^"]+)', page)[1])
    assert "already exists" in str(CliRunner().invoke(build_app(), arguments).exception)


@pytest.mark.parametrize(
    ("person", "name", "keywords", "cause"),
    [
        ("nobody", "a.html", {}, "nobody has this id"),
        ("p", "a.csv", {}, r"must end in \.html"),
        ("p", "a.html", {"years": 40}, "cannot forecast 40 years"),
        ("p", "a.html", {"as_of": "2020-01-01"}, "ages and no dates"),
        ("q", "a.html", {}, "no forecast: nothing in the history"),
    ],
)
def test_refusals_name_the_cause_and_leave_nothing(run, tmp_path, person, name, keywords, cause):
    events = pd.concat([table((30, "sbp", 120)), table((30, "unheard of", None)).assign(person_id="q")])
    with pytest.raises(ehrbert.EHRBertError, match=cause):
        ehrbert.explain(run / "model", events, person, tmp_path / name, **keywords)
    assert not list(tmp_path.iterdir())


def test_output_attentions_gives_weights_over_each_visit_and_those_before_it(run):
    model, processor = load_checkpoint(run / "model")
    events = pd.concat([table((28, "sbp", 120), (30, "bmi", 31)), table((30, "sbp", 120)).assign(person_id="q")])
    batch = processor(events).to(model.device)
    with torch.no_grad():
        plain, found = model(**batch), model(**batch, output_attentions=True)
    assert len(found.attentions) == model.config.num_hidden_layers
    for weights in found.attentions:
        assert weights.shape == (2, model.config.num_attention_heads, 2, 2)
        torch.testing.assert_close(weights.tril().sum(-1), torch.ones_like(weights[..., 0]))
    torch.testing.assert_close(found.logits, plain.logits, atol=1e-4, rtol=0)


def test_it_finds_the_planted_causes(tmp_path):
    """The model is not given measurements, which would carry a cause's effect themselves."""
    ehrbert.simulate(tmp_path / "omop", patients=15_000, seed=2)
    tables = {path.stem: pd.read_csv(path, engine="pyarrow") for path in (tmp_path / "omop").glob("*.csv")}
    planted, concept = pd.read_csv(tmp_path / "omop/truth/effects.csv").set_index(["name", "target"]), tables["concept"]
    carriers = {}
    for cause, (name, column, _) in CAUSES.items():
        codes = concept["concept_id"][concept["concept_name"].str.startswith(cause)]
        carriers[cause] = set(tables[name]["person_id"][tables[name][column].isin(codes)])
    # The causes are rare, so the cohort is all their carriers and some other people.
    kept = set(tables["person"]["person_id"][:1000]).union(*carriers.values())
    data = read({name: t[t["person_id"].isin(kept)] if "person_id" in t else t for name, t in tables.items()})
    ehrbert.train(data, tmp_path / "run", without="measurements")

    held_out = set(data.people["person_id"][data.people["split"] == "held_out"].astype(int))
    for cause, (_, _, target) in CAUSES.items():
        own, others = [], []
        for person in sorted(carriers[cause] & held_out)[:4]:
            found = ehrbert.explain(tmp_path / "run/model", data, person).query("target == @target")
            is_cause = found["name"].str.startswith(cause)
            own.append(found["attribution"][is_cause].item())
            others += found["attribution"][~is_cause].abs().tolist()
        assert (np.sign(own) == np.sign(planted["effect"][cause, target])).all(), cause
        # The drug's effect is the smallest, and a diagnosis of obesity says more about weight than its cause does.
        assert np.mean(own) > np.quantile(others, 0.5 if cause == "olanzapine" else 0.8), cause


def test_a_note_that_differs_by_target_is_said_once():
    shown = [{"name": name, "short": name.upper()} for name in ("sbp", "dbp", "bmi")]
    notes = pd.Series({"sbp": "outside the ages (16 to 36)", "dbp": "outside the ages (17 to 34)", "bmi": ""})
    assert _notes(notes, shown) == ["outside the ages for SBP and DBP"]
    assert _notes(notes, shown[:1]) == ["outside the ages (16 to 36)"] and _notes(notes, shown[2:]) == []
