"""Seconds for the default preset's two stages, by the way that a batch is made.

Cut: from encoded windows, as in `ehrbert train`. Arrow: from a `datasets.Dataset`, as `EHRBertTrainer` reads one in the
example scripts. Rows: from that `Dataset`'s own rows, as the stock `Trainer` reads it.
"""

import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from common import print_table, simulated

from ehrbert import EHRBertCollator
from ehrbert.cohort.design import Design
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import FORECAST
from ehrbert.training.stages import run_stage
from ehrbert.training.task import Task, build_task

WAYS = ("Cut", "Arrow", "Rows")


def seconds(task: Task, name: str, way: str) -> float:
    stage, model = replace(getattr(task.recipe, name), max_steps=150), getattr(task, f"{name}_model")()
    collator, began = (
        EHRBertCollator(task.processor, name == "pretraining", seed=0, only_masked=True),
        time.perf_counter(),
    )
    train, tuning = (part if way == "Cut" else part.to_dataset() for part in getattr(task, f"{name}_data")())
    # The trainer gives any other collator the rows as they come.
    data = {"data_collator": partial(collator) if way == "Rows" else collator}
    with tempfile.TemporaryDirectory() as folder:
        run_stage(name, model, stage, data | {"train_dataset": train, "eval_dataset": tuning}, task, Path(folder))
    return time.perf_counter() - began


def compare_ways(task: Task, name: str) -> dict[str, object]:
    runs = [[seconds(task, name, way) for way in WAYS] for _ in range(3)]
    best = dict(zip(WAYS, map(min, *runs), strict=True))
    return {"Stage": name} | best | {f"{way} over Cut": best[way] / best["Cut"] for way in WAYS[1:]}


if __name__ == "__main__":
    study = open_study(read(simulated(4000, seed=1)), Design())
    task = build_task(study, study.split, FORECAST, seed=0)
    rows = (compare_ways(task, name) for name in ("pretraining", "finetuning"))
    print_table("Seconds for 150 steps and three evaluations, the best of three runs", rows)
