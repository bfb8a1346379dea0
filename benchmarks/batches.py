"""Seconds for the default preset's two stages: with batches cut from encoded windows, and from a `datasets.Dataset`.

`ehrbert train` takes the first way. The example scripts and `build_dataset` take the second.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from common import print_table, simulated

from ehrbert import EHRBertCollator
from ehrbert.cohort.design import Design
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import FORECAST
from ehrbert.training.stages import run_stage
from ehrbert.training.task import build_task

if __name__ == "__main__":
    study = open_study(read(simulated(4000, seed=1)), Design())
    task, rows = build_task(study, study.split, FORECAST, seed=0), []
    for name in ("pretraining", "finetuning"):
        stage, seconds = replace(getattr(FORECAST, name), max_steps=150), {"Cut": [], "Dataset": []}
        collator = EHRBertCollator(task.processor, mlm=name == "pretraining", seed=0, only_masked=True)
        for way in [*seconds] * 2:
            model, began = getattr(task, f"{name}_model")(), time.perf_counter()
            parts = [part.to_dataset() if way == "Dataset" else part for part in getattr(task, f"{name}_data")()]
            data = {"train_dataset": parts[0], "eval_dataset": parts[1], "data_collator": collator}
            with tempfile.TemporaryDirectory() as folder:
                run_stage(name, model, stage, data, task, Path(folder))
            seconds[way].append(time.perf_counter() - began)
        best = {way: min(times) for way, times in seconds.items()}
        rows.append({"Stage": name} | best | {"Ratio": best["Dataset"] / best["Cut"]})
    print_table("Seconds, the better of two runs", rows)
