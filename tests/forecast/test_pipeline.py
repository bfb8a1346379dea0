import re
from pathlib import Path

import pandas as pd
import pytest
import transformers

import ehrbert
from ehrbert.readers import read

TABLE = pd.DataFrame(
    {
        "person_id": ["007", "007", "007", "=1+1", "nothing known"],
        "birth_date": "1988-05-01",
        "date": ["2018-01-05", "2020-03-01", "2022-06-01", "2019-07-07", "2019-07-07"],
        "sex": "F",
        "code": ["hdl", "LOINC/8480-6", "hdl", "sbp", "unheard of"],
        "value": [52.0, 128, 47, 141, None],
        "unit": ["mg/dL", "mmHg", "mg/dL", None, None],
    }
)


@pytest.fixture(scope="module")
def pipe(run):
    return transformers.pipeline("ehr-forecast", model=str(run / "model"))


@pytest.mark.parametrize("options", [{}, {"as_of": "2021-01-01"}, {"years": 2}])
def test_it_equals_predict_on_a_plain_table(pipe, run, options):
    pd.testing.assert_frame_equal(pipe(TABLE, **options), ehrbert.predict(run / "model", TABLE, **options))


def test_it_equals_predict_on_an_export(pipe, run, export):
    found = pipe(read(export).events())
    assert found["forecast"].count() > 1000
    pd.testing.assert_frame_equal(found, ehrbert.predict(run / "model", export))


def test_a_list_is_many_tables_and_a_model_in_memory_brings_its_processor(pipe):
    first, second = transformers.pipeline("ehr-forecast", model=pipe.model, batch_size=4)([TABLE, TABLE[:3]])
    pd.testing.assert_frame_equal(first, pipe(TABLE))
    assert set(second["person_id"]) == {"007"}


def test_another_unit_is_converted_or_refused(pipe):
    hdl = TABLE[TABLE["code"] == "hdl"]
    converted = pipe(hdl.assign(value=hdl["value"] / 38.67, unit="mmol/L"))
    pd.testing.assert_series_equal(converted["forecast"], pipe(hdl)["forecast"], rtol=1e-3)
    with pytest.raises(ValueError, match="hdl in furlong cannot be converted"):
        pipe(hdl.assign(unit="furlong"))


def test_a_wrong_input_or_option_is_named(pipe):
    with pytest.raises(TypeError, match="DataFrame"):
        pipe("events.csv")
    with pytest.raises(TypeError, match="asof"):
        pipe(TABLE, asof="2021-01-01")


def test_the_manuals_examples_run(run):
    page, names = (Path(__file__).parents[2] / "docs" / "hub.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block.replace('"run/model"', repr(str(run / "model"))), names)
    assert names["forecasts"].query("target == 'sbp'")["forecast"].between(100, 150).tolist() == [True, True]
    assert names["embeddings"].shape == (2, names["model"].config.hidden_size)
    assert set(names["embeddings"].index) == {"a", "b"}


def test_the_processor_refuses_a_misspelt_keyword_that_would_let_it_read_the_future(run):
    processor = ehrbert.EHRBertProcessor.from_pretrained(run / "model")
    events = pd.DataFrame({"person_id": 1, "birth_date": "1990-01-01", "date": ["2015-01-01", "2020-01-01"]})
    events = events.assign(code="sbp", value=120)
    with pytest.raises(TypeError, match="asof"):
        processor(events, asof="2016-01-01")
    tensors, arrays = (processor(events, as_of="2016-01-01", return_tensors=kind) for kind in ("pt", "np"))
    assert tensors["input_ids"].size() == arrays["input_ids"].shape == (1, 3) and arrays["input_ids"].size == 3
