"""Plain tables: long, with a row for each event, or wide, with a row for each visit."""

from pathlib import Path

import numpy as np
import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import Columns, Notation, numbers, visit_ids
from ehrbert.events.people import who_and_when
from ehrbert.events.rows import Rows, Term, join, readings, rows
from ehrbert.events.spelling import known_unit, spell_unit, squeeze, word
from ehrbert.events.tables import long_rows
from ehrbert.events.targets import Targets
from ehrbert.readers.extract import Extract, naming_file
from ehrbert.readers.files import HEADER_LINES, Table, renamed
from ehrbert.readers.folders import listed, open_table
from ehrbert.readers.followup import survival_times
from ehrbert.readers.headers import Measure, find_roles, is_header
from ehrbert.readers.options import Options
from ehrbert.readers.time_columns import ages_from_days, check_unread_dates, holds_numbers, settle_time

# Numbers under these headers are no events: the first is a cohort study's outcome, and the second has no fixed coding.
NOT_A_FLAG = ("death", "vitalstatus")


def open_file(path: Path, options: Options) -> Table:
    return open_table(path, lambda names: is_header(names, options.columns), encoding=options.encoding)


def from_table(table: Table, label: str, options: Options) -> Extract:
    """`label` is the table's name in the audit."""
    if not table.columns:
        raise EHRBertError(f"{table.name}: is empty")
    notation = options.habits()
    roles = find_roles(table, options, Targets(options.catalogue().to_dict()))
    with naming_file(table.name):
        named = {role.strip().lower() for role in options.columns}
        deaths = roles.fields.get("death_date", "")
        if squeeze(deaths) in NOT_A_FLAG and "death_date" not in named and holds_numbers(table, deaths):
            del roles.fields["death_date"]
            if squeeze(deaths) == "death":
                roles.fields.setdefault("death_status", deaths)
        baselines = settle_time(table, roles.fields, named, notation)
        _settle_survival(table, roles.fields, named)
        unread = [name for name in table.columns if name and name not in roles.headers()]
        if unread and not {"date", "days"} & (roles.fields.keys() | named):
            check_unread_dates(table, roles.fields, unread, notation)
    extract = Extract("wide table" if roles.measures else "long table", dated="date" in roles.fields, tables=[label])
    extract.tables += [f"{label}: {measure.header}" for measure in roles.measures]
    if unread:
        extract.notes.append(f"Columns not read: {listed(unread)}. To read one, name it with --column.")

    may_give_units = bool(roles.measures)
    extract.followup = followup = list[pd.DataFrame]()

    def convert(batch: Columns) -> Rows:
        nonlocal may_give_units
        if may_give_units and (number := _find_row_of_units(batch, roles.measures)) is not None:
            roles.measures = [one._replace(unit=one.unit or _unit_cell(batch, one, number)) for one in roles.measures]
            others = np.delete(np.arange(len(batch[roles.fields["person_id"]])), number)
            batch = Columns({name: column.take(others) for name, column in batch.items()})
            extract.skipped[label, "row of units"] += 1
        may_give_units = False
        columns = renamed(batch, roles.fields)
        if "days" in columns:
            columns["age"] = ages_from_days(columns, baselines, notation)
        if "death_days" in columns:
            followup.append(survival_times(columns, baselines, notation))
        if roles.measures:
            return _wide_rows(columns, batch, roles.measures, label, notation)
        return long_rows(columns, label, notation)

    extract.batches = extract.scan(label, table, roles.headers(), convert)
    return extract


def _settle_survival(table: Table, fields: dict[str, str], named: set[str]) -> None:
    """A status and its days are read together, and only where the rows are timed in days from the same baseline."""
    pair = {"death_status", "death_days"}
    if pair | {"days"} <= fields.keys():
        return
    if pair & named & fields.keys():
        raise EHRBertError(f"{table.name}: the columns death_status and death_days need each other, and a column days")
    for role in pair:
        fields.pop(role, None)


def _find_row_of_units(batch: Columns, measures: list[Measure]) -> int | None:
    """The first filled row, if it is a second header that gives units."""
    for number in range(min(len(batch[measures[0].header]), HEADER_LINES)):
        if cells := [cell for measure in measures if (cell := _unit_cell(batch, measure, number))]:
            return number if any(map(known_unit, cells)) and not any(cell[0].isdigit() for cell in cells) else None
    return None


def _unit_cell(batch: Columns, measure: Measure, number: int) -> str | None:
    cell = word(batch[measure.header][number].as_py()) or ""
    return spell_unit(cell[1:-1] if cell[:1] + cell[-1:] in ("()", "[]") and not known_unit(cell) else cell)


def _wide_rows(columns: Columns, batch: Columns, measures: list[Measure], label: str, notation: Notation) -> Rows:
    """The audit counts the rows under the table's name, and each column's filled cells under a name of their own."""
    subject, time, facts = who_and_when(columns, notation)
    visit = visit_ids(columns["visit_id"])
    parts = [facts, rows(subject, time, lambda: Term(label, "row"))]
    for measure in measures:
        values = numbers(batch[measure.header], measure.header, notation)

        def term(unit: object, is_yes_or_no: bool, measure: Measure = measure) -> Term:
            unit = spell_unit(word(unit)) or measure.unit
            kind = "condition" if is_yes_or_no and not unit else "measurement"
            return Term(f"{label}: {measure.header}", kind, measure.code, unit)

        found = readings(subject, time, term, [batch[measure.unit_header or ""], values.is_yes_or_no], values, visit)
        has_text = found.marked(lambda term: bool(term.problem or term.answer) or term.kind == "condition")
        filled = ~np.isnan(found.records["value"]) | has_text
        parts.append(found._replace(records=found.records[filled]))
    return join(parts, facts.people)
