"""How soon the default model reaches the held-out error of LightGBM on all codes, from the same events.

The records are simulated, with codes that carry signal. The peer is a ridge regression on every code, with four
timings each and five cut-offs a person, and LightGBM on what that leaves. The default is trained afresh with more and
more steps, and each row has the time of that one training.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import torch
from common import print_table
from scipy import sparse
from sklearn.linear_model import Ridge

from ehrbert.baselines.codes import code_table
from ehrbert.cohort.design import Design
from ehrbert.cohort.splits import HELD_OUT, TRAIN, TUNING
from ehrbert.fitting.vocabulary import fit_processor
from ehrbert.readers import read
from ehrbert.simulation.known_best import INDEX_DATE, known_best
from ehrbert.study import Study, open_study
from ehrbert.timeline.windows import Windows
from ehrbert.training.presets import FORECAST, adjust
from ehrbert.training.stages import fit, forecast_cohort
from ehrbert.training.task import build_task

CUTOFFS, PENALTIES, STEPS = 5, (30, 100, 300), (400, 600, 800, 1600, None)
TREES = {"learning_rate": 0.08, "num_leaves": 15, "min_data_in_leaf": 40, "feature_fraction": 0.3, "max_bin": 31}


def with_lightgbm(study: Study, rows: np.ndarray) -> np.ndarray:
    cohort, scored = study.cohort, study.cohort.windows
    earlier = np.tile(np.arange(CUTOFFS), len(scored))
    windows = scored[np.arange(len(scored)).repeat(CUTOFFS)]
    windows = Windows(windows.person, windows.cutoff - 365 * earlier, windows.years)
    processor = fit_processor(study, study.split == TRAIN, FORECAST)
    processor.summaries = {"measurements": len(processor.targets), "codes": 0}
    found, labels, split = (
        code_table(processor, cohort.records, windows),
        cohort.labeller(windows),
        study.split[windows.person],
    )
    table = sparse.hstack([3 * found.summaries, found.codes], format="csr")
    forecasts, settings = np.full(labels.shape, np.nan), TREES | {"verbose": -1, "num_threads": torch.get_num_threads()}
    for target in map(cohort.target_names.index, processor.target_names):
        label = labels[:, target]
        train, tuning = (~np.isnan(label) & (split == name) for name in (TRAIN, TUNING))
        lines = [Ridge(penalty).fit(table[train], label[train]).predict(table) for penalty in PENALTIES]
        line = lines[np.argmin([np.square(one - label)[tuning].mean() for one in lines])]
        fitted, checked = (
            lightgbm.Dataset(sparse.csr_matrix(table[some]), (label - line)[some]) for some in (train, tuning)
        )
        trees = lightgbm.train(
            settings, fitted, 1500, [checked], callbacks=[lightgbm.early_stopping(50, verbose=False)]
        )
        asked = CUTOFFS * rows
        forecasts[asked, target] = line[asked] + trees.predict(sparse.csr_matrix(table[asked]))
    return forecasts[CUTOFFS * rows]


def with_default(study: Study, rows: np.ndarray, steps: int | None) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        fitted = fit(build_task(study, study.split, adjust(FORECAST, max_steps=steps), seed=0), Path(folder))
    return forecast_cohort(fitted.model, fitted.processor, study, rows, "ehrbert")["ehrbert"].mean


def race(events: pd.DataFrame) -> Iterator[dict[str, object]]:
    def run(method: Callable[..., np.ndarray], *more: int | None) -> tuple[float, np.ndarray]:
        began, study = time.perf_counter(), open_study(read(events), Design(index_date=INDEX_DATE))
        rows = np.flatnonzero(study.split[study.cohort.windows.person] == HELD_OUT)
        errors = pd.DataFrame(method(study, rows, *more) - study.cohort.labels[rows])
        return time.perf_counter() - began, np.sqrt(np.square(errors).mean())

    peer_seconds, peer_rmse = run(with_lightgbm)
    yield {"Model": "LightGBM", "Seconds": peer_seconds, "RMSE over LightGBM's": "", "Times sooner": ""}
    for steps in STEPS:
        seconds, rmse = run(with_default, steps)
        ratio, name = (rmse / peer_rmse).mean(), f"ehrbert, {steps or 'all'} steps"
        yield {"Model": name, "Seconds": seconds, "RMSE": f"{ratio:.3f}", "Sooner": peer_seconds / seconds}
        if ratio <= 1:
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("people", nargs="?", type=int, default=30_000)
    people = parser.parse_args().people
    print_table(f"{people:,} people, on {torch.get_num_threads()} threads", race(known_best(people)[0]))
