"""Checkpoints of every released format give the forecasts that they gave then. Never write these files again."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ehrbert

RELEASED = Path(__file__).parent / "data" / "checkpoints-v1"
WHOLE = Path(__file__).parent / "data" / "release-0.2.0"  # with its code, and a prepared folder
OWN_CODE = """
import sys
sys.modules["ehrbert"] = None  # importing it now fails
import pandas as pd, transformers
model, events, out = sys.argv[1:]
transformers.pipeline("ehr-forecast", model=model, trust_remote_code=True)(pd.read_csv(events)).to_csv(out)
"""


@pytest.mark.parametrize("preset", ["forecast", "paper"])
def test_a_released_checkpoint_forecasts_as_it_did(preset):
    expected = pd.read_csv(RELEASED / f"{preset}.csv")
    found = ehrbert.predict(RELEASED / preset, RELEASED / "events.csv").dropna(subset="forecast")
    assert_same_numbers(found.reset_index(drop=True), expected.drop(columns="note"))


def assert_same_numbers(found, expected):
    """Forecasts are now rounded to two decimals."""
    for name in expected.select_dtypes("number"):
        tolerance = 0.006 if name in ("forecast", "lower", "upper") else 0.001
        np.testing.assert_allclose(found[name], expected[name], atol=tolerance, rtol=0, err_msg=name)


def assert_as_released(found):
    expected = pd.read_csv(WHOLE / "forecasts.csv").set_index(["person_id", "target"])
    found = found.dropna(subset="forecast").set_index(["person_id", "target"]).loc[expected.index]
    assert_same_numbers(found, expected)


@pytest.mark.parametrize("source", ["events.csv", "prepared"])
def test_a_whole_checkpoint_keeps_the_rules_that_it_was_trained_under(source):
    """Its people have a hospital stay, a value of 999, a rare code, and the age of 8."""
    assert_as_released(ehrbert.predict(WHOLE / "model", WHOLE / source))


def test_a_whole_checkpoint_saved_again_keeps_them_too(tmp_path):
    ehrbert.EHRBertForMultiTargetRegression.from_pretrained(WHOLE / "model").save_pretrained(tmp_path)
    assert_as_released(ehrbert.predict(tmp_path, WHOLE / "events.csv"))


def test_a_whole_checkpoint_forecasts_through_its_own_code(tmp_path):
    arguments = [WHOLE / "model", WHOLE / "events.csv", tmp_path / "found.csv"]
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", OWN_CODE, *arguments], env=environment, check=True)
    assert_as_released(pd.read_csv(tmp_path / "found.csv"))
