"""One spelling for units and for sex, race, ethnicity and visit types, whatever the source."""

import re
from functools import lru_cache
from typing import Any
from unicodedata import normalize

BLANK = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n", ".", "-", "--", "?"})
YES = frozenset({"yes", "y", "true", "present", "dead", "died", "deceased", "expired"})
NO = frozenset({"no", "n", "false", "absent", "negative", "never", "denied", "alive", "living"})
ANSWERED = "="  # between an observation's question and its answer

# UCUM code: other spellings, and OMOP concepts as OMOP/id.
UNITS = {
    "mm[Hg]": "mmHg|millimeter mercury column|millimeter of mercury|torr|OMOP/8876|OMOP/4118323",
    "kPa": "kilopascal",
    "mg/dL": "mg%|mg/100mL|milligram per deciliter|OMOP/8840|OMOP/9028|OMOP/4121396",
    "mmol/L": "millimole per liter|OMOP/8753",
    "umol/L": "micromole per liter|micromol/L|OMOP/8749",
    "nmol/L": "nanomole per liter|OMOP/8736",
    "g/L": "gram per liter|OMOP/8636",
    "g/dL": "gram per deciliter|OMOP/8713",
    "mg/L": "milligram per liter|OMOP/8751",
    "%": "percent|per cent|percentage|percentage unit|percent hemoglobin|percent hemoglobin A1c|percent total|pct|"
    "%Hb|% of total Hgb|OMOP/8554|OMOP/8737|OMOP/9225|OMOP/8632",
    "mmol/mol": "millimole per mole|OMOP/9579",
    "kg/m2": "kg/m^2|kg/m**2|kg.m-2|kg/sqm|kilogram per square meter|OMOP/9531",
    "cm": "centimeter|centimeters|centimetre|centimetres|OMOP/8582",
    "m": "meter|meters|metre|metres|OMOP/9546",
    "mm": "millimeter|OMOP/8588",
    "[in_i]": "[in_us]|in|inch|inches|OMOP/9327|OMOP/9330|OMOP/8533",
    "[ft_i]": "[ft_us]|ft|foot|feet|OMOP/9306",
    "kg": "kgs|kilogram|kilograms|OMOP/9529",
    "g": "gram|grams|OMOP/8504",
    "[lb_av]": "[lb_us]|[lbf_av]|lb|lbs|pound|pounds|OMOP/8739|OMOP/9346",
    "[oz_av]": "oz|ounce|ounces|OMOP/9373",
    "/min": "bpm|{beats}/min|beats/min|1/min|OMOP/8541",
    "U/L": "unit per liter|OMOP/8645",
    "meq/L": "milliequivalent per liter",
    "ng/mL": "nanogram per milliliter",
    "mL/min/{1.73_m2}": "mL/min/1.73m2|mL/min/1.73m^2|mL/min/{1.73m2}",
}


def _detailed(first: int, last: int) -> str:
    """A range of OMOP's detailed races, such as Chinese, which lie under the main ones."""
    return "|".join(str(38_003_000 + number) for number in range(first, last + 1))


CATEGORIES = {
    "sex": {
        "female": "f|woman|w|2|8532|45878463|248152002|SexAtBirth_Female",
        "male": "m|man|1|8507|45880669|248153007|SexAtBirth_Male",
    },
    "race": {
        "white": "caucasian|8527|2106-3|5|38003614",
        "black": "black or african american|black/african american|african american|8516|2054-5|3|"
        + _detailed(598, 609),
        "asian": "8515|2028-9|2|" + _detailed(574, 597),
        "native": "american indian or alaska native|american indian/alaska native|american indian|8657|1002-5|1|"
        + _detailed(572, 573),
        "pacific": "hawaiian|pacific islander|native hawaiian or other pacific islander|8557|2076-8|4|"
        + _detailed(610, 613),
        "mena": "middle eastern or north african|2118-8|" + _detailed(615, 616),
        "multiple": "mixed|multiracial|more than one population|two or more races|2000000008",
        "other": "other race|another single population|8522|2000000001|2131-1",
    },
    "ethnicity": {
        "hispanic": "hispanic or latino|hispanic/latino|latino|38003563|2135-2",
        "not_hispanic": "non-hispanic|not hispanic or latino|non-hispanic or latino|38003564|2186-5",
    },
    "visit": {
        "inpatient": "ip|imp|acute|nonac|erip|hospital_admission|icu|intensive care|admission|hospitalization|"
        "hospitalisation|inpatient visit|inpatient hospital|emergency room and inpatient visit|"
        "9201|262|8717|32037|581379",
        "outpatient": "op|amb|ambulatory|wellness|urgentcare|outpatient visit|9202|581477|8756|8782",
        "emergency": "er|ed|emer|ed_registration|emergency room|emergency department|emergency room visit|"
        "emergency room hospital|9203|8870|581381",
    },
}


def word(value: Any) -> str | None:
    """A cell as trimmed text, or None if it is empty. A whole number loses its `.0`."""
    if value is None or value != value:
        return None
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip() or None


def squeeze(text: str) -> str:
    """Only the letters and digits, so that `Total Cholesterol` meets `total_cholesterol`."""
    return re.sub(r"[\W_]+", "", normalize("NFKC", text).casefold())


def _unit_key(text: str) -> str:
    return re.sub(r"^ucum/+|\s+|(?<=\w)\.$", "", normalize("NFKC", text).lower()).replace("\u03bc", "u")


UNIT_SPELLINGS = {_unit_key(other): unit for unit, others in UNITS.items() for other in [unit, *others.split("|")]}
_NO_UNIT = BLANK | {"unk", "unknown", "nomatchingconcept", "omop/0", "0", "@"}  # @ is i2b2's
_CATEGORY_SPELLINGS = {
    kind: {squeeze(other): name for name, others in names.items() for other in [name, *others.split("|")]}
    for kind, names in CATEGORIES.items()
}


def known_unit(text: str) -> str | None:
    """A remark on a unit changes nothing: UCUM's {sitting}, or the (US) of `inch (US)`."""
    key = _unit_key(text)
    plain = re.sub(r"\{[^{}]*\}|\([^()]*\)$|calc(ulated)?$", "", key).replace("tre", "ter")
    return UNIT_SPELLINGS.get(key) or UNIT_SPELLINGS.get(re.sub(r"(gram|mole|meter)s", r"\1", plain))


@lru_cache(maxsize=4096)
def spell_unit(text: str | None) -> str | None:
    """The UCUM spelling of a known unit, any other unit as it is, or None for no unit."""
    if text is None or _unit_key(text) in _NO_UNIT:
        return None
    return known_unit(text) or known_unit(f"OMOP/{text.removesuffix('.0')}") or text.strip().removeprefix("UCUM/")


def spell_category(kind: str, *values: Any) -> str | None:
    """The code, such as `SEX//female`, for the first of `values` that is known. Any visit has a code."""
    for value in values:
        text = re.sub(r"\.0$", "", word(value) or "")
        if kind == "race" and len(text) == 1:  # each study numbers races in its own way
            continue
        names = {_CATEGORY_SPELLINGS[kind].get(squeeze(answer)) for answer in text.split(";")} - {None}
        if len(names) == 1 or (names and kind == "race"):
            return f"{kind.upper()}//{names.pop() if len(names) == 1 else 'multiple'}"
    return "VISIT//other" if kind == "visit" else None


def spell_omop_race(code: str) -> str | None:
    """The code for one of OMOP's Race vocabulary, such as `5` or `2.03`, whose first digit is the main group."""
    return f"RACE//{name}" if (name := _CATEGORY_SPELLINGS["race"].get(code.partition(".")[0])) else None


_BLOOD_PRESSURE = re.compile(
    r"(loinc)?(853549|552844|350942|186841)|omop(36203185|40758413)|(snomed)?75367002"
    r"|(source)?(bp|bloodpressure)(sitting|standing|lying|supine)?(\d+mins?)?(mmhg)?"
)


def is_blood_pressure(code: str | None) -> bool:
    """Whether the code names both pressures at once, so that its value may be text such as 111/65."""
    return bool(code and _BLOOD_PRESSURE.fullmatch(squeeze(code)))


_DEATH = re.compile(
    r"(?i)(meds_|source/)?(death|died|deceased)|(snomed\W+)?(419620001|419099009)|omop/(4306655|434489)"
)


def is_death(code: str | None) -> bool:
    return bool(code and _DEATH.fullmatch(code))


# By name, by LOINC or SNOMED code, and as All of Us asks.
_DEMOGRAPHIC_QUESTION = re.compile(
    r"(?i)(?<![a-z])(race|ethnic(ity)?|hispanic|gender|sex)(?![a-z])"
    r"|\b(32624-9|46098-0|56050-8|56051-6|69490-1|72826-1|76689-9|76691-5|103579009|397731000|364699009)$"
    r"|^OMOP/(1586140|1585845|1585838|4013886|3046853)$|(white|black|asian|aian|mena|nhpi|hispanic)specific"
)


def asks_demographics(*names: str | None) -> bool:
    """Whether any of an observation's codes and descriptions asks for sex, gender, race or ethnicity."""
    return any(name and _DEMOGRAPHIC_QUESTION.search(name) for name in names)


_KINDS = {
    "procedure": r"procedure|cpt|hcpcs|icd-?(10-?pcs|9-?proc)",
    "drug": r"rxnorm|ndc|atc|cvx|drug|medication|prescription|infusion_start|med\b|rx\b",
    "condition": r"icd-?(9|10|11)?(cm|gm)?\b|snomed|condition|diagnos|dx\b|problem",
    "measurement": r"measurement|loinc|lab\b|labs\b|laboratory|vital",
    "visit": r"visit(s|_occurrence|_detail)?\b|encounters?\b|hospital_admission|ed_registration",
    "observation": r"observation|survey|social.?history",
    "other": r"device|note|other",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()), re.IGNORECASE)


def kind_named(text: str | None) -> str | None:
    """The kind of event that a domain, table or vocabulary name stands for."""
    match = _KIND.match(text or "")
    return match.lastgroup if match else None
