"""One person's history, forecasts and attributions, as tables. All of it is personal data."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.cohort.labels import Labels
from ehrbert.errors import EHRBertError
from ehrbert.evaluation.attribution import attribute
from ehrbert.events.conditions import Condition, Rules, conditions_of
from ehrbert.events.schema import SCHEMA
from ehrbert.features.tokens import Readings
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.forecaster import Forecaster
from ehrbert.forecast.outlook import Outlook
from ehrbert.forecast.risks import risks_table
from ehrbert.forecast.table import forecasts_table
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.prepared import Prepared
from ehrbert.readers.index import IndexFile
from ehrbert.readers.index_times import IndexTimes
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR

MOST_HORIZONS = 10
MOST_NAMES = 2  # of the codes that one part of the history was recorded under


@dataclass
class Explanation:
    """A `time` is in years: since the year 0 where the source has dates, else since the person's birth."""

    targets: list[dict[str, Any]]  # the catalogue's entries
    sex: str
    dated: bool
    now: float  # the time of the cut-off
    years: float
    window_years: float
    history: pd.DataFrame  # target, time, value
    forecasts: pd.DataFrame  # as `predict` gives them, at each horizon
    conditions: list[Condition]  # as far as the model has their targets
    risks: pd.DataFrame | None  # as `risks` gives them, if it has any
    attributions: pd.DataFrame
    unknown_events: int


def explain_person(
    forecaster: Forecaster, data: Prepared, person_id: str, index: IndexFile | None = None
) -> Explanation:
    model, processor, years, dated = forecaster.model, forecaster.processor, forecaster.horizons[0], data.dated
    person, events = _find(data, person_id)
    records = Records.from_events(events, processor.readings)
    if index is not None:
        times = IndexTimes.of(index, records, [events])
        if not len(rows := np.flatnonzero((times.person == 0) & ~np.isnan(times.time))):
            raise EHRBertError(f"{index.name}: --person: has no row of this person that can be placed in their record")
        records, window = times[rows[[times.time[rows].argmax()]]].copies(records, years)
        forecaster = replace(forecaster, as_of=window.cutoff)
    computed, counts = forecaster(records)
    asked = forecasts_table(outlook := Outlook.of(forecaster, computed, person))
    if asked["forecast"].isna().all():
        raise EHRBertError(f"{data.name}: this person has no forecast: {asked['note'].iloc[0]}")
    ahead = replace(forecaster, years=[years, *_horizons(forecaster.calibration)])
    trajectory = forecasts_table(Outlook.of(ahead, ahead(records)[0], person))
    rules = Rules(conditions_of(processor.catalogue), processor.target_names)
    window = records.windows_as_of(forecaster.as_of, years, dated=dated)
    [(_, records, _)] = records.histories(window)
    readings = processor.concepts.read(records)
    found = attribute(model, processor, records, window, readings)
    parts = _describe_parts(processor, records, readings, found.part, data)

    tables = []
    for number, name in enumerate(processor.target_names):
        row = asked[asked["target"] == name]
        if row["forecast"].notna().all():
            table = parts.assign(attribution=found.values[:, number], standard_error=found.errors[:, number])
            table = table.sort_values("attribution", key=np.abs, ascending=False, kind="stable")
            table = row[["person_id", "as_of", "target", "years"]].merge(table, how="cross")
            totals = {
                "unit": row["unit"].item(),
                "baseline": row["forecast"].item() - found.values[:, number].sum(),  # it takes up the rounding
                "forecast": row["forecast"].item(),
            }
            tables.append(table.assign(**totals))

    def time(day: Any) -> Any:
        return 1970 + day / YEAR if dated else (day - records.birth[0]) / YEAR

    targets = processor.catalogue["targets"]
    seen, target = Labels(records, [entry["code"] for entry in targets], processor.windows["window_years"]).readings(
        records
    )
    target_names = np.array([entry["name"] for entry in targets])
    history = {"target": target_names[target], "time": time(records.day[seen]), "value": records.value[seen]}
    return Explanation(
        targets=targets,
        sex=records.demographic("sex", window)[0],
        dated=dated,
        now=float(time(window.cutoff[0])),
        years=years,
        window_years=processor.windows["window_years"],
        history=pd.DataFrame(history),
        forecasts=pd.concat([asked, trajectory[trajectory["years"] != years]]).sort_values("years", kind="stable"),
        conditions=rules.conditions,
        risks=risks_table(outlook) if rules.clauses else None,
        attributions=pd.concat(tables, ignore_index=True),
        unknown_events=counts["unknown_events"],
    )


def _find(data: Prepared, person_id: str) -> tuple[pd.DataFrame, pa.Table]:
    person = data.people[data.people["person_id"] == person_id]
    if person.empty:
        raise EHRBertError(f"{data.name}: --person: nobody has this id; write it as it stands in the source")
    for number, shard in enumerate(data.shards(columns=["subject_id"])):
        if (own := shard["subject_id"].to_numpy() == person["subject_id"].item()).any():
            return person, data.shard(number, coded=True).filter(own)
    return person, SCHEMA.empty_table()


def _horizons(calibration: Calibration) -> set[float]:
    """The ends of the range that training covered, and whole years between them."""
    ends = [end for target in calibration.targets for end in target.years]
    low, high = math.ceil(min(ends)), math.floor(max(ends))
    return {*ends, *map(float, range(low, high + 1, (high - low) // MOST_HORIZONS + 1 if high > low else 1))}


def _describe_parts(
    processor: EHRBertProcessor,
    records: Records,
    readings: Readings,
    part: np.ndarray,
    data: Prepared,
) -> pd.DataFrame:
    recorded = defaultdict(list)  # the person's own codes under each concept, the most frequent first
    concepts_of = processor.concepts.of_items(records)
    for item in pd.Series(records.item).value_counts().index:
        for concept in concepts_of[item]:
            recorded[concept].append(records.items[item][0])
    names = data.codes.set_index("code")["description"].replace("", None).dropna().to_dict()
    names |= {entry["code"]: entry["label"] for entry in processor.target_entries}
    concepts = [("measurement", entry["unit"]) for entry in processor.measurements]
    concepts += [(entry["kind"].removesuffix("s"), "") for entry in processor.codes]

    rows = []
    for number in range(part.max() + 1):
        own = readings[part == number]
        (kind, unit), codes = concepts[own.concept[0]], recorded[own.concept[0]]
        labels = list(dict.fromkeys(names.get(code, code) for code in codes))
        name = " / ".join(labels[:MOST_NAMES]) + (" and related codes" if len(labels) > MOST_NAMES else "")
        if (kinds := len(np.unique(own.concept))) > 1:
            name, kind, unit, codes = f"{kinds} other kinds of event", "other", "", [""]
        value = float(f"{own.value.mean():.6g}") if kind == "measurement" else np.nan
        days = own.day[[0, -1]]
        dates = (days if data.dated else np.full(2, np.nan)).astype("datetime64[D]").astype("datetime64[s]")
        ages = ((days - records.birth[0]) / YEAR).round(2)
        rows.append((name, kind, codes[0], value, unit, len(np.unique(own.day)), *dates, *ages))
    columns = [
        "name",
        "kind",
        "code",
        "value",
        "value_unit",
        "days",
        "first_date",
        "last_date",
        "first_age",
        "last_age",
    ]
    return pd.DataFrame(rows, columns=columns)
