"""The Methods that the report and the model card share. They are plain text; each template escapes them."""

import math

from ehrbert.cohort.checks import HISTORY_YEARS, MOST_FORWARD
from ehrbert.evaluation.findings import Findings
from ehrbert.evaluation.outside import MADE_ELSEWHERE
from ehrbert.report import wording as w
from ehrbert.report.models import MODELS


def windows(found: Findings) -> str:
    design = found.design
    cutoff = f"{w.years(design.gap_years + design.window_years)} before each person's last target reading"
    if design.index_date is not None:
        cutoff = f"on {design.index_date} for everyone"
    elif design.index_visit is not None:
        cutoff = f"at each person's visit number {design.index_visit}"
    elif design.has_index_file:
        cutoff = "at each row of the authors' index file"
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


def looking_ahead(found: Findings) -> str:
    if not found.design.counts_back:
        return ""
    sample = f" It uses up to {MOST_FORWARD:,} people." if found.flow["people"].max() > MOST_FORWARD else ""
    return (
        "The cut-off is counted back from each person's last target reading, so choosing it looks ahead: everyone who "
        "is scored lived and came back, and people with short records are missing. As a check, people who were not "
        "fitted, in the cohort or not, are also forecast from a forward cut-off: their first target reading after "
        f"{w.years(HISTORY_YEARS)} of record{' and after the split date' * (found.design.split_date is not None)}. "
        f"Those histories are shorter and those people younger, so the errors differ for that reason too.{sample}"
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
    if model not in MODELS:
        return found.own_models.get(model, "")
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
    if MADE_ELSEWHERE in found.own_models.values():
        fitted += " Whether that holds for the forecasts that were made elsewhere is for their makers to say."
    if found.command == "compare" and found.folds > 1:
        return f"People are put into {found.folds} folds by a hash of their ids, and scores pool the folds. {fitted}"
    if found.command != "evaluate":
        return f"{_split(found)} {fitted} {_shared_people(found, 'The model that it started from')}".strip()
    who = "Only held-out people are scored" if found.is_held_out else "A part of the cohort is scored"
    baselines = (
        "Everyone in the cohort is scored, beside simple baselines that are cross-validated on this source."
        if found.scored_all
        else f"{who}. The simple baselines, and any recalibration, are fitted to the others. {_split(found)}"
    )
    return f"A saved model is scored with its weights unchanged. {baselines} {_shared_people(found, 'The model')}"


def _split(found: Findings) -> str:
    design, who = found.design, "People are split by a hash of their ids, unless the source brings its own splits."
    if found.split_by_file:
        who = "People are split as the index file says."
    elif design.split_date is not None and (design.has_index_file or design.index_visit is not None):
        who = (
            "People with cut-offs only after the split date are held out, and so, by a hash of their ids, are a fifth "
            "of those who could serve on both sides. A source with splits of its own keeps them."
        )
    if design.split_date is None:
        return who
    earlier = " The fitted windows are counted back from the last reading by then." * (design.index_date is not None)
    saved = " The saved model may have learnt from later years." * (found.overlap is not None)
    return (
        f"{who} Nothing dated after {design.split_date} is fitted here, labels included, and only cut-offs from that "
        f"date on are scored.{earlier}{saved}"
    )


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
