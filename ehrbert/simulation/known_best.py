"""A second, small simulation, in which the best forecast from the record is known exactly.

It shows how much of what codes tell a model can learn. It says nothing of accuracy on people.

A reading is an age trend, a personal level, noise, and the effects of causes: diseases, drugs and procedures. A cause
strikes a person at most once, at a constant rate. Its effect rises and fades at its own pace, and differs by sex. It is
recorded under any of several codes, on that day and at some later visits, among many codes that mean nothing.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ehrbert.timeline.windows import YEAR

INDEX_DATE = "2018-01-01"
GAP, WINDOW, LONGEST_HISTORY = 3, 1, 12  # years
TARGETS = {"sbp": (128, 9, "mm[Hg]"), "hdl": (58, 6, "mg/dL"), "glucose": (105, 8, "mg/dL")}  # mean, scale, unit
LEVEL_SD, NOISE_SD, AGEING = 0.7, 0.5, 0.015  # in units of a target's scale
VISITS_A_YEAR, CAUSES_A_YEAR, RECORDED_AGAIN, MEASURED = 2.0, 0.35, 0.15, 0.6
KINDS = ("condition", "condition", "drug", "procedure")


@dataclass
class Causes:
    """Each field is [causes, ...]. `rate` is a year, `rise` and `fade` are in years, and `size` is for each target."""

    rate: np.ndarray
    rise: np.ndarray
    fade: np.ndarray
    size: np.ndarray
    by_sex: np.ndarray
    spellings: np.ndarray

    @classmethod
    def draw(cls, count: int, rng: np.random.Generator) -> "Causes":
        rate = rng.lognormal(0, 0.7, count)
        size = rng.normal(0, 1.2, (count, len(TARGETS))) * (rng.random((count, len(TARGETS))) < 0.6)
        paces = rng.uniform(0.3, 4, count), rng.uniform(4, 40, count)
        return cls(
            CAUSES_A_YEAR * rate / rate.sum(), *paces, size, rng.normal(0, 0.4, count), rng.integers(1, 12, count)
        )

    def course(self, years: np.ndarray) -> np.ndarray:
        """The share of each cause's effect, `years` [..., causes] after it struck."""
        years = years.clip(min=0)
        return -np.expm1(-years / self.rise) * np.exp(-years / self.fade)

    def effect(self, shares: np.ndarray, sex: np.ndarray) -> np.ndarray:
        """[rows, targets], from `shares` [rows, causes] and `sex` [rows] as -1 or 1."""
        return shares * (1 + sex[:, None] * self.by_sex) @ self.size


def known_best(
    people: int, seed: int = 0, causes: int = 70, idle_codes: int = 400
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A long table of events, and for each person and target the `label` and the `best` forecast from `INDEX_DATE`.

    The `seed` draws the `causes` as well as the people.
    """
    rng, end = np.random.default_rng(seed), GAP + WINDOW
    laws = Causes.draw(causes, rng)
    sex, age, entry = rng.choice([-1, 1], people), rng.uniform(35, 70, people), -rng.uniform(2, LONGEST_HISTORY, people)
    onset = _whole_days(entry[:, None] + rng.exponential(1 / laws.rate, (people, causes)))
    person = np.arange(people).repeat(rng.poisson(VISITS_A_YEAR * (end - entry)))
    time = _whole_days(rng.uniform(entry[person], end))
    person, time = (visits[np.unique(person * 100.0 + time, return_index=True)[1]] for visits in (person, time))

    since, own = time[:, None] - onset[person], rng.normal(0, LEVEL_SD, (people, len(TARGETS)))[person]
    own += rng.normal(0, NOISE_SD, own.shape)
    own[rng.random(own.shape) > MEASURED] = np.nan
    scores = own + laws.effect(laws.course(since), sex[person]) + AGEING * (age[person] + time - 50)[:, None]

    # Of a cause that has not struck yet, only the chance is known. Of the level, the mean of the readings so far.
    window = GAP + WINDOW * (np.arange(12) + 0.5) / 12
    later = (np.arange(48)[:, None] + 0.5) * end / 48
    coming = sum((laws.rate * np.exp(-laws.rate * later) * end / 48 * laws.course(at - later)).sum(0) for at in window)
    shares = np.where(onset <= 0, sum(laws.course(at - onset) for at in window), coming) / len(window)
    past = pd.DataFrame(own[time <= 0]).groupby(person[time <= 0])
    total, count = (table.reindex(range(people), fill_value=0).to_numpy() for table in (past.sum(), past.count()))
    best = laws.effect(shares, sex) + total / (count + (NOISE_SD / LEVEL_SD) ** 2)
    best += AGEING * (age + window.mean() - 50)[:, None]
    scored = time > _whole_days(np.array(GAP))
    labels = pd.DataFrame(scores[scored]).groupby(person[scored]).mean().reindex(range(people)).to_numpy()

    struck, first = np.nonzero(onset <= end)
    visit, again = np.nonzero((since > 0) & (rng.random(since.shape) < RECORDED_AGAIN))
    cause = np.append(first, again)
    spelling = (rng.random(len(cause)) ** 2 * laws.spellings[cause]).astype(int)
    names = np.array([f"code{number}" for number in rng.permutation(causes * laws.spellings.max() + idle_codes)])
    idle = (rng.random(len(person)) ** 3 * idle_codes).astype(int)
    rows = [
        {"person": person, "time": time, "code": names[-1 - idle], "kind": "condition"},
        {
            "person": np.append(struck, person[visit]),
            "time": np.append(onset[struck, first], time[visit]),
            "code": names[cause * laws.spellings.max() + spelling],
            "kind": np.array(KINDS)[cause % len(KINDS)],
        },
    ]
    truth = []
    for number, (name, (mean, scale, unit)) in enumerate(TARGETS.items()):
        read = ~np.isnan(scores[:, number])
        reading = {"code": name, "value": mean + scale * scores[read, number], "unit": unit, "kind": "measurement"}
        rows.append({"person": person[read], "time": time[read]} | reading)
        columns = {"label": mean + scale * labels[:, number], "best": mean + scale * best[:, number]}
        truth.append(pd.DataFrame({"person_id": np.arange(people).astype(str), "target": name} | columns))
    events = pd.concat(map(pd.DataFrame, rows), ignore_index=True)
    who, when = events.pop("person").to_numpy(), events.pop("time").to_numpy()
    facts = {"person_id": who.astype(str), "sex": np.where(sex[who] > 0, "M", "F"), "birth_date": _dates(-age[who])}
    return events.assign(**facts, date=_dates(when)), pd.concat(truth, ignore_index=True).dropna()


def _whole_days(years: np.ndarray) -> np.ndarray:
    return np.rint(years * YEAR) / YEAR


def _dates(years: np.ndarray) -> np.ndarray:
    return np.datetime64(INDEX_DATE) + np.rint(years * YEAR).astype("timedelta64[D]")
