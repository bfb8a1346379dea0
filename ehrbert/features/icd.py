"""One spelling for an ICD code, whose prefixes are its broader codes."""

import re

_NAMED = re.compile(r"(?i)(?:^|/)ICD\W*(10|9)\W?(?:CM|GM|CN|PCS|Proc)?[/:|_ -]+([A-Z0-9][A-Z0-9.]{1,8})$")
_BARE = re.compile(r"(?i)(?:SOURCE/)?(?:([A-Z][0-9][0-9AB]\.?[A-Z0-9]{0,4})|([0-9]{3}\.?[0-9]{0,2}))")


def icd_prefixes(code: str, kind: str) -> list[str]:
    """`E11.9` and `ICD10CM/E119` both give `ICD10/E119` and `ICD10/E11`. Any other code gives nothing.

    `kind` is the input, "conditions" or "procedures". Only a condition is recognised without its system's name.
    """
    if kind in ("conditions", "procedures") and (named := _NAMED.search(code)):
        version, letters = named.groups()
    elif kind == "conditions" and (bare := _BARE.fullmatch(code)):
        version, letters = "10" if bare[1] else "9", bare[1] or bare[2]
    else:
        return []
    letters, system = letters.upper().replace(".", ""), f"ICD{version}{'' if kind == 'conditions' else 'Proc'}"
    category = 3 if version == "10" else 2 if kind == "procedures" else 3 + letters.startswith("E")
    return [f"{system}/{letters[:size]}" for size in range(len(letters), min(category, len(letters)) - 1, -1)]
