"""Clean events with all that is known about them, and the MEDS folder that holds them."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ehrbert.clinical.catalogue import Catalogue
from ehrbert.errors import EHRBertError
from ehrbert.events.schema import CODES, FOLLOWUP, HIERARCHY, SCHEMA, no_followup
from ehrbert.ownership import Checksums, checksum, make_private
from ehrbert.spreadsheet import write_csv
from ehrbert.version import VERSION

FORMAT_VERSION = 2
MANIFEST = "metadata/ehrbert.json"
_PEOPLE = pa.schema({"subject_id": pa.int64(), "person_id": pa.string(), "split": pa.string()})


@dataclass(eq=False, repr=False)
class Prepared:
    """A source after cleaning. `ehrbert.events.schema` describes the events, and docs/data.md the two audits."""

    name: str  # safe to print
    format: str
    catalogue: Catalogue
    dated: bool  # False where times were made from ages
    people: pd.DataFrame  # subject_id, person_id, split
    codes: pd.DataFrame  # code, description, concept_id, parent_codes
    audit: pd.DataFrame  # table, outcome, rows
    target_audit: pd.DataFrame  # target, code, description, unit, outcome, rows
    notes: list[str]
    parts: Sequence[Path | pa.Table]
    load_hierarchy: Callable[[], pd.DataFrame]
    followup: pd.DataFrame = field(default_factory=no_followup)

    def __repr__(self) -> str:
        return self.summary()

    def shards(self, *, columns: list[str] | None = None, coded: bool = False) -> Iterator[pa.Table]:
        """Events of whole people, sorted by subject and time."""
        return (self.shard(number, columns=columns, coded=coded) for number in range(len(self.parts)))

    def shard(self, number: int, *, columns: list[str] | None = None, coded: bool = False) -> pa.Table:
        """With `coded`, text may stay in the dictionaries that it is stored in, which is quicker."""
        part = self.parts[number]
        if isinstance(part, pa.Table):
            return part.select(columns or SCHEMA.names)
        table = _read_parquet(part, columns, ["code", "unit", "kind"] if coded else None)
        if not columns and "end" not in table.column_names:  # format 1
            table = table.append_column("end", pa.nulls(len(table), SCHEMA.field("end").type))
        return table if coded or columns else table.cast(SCHEMA)

    def events(self) -> pd.DataFrame:
        """All the events at once, for data that fits in memory."""
        table = pa.concat_tables([SCHEMA.empty_table(), *self.shards()])
        return table.to_pandas().assign(visit_id=pd.Int64Dtype().__from_arrow__(table["visit_id"]))

    @cached_property
    def hierarchy(self) -> pd.DataFrame:
        """Edges (code, concept_id, parent, kind) from a condition to its parents and from a drug to its ingredients."""
        return self.load_hierarchy()

    def summary(self) -> str:
        people = "1 person" if len(self.people) == 1 else f"{len(self.people):,} people"
        lines = [f"{self.name} ({self.format}): {people}"]
        for table, outcomes in self.audit.groupby("table", sort=False):
            is_kept = outcomes.outcome.str.startswith("kept")
            kept = outcomes.rows[is_kept].sum()
            lost = [f"{row.rows:,} {row.outcome}" for row in outcomes[~is_kept].itertuples()]
            reasons = f"; dropped {', '.join(lost).replace('dropped: ', '')}" if lost else ""
            lines.append(f"  {table}: kept {kept:,} of {outcomes.rows.sum():,} rows{reasons}")
        lines.append("Readings:")
        absent = []
        for target in self.catalogue.targets:
            own = self.target_audit[self.target_audit.target == target["name"]]
            counts = {
                label: own.rows[own.outcome.str.contains(words)].sum()
                for label, words in [
                    ("converted", "kept: converted"),
                    ("derived", "kept: derived"),
                    ("bounds read as their limit", "^kept.*bound"),
                    ("codes for a missing value", "dropped: code for"),
                    ("without a clear unit", "dropped: no unit"),
                    ("out of range", "dropped: outside"),
                    ("in a unit that cannot be converted", "dropped: unit"),
                ]
            }
            kept = own.rows[own.outcome.str.startswith("kept")].sum()
            details = ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)
            if kept or details:
                lines.append(f"  {target['name']}: {kept:,} in {target['unit']}" + (f" ({details})" if details else ""))
            else:
                absent.append(target["name"])
        if absent:
            lines.append(f"  none of {', '.join(absent)}")
        similar = self.target_audit[self.target_audit.outcome.str.startswith("not mapped")]
        similar = similar[similar.target.isin([target["name"] for target in self.catalogue.targets])]
        similar = similar.groupby(["target", "code"], as_index=False).agg({"description": "first", "rows": "sum"})
        for row in similar.nlargest(3, "rows").itertuples():
            name = f"{row.code} {row.description}".strip()
            lines.append(f"Not read as {row.target}, though its name is like it: {name} ({row.rows:,} rows)")
        # Names from the data must not steer the terminal.
        return "\n".join("".join(filter(str.isprintable, line)) for line in lines + self.notes)

    def save(self, folder: Path, *, workdir: Path | None = None) -> None:
        """Write a MEDS data set into an empty folder. Shards that lie in `workdir` are moved rather than copied."""
        (folder / "data").mkdir()
        (folder / "metadata").mkdir()
        for number, part in enumerate(self.parts or [SCHEMA.empty_table()]):
            path = folder / "data" / f"{number:04d}.parquet"
            if isinstance(part, pa.Table):
                write_shard(part, path)
            elif workdir and part.is_relative_to(workdir):
                part.rename(path)
            else:
                shutil.copyfile(part, path)
        people = pa.Table.from_pandas(self.people, _PEOPLE, preserve_index=False)
        tables = {
            "people": people,
            "subject_splits": people.select(["subject_id", "split"]).replace_schema_metadata(),
            "codes": pa.Table.from_pandas(self.codes, CODES, preserve_index=False),
            "hierarchy": pa.Table.from_pandas(self.hierarchy, HIERARCHY, preserve_index=False),
            "followup": pa.Table.from_pandas(self.followup, FOLLOWUP, preserve_index=False),
            "audit": pa.Table.from_pandas(self.audit, preserve_index=False),
            "target_audit": pa.Table.from_pandas(self.target_audit, preserve_index=False),
        }
        for name, table in tables.items():
            pq.write_table(table, folder / "metadata" / f"{name}.parquet")
        dataset = {
            "dataset_name": Path(self.name).name,
            "etl_name": "ehrbert",
            "etl_version": VERSION,
            "meds_version": "0.4.1",  # of the schema that is written
            "code_modifier_columns": ["unit"],
            "raw_source_id_columns": ["visit_id"],
            "other_extension_columns": ["kind", "end"],
        }
        (folder / "metadata" / "dataset.json").write_text(json.dumps(dataset, indent=2), encoding="utf-8")
        write_csv(self.audit, folder / "audit.csv")
        write_csv(self.target_audit, folder / "target_audit.csv")
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.glob("*/*.parquet"))}
        manifest = {
            "format_version": FORMAT_VERSION,
            "source_format": self.format,
            "dated": self.dated,
            "notes": self.notes,
            "files": {name: path.stat().st_size for name, path in files.items()},
            "checksums": {name: checksum(path) for name, path in files.items()},
            "catalogue": self.catalogue.to_dict(),
        }
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        make_private(folder)

    @classmethod
    def open(cls, folder: Path, *, verify: bool = True) -> "Prepared":
        """Open a folder that `prepare` wrote. With `verify`, every file is read to check its checksum."""
        try:
            manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise EHRBertError(
                    f"{folder}: was prepared in format {manifest['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade ehrbert"
                )
            checksums = manifest.get("checksums", {})  # version 0.1 wrote none
            for name in sorted({*manifest["files"], *checksums}):
                path, size = folder / name, manifest["files"][name]
                if not path.is_file() or path.stat().st_size != size:
                    raise _damaged(path)
                if verify and name in checksums and checksum(path) != checksums[name]:
                    raise _damaged(path)
            has_followup = "metadata/followup.parquet" in manifest["files"]  # format 1 has none
            return cls(
                name=str(folder),
                format=manifest["source_format"],
                catalogue=Catalogue.from_dict(manifest["catalogue"], name=str(folder / MANIFEST)),
                dated=manifest["dated"],
                people=_read_metadata(folder, "people"),
                codes=_read_metadata(folder, "codes").astype({"concept_id": "Int64"}),
                audit=_read_metadata(folder, "audit"),
                target_audit=_read_metadata(folder, "target_audit"),
                notes=manifest["notes"],
                parts=[folder / name for name in manifest["files"] if name.startswith("data/")],
                load_hierarchy=lambda: _read_metadata(folder, "hierarchy"),
                followup=_read_metadata(folder, "followup") if has_followup else no_followup(),
            )
        except EHRBertError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise _damaged(folder / MANIFEST) from None


def is_prepared(folder: Path) -> bool:
    """Whether `prepare` wrote this folder, even if parts of it have been lost since."""
    return any((folder / name).is_file() for name in (MANIFEST, "target_audit.csv", "metadata/target_audit.parquet"))


def list_files(folder: Path) -> Checksums | None:
    """What `prepare` wrote in this folder; None if it has no manifest that can be read."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        names = (*manifest["files"], MANIFEST, "metadata/dataset.json", "audit.csv", "target_audit.csv")
        return {name: manifest.get("checksums", {}).get(name) for name in names}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write_shard(events: pa.Table, path: Path) -> Path:
    # Without Arrow's own schema, dictionaries are read back as plain text, which MEDS asks for.
    pq.write_table(
        events,
        path,
        store_schema=False,
        use_dictionary=["code", "unit", "kind"],
        write_statistics=["subject_id"],
    )
    return path


def _damaged(path: Path) -> EHRBertError:
    return EHRBertError(f"{path}: is missing or damaged; prepare the source again")


def _read_parquet(path: Path, columns: list[str] | None = None, coded: list[str] | None = None) -> pa.Table:
    try:
        return pq.ParquetFile(path, read_dictionary=coded, page_checksum_verification=True).read(columns)
    except MemoryError:
        raise
    except (OSError, pa.ArrowException):
        raise _damaged(path) from None


def _read_metadata(folder: Path, name: str) -> pd.DataFrame:
    return _read_parquet(folder / "metadata" / f"{name}.parquet").to_pandas()
