"""Which inputs matter over the cohort: forecasts of some scored people, with one input at a time taken away."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ehrbert.cohort.codes import FEWEST_HOLDERS, first_records
from ehrbert.evaluation.experiment import Ablation, Experiment
from ehrbert.evaluation.metrics import Z
from ehrbert.evaluation.subgroups import ALL_TARGETS
from ehrbert.features.tokens import CODED_INPUTS, INPUT_OF_KIND
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.inference import Regressor, run_model
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.study import Study
from ehrbert.timeline.records import DEMOGRAPHICS, Records
from ehrbert.timeline.windows import Windows

MOST_WINDOWS, MOST_EVENTS = 1000, 300_000  # of the people who are forecast again
MOST_CODES = 8  # that are taken away singly
READINGS, CODES, SINGLE_CODES, PERSON = "Readings", "Codes", "The codes that move forecasts most", "The person"


@dataclass
class Input:
    """`items` marks its events among the records' items. It is None for a fact about the person."""

    heading: str
    name: str
    items: np.ndarray | None = None


def inputs_of(study: Study, codes: np.ndarray) -> list[Input]:
    """Each target's readings, each other kind of event, the items `codes`, and age and the demographics."""
    cohort, items = study.cohort, study.cohort.records.items
    kind, target = np.array([INPUT_OF_KIND.get(kind, "") for *_, kind in items]), cohort.labeller.target_of_item
    found = [Input(READINGS, name, target == number) for number, name in enumerate(cohort.target_names)]
    found.append(Input(READINGS, "other measurements", (kind == "measurements") & (target < 0)))
    found += [Input(CODES, f"all {name}", kind == name) for name in CODED_INPUTS]
    found += [Input(SINGLE_CODES, study.code_names[items[i][0]], np.arange(len(items)) == i) for i in codes]
    return found + [Input(PERSON, name) for name in ("age", *DEMOGRAPHICS)]


def sample_rows(study: Study, is_scored: np.ndarray) -> np.ndarray:
    """The cohort's rows that are forecast again: one each of some of the people whom `is_scored` marks."""
    cohort, person = study.cohort, study.cohort.windows.person
    rows = np.random.default_rng(0).permutation(np.flatnonzero(is_scored[person]))
    rows = rows[np.sort(np.unique(person[rows], return_index=True)[1])][:MOST_WINDOWS]
    sizes = np.diff(cohort.records.bounds)[person[rows]]
    return np.sort(rows[np.cumsum(sizes) - sizes < MOST_EVENTS])


class _Histories:
    """A copy of the history of each of a cohort's `rows`, to be edited and forecast."""

    def __init__(self, model: Regressor, processor: EHRBertProcessor, study: Study, rows: np.ndarray) -> None:
        self.model, self.processor, windows = model, processor, study.cohort.windows[rows]
        people, self.windows = study.cohort.records.take(windows.person), replace(windows, person=np.arange(len(rows)))
        people = people.take(self.windows.person, self.windows.slices(people.keys)[1])
        self.is_read = np.diff(processor.concepts.lookup(people)[1]) > 0
        self.people = replace(people, items=[*people.items, ("", "", "visit")])  # an event that only keeps its visit

    def without(self, items: np.ndarray) -> tuple[Records, np.ndarray]:
        """The histories without the marked items, and the people for whom that changes an input."""
        people, is_taken = self.people, (items & self.is_read)[self.people.item]
        edited = replace(people, item=np.where(is_taken, len(items), people.item.astype(np.int32)))
        return edited, np.unique(people.person[is_taken])

    def forecast(self, edited: Records, people: np.ndarray) -> np.ndarray:
        """[people, the model's targets]."""
        encoded = self.processor.encode(edited, self.windows[people])
        logits = run_model(self.model, encoded, np.arange(len(people)))
        return Calibration.of(self.processor).centre_and_spread(encoded.evidence, logits)[0]


def influential_codes(model: Regressor, processor: EHRBertProcessor, study: Study) -> np.ndarray:
    """The items whose holders' forecasts differ most from others' in what all codes add. No label is used."""
    histories = _Histories(model, processor, study, sample_rows(study, np.ones(len(study.split), bool)))
    people, items = histories.people, study.cohort.records.items
    is_code = np.array([INPUT_OF_KIND.get(kind) in CODED_INPUTS for *_, kind in items]) & histories.is_read
    events = first_records(people, np.append(is_code, False))
    holders = np.bincount(people.item[events], minlength=len(items))
    if not len(common := np.flatnonzero(holders >= FEWEST_HOLDERS)):
        return common
    usual, bare = (
        histories.forecast(some, histories.windows.person) for some in (people, histories.without(is_code)[0])
    )
    added, sums = (usual - bare) / processor.scales.scale, np.zeros((len(items), len(processor.targets)))
    np.add.at(sums, people.item[events], (added - added.mean(axis=0))[people.person[events]])
    return common[np.argsort(-(sums[common] ** 2).sum(axis=1) / holders[common], kind="stable")[:MOST_CODES]]


def forecast_without_each(
    model: Regressor, processor: EHRBertProcessor, study: Study, rows: np.ndarray, codes: np.ndarray | None = None
) -> Ablation:
    """Forecast the cohort's `rows` without each of `inputs_of`. `codes` are by default the `influential_codes`.

    Events are taken out of the record. A fact about the person is exchanged for that of another of these people.
    """
    codes = influential_codes(model, processor, study) if codes is None else codes
    histories, inputs, names = (
        _Histories(model, processor, study, rows),
        inputs_of(study, codes),
        study.cohort.target_names,
    )
    other, columns = np.random.default_rng(0).permutation(len(rows)), list(map(names.index, processor.target_names))
    found = np.full((len(rows), len(inputs), len(names)), np.nan)
    for number, one in enumerate(inputs):
        if one.items is not None:
            edited, changed = histories.without(one.items)
        else:
            edited, changed = _exchanged(histories.people, histories.windows, one.name, other)
        if len(changed) and one.name not in processor.without:
            found[changed[:, None], number, columns] = histories.forecast(edited, changed)
    return Ablation(codes, found)


def _exchanged(people: Records, windows: Windows, fact: str, other: np.ndarray) -> tuple[Records, np.ndarray]:
    """Everyone with the `fact` of an `other` person, and those for whom it differs."""
    if fact == "age":
        lived = windows.cutoff - people.birth
        return replace(people, birth=windows.cutoff - lived[other]), np.flatnonzero(lived != lived[other])
    answers = getattr(people, fact)
    return replace(people, **{fact: answers[other]}), np.flatnonzero(answers != answers[other])


def input_effects(experiment: Experiment, model: str, targets: list[int]) -> pd.DataFrame:
    """For each input, the share by which RMSE rises without it: for each of `targets`, and as a mean over them.

    The mean has a `margin`, half its 95% interval.
    """
    study, rows, fewest = experiment.study, [], experiment.disclosure.fewest
    sample = np.searchsorted(experiment.rows, sample_rows(study, experiment.is_scored))
    labels = experiment.labels[sample]
    targets = [target for target in targets if (~np.isnan(labels[:, target])).sum() >= fewest]
    usual = np.nan_to_num((experiment.forecasts[model].mean[sample] - labels)[:, targets]) ** 2
    ablation = experiment.without.get(model) if targets and usual.sum(axis=0).all() else None
    for one, forecasts in (
        zip(inputs_of(study, ablation.codes), ablation.forecasts.swapaxes(0, 1), strict=True) if ablation else ()
    ):
        errors = (forecasts - labels)[:, targets]
        if (~np.isnan(errors)).any(axis=1).sum() < fewest:
            continue
        squares = np.where(np.isnan(errors), usual, errors**2)
        ratio = np.sqrt(squares.sum(axis=0) / usual.sum(axis=0))
        influence = (ratio / 2 * (squares / squares.sum(axis=0) - usual / usual.sum(axis=0))).mean(axis=1)
        rows.append((one.heading, one.name, ALL_TARGETS, ratio.mean() - 1, Z * np.linalg.norm(influence)))
        shown = np.where((~np.isnan(errors)).sum(axis=0) >= fewest, ratio - 1, np.nan)
        rows += [
            (one.heading, one.name, study.cohort.target_names[t], rise, np.nan)
            for t, rise in zip(targets, shown, strict=True)
        ]
    return pd.DataFrame(rows, columns=["heading", "input", "target", "rise", "margin"])
