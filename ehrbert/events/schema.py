"""The event table, which every source becomes. It is MEDS with four more columns.

| Column | Holds |
|---|---|
| subject_id | The person's id if that is a plain integer, else a hash of it |
| time | To the second, on the source's own clock. Null for a death without a date, and for sex, race and ethnicity |
| code | `MEDS_BIRTH`, `MEDS_DEATH`, `SEX//female`, `VISIT//inpatient`, `SNOMED/44054006`, or a table's own text |
| numeric_value | Set for every measurement, and for nothing else |
| unit | A measurement's unit, in UCUM where it is known. A target is always in the catalogue's unit |
| kind | birth, death, sex, race, ethnicity, visit, condition, drug, measurement, procedure, observation or other |
| visit_id | Equal for one person's events of one visit. Null where the source gives none, or it points nowhere |
| end | For an inpatient or emergency visit, a time on its last day, where the source gives that |

An observation's code ends in its answer, if it has one: `LOINC/72166-2=SNOMED/8517006`, `smoking=former`.

Sex, race and ethnicity have a time if they were first stated after the person's first day.

A shard holds whole people, sorted by subject, then by time with nulls first. Nobody has two of the same fact, an event
before their birth, or two equal events.
"""

import pandas as pd
import pyarrow as pa

SCHEMA = pa.schema(
    {
        "subject_id": pa.int64(),
        "time": pa.timestamp("us"),
        "code": pa.string(),
        "numeric_value": pa.float32(),
        "unit": pa.string(),
        "kind": pa.string(),
        "visit_id": pa.int64(),
        "end": pa.timestamp("us"),
    }
)
CODES = pa.schema(
    {"code": pa.string(), "description": pa.string(), "parent_codes": pa.list_(pa.string()), "concept_id": pa.int64()}
)
HIERARCHY = pa.schema({"code": pa.string(), "concept_id": pa.int64(), "parent": pa.string(), "kind": pa.string()})
# Periods of observation, in days since 1970. `died` marks one that ends in a death. They are not events.
FOLLOWUP = pa.schema({"subject_id": pa.int64(), "start": pa.int64(), "end": pa.int64(), "died": pa.bool_()})


def no_followup() -> pd.DataFrame:
    return FOLLOWUP.empty_table().to_pandas()


def no_hierarchy() -> pd.DataFrame:
    return HIERARCHY.empty_table().to_pandas()
