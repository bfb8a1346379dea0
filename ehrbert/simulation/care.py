"""What happens at each visit: measurements are ordered, diagnoses follow from them, and drugs from diagnoses.

The loop is over the visit number, at most 50, and each pass handles everyone who has that many visits.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from ehrbert.simulation import physiology
from ehrbert.simulation.catalogue import (
    CONDITION_EFFECTS,
    CONDITION_KEYS,
    CONDITIONS,
    CRITERIA,
    DRUG_EFFECTS,
    DRUGS,
    INDICATIONS,
    MEASUREMENT_KEYS,
    MEASUREMENTS,
    MONITORED_BY,
    PANELS,
    TARGETS,
)
from ehrbert.simulation.people import People, rate_by_sex
from ehrbert.timeline.windows import YEAR

# For each panel: the chance at a visit of a typical person, and the SD between clinics of its log odds.
# The chances are set so that the labels are missing as often as in the paper's Table II.
ORDERING = {
    "pressure": (0.84, 1.05),
    "weight": (0.59, 1.3),
    "height": (0.12, 0.5),
    "vitals": (0.36, 1.0),
    "metabolic": (0.17, 0.6),
    "lipids": (0.0485, 0.6),
    "hba1c": (0.031, 0.6),
    "fasting": (0.0036, 0.6),
    "blood_count": (0.1, 0.6),
    "thyroid": (0.05, 0.6),
}
SCREENING = ["metabolic", "lipids", "hba1c", "fasting"]
MONITORING_LOG_ODDS = 1.0
FIRST_DIAGNOSIS_CHANCE = 0.6
REPEAT_DIAGNOSIS_CHANCE = 0.3
REFILL_CHANCE = 0.55
YEARS_TO_FULL_EFFECT = 0.25

_CHANCE, _CLINIC_SD = np.array([ORDERING[panel] for panel in PANELS]).T
_SCREENED = np.isin(PANELS, SCREENING)
_PANEL_OF = np.array([PANELS.index(panel) for panel in MEASUREMENTS["panel"]])
_ACUTE = (CONDITIONS["course"] == "acute").to_numpy()
_MEASURED = (CONDITIONS["course"] == "measured").to_numpy()
_CAUSES = CONDITION_EFFECTS.any(axis=1)
_SBP, _LDL, _TRIGLYCERIDES, _BMI, _WEIGHT, _HEIGHT = map(
    MEASUREMENT_KEYS.index, ["sbp", "ldl", "triglycerides", "bmi", "weight", "height"]
)
_PREDIABETES, _TYPE_1, _TYPE_2 = map(CONDITION_KEYS.index, ["prediabetes", "type_1_diabetes", "type_2_diabetes"])


@dataclass(frozen=True)
class Visits:
    """One row a visit, in the order of `People.visit_day`."""

    truth: np.ndarray  # [visits, targets]
    readings: np.ndarray  # [visits, measurements], NaN where not measured
    diagnoses: np.ndarray  # [visits, conditions], bool
    prescriptions: np.ndarray  # [visits, drugs], bool


def follow(rng: np.random.Generator, people: People) -> Visits:
    total = len(people.visit_day)
    visits = Visits(
        truth=np.empty((total, len(TARGETS))),
        readings=np.empty((total, len(MEASUREMENTS))),
        diagnoses=np.empty((total, len(CONDITIONS)), dtype=bool),
        prescriptions=np.empty((total, len(DRUGS)), dtype=bool),
    )
    course = _Course(rng, people)
    for number in range(people.visit_count.max()):
        who = np.flatnonzero(people.visit_count > number)
        rows = people.first_visit[who] + number
        age = (people.visit_day[rows] - people.birth_day[who]) / YEAR
        visits.truth[rows] = truth = course.advance(who, age)
        last = people.visit_count[who] == number + 1
        visits.readings[rows] = readings = course.measure(who, age, truth, last)
        visits.diagnoses[rows], indicated = course.diagnose(who, age, readings[:, : len(TARGETS)])
        visits.prescriptions[rows] = course.prescribe(who, age, indicated)
    return visits


def _exposure(age: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """How much of a cause's full effect is felt at `age`."""
    return np.clip((age[:, None] - start) / YEARS_TO_FULL_EFFECT, 0, 1) * (age[:, None] < stop)


class _Course:
    """Everyone's state between visits. In each method `who` indexes the people at the visit."""

    def __init__(self, rng: np.random.Generator, people: People) -> None:
        self.rng, self.people = rng, people
        count = len(people)
        self.age = np.zeros(count)
        self.wandering = physiology.draw_latents(rng, count)
        self.clinic_log_odds = logit(_CHANCE) + _CLINIC_SD * rng.standard_normal((count, len(PANELS)))
        self.reported = rng.random((count, len(MEASUREMENTS))) < MEASUREMENTS["reported"].to_numpy()
        usual = MEASUREMENTS[["women", "men"]].to_numpy().T[people.male.astype(int)]
        self.usual = usual * np.exp(MEASUREMENTS["between_cv"].to_numpy() * rng.standard_normal(usual.shape))
        self.acute_chance = (rate_by_sex(people.male) * _ACUTE).astype(np.float32)
        self.previous_reading = np.full((count, len(TARGETS)), np.nan)
        self.diagnosed = np.zeros((count, len(CONDITIONS)), dtype=bool)
        self.drug_start = np.zeros((count, len(DRUGS)))
        self.drug_stop = np.zeros((count, len(DRUGS)))

    def advance(self, who: np.ndarray, age: np.ndarray) -> np.ndarray:
        """Move on to `age`, and return the true values as the person walks in."""
        people = self.people
        self.wandering[who] = physiology.wander(self.rng, self.wandering[who], age - self.age[who])
        self.age[who] = age
        causes = np.ix_(who, _CAUSES)
        effects = _exposure(age, people.onset_age[causes], people.recovery_age[causes]) @ CONDITION_EFFECTS[_CAUSES]
        effects += _exposure(age, self.drug_start[who], self.drug_stop[who]) @ DRUG_EFFECTS
        latents = physiology.combine(people.trait[who], people.trend[who], self.wandering[who], age)
        return physiology.true_values(latents, age, people.male[who], effects)

    def measure(self, who: np.ndarray, age: np.ndarray, truth: np.ndarray, last: np.ndarray) -> np.ndarray:
        screening = 0.04 * (age - physiology.REFERENCE_AGE) + np.log(truth[:, _BMI] / 27)
        log_odds = self.clinic_log_odds[who] + screening[:, None] * _SCREENED
        log_odds += MONITORING_LOG_ODDS * (self.diagnosed[who] @ MONITORED_BY > 0)
        ordered = self.rng.random(log_odds.shape) < expit(log_odds)
        # A record ends on a measured target, so that its cut-off falls at the age drawn for it.
        ordered[:, _PANEL_OF[_SBP]] |= last & ~ordered[:, _PANEL_OF[: len(TARGETS)]].any(axis=1)
        taken = ordered[:, _PANEL_OF] & self.reported[who]

        usual = self.usual[who]
        values = usual * np.exp(MEASUREMENTS["within_cv"].to_numpy() * self.rng.standard_normal(usual.shape))
        values[:, : len(TARGETS)] = physiology.read(self.rng, truth)
        values[:, _WEIGHT] = values[:, _BMI] * (usual[:, _HEIGHT] / 100) ** 2
        # Laboratories do not calculate LDL past this point.
        taken[:, _LDL] &= values[:, _TRIGLYCERIDES] < 400
        scale = 10.0 ** MEASUREMENTS["decimals"].to_numpy()
        return np.where(taken, np.rint(values * scale) / scale, np.nan)

    def diagnose(self, who: np.ndarray, age: np.ndarray, readings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The diagnoses written down at this visit, and all those that call for treatment."""
        # A high reading counts if the one before it, where there is one, was high too.
        previous = self.previous_reading[who]
        confirmed = np.where(np.isnan(readings), np.nan, np.fmin(readings, previous))
        self.previous_reading[who] = np.where(np.isnan(readings), previous, readings)
        known = self.diagnosed[who]
        present = (self.people.onset_age[who] <= age[:, None]) & (age[:, None] < self.people.recovery_age[who])
        present[:, _MEASURED] = known[:, _MEASURED] | (confirmed[:, None] >= CRITERIA[_MEASURED]).any(axis=2)
        present[:, _TYPE_2] &= ~present[:, _TYPE_1]
        present[:, _PREDIABETES] &= ~(present[:, _TYPE_1] | present[:, _TYPE_2])

        draw = self.rng.random(present.shape, dtype=np.float32)
        lasting = present & ((draw < REPEAT_DIAGNOSIS_CHANCE) | (~known & (draw < FIRST_DIAGNOSIS_CHANCE)))
        acute = draw < self.acute_chance[who]
        self.diagnosed[who] = known = present & (known | lasting)
        return lasting | acute, known | acute

    def prescribe(self, who: np.ndarray, age: np.ndarray, indicated: np.ndarray) -> np.ndarray:
        taking = age[:, None] < self.drug_stop[who]
        draw = self.rng.random(taking.shape, dtype=np.float32)
        started = ~taking & (indicated @ INDICATIONS.T > 0) & (draw < DRUGS["chance"].to_numpy())
        person, drug = np.nonzero(started)
        years = self.rng.exponential(DRUGS["mean_years"].fillna(0).to_numpy()[drug])
        self.drug_start[who[person], drug] = age[person]
        self.drug_stop[who[person], drug] = age[person] + years
        return started | (taking & (draw < REFILL_CHANCE))
