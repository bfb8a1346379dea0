"""Every model on its full schedule, as in the paper's Table II, with the fits side by side in processes of their own.

    python benchmarks/paper_table.py SOURCE OUT [--folds 5] [--jobs 12] [--only paper,behrt]

Without `--folds` it scores the held-out fifth. The scores are those of `ehrbert compare`, which fits one model at a
time and so leaves most of a GPU idle. Started again, it goes on from what `OUT` holds. `--only` fits some models and
prints no table, so that the recurrent networks can run on the CPU while the transformers have the GPU.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tables

from ehrbert.baselines.tabular import SIMPLE_MODELS
from ehrbert.cohort.design import Design
from ehrbert.commands.compare import MODELS
from ehrbert.evaluation.crossvalidation import CrossValidation, person_folds
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.metrics import mean_gain
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import split_list

# The slowest first. The models of a pair share their pre-training.
GROUPS = [
    ("paper", "no_mtr"),
    ("only_conditions", "behrt"),
    ("stagenet",),
    ("retain", "dipole"),
    ("ehrbert",),
    SIMPLE_MODELS,
]
CLAIMS = {"paper": ("retain", "dipole", "stagenet", "behrt", "no_mtr", "only_conditions"), "ehrbert": ("paper",)}


def open_validation(given: argparse.Namespace, group: str) -> CrossValidation:
    study = open_study(read(given.source), Design())
    fold = person_folds(study, given.folds) if given.folds else study.held_out_fold
    return CrossValidation(study, fold, 0, given.out / "folds", given.out / "progress" / group, explained=())


def fit(given: argparse.Namespace, job: tuple[tuple[str, ...], int]) -> None:
    (names, fold), began = job, time.monotonic()
    validation = open_validation(given, names[0])
    validation.folds = range(fold, fold + 1)
    validation.run({name: MODELS[name] for name in names})
    print(f"Fold {fold + 1}, {', '.join(names)}: {time.monotonic() - began:.0f} s", flush=True)


def print_claims(experiment: Experiment) -> None:
    print("\n| Model | Beside | Less error, as a mean over targets | 95% interval |\n|---|---|---|---|")
    known = ~np.isnan(experiment.labels).all(axis=0)
    errors = {name: (found.mean - experiment.labels)[:, known] for name, found in experiment.forecasts.items()}
    for model, others in CLAIMS.items():
        for other in others:
            gain, low, high = mean_gain(errors[model], errors[other], experiment.person)
            print(f"| `{model}` | `{other}` | {gain:.1%} | {low:.1%} to {high:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--folds", type=int)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", type=split_list)
    given = parser.parse_args()
    groups = [tuple(name for name in names if name in (given.only or MODELS)) for names in GROUPS]
    jobs = [(names, fold) for names in groups if names for fold in range(given.folds or 1)]
    (given.out / "folds").mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(given.jobs, get_context("spawn")) as pool:
        list(pool.map(partial(fit, given), jobs))
    if given.only:
        return
    validation = open_validation(given, "")
    forecasts, curves, _ = validation.pooled(MODELS)
    experiment = Experiment.of("compare", {}, validation.study, validation.fold, forecasts, curves)
    experiment.metrics.to_csv(given.out / "metrics.csv", index=False)
    curves.to_csv(given.out / "curves.csv", index=False)
    tables.main(given.out)
    print_claims(experiment)


if __name__ == "__main__":
    main()
