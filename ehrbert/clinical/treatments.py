"""The drugs that are given to change each target, known by the stems of their generic names or by ATC class."""

import re

# What they are called: the targets, and a pattern for a drug's code and description.
TREATMENTS = {
    "a blood pressure drug": (
        ("sbp", "dbp"),
        r"\wpril\b|sartan|dipine|(?<!tim)olol|carvedilol|labetalol|thiazide|chlorth?alidone|indapamide|spironolactone"
        r"|eplerenone|diltiazem|verapamil|hydralazine|clonidine|doxazosin|methyldopa|anti-?hypertens|ATC/+C0[23789]",
    ),
    "a glucose-lowering drug": (
        ("hba1c", "glucose", "fasting_glucose"),
        r"metformin|insulin|gliptin|gliflozin|glutide|[ei]natide|tirzepatide|glitazone|glipizide|glimepiride|gliclazide"
        r"|glyburide|glibenclamide|glinide|acarbose|anti-?diabet|ATC/+A10",
    ),
    "a lipid-lowering drug": (
        ("total_cholesterol", "hdl", "ldl", "non_hdl", "triglycerides"),
        r"vastatin|\bstatins?\b|ezetimibe|fibrate|fibrozil|fibric|evolocumab|alirocumab|inclisiran|bempedoic|ATC/+C10",
    ),
    "a weight-loss drug": (("bmi",), r"phentermine|orlistat|semaglutide|liraglutide|tirzepatide|ATC/+A08"),
}
ANY_DRUG = "any drug"


def treatments_among(drugs: list[str], target: str) -> tuple[str, list[bool]]:
    """What a target's treatment is called, and which of the `drugs` are one. If none is, then any drug counts."""
    for name, (targets, pattern) in TREATMENTS.items():
        if target in targets and any(found := [bool(re.search(pattern, drug, re.IGNORECASE)) for drug in drugs]):
            return name, found
    return ANY_DRUG, [True] * len(drugs)
