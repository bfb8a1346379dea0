"""The sentences that the report and the model card share. They are plain text; each template escapes them."""

import math

from ehrbert.evaluation.disclosure import SMALLEST
from ehrbert.evaluation.findings import Findings
from ehrbert.evaluation.people import GROUPINGS
from ehrbert.evaluation.subgroups import ALL_TARGETS, EVERYONE
from ehrbert.report import wording as w
from ehrbert.report.models import MODELS

INTENDED_USE = (
    "For researchers who study how risk factors develop in people like this cohort, or who compare forecasting "
    "methods. It is research software and not a medical device: it is not for diagnosis, treatment or any other "
    "decision about a person."
)
DISCLOSURE = (
    f"Counts are rounded to the nearest {SMALLEST}, so they may not add up, and any count below {SMALLEST}, zero "
    f"included, is shown as <{SMALLEST}. A value that would rest on or reveal a smaller group is left out, shown as "
    f"{w.WITHHELD}, or given as a bound. Percentages that describe people are made from the rounded counts."
)
FORMATS = {"omop": "OMOP", "meds": "MEDS", "fhir": "FHIR", "synthea": "Synthea"}


def simulation_warning(found: Findings) -> str:
    if found.simulated:
        return "The data is simulated. No real person is in it, and these results say nothing about real people."
    if found.checkpoint and found.checkpoint["simulated"]:
        return "The model was first trained on simulated people."
    return ""


def headline(found: Findings) -> list[str]:
    people = "people who were held out from training" if found.is_held_out else f"people of {found.source}"
    if found.command == "compare":
        people = f"people, by {found.folds}-fold cross-validation"
    sentences = [f"Forecasts {w.years(found.design.gap_years)} ahead were checked on {w.about(found.scored)} {people}."]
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
    shown = set(found.metrics["target"])
    if unscored := [found.targets[name]["label"] for name in found.labels["target"] if name not in shown]:
        sentences.append(f"Too few people have a label to report on: {w.listing(unscored)}.")
    return sentences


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
    return f"The source is {found.source} ({kind}), with {w.about(found.flow['people'].iloc[0])} people. {dates}"


def windows(found: Findings) -> str:
    design = found.design
    cutoff = f"{w.years(design.gap_years + design.window_years)} before each person's last target reading"
    if design.index_date is not None:
        cutoff = f"on {design.index_date} for everyone"
    elif design.index_visit is not None:
        cutoff = f"at each person's visit number {design.index_visit}"
    hospital = (
        "Readings from inpatient and emergency visits are neither labels nor inputs."
        if design.readings == "routine"
        else "Readings from inpatient and emergency visits count like any others."
    )
    return (
        f"The cut-off lies {cutoff}, and no forecast reads past it. A label is the mean of a target's daily means in a "
        f"{design.window_years:g}-year window that starts {w.years(design.gap_years)} after the cut-off. {hospital} "
        "A person without a reading in that window is not scored on that target; no label is imputed."
    )


def inputs(found: Findings) -> str:
    if not found.checkpoint and found.command == "evaluate":
        return "The model reads the record up to the cut-off. Its own card lists its inputs and its training data."
    if not (saved := found.checkpoint):
        return (
            "Models read the record up to the cut-off: age, sex, race, ethnicity, conditions, drugs, procedures, "
            "observations and measurements, less any that the model or the command leaves out."
        )
    kinds = {"measurements": "measurement", "conditions": "condition group", "drugs": "drug"}
    kinds |= {"procedures": "procedure", "observations": "observation"}
    read = [] if "age" in saved["without"] else ["age"]
    read += list(saved["categories"])
    read += [f"{size:,} {kinds[kind]}{'s' if size > 1 else ''}" for kind, size in saved["inputs"].items() if size]
    return "The model reads {}. Training covered ages {:g} to {:g} at the cut-off.".format(
        w.listing(read), *saved["ages"]
    )


def _head(found: Findings) -> str | None:
    return found.network["head"] if found.network else "blend" if "ehrbert" in found.models else None


def description(found: Findings, model: str) -> str:
    """`evaluate` calls a saved model `ehrbert`, whatever its preset."""
    if model == "ehrbert" and _head(found) == "correction":
        return "a Gaussian process, a ridge regression, a small network for each target, and a transformer"
    return MODELS["paper" if model == "ehrbert" and _head(found) != "blend" else model][1]


def _transformer_gain(found: Findings) -> str:
    if found.transformer_gain is None:
        return "This run did not measure how much the transformer adds."
    gain, low, high = found.transformer_gain
    verdict = "It helped" if low > 0 else "It did harm" if high < 0 else "That is no clear difference"
    change = w.interval(-100 * gain, -100 * high, -100 * low, 1, signed=True).replace(" (", "% (95% CI ")
    return (
        f"Against the same model without its transformer (no_transformer), RMSE changed by {change}, as a mean over "
        f"the targets. {verdict}."
    )


def parts(found: Findings) -> str:
    """Everything that has a hand in the forecasts of the model that the page is about."""
    shape, transformer = found.network, "a transformer"
    if shape:
        size = f"{shape['num_hidden_layers']} layers, {shape['hidden_size']} wide"
        transformer = f"a transformer of {size}, over the latest {shape['max_tokens']:,} tokens of the record"
    if _head(found) == "blend":
        forecast = (
            f"EHRBert takes a weighted mean of two forecasts. One is from {transformer}. It reads one visit after "
            "another, and was trained to forecast from many cut-offs along each training person's whole record. The "
            "other is from a Gaussian process over the person's readings of the targets, improved by a ridge "
            "regression on summaries of the history. Tuning people set the weights for each target. A reading far "
            f"from a person's steady ones counts for little. {_transformer_gain(found)}"
        )
    elif _head(found) == "correction":
        forecast = (
            "This model makes a forecast in four parts. A Gaussian process over the person's readings of the targets "
            "gives a first forecast. A ridge regression improves on it from summaries of the whole history. A small "
            "network for each target adds a curve, from that target's own summaries. Last, small networks read all "
            f"the summaries beside {transformer}, and add a correction. {_transformer_gain(found)}"
        )
    elif shape:
        head = "one linear layer" if shape["head"] == "linear" else "a multi-target regression head"
        forecast = f"A forecast comes from {transformer}, and {head}."
    else:
        return ""
    stages = set(found.curves["stage"][found.curves["model"] == found.model])
    pretrained = " The transformer was pre-trained to fill in masked codes." * ("pre-training" in stages)
    line = " Recalibration passes the result through a straight line for each target." * (
        "recalibrated" in found.models
    )
    return (
        f"{forecast}{pretrained}{line} The forecast is then kept within plausible ranges, and in agreement with "
        "related targets. Intervals and threshold probabilities come from a regression of the error's size, and the "
        "quantiles of the errors of people who were set aside for that."
    )


def validation(found: Findings) -> str:
    refit = " EHRBert's ridge regression is then fitted again, to both." * (_head(found) == "blend")
    fitted = (
        "Vocabularies, scales and weights are fitted to training people; tuning people choose when to stop and size "
        f"the intervals.{refit} The simple baselines are fitted to both. The scored people play no part in any of it."
    )
    if found.command == "train":
        split = "People are split by a hash of their ids, unless the source brings its own splits."
        return f"{split} {fitted} {_shared_people(found, 'The model that it started from')}".strip()
    if found.command == "compare":
        return f"People are put into {found.folds} folds by a hash of their ids, and scores pool the folds. {fitted}"
    who = "Only held-out people are scored" if found.is_held_out else "About a fifth of the cohort is scored"
    baselines = (
        "Everyone in the cohort is scored, beside simple baselines that are cross-validated on this source."
        if found.scored_all
        else f"{who}. The simple baselines, and any recalibration, are fitted to the others."
    )
    return f"A saved model is scored with its weights unchanged. {baselines} {_shared_people(found, 'The model')}"


def _shared_people(found: Findings, model: str) -> str:
    if (overlap := found.overlap) is None:
        return ""
    if not overlap.is_checked:
        return (
            f"{model} does not record all whom it was fitted to. If any of them are among the scored people, the "
            "scores are too good."
        )
    if overlap.is_own:
        return f"{model} was fitted to other people of this source, so this is not an external validation."
    limit = math.ceil(20 * overlap.at_most) * 5
    reach = f"allows that up to {limit}% of the cohort are among them" if limit < 100 else "has too few people to go by"
    return (
        f"{model} holds a sum over the people whom it was fitted to. No overlap with them was found, but the check "
        f"{reach}. This is an external validation only if the two sources are known to be apart."
    )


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
