import os
import runpy
import sys
from pathlib import Path

import meds
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification

import ehrbert
from ehrbert.cohort.splits import assign_splits
from tests.processes import finish, start
from tests.records import cohort_table

SCRIPT = Path(__file__).parents[2] / "examples" / "run_classification.py"


def script(folder, line):
    os.chdir(folder)
    sys.argv[1:] = f"--data events.csv --disable_tqdm true {line}".split()
    try:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    except SystemExit as end:
        Path("error.txt").write_text(str(end.code))
        raise


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """People whose labels follow from the mean of their pressures by 2010."""
    folder, events = tmp_path_factory.mktemp("classification"), cohort_table(500)
    events.to_csv(folder / "events.csv", index=False)
    level = events.query("code == 'sbp' and date < '2010'").groupby("person_id")["value"].mean()
    kinds = {"binary": level > 125, "number": level, "classes": pd.cut(level, [0, 118, 132, 300], labels=list("lmh"))}
    for name, label in kinds.items():
        pd.DataFrame({"index_date": "2009-12-31", "label": label}).to_csv(folder / f"{name}.csv")
    ehrbert.train(events, folder / "run", max_steps=2)
    return folder


def predictions(folder, kind, more=""):
    line = f"--labels {kind}.csv --model_name_or_path run --output_dir {kind} --predictions {kind}-out.csv {more}"
    assert finish(start(script, folder, line + " --learning_rate 2e-3")) == 0
    return pd.read_csv(folder / f"{kind}-out.csv")


def test_yes_or_no_is_learnt_and_written_for_meds_evaluation(folder):
    found, labels = predictions(folder, "binary"), pd.read_csv(folder / "binary.csv")
    held_out = labels[assign_splits(labels["person_id"]) == "held_out"]
    assert found[["person_id", "boolean_value"]].values.tolist() == held_out[["person_id", "label"]].values.tolist()
    assert roc_auc_score(found["boolean_value"], found["predicted_boolean_probability"]) > 0.95
    twin = pq.read_table(folder / "binary-out.meds.parquet")
    meds.LabelSchema.validate(twin.drop_columns(["predicted_boolean_value", "predicted_boolean_probability"]))

    model = AutoModelForSequenceClassification.from_pretrained(folder / "binary")
    batch = model.processor(pd.read_csv(folder / "events.csv"), as_of="2009-12-31")
    again = pd.Series(model(**batch).logits.softmax(1)[:, 1].tolist(), batch.person_ids)[found["person_id"]]
    np.testing.assert_allclose(again, found["predicted_boolean_probability"], atol=1e-4)
    assert {path.suffix for path in (folder / "binary").iterdir()} == {".py", ".json", ".safetensors", ".md"}


def test_a_number_is_predicted_in_its_own_units(folder):
    found = predictions(folder, "number", "--config_overrides hidden_dropout_prob=0.05 --max_age 55")
    assert (found["float_value"] - found["predicted_float_value"]).abs().mean() < 0.4 * found["float_value"].std()
    assert found["index_age"].max() < 55
    assert ehrbert.EHRBertConfig.from_pretrained(folder / "number").hidden_dropout_prob == 0.05


def test_classes_keep_their_names(folder):
    found = predictions(folder, "classes")
    assert (found["categorical_value"] == found["predicted_categorical_value"]).mean() > 0.75


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--predictions events.csv --overwrite", "events.csv"),
        ("--config_overrides hiden_dropout_prob=0", "cannot set 'hiden_dropout_prob'"),
        ("--config_overrides hidden_size=8", "hidden_size is settled by the weights"),
    ],
)
def test_a_wrong_option_is_refused_before_training(folder, option, message):
    assert finish(start(script, folder, f"--labels binary.csv --model_name_or_path run --output_dir no {option}")) == 1
    assert message in (folder / "error.txt").read_text()
    assert not (folder / "no").exists()
