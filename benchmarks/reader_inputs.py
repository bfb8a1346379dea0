"""The same simulated people in every format that `ehrbert` reads."""

import json
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from ehrbert.readers import read

SYSTEMS = {
    "LOINC": "http://loinc.org",
    "SNOMED": "http://snomed.info/sct",
    "RxNorm": "http://www.nlm.nih.gov/research/umls/rxnorm",
}


def _write_csv(frame: pd.DataFrame, path: Path) -> None:
    with pa.output_stream(str(path)) as stream:
        pa.csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), stream)


def _uuids(ids: pd.Series) -> pd.Series:
    return "6f1c2a9e-41b7-4c55-9d03-" + ids.astype("string").str.zfill(12)


class Writer:
    """Each public method writes an OMOP export to `path` in one format."""

    def __init__(self, export: Path) -> None:
        self._export = export

    @cached_property
    def _tables(self) -> dict[str, pa.Table]:
        return {path.stem: pa.csv.read_csv(path) for path in self._export.glob("*.csv")}

    @cached_property
    def _events(self) -> pd.DataFrame:
        return read(self._export).events()

    @cached_property
    def _long(self) -> pd.DataFrame:
        events = self._events.assign(date=self._events.time.astype("date32[pyarrow]"))
        facts = {kind: events[events.kind == kind].set_index("subject_id") for kind in ("birth", "sex")}
        events = events[events.kind.isin(["visit", "condition", "drug", "measurement"])]
        events = events.assign(
            birth_date=facts["birth"].date.reindex(events.subject_id).array,
            sex=facts["sex"].code.str.removeprefix("SEX//").reindex(events.subject_id).array,
        )
        return events.drop(columns="time").rename(columns={"subject_id": "person_id", "numeric_value": "value"})

    def omop_csv(self, path: Path) -> None:
        shutil.copytree(self._export, path, ignore=shutil.ignore_patterns("truth"))

    def omop_gzip(self, path: Path) -> None:
        path.mkdir()
        for table in self._export.glob("*.csv"):
            with pa.output_stream(str(path / f"{table.name}.gz")) as stream:
                stream.write(table.read_bytes())

    def omop_parquet(self, path: Path) -> None:
        path.mkdir()
        for name, table in self._tables.items():
            pa.parquet.write_table(table, path / f"{name}.parquet")

    def omop_duckdb(self, path: Path) -> None:
        with duckdb.connect(path) as connection:
            for name, table in self._tables.items():
                connection.from_arrow(table).create(name)

    def omop_sqlite(self, path: Path) -> None:
        with closing(sqlite3.connect(path)) as connection:
            for table in self._export.glob("*.csv"):
                pd.read_csv(table).to_sql(table.stem, connection, index=False)

    def meds(self, path: Path) -> None:
        (path / "data").mkdir(parents=True)
        self._events.drop(columns="kind").to_parquet(path / "data" / "0.parquet")

    def long_csv(self, path: Path) -> None:
        _write_csv(self._long, path)

    def long_parquet(self, path: Path) -> None:
        self._long.to_parquet(path, index=False)

    def long_xlsx(self, path: Path) -> None:
        self._long.to_excel(path, index=False)

    def wide_csv(self, path: Path) -> None:
        names = {"LOINC/8480-6": "SBP", "LOINC/8462-4": "DBP", "LOINC/39156-5": "BMI", "LOINC/2085-9": "HDL (mg/dL)"}
        readings = self._long[self._long.code.isin(names)]
        wide = readings.groupby(["person_id", "date", "birth_date", "sex", "code"]).value.first().unstack()
        _write_csv(wide.rename(columns=names).reset_index(), path)

    def synthea(self, path: Path) -> None:
        path.mkdir()
        rows = self._long.rename(columns={"date": "start", "unit": "units", "birth_date": "birthdate", "sex": "gender"})
        coding = rows.code.str.replace(r"/.*", "", regex=True), rows.code.str.replace(r".*/", "", regex=True)
        rows = rows.assign(patient=_uuids(rows.person_id), encounter=_uuids(rows.visit_id))
        rows = rows.assign(system=coding[0], code=coding[1], start=rows.start.astype("string") + "T09:30:00Z")
        people = rows.drop_duplicates("patient").rename(columns={"patient": "id"})
        _write_csv(people[["id", "birthdate", "gender"]], path / "patients.csv")
        visits = rows[rows.kind == "visit"].rename(columns={"encounter": "id", "code": "encounterclass"})
        _write_csv(visits[["id", "start", "patient", "encounterclass"]], path / "encounters.csv")
        for kind, name in {"condition": "conditions", "drug": "medications", "measurement": "observations"}.items():
            columns = ["start", "patient", "encounter", "system", "code", *["value", "units"] * (kind == "measurement")]
            _write_csv(rows.loc[rows.kind == kind, columns], path / f"{name}.csv")

    def fhir_ndjson(self, path: Path) -> None:
        path.mkdir()
        with (path / "all.ndjson").open("w") as file:
            for _, rows in self._long.groupby("person_id"):
                file.writelines(json.dumps(resource) + "\n" for resource in _resources(rows))

    def fhir_bundles(self, path: Path) -> None:
        path.mkdir()
        for person, rows in self._long.groupby("person_id"):
            entries = [{"fullUrl": f"urn:uuid:{item['id']}", "resource": item} for item in _resources(rows)]
            (path / f"{person}.json").write_text(json.dumps({"resourceType": "Bundle", "entry": entries}))


def _resources(rows: pd.DataFrame) -> Iterator[dict]:
    first = rows.iloc[0]
    yield {
        "resourceType": "Patient",
        "id": f"p{first.person_id}",
        "birthDate": str(first.birth_date),
        "gender": first.sex,
    }
    for row in rows.itertuples():
        system, _, code = row.code.partition("/")
        concept, time = (
            {"coding": [{"system": SYSTEMS.get(system, system), "code": code}]},
            f"{row.date}T09:30:00+01:00",
        )
        own = {"id": f"r{row.Index}", "subject": {"reference": f"Patient/p{row.person_id}"}}
        if row.kind == "visit":
            yield own | {"resourceType": "Encounter", "id": f"v{row.visit_id}", "period": {"start": time}}
            continue
        own["encounter"] = {"reference": f"Encounter/v{row.visit_id}"}
        if row.kind == "condition":
            yield own | {"resourceType": "Condition", "code": concept, "onsetDateTime": time}
        elif row.kind == "drug":
            yield own | {"resourceType": "MedicationRequest", "medicationCodeableConcept": concept, "authoredOn": time}
        else:
            value = {"value": round(row.value, 2), "code": row.unit if pd.notna(row.unit) else None}
            yield own | {
                "resourceType": "Observation",
                "code": concept,
                "effectiveDateTime": time,
                "valueQuantity": value,
            }
