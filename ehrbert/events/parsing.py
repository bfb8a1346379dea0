"""Columns of ids, numbers and dates, as people write them.

A clean column takes one Arrow cast. Only the distinct odd spellings in a column are looked at one by one.
"""

import calendar
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.errors import InputError
from ehrbert.events.spelling import BLANK, NO, YES, known_unit, word
from ehrbert.timeline.windows import YEAR

NULL = np.iinfo(np.int64).min  # also NumPy's NaT
SECONDS_A_DAY = 86_400
SECONDS_A_YEAR = YEAR * SECONDS_A_DAY
FIRST_TIME, LAST_TIME = (np.datetime64(day, "s").astype(np.int64) for day in ("1800-01-02", "2262-01-01"))


class Columns(dict[str, pa.Array]):
    """A batch of rows by column. A column that the table lacks reads as empty."""

    def __missing__(self, name: str) -> pa.Array:
        return pa.nulls(len(next(iter(self.values()))), pa.string())


@dataclass
class Notation:
    """How a source writes dates and decimals: stated by the user, or learnt from values that leave no doubt."""

    date_order: str | None = None
    decimal: str | None = None
    assumed_point: str | None = None  # a column whose 1.234 was taken for a decimal before the mark was known


def arrow_column(series: pd.Series) -> pa.Array:
    try:
        return plain(pa.array(series, from_pandas=True), series.name)
    except (pa.ArrowException, OverflowError):  # numbers and text in one column
        return pa.array(series.map(word, na_action="ignore").astype(object), pa.string(), from_pandas=True)


def plain(column: pa.Array | pa.ChunkedArray, name: object) -> pa.Array:
    """One array without chunks or a dictionary."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in (pa.null(), pa.string_view(), pa.binary(), pa.large_binary()):
        try:
            return column.cast(pa.string())
        except pa.ArrowInvalid:
            raise InputError(f"column {name}: is not UTF-8 text") from None
    if pa.types.is_duration(column.type) or (pa.types.is_nested(column.type) and name != "parent_codes"):
        raise InputError(f"column {name}: must hold text, numbers or dates")
    return column


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string())


def cast_all(column: pa.Array, to: pa.DataType, *, safe: bool = True) -> pa.Array | None:
    """The column in another type, or None if any value does not fit."""
    try:
        if len(column) > 1000:  # Arrow words an error for each value that fails, so find out on a sample
            column.take(np.arange(0, len(column), len(column) // 100)).cast(to, safe=safe)
        return column.cast(to, safe=safe)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _integers(column: pa.Array) -> np.ndarray:
    return column.cast(pa.int64()).fill_null(NULL).to_numpy()


def as_text(column: pa.Array) -> pa.Array:
    """Trimmed text, with null for an empty cell and 6 for the number 6.0."""
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        column = cast_all(column, pa.int64()) or column
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), None, text)


def as_plain_integers(text: pa.Array) -> pa.Array | None:
    """The column as integers, unless that would change how any is written, as with 007 or 0x7."""
    if (whole := cast_all(text, pa.int64())) is None:
        return None
    # In ASCII, + and - come before 0, so one comparison clears most columns.
    doubtful = text.filter(pc.less(text, "1"))
    return None if any(pc.any(pc.starts_with(doubtful, lead)).as_py() for lead in ("0", "-0", "+")) else whole


def identify(column: pa.Array) -> np.ndarray:
    """An int64 for each id: a plain integer is itself, other text is hashed, and an empty cell is NULL."""
    if column.null_count == len(column):
        return np.full(len(column), NULL)
    if pa.types.is_signed_integer(column.type):
        return _integers(column)
    if is_text(column) and (plain_ids := as_plain_integers(column)):
        return _integers(plain_ids)
    encoded = (column if is_text(column) else as_text(column)).dictionary_encode()
    text = as_text(encoded.dictionary)
    size = pc.utf8_ltrim(text, "-")
    fits = pc.or_(pc.less(pc.binary_length(size), 19), pc.less_equal(size, str(2**63 - 1)))
    whole = pc.and_(pc.match_substring_regex(text, r"^(0|-?[1-9][0-9]{0,18})$"), fits)
    ids = np.append(_integers(pc.if_else(whole, text, None)), NULL)
    other = np.flatnonzero(~whole.fill_null(True).to_numpy(zero_copy_only=False))
    ids[other] = pd.util.hash_array(text.take(other).to_numpy(zero_copy_only=False), categorize=False) >> 1
    return ids[encoded.indices.fill_null(-1).to_numpy()]


def visit_ids(column: pa.Array) -> np.ndarray:
    """As `identify`, but NA or NULL is no visit, rather than one that joins a person's whole record."""
    if not is_text(column) or column.null_count == len(column):
        return identify(column)
    encoded = column.dictionary_encode(null_encoding="encode")
    blank = pc.is_in(pc.utf8_lower(as_text(encoded.dictionary)), pa.array(BLANK))
    return identify(pc.if_else(blank, None, encoded.dictionary))[encoded.indices.to_numpy()]


class Numbers(NamedTuple):
    """`remark` is null for a plain number or an empty cell, else "yes", "no", "text", "pair" or the cell's unit."""

    value: np.ndarray
    remark: pa.Array
    second: np.ndarray | None = None  # the 65 of 111/65
    is_bound: np.ndarray | None = None  # marks the 14 of >14
    words: pa.Array | None = None  # a short cell that is no number, such as "former smoker", in lower case

    @property
    def is_yes_or_no(self) -> pa.Array:
        """Marks what says whether something is present. "Never" is one of several answers, as of smoking."""
        found = pc.is_in(self.remark, pa.array(["yes", "no"]))
        return found if self.words is None else pc.and_not(found, pc.is_in(self.words, pa.array(["never"])))


BOUND_SIGNS = "<>≤≥"
LONGEST_ANSWER = 60  # characters; a longer text is a note
_PLAIN_NUMBER = r"^-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
_NUMBER = re.compile(rf"([{BOUND_SIGNS}]=?|=)?\s*([-+]?[.,]?[0-9](?:[0-9.,' ]*[0-9])?)([eE][-+]?[0-9]+)?\s*(.*)")
_PAIR = re.compile(r"([0-9]{2,3}(?:\.[0-9]+)?) ?/ ?([0-9]{2,3}(?:\.[0-9]+)?) ?(?:mm ?\[?hg\]?)?", re.IGNORECASE)
_EITHER_WAY = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,' ])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")
_FEET = re.compile(r"([1-8]) ?(?:'|ft\.?|feet) ?-?((?:0?[0-9]|1[01])(?:\.[0-9]+)?) ?(?:\"|''|in\.?|inches)?|([1-8])'")
_FLAG = re.compile(r"(?i)(?:^|\s+|(?=[(\[*!]))[(\[]?(?:hh?|ll?|hi|lo|high|low|a|abnormal|critical|[*!↑↓]+)[)\]]?$")
_SIGNS = {0x2212: "-", 0x2019: "'", 0x2032: "'", 0x201D: '"'}


def numbers(column: pa.Array, name: str, notation: Notation) -> Numbers:
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.string())
    floats = None if is_text(column) and notation.decimal == "," else cast_all(column, pa.float64(), safe=False)
    if floats is not None:
        _note_assumed_point(column, name, notation)
        return Numbers(floats.to_numpy(zero_copy_only=False), pa.nulls(len(column), pa.string()))
    encoded = as_text(column).dictionary_encode()
    text, index = encoded.dictionary, encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    doubtful = pc.match_substring_regex(text, _EITHER_WAY)
    simple = pc.and_not(pc.match_substring_regex(text, _PLAIN_NUMBER), doubtful)
    odd = np.flatnonzero(~simple.to_numpy(zero_copy_only=False))
    spelt = list(map(_tidied, text.take(odd).to_pylist()))

    marks = set(map(_decimal_mark, spelt)) - {None}
    if pc.any(pc.and_(simple, pc.match_substring(text, "."))).as_py():
        marks.add(".")
    if notation.decimal is None and len(marks) == 1:
        notation.decimal = next(iter(marks))
        if notation.decimal == "," and notation.assumed_point:
            raise _unknown_mark(notation.assumed_point, ".")
    _note_assumed_point(text, name, notation)

    value = np.append(pc.if_else(simple, text, None).cast(pa.float64()).to_numpy(zero_copy_only=False), np.nan)
    second, remark = np.full(len(value), np.nan), np.full(len(value), None)
    for place, cell in zip(odd, spelt, strict=True):
        value[place], remark[place], second[place] = _odd_number(cell, name, notation.decimal, "," in marks)
    is_bound = np.zeros(len(value), bool)
    is_bound[odd] = [cell.startswith(tuple(BOUND_SIGNS)) or cell.endswith("+") for cell in spelt]
    is_bound &= ~np.isnan(value)
    words = np.full(len(value), None)
    words[odd] = [
        as_answer(cell) if said in ("yes", "no", "text") else None
        for cell, said in zip(spelt, remark[odd], strict=True)
    ]
    remarks, answers = (pa.array(cells, pa.string()).take(index) for cells in (remark, words))
    return Numbers(value[index], remarks, second[index], is_bound[index], answers)


def as_answer(text: str) -> str | None:
    """One spelling of an answer in words. None for a note, and for a date, a time or another figure."""
    text = " ".join(text.casefold().split())
    return text if len(text) <= LONGEST_ANSWER and re.search(r"[^\W\d_]{2}|^[^\W\d_][+-]?$", text) else None


def or_written(values: Numbers, text: pa.Array, name: str, notation: Notation) -> Numbers:
    """Where a row has no number, whatever its `text` gives."""
    missing = np.isnan(values.value)
    if text.null_count == len(text) or not missing.any():
        return values
    written = numbers(pc.if_else(missing, text, None), name, Notation(decimal=notation.decimal or "."))
    marks = [found.is_bound for found in (values, written) if found.is_bound is not None]
    return Numbers(
        np.where(missing, written.value, values.value),
        pc.coalesce(written.remark, values.remark),
        values.second if written.second is None else written.second,
        np.logical_or.reduce(marks) if marks else None,
        values.words if written.words is None else written.words,
    )


def _tidied(cell: str) -> str:
    """Without a laboratory's flag, such as the H of `14 H`."""
    cell = normalize("NFKC", cell[:100]).translate(_SIGNS).removesuffix(".")
    match = _NUMBER.fullmatch(cell)
    return (cell[: match.start(4)] + _FLAG.sub("", match[4])).rstrip() if match else cell


def _note_assumed_point(column: pa.Array, name: str, notation: Notation) -> None:
    if is_text(column) and notation.decimal is None:
        sample = column[:10_000]
        if pc.all(pc.match_substring_regex(sample.filter(pc.match_substring(sample, ".")), _EITHER_WAY)).as_py():
            notation.assumed_point = name


def _unknown_mark(name: str, mark: str) -> InputError:
    return InputError(
        f"column {name}: numbers such as 1{mark}234 could have a decimal mark or a thousands mark; "
        "say which with --decimal . or --decimal ,"
    )


def _decimal_mark(cell: str) -> str | None:
    """The decimal mark of a number that leaves no doubt about it."""
    match = _NUMBER.fullmatch(cell)
    if not match or (match[4] and not known_unit(match[4])) or re.match(_EITHER_WAY, match[2]):
        return None
    marks = re.findall("[.,]", match[2])
    return marks[-1] if marks and marks.count(marks[-1]) == 1 else None


def _odd_number(cell: str, name: str, decimal: str | None, commas: bool) -> tuple[float, str | None, float]:
    if cell.lower() in BLANK:
        return np.nan, None, np.nan
    if cell.lower() in YES | NO:
        return np.nan, "yes" if cell.lower() in YES else "no", np.nan
    if feet := _FEET.fullmatch(cell):
        return 12 * int(feet[1] or feet[3]) + float(feet[2] or 0), "[in_i]", np.nan
    if pair := _PAIR.fullmatch(cell):
        return float(pair[1]), "pair", float(pair[2])
    match = _NUMBER.fullmatch(re.sub(r"^([0-9]{2,3}) ?\+$", r"\1", cell))  # 90+ is a bound, and 2+ a grade
    if not match or (match[4] and not known_unit(match[4])):
        return np.nan, "text", np.nan
    digits = match[2]
    if re.match(_EITHER_WAY, digits):
        if decimal is None and (commas or "," in digits):
            raise _unknown_mark(name, digits[-4])
        digits = digits if digits[-4] == (decimal or ".") else digits.replace(digits[-4], "")
    elif grouped := _GROUPED.fullmatch(digits):
        digits = digits.replace(grouped[1], "")
    try:
        return float(digits.replace(",", ".") + (match[3] or "")), known_unit(match[4]), np.nan
    except ValueError:
        return np.nan, "text", np.nan


_ZONE = r"\s*(Z|(UTC|GMT)?\s*[-+][0-9]{1,2}(:?[0-9]{2})?|UTC|GMT|[ECMP][SD]T|CES?T|BST)?"
_DAY_AND_CLOCK = (
    r"(?i)^(?P<day>.*?)(?:(?:T|,?\s+|:)(?P<clock>[0-9]{1,2}:[0-9]{2}(?::[0-9]{2})?)(?:[.,][0-9]+)?"
    rf"\s*(?P<half>[AP]M)?{_ZONE.replace('(', '(?:')}|\s*(?:Z|UTC))?$"
)
_ISO_WITH_ZONE = rf"^[0-9-]{{10}}([T ][0-9:]{{8}}(\.[0-9]+)?{_ZONE})?$"
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_YEAR_FIRST = re.compile(r"([0-9]{4})(?:[-/. ]([0-9]{1,2})(?:[-/. ]([0-9]{1,2}))?|([0-9]{2})([0-9]{2}))?(?:\.0)?")
_YEAR_LAST = re.compile(r"([0-9]{1,2})[-/. ] ?([0-9]{1,2})[-/. ] ?([0-9]{4})")
_SHORT_YEAR = re.compile(r"[0-9]{1,2}[-/. ]([0-9]{1,2}|[A-Za-z]{3,9})[-/. ][0-9]{2}")


def times(column: pa.Array, name: str, notation: Notation, *, birth: bool = False) -> np.ndarray:
    """Seconds since 1970 on the clock as written, since an offset must not move a reading to another day.

    A bare year or month stands for its middle in a birth date, and else for its last day: nothing is known early.
    """
    if column.null_count == len(column):
        return np.full(len(column), NULL)
    if pa.types.is_timestamp(column.type):
        stamps = pc.local_timestamp(column) if column.type.tz else column
    elif pa.types.is_temporal(column.type) or is_text(column):
        stamps = cast_all(column, pa.timestamp("s")) or cast_all(column, pa.timestamp("us"))
    else:
        stamps = None
    if stamps:
        seconds = stamps.to_numpy(zero_copy_only=False).astype("datetime64[s]", copy=False).view(np.int64)
    else:
        seconds = _odd_times(as_text(column), name, notation, birth)
    return np.where((seconds >= FIRST_TIME) & (seconds < LAST_TIME), seconds, NULL)


def _odd_times(text: pa.Array, name: str, notation: Notation, birth: bool) -> np.ndarray:
    if pc.all(pc.match_substring_regex(text, _ISO_WITH_ZONE)).as_py():  # too many distinct ones to take one by one
        clock_time = pc.utf8_slice_codeunits(text, 0, len("2024-01-31T23:59:59"))
        if stamps := cast_all(clock_time, pa.timestamp("s")):
            return _integers(stamps)
    encoded = text.fill_null("").dictionary_encode()
    parts, index = (
        pc.extract_regex(pc.utf8_normalize(encoded.dictionary, "NFKC"), _DAY_AND_CLOCK),
        encoded.indices.to_numpy(),
    )
    written = parts.field("day").fill_null("?")
    _learn_date_order(written.unique().to_pylist(), name, notation)
    day = _each_distinct(written, lambda cell: _day(cell, name, notation.date_order, birth))
    clock = _each_distinct(pc.binary_join_element_wise(parts.field("clock"), parts.field("half"), " "), _clock)
    seconds = np.where((day == NULL) | (clock == NULL), NULL, day + clock)[index]
    filled = ~pc.is_in(pc.utf8_lower(encoded.dictionary), pa.array(BLANK)).to_numpy(zero_copy_only=False)[index]
    if 2 * (seconds[filled] == NULL).sum() > filled.sum():
        if pc.any(pc.match_substring_regex(text, r"^[0-9]{5}([.,][0-9]+)?$")).as_py():
            raise InputError(
                f"column {name}: holds numbers that look like Excel's serial dates; format the column as dates in "
                "Excel, or write them as 2024-01-31"
            )
        raise InputError(f"column {name}: most of its values are not dates; write them as 2024-01-31")
    return seconds


def _each_distinct(text: pa.Array, parse: Callable[[str], int]) -> np.ndarray:
    encoded = text.fill_null("").dictionary_encode()
    return np.array([parse(cell) for cell in encoded.dictionary.to_pylist()], np.int64)[encoded.indices.to_numpy()]


def _learn_date_order(days: list[str], name: str, notation: Notation) -> None:
    pairs = [(int(match[1]), int(match[2])) for match in map(_YEAR_LAST.fullmatch, days) if match]
    orders = {
        "dmy" if first > 12 else "mdy" for first, second in pairs if min(first, second) <= 12 < max(first, second) <= 31
    }
    if notation.date_order:
        orders.add(notation.date_order)
    if len(orders) > 1:
        raise InputError(f"column {name}: its dates do not all have the same order of day and month as the rest")
    if orders:
        notation.date_order = orders.pop()
    elif any(first != second and max(first, second) <= 12 for first, second in pairs):
        raise UnknownDateOrder(
            f"column {name}: dates such as 01/02/2024 could be day-first or month-first; "
            "say which with --date-order dmy or --date-order mdy"
        )


class UnknownDateOrder(InputError):
    """Another column may still settle it."""


def _day(cell: str, name: str, order: str | None, birth: bool) -> int:
    if _SHORT_YEAR.fullmatch(cell):
        raise InputError(
            f"column {name}: its dates have two-digit years, which could be in any century; write all four"
        )
    if (epoch := re.fullmatch(r"(-?[1-9][0-9]{4,9})(\.0)?", cell)) and int(epoch[1]) % SECONDS_A_DAY == 0:
        return int(epoch[1])  # how OHDSI's tools keep dates in SQLite
    year = month = day = None
    if match := _YEAR_FIRST.fullmatch(cell):
        year, month, day = match[1], match[2] or match[4], match[3] or match[5]
    elif match := _YEAR_LAST.fullmatch(cell):
        day, month, year = match.groups() if order == "dmy" else (match[2], match[1], match[3])
    elif named := [part[:3] for part in re.findall(r"[a-z]+", cell.lower()) if part[:3] in _MONTHS]:
        digits = sorted(re.findall(r"[0-9]+", cell), key=len)
        if len(digits) == 2 and len(digits[1]) == 4:
            (day, year), month = digits, str(_MONTHS.index(named[0]) + 1)
    try:
        y, m = int(year or 0), int(month or (7 if birth else 12))
        d = int(day) if day else (15 if month else 1) if birth else calendar.monthrange(y, m)[1]
        return (date(y, m, d) - date(1970, 1, 1)).days * SECONDS_A_DAY
    except (ValueError, OverflowError):
        return NULL


def _clock(cell: str) -> int:
    digits, _, half = cell.partition(" ")
    hour, minute, second = [*map(int, (digits or "0:0").split(":")), 0][:3]
    if half:
        hour = hour % 12 + 12 * (half.upper() == "PM")
    return hour * 3600 + minute * 60 + min(second, 59) if hour < 24 and minute < 60 else NULL
