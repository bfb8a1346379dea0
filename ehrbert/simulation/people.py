"""Who is in the cohort, what they are born with or will fall ill with, and when they visit."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ehrbert.simulation.catalogue import CONDITIONS, DRIVERS
from ehrbert.simulation.physiology import draw_latents
from ehrbert.timeline.windows import YEAR

MALE_SHARE = 1498 / 6993
FEWEST_VISITS, MOST_VISITS = 4, 50
YOUNGEST_AT_FIRST_VISIT = 14.5
LAST_VISITS = np.array(["2018-01-01", "2023-07-01"], dtype="datetime64[D]").astype(int)


@dataclass(frozen=True)
class People:
    """One row a person. Days count from 1970-01-01."""

    male: np.ndarray
    birth_day: np.ndarray
    trait: np.ndarray  # [people, latents]
    trend: np.ndarray  # [people, latents]
    onset_age: np.ndarray  # [people, conditions], infinite for one that never comes
    recovery_age: np.ndarray  # [people, conditions]
    visit_count: np.ndarray
    first_visit: np.ndarray  # where the person's visits start in `visit_day`
    visit_day: np.ndarray  # [visits], by person and then by day

    def __len__(self) -> int:
        return len(self.male)

    @property
    def visit_person(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.visit_count)


def draw_people(rng: np.random.Generator, count: int) -> People:
    male = rng.random(count) < MALE_SHARE
    trait = draw_latents(rng, count)
    onset_age, recovery_age = _chronic_conditions(rng, male, adiposity=trait[:, DRIVERS.index("bmi")])

    # The paper's cut-off lies 4 years before the last measurement, and its records span more than 7.
    cutoff_age = 18.01 + 19 * rng.beta(1.72, 1.68, count)
    room = cutoff_age - 3.02 - YOUNGEST_AT_FIRST_VISIT
    span = np.ceil((7.02 + room * rng.beta(1.25, 2.8, count)) * YEAR).astype(int)
    last_day = rng.integers(LAST_VISITS[0], LAST_VISITS[1], count)

    illnesses = (onset_age < cutoff_age[:, None]).sum(axis=1)
    risk = trait[:, [DRIVERS.index(name) for name in ("bmi", "sbp", "fasting_glucose")]].sum(axis=1)
    busy = expit(-1.16 + 0.25 * illnesses + 0.14 * risk)
    visit_count = FEWEST_VISITS + np.rint((MOST_VISITS - FEWEST_VISITS) * rng.beta(3.5 * busy, 3.5 * (1 - busy)))
    visit_count = visit_count.astype(int)
    return People(
        male=male,
        birth_day=last_day - np.rint((cutoff_age + 4) * YEAR).astype(int),
        trait=trait,
        trend=draw_latents(rng, count),
        onset_age=onset_age,
        recovery_age=recovery_age,
        visit_count=visit_count,
        first_visit=np.cumsum(visit_count) - visit_count,
        visit_day=_visit_days(rng, last_day - span, span, visit_count),
    )


def rate_by_sex(male: np.ndarray) -> np.ndarray:
    """[people, conditions]: the lifetime chance of a chronic condition, or the chance a visit of an acute one."""
    return np.nan_to_num(CONDITIONS[["women", "men"]].to_numpy().T)[male.astype(int)]


def _chronic_conditions(
    rng: np.random.Generator, male: np.ndarray, adiposity: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    link = CONDITIONS["adiposity"].fillna(0).to_numpy()
    chance = rate_by_sex(male) * np.exp(link * adiposity[:, None] - link**2 / 2)
    comes = (rng.random(chance.shape) < chance) & (CONDITIONS["course"] == "chronic").to_numpy()
    earliest, latest = CONDITIONS[["onset_from", "onset_to"]].fillna(0).to_numpy().T
    onset = np.where(comes, rng.uniform(earliest, latest, chance.shape), np.inf)
    return onset, onset + CONDITIONS["mean_years"].fillna(np.inf).to_numpy() * rng.exponential(size=chance.shape)


def _visit_days(rng: np.random.Generator, first_day: np.ndarray, span: np.ndarray, count: np.ndarray) -> np.ndarray:
    """`count` different days from `first_day` to `span` days later, in bursts, as episodes of care are."""
    number = np.arange(MOST_VISITS)
    held = number < count[:, None]
    elapsed = np.cumsum(rng.gamma(0.7, size=held.shape) * (held & (number > 0)), axis=1)
    spare_days = (span - count + 1)[:, None]
    return (first_day[:, None] + number + np.rint(spare_days * elapsed / elapsed[:, -1:]).astype(int))[held]
