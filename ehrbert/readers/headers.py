"""Work out what each column of a plain table holds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ehrbert.errors import EHRBertError
from ehrbert.events.spelling import is_blood_pressure, known_unit, squeeze
from ehrbert.events.targets import Targets
from ehrbert.readers.files import Table, header_key
from ehrbert.readers.folders import listed
from ehrbert.readers.options import Options

# For each role, the headers that stand for it, best first, without case, spaces or punctuation.
SYNONYMS = {
    "person_id": "personid patientid subjectid participantid patid ptid patient person subject participant "
    "usubjid subjid randid studyid patientnum pid mrn eid id",
    "date": "date eventdate visitdate measurementdate examdate encounterdate observationdate resultdate labdate "
    "testdate datetime timestamp charttime chartdate measurementdatetime startdate",
    "time": "time",  # a date or a number of days: the values decide
    "birth_date": "birthdate dateofbirth dob birthday birthdatetime",
    "birth_year": "birthyear yearofbirth yob",
    "death_date": "deathdate dateofdeath deathdatetime dod died deceased dead isdeceased isdead vitalstatus death",
    "death_age": "deathage ageatdeath",
    "death_status": "deathstatus",  # 1 or 0, with the next
    "death_days": "deathdays daystodeath timedth",
    "age": "age ageyears ageinyears ageatvisit visitage ageatevent ageatexam",
    "baseline_age": "baselineage ageatbaseline agebaseline indexage ageatindex ageatentry ageatenrollment age0",
    "days": "days day daysfrombaseline dayssincebaseline studyday timedays dayssinceindex",
    "sex": "sex sexatbirth gender",
    "race": "race",
    "ethnicity": "ethnicity ethnicgroup",
    "visit_id": "visitid encounterid visitoccurrenceid",
    "visit_type": "visittype encountertype encounterclass patientclass visitconceptid",
    "visit_end": "visitend visitenddate dischargedate",
    "code": "code eventcode loinc loinccode testcode labcode conceptcode standardconceptcode conceptcd conceptid "
    "measurementconceptid test testname labname lab measurement measure variable analyte parameter item",
    "value": "value numericvalue valueasnumber valuenum nvalnum resultvalue result labvalue val",
    "unit": "unit units uom valueuom resultunit resultunits unitscd unitconceptname unitconceptid unitsourcevalue",
    "kind": "kind domain domainid eventtype",
    "vocabulary": "vocabulary vocabularyid codesystem",
}
LONG_ONLY = ("code", "value", "unit", "kind", "vocabulary", "visit_end")


class Measure(NamedTuple):
    """A column of values in a wide table."""

    header: str
    code: str
    unit: str | None
    unit_header: str | None


@dataclass
class Roles:
    fields: dict[str, str]  # role: header
    measures: list[Measure]  # empty for a long table

    def headers(self) -> list[str]:
        measured = [name for measure in self.measures for name in (measure.header, measure.unit_header) if name]
        return list(dict.fromkeys([*self.fields.values(), *measured]))


def is_header(names: list[str], given: Mapping[str, str]) -> bool:
    """A title may mention patients too, so a header needs two columns that are known."""
    known = {name for names in SYNONYMS.values() for name in names.split()} | {
        squeeze(str(name)) for name in given.values()
    }
    return len({squeeze(name) for name in names} & (known - {""})) >= 2


def find_roles(table: Table, options: Options, targets: Targets) -> Roles:
    given = {role.strip(): header_key(header) for role, header in options.columns.items()}
    for role, header in given.items():
        if header and header not in table.columns:
            raise EHRBertError(
                f"{table.name}: has no column {header}, named by --column {role}={header}. "
                + _its_columns(table, given)
            )
    fields = {role.lower(): header for role, header in given.items() if role.lower() in SYNONYMS}
    free = [name for name in table.columns if name not in given.values()]
    by_key = {squeeze(name): name for name in reversed(free)}
    for role, names in SYNONYMS.items():
        fields.setdefault(role, next((by_key[name] for name in names.split() if name in by_key), ""))
    fields = {role: header for role, header in fields.items() if header}

    def lacks(role: str) -> EHRBertError:
        return EHRBertError(
            f"{table.name}: has no column {role}; name it with --column {role}=HEADER. {_its_columns(table, given)}"
        )

    if "person_id" not in fields:
        raise lacks("person_id")
    named = {role: header for role, header in given.items() if role.lower() not in SYNONYMS}
    if options.format == "long" or (options.format != "wide" and {"code", "value"} <= fields.keys()):
        if missing := [role for role in ("code", "value") if role not in fields]:
            raise lacks(missing[0])
        if named:
            raise EHRBertError(f"--column {next(iter(named))}: a long table's columns are {', '.join(SYNONYMS)}")
        return Roles(fields, [])

    measures = _measures(table, named, [name for name in free if name not in fields.values()], targets)
    if not measures and ("code" in fields or "value" in fields):
        raise lacks("value" if "code" in fields else "code")
    if not measures:
        raise EHRBertError(
            f"{table.name}: has neither the columns code and value, nor one named like a target; name them with "
            f"--column, as in --column sbp=HEADER. {_its_columns(table, given)}"
        )
    if squeeze(fields.get("date", "")) == "startdate" and "date" not in given:  # beside visits, it dates the enrolment
        del fields["date"]
    return Roles({role: header for role, header in fields.items() if role not in LONG_ONLY}, measures)


def _its_columns(table: Table, given: Mapping[str, str]) -> str:
    """Without a header, the first row is someone's record, which no message may show."""
    if is_header(table.columns, given):
        return f"Its columns are {listed(table.columns)}"
    return "Is its header row missing?"


def _measures(table: Table, named: dict[str, str], free: list[str], targets: Targets) -> list[Measure]:
    """Only columns that are named or recognised: the others often hold what happened later."""
    taken = {match.target for match in map(targets.match, named) if match}
    codes = {header: code for code, header in named.items() if header}
    for header in free:
        match = targets.match(header)
        if (match and match.target not in taken) or is_blood_pressure(header):
            codes[header] = header
    by_key = {squeeze(name): name for name in table.columns}
    measures = []
    for header, code in codes.items():
        bracketed = re.search(r"[(\[](.+)[)\]]$", header)
        own = targets.match(header)
        unit = (own and own.unit) or (bracketed and known_unit(bracketed[1])) or None
        unit_header = by_key.get(f"{squeeze(header)}unit") or by_key.get(f"{squeeze(header)}units")
        measures.append(Measure(header, code, unit, unit_header))
    return measures
