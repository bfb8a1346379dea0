"""People's ids: which cells name someone, and whether a spreadsheet has made several people one."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.errors import InputError
from ehrbert.events.parsing import as_plain_integers, as_text, identify, is_text
from ehrbert.events.spelling import BLANK

_SUMMARY = r"(grand |sub)?totals?|sum|count|mean|average|avg|median|sd|std|stdev|min(imum)?|max(imum)?|overall"
_NOBODY = rf"(?i)^({_SUMMARY}|unknown|missing|#(value|ref|name)[!?])( ?\(.*\))?:?$"
_ROUNDED = r"^-?[0-9]([.,][0-9]+)?[eE]\+0?(1[1-9]|[2-9][0-9])$"  # from 1E+11 on, spreadsheets round what they show


def people_in(column: pa.Array, name: str) -> tuple[np.ndarray, pa.Array]:
    """Each row's subject, and the distinct ids as text. A blank in any spelling, or a row's title, is nobody's id."""
    if is_text(column):
        column = as_plain_integers(column) or column
    if pa.types.is_signed_integer(column.type):
        return identify(column), as_text(column.unique()).drop_null()
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    encoded = column.dictionary_encode(null_encoding="encode")
    text = as_text(encoded.dictionary)
    if _have_lost_digits(encoded.dictionary, text):
        raise InputError(
            f"column {name}: ids such as 1.23457E+17 have lost digits, so several people may share one; export them "
            "as integers or text, or name another column with --column person_id=HEADER"
        )
    nobody = pc.or_(pc.is_in(pc.utf8_lower(text), pa.array(BLANK)), pc.match_substring_regex(text, _NOBODY))
    text = pc.if_else(nobody, None, text)
    return identify(text)[encoded.indices.to_numpy()], text.drop_null().unique()


def _have_lost_digits(ids: pa.Array, text: pa.Array) -> bool:
    if not pa.types.is_floating(ids.type):
        return bool(pc.any(pc.match_substring_regex(text, _ROUNDED)).as_py())
    values = ids.to_numpy(zero_copy_only=False)
    return bool((np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)).any())
