"""All that the report and the model card may show. They are given this and never an `Experiment`."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.baselines.tabular import SIMPLE_MODELS
from ehrbert.cohort.design import Design
from ehrbert.cohort.splits import HELD_OUT
from ehrbert.evaluation import attrition, provenance
from ehrbert.evaluation import people as described
from ehrbert.evaluation.crossing import Crossing
from ehrbert.evaluation.disclosure import Disclosure
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.importance import input_effects
from ehrbert.evaluation.overlap import Overlap
from ehrbert.evaluation.prevention import Prevention
from ehrbert.evaluation.reliability import calibration_points, calibration_scores, threshold_tables
from ehrbert.evaluation.sensitivity import FORWARD
from ehrbert.evaluation.subgroups import subgroup_scores
from ehrbert.events.conditions import ANY, ANY_LABEL
from ehrbert.features.tokens import CODED_INPUTS
from ehrbert.training.presets import NO_TRANSFORMER

SCORES = ["model", "target", "people", "n", "rmse", "rmse_low", "rmse_high", "rmse_sd", "mae", "r2", "interval_width"]
SCORES += ["best_baseline", "ratio", "difference", "difference_low", "difference_high"]
SCORES += ["over_ehrbert", "over_ehrbert_low", "over_ehrbert_high"]
SCORES += ["crps", "crps_baseline", "crps_difference", "crps_difference_low", "crps_difference_high"]
SHAPE = ("head", "num_hidden_layers", "hidden_size", "max_tokens")
CALIBRATION = ["bias", "bias_margin", "slope", "slope_margin", "coverage", "coverage_floor"]


@dataclass
class Findings:
    """Every count is as `Disclosure.count` gives it, and every score that rests on few people is NaN or absent."""

    command: str
    command_line: str
    disclosure: Disclosure
    seed: int | None
    folds: int
    versions: dict[str, str]
    fingerprint: str
    source: str
    format: str
    simulated: bool
    years: tuple[int, int] | None
    design: Design
    split_by_file: bool  # whether the index file said who is held out
    targets: dict[str, dict[str, Any]]  # the catalogue's entries, by name
    models: list[str]
    own_models: dict[str, str]  # the user's among them, and what each is
    featured: list[str]  # the models that the pages are about; the last is the one that was saved
    checkpoint: dict[str, Any] | None
    scored: int
    scored_windows: int | None  # where some people have several
    scored_all: bool  # of the cohort
    is_held_out: bool  # whether the scored people are known to have been held out from all fitting
    overlap: Overlap | None
    network: dict[str, Any] | None  # the shape of the one model that was trained or scored
    transformer_gain: tuple[float, float, float] | None  # as in `Experiment`
    flow: pd.DataFrame
    audit: pd.DataFrame
    target_audit: pd.DataFrame
    table_one: pd.DataFrame
    labels: pd.DataFrame
    label_rates: pd.DataFrame
    has_deaths: bool  # whether the source records any
    outcomes: pd.DataFrame  # of everyone who was eligible
    by_outcome: pd.DataFrame
    forward_outcomes: pd.DataFrame | None  # of those who are scored from it, where the design's cut-off looks ahead
    sensitivity: pd.DataFrame
    inputs: pd.DataFrame
    metrics: pd.DataFrame
    ranking: pd.DataFrame
    calibration: pd.DataFrame
    thresholds: pd.DataFrame
    threshold_points: pd.DataFrame
    conditions: dict[str, str]  # their labels, by name
    prevention: Prevention
    subgroups: pd.DataFrame
    curves: pd.DataFrame
    site: dict[str, pd.DataFrame]

    @property
    def model(self) -> str:
        return self.featured[-1]


def gather_findings(
    experiment: Experiment, sensitivity: pd.DataFrame, crossings: list[Crossing], checkpoint: Path | None = None
) -> Findings:
    """From an experiment, its `sensitivity_scores` and its `crossings_of`."""
    study, data, cohort = experiment.study, experiment.study.data, experiment.study.cohort
    rules, metrics, scored = experiment.disclosure, _metrics(experiment), len(np.unique(experiment.person))
    forward = study.checks.eligible[experiment.is_scored[study.checks.eligible.person]]
    ranking = _ranking(experiment, metrics)
    featured = _featured(list(experiment.forecasts), ranking)
    targets = [cohort.target_names.index(name) for name in metrics["target"][metrics["model"] == featured[-1]]]
    thresholds, threshold_points = threshold_tables(crossings, featured[-1], rules)
    # Codes and units are left out: a rare one is free text, which could name someone.
    read = data.target_audit[~data.target_audit["outcome"].str.startswith("not mapped")]
    target_audit = read.groupby(["target", "outcome"], sort=False, as_index=False)["rows"].sum()
    curves = experiment.curves.reindex(columns=["model", "fold", "stage", "epoch", "training_loss", "tuning_loss"])
    return Findings(
        command=experiment.command,
        command_line=shlex.join(experiment.script) if experiment.script else provenance.command_line(experiment),
        disclosure=rules,
        seed=experiment.settings.get("seed"),
        folds=len(np.unique(experiment.fold)),
        versions=provenance.versions(),
        fingerprint=study.fingerprint,
        source=provenance.base_name(data.name),
        format=data.format,
        simulated=provenance.is_simulated(data),
        years=described.calendar_years(experiment),
        design=cohort.design,
        split_by_file=study.index is not None and HELD_OUT in study.index.split,
        targets={entry["name"]: entry for entry in data.catalogue.targets + data.catalogue.parts},
        models=list(experiment.forecasts),
        own_models=experiment.own_models,
        featured=featured,
        checkpoint=_checkpoint(checkpoint) if checkpoint else None,
        scored=int(rules.count(scored)),
        scored_windows=int(rules.count(len(experiment.rows))) if len(experiment.rows) > scored else None,
        scored_all=len(experiment.rows) == len(cohort.windows),
        is_held_out=experiment.is_held_out,
        overlap=experiment.overlap,
        network=experiment.config and {name: getattr(experiment.config, name) for name in SHAPE},
        transformer_gain=experiment.transformer_gain(list(metrics["target"].unique())),
        flow=_rounded(rules, cohort.flow, *cohort.flow.columns[1:]),
        audit=_rounded(rules, study.audit, "rows"),
        target_audit=_rounded(rules, target_audit, "rows"),
        table_one=described.table_one(experiment),
        labels=described.label_table(experiment),
        label_rates=described.label_rates(experiment),
        has_deaths=not np.isnan(cohort.followup.death).all(),
        outcomes=attrition.rounded_outcomes(experiment, cohort.eligible),
        by_outcome=attrition.by_outcome(experiment),
        forward_outcomes=attrition.rounded_outcomes(experiment, forward) if cohort.design.counts_back else None,
        sensitivity=_sensitivity(rules, sensitivity),
        inputs=input_effects(experiment, featured[-1], targets),
        metrics=metrics,
        ranking=ranking,
        calibration=calibration_points(experiment, featured, targets),
        thresholds=thresholds,
        threshold_points=threshold_points,
        conditions={entry["name"]: entry["label"] for entry in data.catalogue.conditions} | {ANY: ANY_LABEL},
        prevention=Prevention.of(crossings, featured[-1], rules),
        subgroups=subgroup_scores(experiment, featured[-1], targets),
        curves=curves.dropna(subset="epoch").round({"epoch": 2}),
        site=_site(rules, experiment.site),
    )


def _rounded(rules: Disclosure, table: pd.DataFrame, *counts: str) -> pd.DataFrame:
    return table.assign(**{name: rules.count(table[name]) for name in counts})


def _with_coverage(rules: Disclosure, table: pd.DataFrame, name: str) -> pd.DataFrame:
    """The column `name`, an exact share of `n`, as it may be shown, and beside it its floor."""
    hits, known = (table[name].astype(float).fillna(0) * table["n"]).round().astype(int), table[name].notna()
    share, floor = (
        pd.Series(list(map(of, hits, table["n"])), table.index, float).where(known)
        for of in (rules.true_share, rules.share_floor)
    )
    return table.assign(**{name: share, f"{name}_floor": floor})


def _sensitivity(rules: Disclosure, table: pd.DataFrame) -> pd.DataFrame:
    """Coverage of the scored labels is left out, since beside the usual one it could give back a small count."""
    table = table.assign(coverage=table["coverage"].where(table["analysis"] == FORWARD))
    return _rounded(rules, _with_coverage(rules, table, "coverage"), "people", "n")


def _metrics(experiment: Experiment) -> pd.DataFrame:
    table = experiment.metrics.reindex(columns=SCORES)
    table = table[table["people"] >= experiment.disclosure.fewest].reset_index(drop=True)
    names = experiment.study.cohort.target_names
    scores = [calibration_scores(experiment, row.model, names.index(row.target)) for row in table.itertuples()]
    return _rounded(experiment.disclosure, table, "n", "people").join(
        pd.DataFrame(scores, columns=CALIBRATION, dtype=float)
    )


def _ranking(experiment: Experiment, metrics: pd.DataFrame) -> pd.DataFrame:
    """Each model's means over the targets, best first, and how often it is clearly better or worse than a baseline."""
    table = metrics.merge(experiment.metrics[["model", "target", "minmax_rmse"]], on=["model", "target"])
    table = table.assign(better=table["difference_high"] < 0, worse=table["difference_low"] > 0)
    ranking = table.groupby("model", as_index=False).agg(
        targets=("target", "size"),
        ratio=("ratio", "mean"),
        r2=("r2", "mean"),
        minmax_rmse=("minmax_rmse", "mean"),
        better=("better", "sum"),
        worse=("worse", "sum"),
    )
    # For one target, RMSE over min-max RMSE is the distance between two people's labels.
    ranking["minmax_rmse"] = ranking["minmax_rmse"].where(ranking["targets"] > 1)
    return ranking.sort_values(["ratio", "r2"], ascending=[True, False], ignore_index=True)


def _featured(models: list[str], ranking: pd.DataFrame) -> list[str]:
    ranked = list(dict.fromkeys([*ranking["model"], *models]))
    networks = [name for name in ranked if name not in (*SIMPLE_MODELS, "recalibrated", NO_TRANSFORMER)]
    first = next(name for name in ("ehrbert", "paper", *networks, *ranked) if name in models)
    return list(dict.fromkeys([first, "recalibrated"])) if "recalibrated" in models else [first]


def _checkpoint(folder: Path) -> dict[str, Any]:
    processor = json.loads((folder / "processor_config.json").read_text(encoding="utf-8"))
    kinds = [entry["kind"] for entry in processor["codes"]]
    codes = [entry["code"] for entry in processor["measurements"]]
    codes += [code for entry in processor["codes"] for code in entry["members"]]
    return {
        "ages": processor["ages"],
        "without": processor["without"],
        "categories": {name: values for name, values in processor["categories"].items() if values},
        "inputs": {
            "measurements": len(processor["measurements"]),
            **{kind: kinds.count(kind) for kind in CODED_INPUTS},
        },
        "horizons": {name: fit["years"] for name, fit in processor["calibration"].items()},
        "simulated": provenance.holds_simulated_codes(codes),
    }


def _site(rules: Disclosure, tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    site = {}
    if (table := tables.get("unknown")) is not None:
        site["unknown"] = _rounded(rules, table[["kind", "events", "unknown_events"]], "events", "unknown_events")
        for name, share in (("share", rules.rounded_share), ("share_floor", rules.share_floor)):
            site["unknown"][name] = list(map(share, table["unknown_events"], table["events"]))
    if (table := tables.get("shifts")) is not None:
        site["shifts"] = _rounded(rules, table[table["people"] >= rules.fewest], "people")
    if (table := tables.get("recalibration")) is not None:
        table = _with_coverage(rules, table[table["people"] >= rules.fewest], "coverage_before")
        site["recalibration"] = _rounded(rules, _with_coverage(rules, table, "coverage_after"), "n", "people")
    return {name: table for name, table in site.items() if len(table)}
