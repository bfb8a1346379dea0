"""ICD codes without a vocabulary, and codes that keep the same company."""

import numpy as np
import pandas as pd
import pytest

from ehrbert.cohort.design import Design
from ehrbert.features.icd import icd_prefixes
from ehrbert.fitting.related import related_codes
from ehrbert.fitting.vocabulary import fit_processor
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import FORECAST, PAPER


@pytest.mark.parametrize(
    ("spellings", "kind", "prefixes"),
    [
        ("E11.65 e1165 ICD10CM/E11.65 ICD-10:E1165 SOURCE/E11.65", "conditions", "ICD10/E1165 ICD10/E116 ICD10/E11"),
        ("DIAGNOSIS//ICD//10//I10 I10", "conditions", "ICD10/I10"),
        ("250.00 ICD9CM/25000 DIAGNOSIS//ICD//9//25000", "conditions", "ICD9/25000 ICD9/2500 ICD9/250"),
        ("ICD9CM/E849.0", "conditions", "ICD9/E8490 ICD9/E849"),
        ("ICD9Proc/36.1 PROCEDURE//ICD//9//361", "procedures", "ICD9Proc/361 ICD9Proc/36"),
        ("SNOMED/44054006 44054006 OMOP/201 asthma", "conditions", ""),
        ("E11.9 860", "drugs", ""),
        ("99213 CPT4/99213", "procedures", ""),
    ],
)
def test_icd_codes_have_one_spelling_and_their_prefixes(spellings, kind, prefixes):
    for code in spellings.split():
        assert icd_prefixes(code, kind) == prefixes.split(), code


def fitted(held, recipe=FORECAST, people=300):
    """`held` gives the people of each code."""
    ids = np.arange(people)
    rows = [pd.DataFrame({"person_id": ids, "age": age, "code": "sbp", "value": 110 + ids % 30}) for age in (30, 35)]
    rows += [pd.DataFrame({"person_id": list(who), "age": 30, "code": code}) for code, who in held.items()]
    study = open_study(read(pd.concat(rows)), Design())
    return fit_processor(study, np.ones(people, bool), recipe), study.cohort


def test_rare_icd_codes_climb_by_prefix_and_are_not_listed():
    held = {"I10": range(30), "J45.9": range(12), "J459": range(12, 24), "K35.8": range(5)}
    held |= {f"E11.{digit}": range(8 * digit, 8 * digit + 8) for digit in range(4)}
    processor, _ = fitted(held)

    def token(code):
        ids = processor(pd.DataFrame({"person_id": ["a"], "age": 30, "code": code, "value": np.nan}))["input_ids"]
        return processor.tokenizer.convert_ids_to_tokens(ids[0, 1:-1])

    assert token("E11.2") == token("e119") == token("ICD10CM/E11.65") == ["ICD10/E11"]
    assert token("J45.9") == token("J45901") == ["ICD10/J459"]
    assert (token("ICD10/I10"), token("K35.8"), token("J45")) == (["I10"], [], [])
    assert not any(code in processor.to_json_string() for code in ("E11.", "E110", "K35"))
    assert [entry["token"] for entry in fitted(held, PAPER)[0].codes] == ["I10"]


def test_codes_of_the_same_people_get_like_vectors():
    rng = np.random.default_rng(0)
    groups = np.split(rng.permutation(900), 9)
    held = {
        f"{group}{name}": rng.choice(groups[number], 70, False) for number, group in enumerate("ab") for name in "xyz"
    }
    processor, cohort = fitted(held | {f"idle{n}": rng.choice(900, 300, False) for n in range(12)}, people=900)
    vectors = related_codes(processor.concepts, cohort.records, cohort.whole_records(np.ones(900, bool)))
    of = dict(zip(processor.concepts.names, vectors, strict=True))
    assert of["ax"] @ of["ay"] > 0.8 and abs(of["ax"] @ of["bx"]) < 0.1
    assert not of["idle0"].any()
