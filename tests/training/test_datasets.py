import copy
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, Trainer, TrainingArguments

import ehrbert
from ehrbert import EHRBertCollator, EHRBertError, build_dataset
from tests.records import cohort_table

EVENTS = cohort_table(60)
INDEX = pd.DataFrame({"person_id": ["p7", "p3", "p7"], "index_date": ["2012-06-01", "2009-06-01", "2007-06-01"]})
LABELLED = INDEX.assign(label=[1, 0, 1])


@pytest.fixture(scope="module")
def processor(run):
    return ehrbert.EHRBertProcessor.from_pretrained(run / "model")


def inputs(processor, dataset, row):
    return {name: value for name, value in EHRBertCollator(processor)([dataset[row]]).items() if name != "labels"}


def test_each_row_is_what_the_processor_gives_at_that_date(processor):
    dataset = build_dataset(processor, EVENTS, LABELLED.assign(site=["x", "y", "x"], length=[7, 8, 9]))
    assert type(dataset) is datasets.Dataset and not dataset.cache_files
    assert dataset.select_columns(["person_id", "labels", "site", "index_length"]).to_dict() == {
        "person_id": ["p7", "p3", "p7"],
        "labels": [1, 0, 1],
        "site": ["x", "y", "x"],
        "index_length": [7, 8, 9],
    }
    for row, (person, date) in enumerate(INDEX.itertuples(index=False)):
        past = EVENTS[(EVENTS["person_id"] == person) & (EVENTS["date"] <= date)]
        torch.testing.assert_close(
            inputs(processor, dataset, row), dict(processor(past, as_of=date)), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_any_format_gives_the_same_batch(processor, kind):
    dataset = build_dataset(processor, EVENTS, LABELLED.assign(cohort_end_date=pd.Timestamp("2020-01-01")))
    collator = EHRBertCollator(processor)
    torch.testing.assert_close(collator(list(dataset.with_format(kind))), collator(list(dataset)))


def test_without_a_label_a_row_has_the_forecasters(processor):
    sbp, own = processor.target_names.index("sbp"), EVENTS.query("person_id == 'p3' and code == 'sbp'")
    found = processor.unscale(np.array(build_dataset(processor, EVENTS, INDEX)["labels"][1]))
    assert found[sbp] == pytest.approx(own["value"][own["date"].between("2012-06-02", "2013-06-01")].mean(), abs=1e-3)
    short = EVENTS[(EVENTS["person_id"] != "p5") | (EVENTS["date"] < "2007")]
    everyone = build_dataset(processor, short).to_pandas().set_index("person_id")
    assert len(everyone) == 60 and np.isnan(everyone["labels"]["p5"]).all()
    assert pd.Timestamp(everyone["prediction_time"]["p3"]) == own["date"].max() - pd.Timedelta(days=1461)


def test_a_cohort_file_gives_the_rows_or_keeps_its_people_and_their_splits(processor):
    cohort = INDEX.assign(split=["test", "train", "test"])
    assert build_dataset(processor, EVENTS, cohort=cohort)["split"][:] == ["held_out", "train", "held_out"]
    dataset = build_dataset(processor, EVENTS, LABELLED, cohort=cohort[:1])
    assert (dataset["person_id"][:], dataset["labels"][:]) == (["p7", "p7"], [1, 1])
    with pytest.raises(EHRBertError, match="give the index file a column split"):
        build_dataset(processor, EVENTS, LABELLED, split_date="2010-01-01")


def test_nothing_after_a_moment_is_read_even_on_its_day(processor):
    times = pd.to_datetime(["2010-01-01 08:00", "2012-03-01 08:00", "2012-03-01 18:00"])
    events = pd.DataFrame({"person_id": 5, "birth_date": "1970-01-01", "date": times, "code": "sbp"})
    events["value"] = [120, 130, 200]
    moments = pd.to_datetime(["2012-03-01 00:00", "2012-03-01 08:00", "2012-03-01 17:59", "2012-03-01 18:00"])
    labels = pd.DataFrame({"subject_id": 5, "prediction_time": moments, "boolean_value": True, "float_value": np.nan})
    dataset = build_dataset(processor, events, labels)
    for row, seen in enumerate([1, 2, 2, 3]):
        expected = dict(processor(events[:seen], as_of="2012-03-01"))
        torch.testing.assert_close(inputs(processor, dataset, row), expected, atol=1e-4, rtol=0)


def test_ids_that_were_saved_as_floats_are_found(processor):
    events, index = (table.assign(person_id=table["person_id"].str[1:]) for table in (EVENTS, LABELLED))
    found = build_dataset(processor, events, index.assign(person_id=index["person_id"] + ".0", split=None))
    assert list(found["person_id"]) == ["7", "3", "7"]


def test_ages_are_placed_in_sources_with_dates_and_without(processor):
    events = pd.DataFrame({"person_id": "a", "age": [30.1, 31.7, 31.8], "code": "sbp", "value": [120, 130, 200]})
    index = pd.DataFrame({"person_id": ["a"], "index_age": [31.7]})
    torch.testing.assert_close(
        inputs(processor, build_dataset(processor, events, index), 0), dict(processor(events[:2]))
    )
    with pytest.raises(EHRBertError, match="needs a column index_age"):
        build_dataset(processor, events, INDEX)
    dated = build_dataset(processor, EVENTS, index.assign(person_id="p3", index_age=50))[0]
    born = EVENTS.query("person_id == 'p3'")["birth_date"].iloc[0]
    assert (pd.Timestamp(dated["prediction_time"]) - born).days == int(50 * 365.25)


@pytest.mark.parametrize(
    "text",
    [
        "My labels\n\nPerson ID;Index Date;LABEL\np7;1 Jun 2012;Yes\n;;\np3;1 Jun 2009;no\n p7 ;1 Jun 2007;YES\n",
        "subject_id,cohort_start_date,label\np7,2012-06-01,1.0\np3,2009-06-01,0.0\np7,2007-06-01,1.0\n",
        "person_id\tindex_date\tlabel\np7\t2012/06/01\tTRUE\np3\t2009/06/01\tFALSE\np7\t2007/06/01\tTRUE\n",
    ],
)
def test_an_index_file_is_read_as_people_save_it(processor, text, tmp_path):
    (tmp_path / "index.csv").write_text(text)
    found, expected = (build_dataset(processor, EVENTS, index) for index in (tmp_path / "index.csv", LABELLED))
    assert (found.features, found.to_dict()) == (expected.features, expected.to_dict())


@pytest.mark.parametrize(
    ("label", "kind", "expected", "classes"),
    [
        (["low", "High", "Low"], None, [1, 0, 1], ["High", "low"]),
        ([2, 0, 2], None, [2, 0, 2], ["0", "1", "2"]),
        ([2, 0, 1], "number", [2, 0, 1], None),
        ([120, 135, 150], None, [120, 135, 150], None),
        ([1, -1, 1], None, [1, 0, 1], ["-1", "1"]),
    ],
)
def test_labels_are_classes_or_numbers(processor, label, kind, expected, classes):
    dataset = build_dataset(processor, EVENTS, INDEX.assign(label=label), label_kind=kind)
    assert (list(dataset["labels"]), getattr(dataset.features["labels"], "names", None)) == (expected, classes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index_date": ["2012-06-01", None, "2007-06-01"]}, "row 2 below the header has no date"),
        ({"person_id": ["p7", "p3", None]}, "row 3 below the header has no id"),
        ({"split": ["train", "test", "held_out"]}, "row 3 below the header puts a person in a second split"),
        ({"split": ["train", "other", "train"]}, "row 2 below the header has a split that is none of"),
        ({"person_id": "nobody"}, "none of its ids is in"),
        ({"label": ["1", "#VALUE!", "0"]}, "row 2 below the header has a label that is text"),
        ({"label": None}, "column label: is empty"),
    ],
)
def test_a_bad_index_is_refused_without_an_id(processor, change, message):
    with pytest.raises(EHRBertError, match=message) as refusal:
        build_dataset(processor, EVENTS, LABELLED.assign(**change))
    assert "p7" not in str(refusal.value) and "p3" not in str(refusal.value)


def test_rows_that_are_left_out_are_counted(processor, caplog):
    index = pd.concat(
        [LABELLED, LABELLED.assign(person_id="nobody")[:2], INDEX[:1], LABELLED.assign(index_date="1900-01-01")]
    )
    assert len(build_dataset(processor, EVENTS, index)) == 3
    for words in ("in the source: 2", "person's life: 3", "a label: 1"):
        assert words in caplog.text
    ages = list(build_dataset(processor, EVENTS)["index_age"])
    assert 0 < len(build_dataset(processor, EVENTS, max_age=45)) == sum(age < 45 for age in ages) < 60
    with pytest.raises(EHRBertError, match="unknown option 'max_aeg'"):
        build_dataset(processor, EVENTS, max_aeg=45)


def test_a_large_data_set_lies_on_disk_beside_its_source_until_python_exits(processor, run, tmp_path):
    (tmp_path / "export").mkdir()
    EVENTS.to_csv(source := tmp_path / "export" / "events.csv", index=False)
    code = (
        "import sys, ehrbert; from ehrbert.training import datasets; datasets.MOST_BYTES_IN_MEMORY = 1000;"
        "dataset = ehrbert.build_dataset(ehrbert.EHRBertProcessor.from_pretrained(sys.argv[1]), sys.argv[2]);"
        "print(dataset.filter(lambda row: row['length'] > 3).cache_files[0]['filename'])"
    )
    printed = subprocess.run([sys.executable, "-c", code, run / "model", source], capture_output=True, text=True)
    assert Path(printed.stdout.strip()).is_relative_to(tmp_path / "export"), printed.stderr
    assert list((tmp_path / "export").iterdir()) == [source]

    kept = build_dataset(processor, source, LABELLED, cache_dir=tmp_path / "cache")
    file = Path(kept.cache_files[0]["filename"])
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == [file]
    assert not file.parent.stat().st_mode & 0o077
    assert kept.to_dict() == build_dataset(processor, source, LABELLED).to_dict()


@pytest.mark.filterwarnings("ignore:.*RANDOM", "ignore:.*pin_memory")
@pytest.mark.parametrize("kind", ["mlm", "forecaster", "classes", "number"])
def test_the_stock_trainer_trains_each_head_with_default_arguments(kind, run, export, processor, tmp_path):
    index = build_dataset(processor, export).select(range(8)).to_pandas()[["person_id", "prediction_time"]]
    labels = {"classes": {"label": np.arange(8) % 3}, "number": {"label": np.arange(8) / 7}}.get(kind, {})
    dataset, collator = build_dataset(processor, export, index.assign(**labels)), EHRBertCollator(processor)
    settings = {"hidden_dropout_prob": 0, "head_dropout_prob": 0}
    settings |= {"classes": {"num_labels": 3}, "number": {"num_labels": 1}}.get(kind, {})
    auto = AutoModelForMaskedLM if kind == "mlm" else AutoModelForSequenceClassification
    model, batches = auto.from_pretrained(run / "model", **settings), []
    first, collator.mlm = copy.deepcopy(model), kind == "mlm"
    trainer = Trainer(
        model,
        TrainingArguments(tmp_path, logging_steps=1),
        lambda rows: batches.append(collator(rows)) or batches[-1],
        dataset,
        processing_class=processor,
    )
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(first(**batches[0]).loss.item(), rel=1e-4)
    assert model.cpu()(**batches[0]).loss < first(**batches[0]).loss
    assert type(auto.from_pretrained(tmp_path / "checkpoint-3")) is type(model)
