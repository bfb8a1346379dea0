import numpy as np
import pandas as pd
import pytest

from ehrbert.errors import EHRBertError
from ehrbert.readers import read
from tests.readers.samples import BMI, GLUCOSE, HBA1C, NON_HDL, TOTAL, WEIGHT, frame, outcomes, values


def cohort(code, readings, unit=None, people=None):
    index = np.arange(len(readings))
    columns = {"person_id": index % (people or len(index)), "age": 40 + index / 100}
    return pd.DataFrame(columns | {"code": code, "value": readings, "unit": unit})


def around(centre, count=200):
    return centre * np.exp(np.random.default_rng(0).normal(0, 0.17, count))


@pytest.mark.parametrize(
    ("code", "value", "unit", "main", "expected"),
    [
        ("hba1c", 48, "mmol/mol", HBA1C, 6.54),
        ("59261-8", 48, None, HBA1C, 6.54),
        ("59261-8", 6.5, "%", HBA1C, 6.5),
        ("14749-6", 5.5, None, GLUCOSE, 99.09),
        ("14749-6", 99, "mg/dl", GLUCOSE, 99),
        ("LOINC//2093-3", 2, "g/L", TOTAL, 200),
        ("3027114", 5, "UCUM/mmol/L", TOTAL, 193.35),
    ],
)
def test_a_stated_unit_wins_over_the_usual_one(code, value, unit, main, expected):
    assert values(read(cohort(code, [value], unit)), main) == [expected]


def test_a_unit_that_does_not_convert_is_dropped_and_counted():
    found = read(cohort("ldl", [130, 130], ["nmol/L", "mg/dL"]))
    assert outcomes(found, "DataFrame") == {"kept": 1, "unit cannot be converted": 1}


@pytest.mark.parametrize(
    ("code", "readings", "main", "factor"),
    [
        ("total_cholesterol", around(5), TOTAL, 38.67),
        ("total_cholesterol", [5.2], TOTAL, 38.67),
        ("total_cholesterol", around(190), TOTAL, 1),
        ("14647-2", around(190), TOTAL, 1),
        ("PPI/weight", around(80), WEIGHT, 1),
        ("glucose", [5.5, 19], GLUCOSE, 18.016),
        ("hba1c", [13.5], HBA1C, 1),
    ],
)
def test_a_value_that_fits_one_unit_alone_is_read_in_it(code, readings, main, factor):
    assert values(read(cohort(code, readings)), main) == pytest.approx(np.multiply(readings, factor), abs=0.02)


def test_two_scales_far_apart_are_taken_apart():
    found = read(cohort("total_cholesterol", [*around(190), *around(5, 50)]))
    assert values(found, TOTAL) == pytest.approx([*around(190), *around(5, 50) * 38.67], abs=0.02)
    assert found.target_audit.set_index("outcome").rows["kept: converted, mmol/L inferred from the value"] == 50


def test_zeros_and_sentinels_are_in_no_unit():
    found = read(cohort("total_cholesterol", [*around(190), *[0] * 300, *[9_999_999] * 300]))
    assert outcomes(found, "DataFrame") == {"kept": 200, "outside the plausible range": 300, "sentinel value": 300}


@pytest.mark.parametrize(
    ("code", "value"),
    [
        *(("weight", 40), ("weight", 80), ("weight", 175), ("hdl", 1.3), ("ldl", 3), ("triglycerides", 1.5)),
        *(("total_cholesterol", 2), ("glucose", 0.9 * 2), ("glucose", 25)),
    ],
)
def test_a_value_that_fits_two_units_is_left_out_and_the_option_is_named(code, value):
    found = read(cohort(code, [value] * 50))
    assert outcomes(found, "DataFrame") == {"kept": 0, "no unit, and it could be in several": 50}
    assert f"--unit {code}=UNIT" in found.summary()


def test_the_clear_tail_of_an_unclear_scale_stops_the_run():
    with pytest.raises(EHRBertError, match=r"most could be in several.*--unit total_cholesterol"):
        read(cohort("total_cholesterol", [*around(2), 3.4]))  # g/L


def test_the_user_can_state_the_unit():
    assert values(read(cohort("weight", [154, 70], [None, "kg"]), units={"weight": "lb"}), WEIGHT) == [69.85, 70]
    with pytest.raises(EHRBertError, match="must be one of kg"):
        read(cohort("weight", [154]), units={"weight": "stone"})


def test_derived_values_use_only_parts_known_by_then():
    found = read(
        frame("""person_id,age,code,value
        1,12,height,150
        1,20,weight,60
        1,30,height,200
        1,31,weight,80
        1,32,weight,90
        1,32,bmi,23
        1,33,total_cholesterol,200
        1,34,hdl,50
        1,35,total_cholesterol,210
        1,35,hdl,60
        2,40,weight,70"""),
        units={"weight": "kg"},
    )
    assert values(found, BMI) == [20, 23] and values(found, NON_HDL) == [150]


def test_the_first_statement_of_a_fact_stands():
    found = read(frame("person_id,age,sex,code,value\n1,50,F,flu,\n1,40,M,flu,\n1,30,,flu,\n2,30,?,flu,"))
    assert list(found.events().query("kind == 'sex'").code) == ["SEX//male"]
    assert "more than one sex" in found.summary() and "People whose sex is not known: 1" in found.summary()


def test_an_assumed_birthday_makes_no_age_negative():
    events = read(frame("person_id,date,birth_year,code,value\n1,1970-02-01,1970,jaundice,")).events()
    assert list(events.kind) == ["birth", "condition"] and events.time.nunique() == 1
