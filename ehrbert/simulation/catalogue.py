"""What can happen to a simulated person: the three data files beside this one.

conditions.csv
    course: `measured` (it follows readings beyond its `criteria`), `chronic` or `acute`.
    women, men: The lifetime chance of a chronic condition, or the chance of an acute one at each visit.
    onset_from, onset_to, mean_years: The ages at which it begins, and how long it lasts.
    adiposity: The log of the ratio by which an SD of BMI raises its chance.
    group, variants: Its parent, and the number of codes beneath it.
    monitored_by: The panels that are ordered more often once it is diagnosed.
    effects: Relative changes, as for drugs: `ldl:-0.4` lowers LDL by 40%.
drugs.csv
    indications, chance: The conditions that it treats, and the chance of starting it at each visit.
    strengths, mean_years: Its products, and how long it is taken; empty for a short course.
measurements.csv
    panel, reported: What it is ordered with, and the share of people whose clinic reports it.
    women, men, between_cv, within_cv: The usual value and spread of a measurement that is no target.
"""

from pathlib import Path

import numpy as np
import pandas as pd

LOCAL_VOCABULARY = "EHRBertSim"
# OMOP leaves the ids above two billion to local concepts.
LOCAL_IDS = 2_000_000_000

TARGETS = [
    *("sbp", "dbp", "hba1c", "glucose", "fasting_glucose"),
    *("total_cholesterol", "hdl", "ldl", "non_hdl", "triglycerides", "bmi"),
]
# A cause acts on these. The other four targets are computed from them.
DRIVERS = ["bmi", "sbp", "dbp", "fasting_glucose", "ldl", "hdl", "triglycerides"]


def _read(name: str, vocabulary: str, first_local_id: int) -> pd.DataFrame:
    """A row without a concept id is invented, and goes into the local vocabulary."""
    table = pd.read_csv(Path(__file__).with_name(name), dtype={"code": str})
    real = table["concept_id"].notna()
    table["vocabulary"] = np.where(real, vocabulary, LOCAL_VOCABULARY)
    table["concept_id"] = np.where(real, table["concept_id"], first_local_id + table.index).astype(np.int64)
    table["code"] = table["code"].where(real, table["name"].str.lower().str.replace(" ", "-"))
    return table


def _matrix(cells: pd.Series, columns: list[str], absent: float = 0.0) -> np.ndarray:
    """Spread cells such as `sbp:140 dbp:90` over `columns`. A name without a number counts as 1."""
    matrix = np.full((len(cells), len(columns)), absent)
    for row, cell in enumerate(cells.fillna("")):
        for name, _, number in (item.partition(":") for item in cell.split()):
            matrix[row, columns.index(name)] = float(number or 1)
    return matrix


CONDITIONS = _read("conditions.csv", "SNOMED", LOCAL_IDS + 1_000)
DRUGS = _read("drugs.csv", "RxNorm", LOCAL_IDS + 2_000)
MEASUREMENTS = _read("measurements.csv", "LOINC", LOCAL_IDS + 3_000)

CONDITION_KEYS = list(CONDITIONS["key"])
MEASUREMENT_KEYS = list(MEASUREMENTS["key"])
PANELS = list(MEASUREMENTS["panel"].unique())

CRITERIA = _matrix(CONDITIONS["criteria"], TARGETS, absent=np.inf)  # [conditions, targets]
MONITORED_BY = _matrix(CONDITIONS["monitored_by"], PANELS).astype(np.float32)  # [conditions, panels]
INDICATIONS = _matrix(DRUGS["indications"], CONDITION_KEYS).astype(np.float32)  # [drugs, conditions]
# Logs of ratios, so that causes add up.
CONDITION_EFFECTS = np.log1p(_matrix(CONDITIONS["effects"], DRIVERS))  # [conditions, drivers]
DRUG_EFFECTS = np.log1p(_matrix(DRUGS["effects"], DRIVERS))  # [drugs, drivers]

# The concept that a record holds for form k of a condition or a drug is its `first_form_id` plus k.
CONDITIONS["variants"] = CONDITIONS["variants"].fillna(0).astype(int)
CONDITIONS["first_form_id"] = LOCAL_IDS + 10_000 + 10 * CONDITIONS.index
DRUGS["products"] = DRUGS["strengths"].str.split().str.len()
DRUGS["first_form_id"] = LOCAL_IDS + 20_000 + 10 * DRUGS.index
