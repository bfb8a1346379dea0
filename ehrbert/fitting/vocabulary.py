"""Fit a processor: vocabulary, deciles and scales, from the records and labels of the training people alone."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import skew
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from ehrbert.clinical.grouping import group_codes, group_drugs
from ehrbert.errors import EHRBertError
from ehrbert.features.icd import icd_prefixes
from ehrbert.features.tokens import (
    CODED_INPUTS,
    INPUT_OF_KIND,
    SPECIAL_TOKENS,
    STAY_TOKENS,
    measurement_name,
    tokens_of,
)
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.study import Study
from ehrbert.timeline.arrays import ColumnBuffer, run_starts
from ehrbert.timeline.records import DEMOGRAPHICS, Records
from ehrbert.timeline.windows import Windows

MIN_PEOPLE = 21  # anything held by fewer could single someone out
MIN_LABELS = 30  # training people with a label, for a target to be learnt
TAIL_PEOPLE = 10  # no decile edge lies among this many of the lowest or the highest values
OUTLIERS = 3  # at least this many values at each end are pulled in, before a mean is taken
# The first codes are summarised, and routine procedures and questions must not crowd out diagnoses and drugs.
RANK_WEIGHTS = {"procedures": 0.2, "observations": 0.2}
FIRST_LOCAL_CONCEPT = 2_000_000_000  # OMOP's range for a site's own concepts


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    """What a processor is fitted under.

    Args:
        without: Inputs to leave out.
        scaling: Of the targets: "minmax" or "standard".
        vocabulary_size: The most tokens for each kind of code, such as conditions.
        max_measurements: The most measurements, besides the targets.
        max_tokens: The longest input.
        positions: "tokens" or "visits", as in `EHRBertConfig`. A model of visits is fitted to whole records, reads
            values as numbers and not as deciles, damps their outliers, and groups ICD codes by their prefixes.
    """

    without: tuple[str, ...] = ()
    scaling: str = "minmax"
    vocabulary_size: int = 500
    max_measurements: int = 200
    max_tokens: int = 512
    positions: str = "tokens"


class Holders(NamedTuple):
    """The people who have an item, in order. Each one's latest value alone, so that no long stay sets a decile."""

    person: np.ndarray
    value: np.ndarray


def fit_processor(study: Study, train: np.ndarray, settings: InputSettings) -> EHRBertProcessor:
    """`train` marks the training people."""
    cohort, records = study.cohort, study.cohort.records
    by_visit = settings.positions == "visits"
    histories = cohort.whole_records(train) if by_visit else cohort.histories(train)
    targets = fit_targets(study, train, settings.scaling)
    found = _find_holders(records, histories, settings.without)
    measurements = (
        []
        if "measurements" in settings.without
        else _fit_measurements(study, found, targets, settings.max_measurements)
    )
    measurements = list(map(with_one_token, measurements)) if by_visit else measurements
    codes = _fit_codes(study, found, settings.vocabulary_size, by_prefix=by_visit)
    categories = {}
    for name in DEMOGRAPHICS:
        counts = pd.Series(records.demographic(name, histories)).value_counts()
        categories[name] = [] if name in settings.without else sorted(set(counts.index[counts >= MIN_PEOPLE]) - {""})
    return EHRBertProcessor(
        build_tokenizer(measurements, codes),
        catalogue=study.data.catalogue.to_dict(),
        targets=targets,
        measurements=measurements,
        codes=codes,
        categories=categories,
        ages=age_range(records, cohort.windows[train[cohort.windows.person]]),
        windows={"gap_years": cohort.design.gap_years, "window_years": cohort.design.window_years},
        without=list(settings.without),
        max_tokens=settings.max_tokens,
        readings=cohort.design.readings,
        stay_tokens=None if by_visit else STAY_TOKENS,
    )


def with_one_token(measurement: dict[str, Any]) -> dict[str, Any]:
    return measurement | {"token": f"{measurement_name(measurement['code'], measurement['unit'])} value"}


def _find_holders(
    records: Records, histories: Windows, without: tuple[str, ...]
) -> dict[tuple[str, str, str], Holders]:
    """For each item that is an input and stands in some history, in the order of the items' names."""
    used = np.array([INPUT_OF_KIND.get(kind, "") not in ("", *without) for *_, kind in records.items])
    needs_value, pile = np.array([kind == "measurement" for *_, kind in records.items]), ColumnBuffer()
    for rows, part, _ in records.histories(histories):
        events = np.flatnonzero(used[part.item] & (np.isfinite(part.value) | ~needs_value[part.item]))
        events = events[np.argsort(part.item[events], kind="stable")]
        latest = events[np.roll(run_starts(part.item[events], part.person[events]), -1)]
        person = histories.person[rows].astype(np.int32)[part.person[latest]]
        pile.add(item=part.item[latest], person=person, value=part.value[latest])
    held = pile.columns()
    order = np.argsort(held["item"], kind="stable")
    groups = np.split(order, np.flatnonzero(run_starts(held["item"][order])))[1:]
    found = {
        records.items[held["item"][rows[0]]]: Holders(held["person"][rows], held["value"][rows]) for rows in groups
    }
    return {item: found[item] for item in sorted(found)}


def build_tokenizer(measurements: list[dict[str, Any]], codes: list[dict[str, Any]]) -> PreTrainedTokenizerFast:
    tokens = dict.fromkeys(SPECIAL_TOKENS.values())
    for entry in measurements:
        tokens |= dict.fromkeys(tokens_of(entry))
    for entry in codes:
        while entry["token"] in tokens:  # a user's code may be spelt like a special token or a decile
            entry["token"] += "'"
        tokens[entry["token"]] = None
    model = WordLevel({token: number for number, token in enumerate(tokens)}, unk_token=SPECIAL_TOKENS["unk_token"])
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model), **SPECIAL_TOKENS)


def rounded(value: float, digits: int = 4) -> float:
    return float(f"{value:.{digits}g}")


def robust_range(values: np.ndarray) -> tuple[float, float]:
    """The means of the lowest and of the highest values, in place of a minimum and a maximum that are one person's."""
    ordered = np.sort(values)
    count = min(MIN_PEOPLE, max(len(ordered) // 4, 1))
    return rounded(ordered[:count].mean()), rounded(ordered[-count:].mean())


def age_range(records: Records, windows: Windows) -> list[float]:
    """The whole years that these windows' cut-offs span. Each person counts once at each end."""
    ages = pd.Series(records.age(windows)).groupby(windows.person)
    low, high = robust_range(ages.min().to_numpy())[0], robust_range(ages.max().to_numpy())[1]
    return [float(np.floor(low)), float(np.ceil(high))]


def fit_targets(study: Study, train: np.ndarray, scaling: str) -> list[dict[str, Any]]:
    """The targets that have enough labels, with their scales."""
    cohort, targets = study.cohort, []
    rows = train[cohort.windows.person]
    labels = pd.DataFrame(cohort.labels[rows]).groupby(cohort.windows.person[rows]).last().to_numpy()  # one a person
    for entry, column in zip(cohort.targets, labels.T, strict=True):
        values = column[~np.isnan(column)]
        if len(values) < MIN_LABELS or np.ptp(values) == 0:
            continue
        low, high = robust_range(values)
        offset, scale = (low, high - low) if scaling == "minmax" else (values.mean(), values.std())
        logged = bool(entry["range"][0] >= 0 and values.min() > 0 and abs(skew(np.log(values))) < abs(skew(values)))
        shaped = np.log(values) if logged else values
        numbers = {"offset": offset, "scale": scale, "centre": shaped.mean(), "spread": shaped.std()}
        targets.append(
            {"name": entry["name"], "log": logged} | {key: rounded(value, 5) for key, value in numbers.items()}
        )
    if not targets:
        most = int((~np.isnan(labels)).sum(axis=0).max(initial=0))
        raise EHRBertError(
            f"{study.data.name}: too small to train on: a target needs differing labels from {MIN_LABELS} training "
            f"people, and the best has {most} (the cohort holds {cohort.size:,} people)"
        )
    return targets


def _fit_measurements(
    study: Study, found: dict[tuple[str, str, str], Holders], targets: list[dict[str, Any]], most: int
) -> list[dict[str, Any]]:
    ids = study.concept_ids
    common = {
        (code, unit): held.value.astype(np.float64)
        for (code, unit, kind), held in found.items()
        if kind == "measurement" and len(held.person) >= MIN_PEOPLE
    }
    entries, fitted = {entry["name"]: entry for entry in study.cohort.targets}, []
    for target in targets:
        code, unit = entries[target["name"]]["code"], entries[target["name"]]["unit"]
        scales = (
            measurement_scales(common.pop((code, unit)))
            if (code, unit) in common
            else {"mean": target["offset"], "std": target["scale"], "edges": []}
        )
        fitted.append({"code": code, "unit": unit, "target": True, "aliases": []} | scales)
    for code, unit in sorted(common, key=lambda key: -len(common[key]))[:most]:
        fitted.append(
            {"code": code, "unit": unit, "target": False, "aliases": _aliases(code, ids)}
            | measurement_scales(common[code, unit])
        )
    return fitted


def measurement_scales(values: np.ndarray) -> dict[str, Any]:
    """Mean, standard deviation and decile edges of one value a person. None of them moves with an extreme value."""
    ordered = np.sort(values)
    outliers, tail = max(OUTLIERS, len(values) // 200), TAIL_PEOPLE / (len(values) - 1)
    trimmed = ordered.clip(ordered[outliers], ordered[-1 - outliers])  # other measurements have no range check
    edges = [rounded(edge) for edge in np.quantile(ordered, (np.arange(1, 10) / 10).clip(tail, 1 - tail))]
    return {"mean": rounded(trimmed.mean()), "std": rounded(trimmed.std()) or 1.0, "edges": edges}


def _fit_codes(
    study: Study, found: dict[tuple[str, str, str], Holders], size: int, *, by_prefix: bool
) -> list[dict[str, Any]]:
    hierarchy, ids = study.data.hierarchy, study.concept_ids
    fitted = []
    for kind in CODED_INPUTS:
        group, parts = group_drugs if kind == "drugs" else group_codes, defaultdict(list)
        for (code, _, item_kind), held in found.items():
            if INPUT_OF_KIND[item_kind] == kind:
                parts[code].append(held.person)
        holders = {code: _union(people) for code, people in parts.items()}
        edges = hierarchy[hierarchy["kind"] + "s" == kind]
        parents: dict[str, list[str]] = defaultdict(list)
        for code, parent in sorted(set(zip(edges["code"], edges["parent"], strict=True))):
            parents[code].append(parent)
        # A site's own concept, or one in a vocabulary that was cut down, is no public fact: to list it, or a group
        # that only it fills, would show that someone holds it.
        cut_down = _shows_who_holds_what(parents, set(holders))
        common = {code for code, people in holders.items() if len(people) >= MIN_PEOPLE}
        own = {code for code in {*holders, *parents} - common if ids.get(code, 0) >= FIRST_LOCAL_CONCEPT}
        icd = {code: icd_prefixes(code, kind) for code in holders if by_prefix and code not in parents}
        icd = {code: prefixes for code, prefixes in icd.items() if prefixes}
        by_icd, icd_parents = _under_prefixes(icd, holders)
        holders = {
            code: people
            for code, people in holders.items()
            if code not in icd and (code in common or not (cut_down or code in own))
        } | by_icd
        spellings = defaultdict(list)
        for code in sorted(common & icd.keys()):
            spellings[icd[code][0]].append(code)
        if cut_down:
            parents = _above(holders, parents)
        for token, members in group(holders, dict(parents) | icd_parents, size, MIN_PEOPLE).items():
            people = len(_union([holders[code] for code in members if code in holders]))
            entry = {"token": token, "kind": kind}
            if token in icd_parents:  # its narrower codes are found by rule, so no rare one is listed
                members = spellings[token]
                entry |= {"token": [*members, token][0], "icd": token}
            shown = (code for code in members if code == token or code in common or not (cut_down or code in own))
            listed = [name for code in shown for name in (code, *_aliases(code, ids))]
            fitted.append((-people * RANK_WEIGHTS.get(kind, 1), token, entry | {"members": listed}))
    return [entry for *_, entry in sorted(fitted, key=lambda row: row[:2])]


def _under_prefixes(
    prefixes: dict[str, list[str]], holders: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """The holders of each ICD code however it is spelt, and the parents of it and of each of its `prefixes`."""
    people: dict[str, list[np.ndarray]] = defaultdict(list)
    parents: dict[str, list[str]] = {}
    for code, chain in prefixes.items():
        people[chain[0]].append(holders[code])
        parents |= {prefix: chain[place : place + 1] for place, prefix in enumerate(chain, 1)}
    return {code: _union(parts) for code, parts in people.items()}, parents


def _union(people: list[np.ndarray]) -> np.ndarray:
    ordered = np.sort(np.concatenate([np.empty(0, np.int32), *people]))
    return ordered[run_starts(ordered)]


def _shows_who_holds_what(parents: dict[str, list[str]], held: set[str]) -> bool:
    """A whole vocabulary lists every code, held or not. One cut down to an export lists just those that someone has."""
    leaves = parents.keys() - {parent for above in parents.values() for parent in above}
    return 4 * len(leaves & held) > len(leaves)


def _above(codes: Iterable[str], parents: dict[str, list[str]]) -> dict[str, list[str]]:
    """The part of a hierarchy that leads up from `codes`."""
    kept, waiting = {}, list(codes)
    while waiting:
        if (code := waiting.pop()) in parents and code not in kept:
            kept[code] = parents[code]
            waiting += parents[code]
    return kept


def _aliases(code: str, concept_ids: dict[str, int]) -> list[str]:
    """How the code is spelt in an OMOP export that comes without its vocabulary."""
    return [f"OMOP/{concept_ids[code]}"] if code in concept_ids and not code.startswith("OMOP/") else []
