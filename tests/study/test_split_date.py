import numpy as np
import pandas as pd
import pytest

import ehrbert
from ehrbert import EHRBertError
from tests.study.conftest import study_of

DATE, WINDOWS = "2010-09-30", {"gap_years": 1}


def spoilt(events, chosen):
    """Other readings, and a new common code, in the chosen rows after the split date."""
    later = chosen & (events["date"] > DATE)
    changed = events.assign(value=events["value"].mask(later, events["value"] + 30))
    return pd.concat([changed, events[later].assign(code="a later code", value=np.nan)])


@pytest.mark.parametrize("design", ["default", "file"])
def test_nothing_after_the_date_is_fitted(events, index, tmp_path, design):
    rows = pd.concat([index, index.assign(index_date="2011-12-31")]).drop(columns="split")
    options = WINDOWS | {"split_date": DATE, "max_steps": 5, "cohort": rows if design == "file" else "all"}

    def train(name, table):
        ehrbert.train(table, tmp_path / name, predictions=tmp_path / f"{name}.csv", **options)
        files = [
            (tmp_path / name / "model" / file).read_bytes() for file in ("model.safetensors", "processor_config.json")
        ]
        return files, pd.read_csv(tmp_path / f"{name}.csv")

    model, each = train("first", events)
    assert each["as_of"].min() >= DATE and each["person_id"].nunique() > 50
    other_model, other = train("second", spoilt(events, ~events["person_id"].isin(each["person_id"])))
    assert other_model == model
    pd.testing.assert_frame_equal(other, each)  # the baselines' too


def test_cut_offs_decide_who_is_held_out(events):
    dates = {"early": ["2006-12-31"], "late": ["2011-12-31"], "too late to fit": ["2009-12-31", "2011-12-31"]}
    dates["both"] = ["2006-12-31", "2011-12-31"]
    kinds = pd.Series(list(dates) * 150, [f"p{number}" for number in range(600)])
    index = kinds.map(dates).explode().rename_axis("person_id").rename("index_date").reset_index()
    study = study_of(events, index, split_date=DATE, **WINDOWS)
    share = pd.Series(study.split == "held_out", study.person_ids).groupby(kinds).mean()
    assert share.to_dict() == {"early": 0, "late": 1, "too late to fit": 1, "both": pytest.approx(0.2, abs=0.1)}
    windows, day = study.cohort.windows, study.cohort.design.split_day
    is_held_out = study.split[windows.person] == "held_out"
    assert (windows.cutoff[is_held_out] >= day).all() and (windows.cutoff[~is_held_out] + 730 <= day).all()
    assert (study.asked.cutoff[study.rows_of(study.split == "held_out")] >= day).all()


def test_who_is_fitted_does_not_depend_on_whether_an_index_visit_comes_later(events):
    first = events["date"] == events.groupby("person_id")["date"].transform("min")
    is_short = events["person_id"].isin([f"p{number}" for number in range(50)])
    is_early = events["person_id"].str.fullmatch("p5..") & (events["date"] < DATE)  # so that some start later
    study = study_of(events[(first | ~is_short) & ~is_early], index_visit=2, split_date=DATE, **WINDOWS)
    assert (study.split[np.isin(study.person_ids, events["person_id"][is_short])] == "held_out").all()


def test_with_an_index_date_the_earlier_years_are_fitted(events):
    study = study_of(events, split_date=DATE, index_date=DATE, **WINDOWS)
    windows, day = study.cohort.windows, study.cohort.design.split_day
    is_held_out = study.split[windows.person] == "held_out"
    assert set(windows.cutoff[is_held_out]) == {day}
    assert (~is_held_out).sum() > 400 and (windows.cutoff[~is_held_out] + 730 <= day).all()


def test_compare_has_one_fold_and_evaluate_fits_its_baselines_before_the_date(events, run, tmp_path):
    options = WINDOWS | {"split_date": DATE, "predictions": tmp_path / "each.csv", "overwrite": True}
    held_out = study_of(events).person_ids[study_of(events).split == "held_out"]
    tables = []
    for source in (events, spoilt(events, ~events["person_id"].isin(held_out))):
        ehrbert.compare(source, tmp_path / "compare", models="mean,mixed", **options)
        tables.append(pd.read_csv(tmp_path / "each.csv"))
    pd.testing.assert_frame_equal(*tables)
    assert set(tables[0]["person_id"]) == set(held_out) and set(tables[0]["fold"]) == {0}
    ehrbert.evaluate(run, source, tmp_path / "evaluate", **options)
    mixed = [table.query("model == 'mixed'")["forecast"] for table in (pd.read_csv(tmp_path / "each.csv"), tables[0])]
    np.testing.assert_allclose(*mixed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_date": "soon"}, "--split-date: 'soon' is not a date"),
        ({"split_date": "2014-01-01"}, "nobody who is held out"),
        ({"split_date": "2005-12-31"}, "no label window ends by then"),
        ({"split_date": DATE, "index_date": "2008-01-01"}, "lies before --split-date"),
    ],
)
def test_a_date_that_leaves_one_side_empty_is_refused(events, options, message):
    with pytest.raises(EHRBertError, match=message):
        study_of(events, **options)


def test_a_source_of_ages_has_no_split_date():
    with pytest.raises(EHRBertError, match="--split-date: these records give ages"):
        study_of(pd.DataFrame({"id": 1, "age": [30, 40], "sbp": 120}), split_date=DATE)
