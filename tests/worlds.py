"""A few people's untidy records, drawn from a seed, and the same written in each format."""

import json

import numpy as np
import pandas as pd

from tests.readers.samples import write_tables

# LOINC code: its OMOP concept, a header, and values with the units that they may state.
TESTS = {
    "8480-6": (3004249, "sbp", [(125, "mm[Hg]"), (140, None), (85, "mm[Hg]")]),
    "2093-3": (3027114, "cholesterol", [(190, None), (5, None), (2, None), (5.5, "mmol/L")]),
    "2085-9": (3007070, "hdl", [(50, None), (1.3, None), (1.4, "mmol/L")]),
    "2345-7": (3004501, "glucose", [(95, "mg/dL"), (5.5, None), (999, None)]),
    "29463-7": (3025315, "weight", [(98, None), (180, None), (80, "kg"), (170, "lb")]),
    "8302-2": (3036277, "height", [(168, "cm"), (168, None), (108, "cm"), (66, None)]),
}
SETTINGS = {"outpatient": (9202, "AMB"), "inpatient": (9201, "IMP"), "emergency": (9203, "EMER")}


def draw_world(seed, conditions):
    """A row for each visit, condition and reading. In a plain table, sex, race and age may be missing or wrong."""
    rng, rows = np.random.default_rng(seed), []
    for person in range(1, 7):
        birth = pd.Timestamp("1981") + pd.Timedelta(days=rng.integers(2500))
        sex, race = rng.choice(["F", "M"]), rng.choice(["white", "black"])
        days = np.cumsum(rng.choice([1, 20, 200, 500], 9))
        death = pd.Timestamp("2010") + pd.Timedelta(days=days[-2]) if rng.random() < 0.3 else None
        for number, day in enumerate(days):
            date = pd.Timestamp("2010") + pd.Timedelta(days=day)
            setting = rng.choice(list(SETTINGS), p=[0.7, 0.2, 0.1])
            visit = {"person": person, "birth": birth, "death": death, "sex": sex, "race": race, "date": date}
            visit |= {"setting": setting, "end": date + pd.Timedelta(days=3), "is_stated": rng.random() < 0.3}
            visit["age"] = int((date - birth).days / 365.25) + 20 * (number == person - 1)
            own = 100 * person + number
            rows.append(visit | {"kind": "visit", "visit": own})
            rows.append(visit | {"kind": "condition", "code": rng.choice(conditions), "visit": own})
            for code in rng.choice(list(TESTS), 4, replace=False):
                value, unit = TESTS[code][2][rng.integers(len(TESTS[code][2]))]
                value = value if value == 999 else round(value * rng.uniform(0.98, 1.02), 2)
                linked = [own, own, None, own + 1][rng.integers(4)]  # the last points to a later visit
                rows.append(
                    visit | {"kind": "measurement", "code": code, "value": value, "unit": unit, "visit": linked}
                )
    return pd.DataFrame(rows).astype({"visit": "Int64", "death": "datetime64[us]"})


def long_table(rows, folder):
    code = rows.code.where(rows.kind != "visit", rows.setting)
    stated = {name: rows[name].where(rows.is_stated) for name in ("sex", "race")}
    table = rows.assign(code=code, **stated).rename(columns={"birth": "dob", "death": "dod", "visit": "visit_id"})
    return table[["person", "date", "dob", "dod", "sex", "race", "kind", "code", "value", "unit", "visit_id"]]


def wide_table(rows, folder):
    table = rows[rows.kind == "visit"].set_index(["person", "date"])
    table = table.assign(sex=table.sex.where(table.is_stated), visit_type=table.setting)[["age", "sex", "visit_type"]]
    for code, (_, header, _) in TESTS.items():
        own = rows[rows.code == code].set_index(["person", "date"])
        table[header], table[f"{header}_unit"] = own.value, own.unit
    table.to_csv(folder / "visits.csv")
    return folder / "visits.csv"


def meds(rows, folder):
    people, stated = rows.drop_duplicates("person"), rows[rows.is_stated]
    code = np.select(
        [rows.kind == "visit", rows.kind == "measurement"], ["Visit/" + rows.setting, "LOINC/" + rows.code], rows.code
    )
    parts = [
        rows.assign(code=code),
        people[["person"]].assign(date=people.birth, code="MEDS_BIRTH"),
        people[["person"]].assign(date=people.death, code="MEDS_DEATH").dropna(),
        stated[["person", "date"]].assign(code="GENDER//" + stated.sex),
    ]
    names = {"person": "subject_id", "date": "time", "code": "code", "value": "numeric_value", "visit": "visit_id"}
    (folder / "data").mkdir()
    pd.concat(parts)[[*names, "unit", "end"]].rename(columns=names).to_parquet(folder / "data" / "0.parquet")
    return folder


def _tables(rows, layouts):
    """Each layout is a kind of row, or None for people, and each header's column."""
    people = rows.drop_duplicates("person")
    parts = {None: people, "death": people.dropna(subset="death")} | {
        kind: rows[rows.kind == kind] for kind in ("visit", "condition", "measurement")
    }
    return {
        name: pd.DataFrame({header: parts[kind][column] for header, column in columns.items()})
        for name, (kind, columns) in layouts.items()
    }


def omop(rows, folder):
    named = {code: 1000 + number for number, code in enumerate(sorted(set(rows.code[rows.kind == "condition"])))}
    concepts = named | {code: test[0] for code, test in TESTS.items()}
    rows = rows.assign(concept=rows.code.map(concepts), setting=[SETTINGS[name][0] for name in rows.setting])
    of_visit = {"person_id": "person", "visit_occurrence_id": "visit"}
    layouts = {
        "person": (None, {"person_id": "person", "birth_datetime": "birth", "gender_source_value": "sex"}),
        "death": ("death", {"person_id": "person", "death_date": "death"}),
        "visit_occurrence": (
            "visit",
            of_visit | {"visit_concept_id": "setting", "visit_start_date": "date", "visit_end_date": "end"},
        ),
        "condition_occurrence": (
            "condition",
            of_visit | {"condition_concept_id": "concept", "condition_start_date": "date"},
        ),
        "measurement": (
            "measurement",
            of_visit
            | {
                "measurement_concept_id": "concept",
                "measurement_date": "date",
                "value_as_number": "value",
                "unit_source_value": "unit",
            },
        ),
    }
    concept = pd.DataFrame(
        [(number, "", *code.split("/")) for code, number in named.items()],
        columns=["concept_id", "concept_name", "vocabulary_id", "concept_code"],
    )
    return write_tables(folder, _tables(rows, layouts) | {"concept": concept})


def synthea(rows, folder):
    event = {"patient": "person", "encounter": "visit", "date": "date", "code": "code"}
    layouts = {
        "patients": (None, {"id": "person", "birthdate": "birth", "deathdate": "death", "gender": "sex"}),
        "encounters": (
            "visit",
            {"id": "visit", "patient": "person", "start": "date", "stop": "end", "encounterclass": "setting"},
        ),
        "conditions": ("condition", event),
        "observations": ("measurement", event | {"value": "value", "units": "unit"}),
    }
    return write_tables(folder, _tables(rows, layouts))


def fhir(rows, folder):
    items = [
        {"resourceType": "Patient", "id": str(row.person), "birthDate": f"{row.birth:%F}", "gender": row.sex}
        | ({} if pd.isna(row.death) else {"deceasedDateTime": f"{row.death:%F}"})
        for row in rows.drop_duplicates("person").itertuples()
    ]
    for row in rows.itertuples():
        item, date = {"subject": {"reference": f"Patient/{row.person}"}}, f"{row.date:%F}"
        if row.kind == "visit":
            item |= {"resourceType": "Encounter", "id": str(row.visit), "class": {"code": SETTINGS[row.setting][1]}}
            item["period"] = {"start": date, "end": f"{row.end:%F}"}
        elif row.kind == "condition":
            coding = dict(zip(("system", "code"), row.code.split("/"), strict=True))
            item |= {"resourceType": "Condition", "onsetDateTime": "2009-06-01", "recordedDate": date}
            item["code"] = {"coding": [coding]}
        else:
            item |= {"resourceType": "Observation", "effectiveDateTime": date}
            item["encounter"] = {"reference": f"Encounter/{row.visit}"}
            item["code"] = {"coding": [{"system": "http://loinc.org", "code": row.code}]}
            item["valueQuantity"] = {"value": row.value, "unit": None if pd.isna(row.unit) else row.unit}
        items.append(item)
    (folder / "all.ndjson").write_text("\n".join(map(json.dumps, items)))
    return folder


FORMATS = [long_table, wide_table, meds, omop, synthea, fhir]
