"""The page for one person: their risks, and then each target's history and forecast beside the events that moved it."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ehrbert.evaluation.explanation import Explanation
from ehrbert.events.conditions import ANY, ANY_LABEL
from ehrbert.forecast.forecasts import thresholds_of
from ehrbert.report import wording as w
from ehrbert.report.drawing import COLOURS, GREY, INK, REFERENCE, fit, render
from ehrbert.report.page import templates
from ehrbert.timeline.records import ADULT_AGE

EVENTS_SHOWN, LONGEST_NAME = 5, 48
WEAKEST = 0.04  # of the width of the 90% interval, which is about an eighth of a typical error
# What a LOINC name says after the thing measured: its property, specimen and method.
_LABORATORY_DETAIL = re.compile(
    r" ?\[[^\]]*\]| in (Serum|Plasma|Blood)(,? (or )?(Serum|Plasma|Blood))*| by [A-Z].*| - Reported"
)
_SNOMED_TAG = re.compile(r" \((disorder|finding|situation|procedure|regime/therapy|observable entity)\)")
MOST_POINTS = 1000  # beyond this, the history is drawn as an image within the SVG
BAND_COLOURS = ("#f1f7f2", "#fdf6e3", "#fceada", "#f9dcd3", "#f3cdc8")  # by the thresholds that a band is beyond


def short_name(name: str, kind: str) -> str:
    parts = (
        (_LABORATORY_DETAIL if kind == "measurement" else _SNOMED_TAG).sub("", part) for part in name[:500].split(" / ")
    )
    return fit(" / ".join(dict.fromkeys(parts)).strip() or name, LONGEST_NAME)


def event_text(row: Any) -> str:
    """A row of the attributions in words, such as "Body mass index 31.2 kg/m² in March 2021"."""
    if pd.isna(row.first_date):
        first, last = f"age {row.first_age:.1f}", f"{row.last_age:.1f}"
        when = f"at {first}" if first == f"age {last}" else f"from {first} to {last}"
    else:
        first, last = (f"{date.month_name()} {date.year}" for date in (row.first_date, row.last_date))
        when = f"in {first}" if first == last else f"from {first} to {last}"
    words = [w.capital(short_name(row.name, row.kind))]
    if pd.notna(row.value):
        value = w.number(row.value, w.decimals(row.value))
        value = value.rstrip("0").rstrip(".") if "." in value else value
        words += ["averaging" * (row.days > 1), value, w.unit_name(row.value_unit)]
    return w.printable(" ".join([*words, f"on {row.days:,} days" * (row.days > 1), when]))


def person_page(found: Explanation, *, simulated: bool) -> str:
    asked = found.forecasts[found.forecasts["years"] == found.years].set_index("target")
    made = asked["forecast"].notna()
    shown = [entry for entry in found.targets if made[entry["name"]]]
    return (
        templates(autoescape=True)
        .get_template("person.html.jinja")
        .render(
            found=found,
            person=asked[made].iloc[0],
            simulated=simulated,
            notes=_notes(asked["note"], shown),
            risks=_risks(found),
            panels=[_panel(found, entry, asked.loc[entry["name"]]) for entry in shown],
            refused=[(e["label"], asked["note"][e["name"]]) for e in found.targets if not made[e["name"]]],
        )
    )


def _notes(note_of: pd.Series, shown: list[dict[str, Any]]) -> list[str]:
    """Each target has its own range of ages, so a note that is not the same for all names its targets instead."""
    if len(distinct := {note_of[entry["name"]] for entry in shown}) == 1:
        return list(filter(None, distinct))
    targets: dict[str, list[str]] = {}
    for entry in shown:
        targets.setdefault(note_of[entry["name"]].partition(" (")[0], []).append(entry["short"])
    return [f"{note} for {w.listing(names)}" for note, names in targets.items() if note]


def is_person_page(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>Forecasts for one person</title>" in file.read(1000)


def _risks(found: Explanation) -> list[dict[str, Any]]:
    """Those that the person does not have today come first, the likeliest at the top."""
    if found.risks is None:
        return []
    targets, rows = {entry["name"]: entry for entry in found.targets}, []
    known = found.risks.dropna(subset="probability").set_index("condition")
    for condition in (one for one in found.conditions if one.name in known.index):
        today, chance = known.loc[condition.name, ["today", "probability"]]
        state = "Not known" if pd.isna(today) else "Present" if today else "Absent"
        rule = w.rule_text(condition.rule, targets)
        rows.append({"label": condition.label, "rule": rule, "today": state, "chance": chance})
    rows.sort(key=lambda row: (row["today"] == "Present", -row["chance"]))
    if len(absent := [w.lower_first(row["label"]) for row in rows if row["today"] == "Absent"]) > 1:
        rule = f"At least one of {w.listing(absent)}"
        rows.insert(0, {"label": ANY_LABEL, "rule": rule, "today": "", "chance": known["probability"][ANY]})
    return rows


def _panel(found: Explanation, entry: dict[str, Any], asked: pd.Series) -> dict[str, Any]:
    own = found.attributions[found.attributions["target"] == entry["name"]]
    places = w.decimals(asked["upper"] - asked["lower"], 2)
    noise = (2 * own["standard_error"]).clip(lower=WEAKEST * (asked["upper"] - asked["lower"]))
    named = own[(own["kind"] != "other") & (own["attribution"].abs() > noise)][:EVENTS_SHOWN]
    events = list(zip(named["event"], named["attribution"], strict=True))
    if len(own) > len(named):
        events.append(
            (
                "All other events together" if len(named) else "All events together; none stands out",
                own["attribution"].drop(named.index).sum(),
            )
        )
    largest = max(abs(effect) for _, effect in events) or 1
    fine = min(max(w.decimals(largest, 2), places), places + 2)
    return {
        "label": entry["label"],
        "unit": w.unit_name(entry["unit"]),
        "forecast": w.number(asked["forecast"], places),
        "interval": f"{w.number(asked['lower'], places)} to {w.number(asked['upper'], places)}",
        "last": w.number(asked["last_value"], places) if pd.notna(asked["last_value"]) else "",
        "baseline": w.number(own["baseline"].iloc[0], fine),
        "total": w.number(asked["forecast"], fine),
        "events": [(text, w.number(effect, fine, signed=True), effect / largest) for text, effect in events],
        "chances": [
            (w.percent(asked[limit.column]), w.threshold_name(limit.high, limit.value))
            for limit in thresholds_of(entry)
            if pd.notna(asked[limit.column])
        ],
        "svg": render(_chart, found, entry, formats=["svg"])["svg"],
    }


def _chart(found: Explanation, entry: dict[str, Any]) -> Figure:
    history = found.history[found.history["target"] == entry["name"]]
    ahead = found.forecasts[found.forecasts["target"] == entry["name"]].dropna(subset="forecast")
    time = found.now + ahead["years"] + found.window_years / 2  # the middle of the window that is forecast
    figure = Figure(figsize=(3.9, 1.9))
    axes = figure.add_axes((0.095, 0.12 if found.dated else 0.19, 0.72, 0.79 if found.dated else 0.72))
    many = len(history) > MOST_POINTS
    axes.plot(history["time"], history["value"], "o", color=INK, markersize=2.8, markeredgewidth=0, rasterized=many)
    axes.fill_between(time, ahead["lower"], ahead["upper"], color=COLOURS[0], alpha=0.2, linewidth=0)
    axes.plot(time, ahead["forecast"], color=COLOURS[0])
    asked = ahead["years"] == found.years
    axes.vlines(time[asked], ahead["lower"][asked], ahead["upper"][asked], color=COLOURS[0], linewidth=1.1)
    axes.plot(time[asked], ahead["forecast"][asked], "o", color=COLOURS[0], markersize=5.5, markeredgecolor="white")
    axes.axvline(found.now, **REFERENCE)
    above: dict = {"xycoords": axes.get_xaxis_transform(), "textcoords": "offset points", "size": 7}
    axes.annotate("Readings" if len(history) else "No readings", (found.now, 1), (-4, 3), ha="right", **above)
    axes.annotate("Forecast", (found.now, 1), (4, 3), color=COLOURS[0], **above)

    start = min(found.now - 2, found.history["time"].min() if len(found.history) else found.now)
    span = time.max() - start
    axes.set_xlim(start - 0.03 * span, time.max() + 0.03 * span)
    axes.margins(y=0.15)
    axes.set_ylim(axes.get_ylim())
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 4, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_xlabel("" if found.dated else "Age", labelpad=1)
    if ahead["age"].iloc[0] >= ADULT_AGE:  # the bands are for adults
        _bands(axes, entry)
    return figure


def _bands(axes: Axes, entry: dict[str, Any]) -> None:
    low, high = axes.get_ylim()
    bands = sorted(entry["bands"], key=lambda band: band["from"])
    for band, end in zip(bands, [*(band["from"] for band in bands[1:]), high], strict=False):
        bottom, top = max(band["from"], low), min(end, high)
        if bottom >= top:
            continue
        beyond = sum(bool(limit.is_beyond(band["from"])) for limit in thresholds_of(entry))
        colour = BAND_COLOURS[min(beyond, len(BAND_COLOURS) - 1)]
        axes.axhspan(bottom, top, facecolor=colour, edgecolor="white", linewidth=0.6, zorder=0)
        if top - bottom > 0.065 * (high - low):
            place: dict = {"transform": axes.get_yaxis_transform(), "va": "center"}
            axes.text(1.02, (bottom + top) / 2, fit(band["name"], 13), size=7, color=GREY, **place)
