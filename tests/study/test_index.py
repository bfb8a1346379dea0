import numpy as np
import pandas as pd
import pytest

import ehrbert
from ehrbert import EHRBertError
from ehrbert.evaluation.metrics import bootstrap_rmse
from tests.study.conftest import shown, study_of


@pytest.fixture(scope="module")
def trained(events, index, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    index.to_csv(folder / "index.csv", index=False, sep=";")
    options = {"cohort": folder / "index.csv", "predictions": folder / "run" / "each.csv", "max_steps": 5}
    ehrbert.train(events, folder / "run", **options)
    return folder / "run", pd.read_csv(folder / "run" / "each.csv")


def test_the_file_gives_the_people_their_cut_offs_and_their_splits(trained, events):
    run, each = trained
    assert set(each["person_id"]) == {f"p{number}" for number in range(360, 500)}
    assert set(each["as_of"]) == {"2006-12-31", "2009-12-31"}
    flow = pd.read_csv(run / "cohort.csv").set_index("step")
    assert flow.loc["with an id that the source has"].tolist() == [500, 3, 1000]
    own = events.query("person_id == 'p400' and code == 'sbp'")
    own = own.set_index(own["date"].dt.year)
    row = each.query("person_id == 'p400' and target == 'sbp' and as_of == '2009-12-31'").iloc[0]
    assert (row["last_value"], row["label"]) == (own["value"][2009], own["value"][2013])


def test_the_metrics_follow_from_the_predictions(trained):
    run, each = trained
    error = each["forecast"] - each["label"]
    covered = each["label"].between(each["lower"], each["upper"]).where(each["lower"].notna())
    parts = pd.DataFrame({"rmse": error**2, "mae": error.abs(), "bias": error, "coverage": covered}, dtype=float)
    groups = parts.groupby([each["model"], each["target"]])
    expected = groups.mean().assign(rmse=lambda table: table["rmse"] ** 0.5, n=groups.size(), people=140)
    metrics = pd.read_csv(run / "metrics.csv").set_index(["model", "target"]).sort_index()
    pd.testing.assert_frame_equal(metrics[expected.columns], expected, rtol=1e-12)
    assert (metrics["n"] > 270).all()
    assert (run / "each.csv").stat().st_mode & 0o077 == 0


def test_only_the_predictions_hold_an_id(trained):
    texts = {
        path.name: path.read_text("utf-8") for path in trained[0].rglob("*") if path.suffix in (".csv", ".html", ".md")
    }
    assert [name for name, text in texts.items() if "p400," in text or "secret" in text] == ["each.csv"]
    assert "--cohort index.csv" in texts["report.html"]


def test_another_column_is_a_group_and_people_are_counted_once(trained):
    groups = shown(trained[0], "error-bias-and-coverage-by-group").set_index(["Section", "Group"])["People"]
    assert groups["Site"].to_dict() == {"North": "75", "South": "75"}
    assert groups["", "Everyone"] == "150"


def test_predict_and_explain_take_the_same_file(trained, events, index, tmp_path):
    run, each = trained
    forecasts = ehrbert.predict(run, events, tmp_path / "all.parquet", as_of=index).query("target == 'sbp'")
    assert forecasts["person_id"].tolist() == index["person_id"].tolist()
    assert forecasts["person_id"][forecasts["note"] == "not in the source"].str.startswith("secret").sum() == 3
    scored = each.query("model == 'ehrbert' and target == 'sbp'").astype({"as_of": forecasts["as_of"].dtype})
    both = scored.merge(forecasts, on=["person_id", "as_of"])
    assert len(both) == len(scored)
    np.testing.assert_allclose(both["forecast_x"], both["forecast_y"], atol=0.006)  # one is rounded
    explained = ehrbert.explain(run, events, "p400", as_of=index).query("target == 'sbp'")
    latest = both.query("person_id == 'p400'").sort_values("as_of").iloc[-1]
    assert explained["forecast"].iloc[0] == pytest.approx(latest["forecast_x"], abs=0.006)
    with pytest.raises(EHRBertError, match="has no row of this person"):
        ehrbert.explain(run, events, "p599", as_of=index)
    with pytest.raises(EHRBertError, match="no such index file"):
        ehrbert.predict(run, events, as_of="lost.csv")


def test_evaluate_scores_those_whom_the_file_holds_out(trained, events, index, tmp_path):
    run, each = trained
    ehrbert.evaluate(run, events, tmp_path / "out", cohort=index, predictions=tmp_path / "again.parquet")
    again = pd.read_parquet(tmp_path / "again.parquet").query("model == 'ehrbert'")
    np.testing.assert_allclose(again["forecast"], each.query("model == 'ehrbert'")["forecast"], atol=1e-4)
    with pytest.raises(EHRBertError, match="under other ids or splits"):
        ehrbert.evaluate(run, events, tmp_path / "other", cohort=index.assign(split="held_out"))


def test_an_atlas_table_and_ages_give_the_same_windows(events, index):
    plain = study_of(events, index[["person_id", "index_date"]]).cohort
    atlas = index.rename(columns={"person_id": "SUBJECT_ID", "index_date": "COHORT_START_DATE"})
    atlas = atlas[["SUBJECT_ID", "COHORT_START_DATE"]].assign(COHORT_DEFINITION_ID=7, COHORT_END_DATE="2020-01-01")
    birth = events.groupby("person_id")["birth_date"].first()

    def age(dates, ids):
        return (pd.to_datetime(dates) - ids.map(birth)).dt.days / 365.25

    known = index[index["person_id"].isin(birth.index)]
    ages = known[["person_id"]].assign(index_age=age(known["index_date"], known["person_id"]))
    undated = events.assign(age=age(events["date"], events["person_id"])).drop(columns=["date", "birth_date"])
    for source, table in ((events, pd.concat([atlas, atlas[:9]])), (events, ages), (undated, ages)):
        cohort = study_of(source, table).cohort
        np.testing.assert_array_equal(cohort.labels, plain.labels)
        np.testing.assert_array_equal(cohort.last_readings, plain.last_readings)
    assert list(study_of(events, atlas).groups) == ["cohort_definition_id"]


def test_nothing_after_the_moment_of_a_meds_label_is_read(trained):
    times = pd.to_datetime(["2010-03-01 08:00", "2010-03-01 15:00", "2013-06-01 08:00"])
    events = pd.DataFrame({"id": 5, "dob": "1960-01-01", "date": times, "code": "sbp", "value": [120, 190, 130]})
    labels = pd.DataFrame(
        {"subject_id": [5], "prediction_time": pd.Timestamp("2010-03-01 12:00"), "boolean_value": None}
    )
    assert study_of(events, labels).cohort.last_readings[0, 0] == 120
    assert study_of(events, labels.assign(prediction_time=times[1])).cohort.last_readings[0, 0] == 155
    found, expected = (ehrbert.predict(trained[0], rows, as_of=labels)["forecast"] for rows in (events, events[:1]))
    pd.testing.assert_series_equal(found, expected)


def test_a_persons_rows_are_resampled_together():
    errors = np.random.default_rng(0).normal(size=(200, 1))
    repeated = bootstrap_rmse(errors.repeat(5, axis=0), person=np.arange(200).repeat(5))
    np.testing.assert_allclose(repeated, bootstrap_rmse(errors))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"index_date": ["2009-01-01", None, "2009-01-01"]}, {}, "row 2 below the header has no date"),
        ({"person_id": ["p7", "p8", "p7"], "split": ["train", "test", "test"]}, {}, "row 3 .* second split"),
        ({"person_id": "secret"}, {}, "none of its ids is in"),
        ({}, {"index_visit": 2}, "no use for an index date or visit"),
        ({"index_date": "1990-01-01"}, {}, "has history by the cut-off"),
        ({}, {"min_cell": -1}, "--min-cell must be"),
    ],
)
def test_a_bad_cohort_is_refused_in_one_line_without_an_id(events, tmp_path, change, options, message):
    table = pd.DataFrame({"person_id": ["p7", "p8", "p9"], "index_date": "2009-01-01"}).assign(**change)
    with pytest.raises(EHRBertError, match=message) as refusal:
        ehrbert.train(events, tmp_path / "out", cohort=table, predictions=tmp_path / "out" / "each.csv", **options)
    assert not any(part in str(refusal.value) for part in ("\n", "p7", "secret"))
    assert not list(tmp_path.iterdir())


def test_predictions_replace_no_other_file_and_are_refused_before_the_work(tmp_path):
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    for name, message in (
        ("notes.csv", "not written by this command"),
        ("out/model/each.csv", "belongs to the result"),
    ):
        with pytest.raises(EHRBertError, match=message):
            ehrbert.train(tmp_path / "no source", tmp_path / "out", predictions=tmp_path / name, overwrite=True)
