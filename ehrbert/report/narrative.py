"""The sentences that the report and the model card share. They are plain text; each template escapes them."""

from ehrbert.cohort.followup import OUTCOMES
from ehrbert.evaluation.attrition import ANY_TARGET
from ehrbert.evaluation.description import GROUPINGS
from ehrbert.evaluation.findings import Findings
from ehrbert.evaluation.metrics import Z
from ehrbert.evaluation.subgroups import ALL_TARGETS, EVERYONE
from ehrbert.report import wording as w

INTENDED_USE = (
    "For researchers who study how risk factors develop in people like this cohort, or who compare forecasting "
    "methods. It is research software and not a medical device: it is not for diagnosis, treatment or any other "
    "decision about a person."
)
FORMATS = {"omop": "OMOP", "meds": "MEDS", "fhir": "FHIR", "synthea": "Synthea"}
# A target is called miscalibrated where the 95% interval excludes the ideal, and the estimate is at least this far off.
BIAS_IN_RMSE, SLOPE_OFF, COVERAGE_OFF = 0.1, 0.1, 0.03


def disclosure(found: Findings) -> str:
    step, fewest = found.disclosure.step, found.disclosure.fewest
    if step == 1:
        return (
            "Counts are exact, however small, so this is only for data that may be shown that way. A mean or a score "
            f"of fewer than {fewest} people is left out, or shown as {w.WITHHELD}."
        )
    return (
        f"No small counts are shown. Counts are rounded to the nearest {step}, so they may not add up, and one "
        f"from 1 to {step - 1} is shown as <{step}. A value that would rest on or reveal a smaller group is left out, "
        f"shown as {w.WITHHELD}, or given as a bound. Percentages of people are made from the rounded counts."
    )


def simulation_warning(found: Findings) -> str:
    if found.simulated:
        return "The data is simulated. No real person is in it, and these results say nothing about real people."
    if found.checkpoint and found.checkpoint["simulated"]:
        return "The model was first trained on simulated people."
    return ""


def headline(found: Findings) -> list[str]:
    people = "people who were held out from training" if found.is_held_out else f"people of {found.source}"
    if found.command == "compare" and found.folds > 1:
        people = f"people, by {found.folds}-fold cross-validation"
    step = found.disclosure.step
    people += "" if found.scored_windows is None else f", at {w.about(found.scored_windows, step)} cut-offs"
    people += "" if found.design.split_date is None else f", from {found.design.split_date} on"
    sentences = [
        f"Forecasts {w.years(found.design.gap_years)} ahead were checked on {w.about(found.scored, step)} {people}."
    ]
    if found.overlap and not found.overlap.is_checked:
        sentences.append("Whether the saved model had already been fitted to them is not known.")
    for model in found.featured:
        sentences += _against_baselines(found, model)
    overall = found.subgroups[(found.subgroups["target"] == ALL_TARGETS) & (found.subgroups["group"] == EVERYONE)]
    for row in overall.itertuples():
        if (held := w.percent(row.coverage, row.coverage_floor)) != w.WITHHELD:
            doubt = " They are too narrow." if row.coverage_high < 0.89 else ""
            doubt = " They are wider than they need be." if row.coverage_low > 0.91 else doubt
            sentences.append(
                f"Its 90% intervals held the measured value {held.replace('>', 'over ')} of the time.{doubt}"
            )
    sentences += _miscalibrated(found) + _unmeasured(found)
    shown = set(found.metrics["target"])
    if unscored := [found.targets[name]["label"] for name in found.labels["target"] if name not in shown]:
        sentences.append(f"Too few people have a label to report on: {w.listing(unscored)}.")
    return sentences


def _miscalibrated(found: Findings) -> list[str]:
    targets = []
    for row in found.metrics[found.metrics["model"] == found.model].itertuples():
        entry, faults = found.targets[row.target], []
        if abs(row.bias) > max(row.bias_margin, BIAS_IN_RMSE * row.rmse):
            size = f"{w.number(abs(row.bias), w.decimals(row.bias, 2))} {w.unit_name(entry['unit'])}".strip()
            faults.append(f"{size} too {'high' if row.bias > 0 else 'low'} on average")
        if abs(row.slope - 1) > max(row.slope_margin, SLOPE_OFF):
            faults.append(f"too {'extreme' if row.slope < 1 else 'cautious'}, with a slope of {w.number(row.slope, 2)}")
        if 0.9 - row.coverage > max(Z * (0.9 * 0.1 / row.people) ** 0.5, COVERAGE_OFF):
            faults.append(f"intervals held only {w.percent(row.coverage)}")
        targets += [f"{entry['label']} ({'; '.join(faults)})"] if faults else []
    return [f"Its forecasts appear miscalibrated for {w.listing(targets)}."] if targets else []


def _unmeasured(found: Findings) -> list[str]:
    measured = found.outcomes.set_index(["target", "outcome"]).loc[ANY_TARGET, OUTCOMES[0]]
    if found.design.counts_back:
        return ["The cut-off is set by each person's last reading, which looks ahead. The follow-up tables check that."]
    if not measured["share"] < 1:
        return []
    eligible = w.about(measured["eligible"], found.disclosure.step)
    return [f"Of {eligible} eligible people, {w.percent(measured['share'])} were measured in the label window."]


def _against_baselines(found: Findings, model: str) -> list[str]:
    own = found.metrics[found.metrics["model"] == model].dropna(subset="best_baseline")
    name = "The recalibrated model" if model == "recalibrated" else w.model_name(model)
    if not len(own) or len(found.models) == 1:
        return [f"{name} had no simple baseline beside it."] if len(found.metrics) else []
    if (own["best_baseline"] == model).any():
        return [f"Only simple baselines were compared. {name} did best over all targets."]
    outcomes = {
        "better than the best simple baseline": sum(own["difference_high"] < 0),
        "worse than the best simple baseline": sum(own["difference_low"] > 0),
    }
    outcomes["not clearly different from the best simple baseline"] = len(own) - sum(outcomes.values())
    parts = [(outcome, times) for outcome, times in outcomes.items() if times]
    if len(parts) == 1:
        return [f"{name} was {parts[0][0]}{' on each target' * (len(own) > 1)}."]
    later = [f"{outcome.removesuffix(' the best simple baseline')} it on {times}" for outcome, times in parts[1:]]
    return [f"{name} was {w.listing([f'{parts[0][0]} on {parts[0][1]} of {len(own)} targets', *later])}."]


def groups(found: Findings) -> str:
    absent = [heading.lower() for heading in GROUPINGS.values() if heading not in set(found.subgroups["heading"])]
    name = "the recalibrated model" if found.model == "recalibrated" else w.model_name(found.model)
    return (
        f"These scores are for {name}. Age and length of history are taken at the cut-off, and split near the cohort's "
        "thirds. Groups that are too small to report are left out."
        + (f" There are no groups to compare by {w.listing(absent)}." if absent else "")
    )


def source(found: Findings) -> str:
    if found.years:
        dates = "The cohort's records run from about {} to {}.".format(*found.years)
    else:
        dates = "Calendar years are not given."
    kind = FORMATS.get(found.format, found.format)
    people = f"{w.about(found.flow['people'].iloc[0], found.disclosure.step)} people"
    people = f"and an index file names {people}" if found.design.has_index_file else f"with {people}"
    return f"The source is {found.source} ({kind}), {people}. {dates}"


def limits(found: Findings) -> list[str]:
    return [
        *filter(None, [simulation_warning(found)]),
        "The results are from one source. Errors elsewhere may be larger; the evaluate command measures them.",
        "Only people who were measured again years later can be scored, and they differ from those who were not.",
        "Forecasts assume the usual care of this source, treatment that starts after the cut-off included. They are "
        "associations, and do not say what would happen under another treatment.",
        "A label is a mean of few noisy readings, which sets a floor under every model's error.",
        "Intervals aim at 90% over everyone, which does not ensure it in each group. Nothing was done to equalise "
        "errors between groups, and small groups could not be checked.",
        "Confidence intervals reflect the sample of scored people, not another training run, and are not corrected "
        "for the number of comparisons.",
        "At prediction time, implausible values and unknown codes or units are left out and counted. A person with no "
        "usable history gets no forecast, nor does one far outside the ages at which a target had labels.",
    ]
