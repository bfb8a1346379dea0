"""People a second in pre-training, fine-tuning and inference: the paper's shape beside a stock `BertModel`.

    python benchmarks/model.py [WORK ...]

Each side runs in a process of its own, twice over the same records. The first pass is the warm-up, with any
compiling; the second is the figure. Both include cutting the batches. It uses a GPU if there is one.
"""

import json
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from common import WORK, measure, print_table, simulated
from peer import MEGA_BATCH, StockEncoder, StockTrainer
from transformers import TrainerCallback, TrainingArguments

from ehrbert import EHRBertTrainer
from ehrbert.cohort.design import Design
from ehrbert.forecast.hardware import has_bf16
from ehrbert.forecast.inference import run_model
from ehrbert.model.modeling_ehrbert import EHRBertForMultiTargetRegression
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.timeline.windows import Windows
from ehrbert.training.arguments import stage_arguments
from ehrbert.training.collator import EHRBertCollator
from ehrbert.training.presets import PRESETS
from ehrbert.training.task import Task, build_task
from ehrbert.training.window_data import WindowData

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
BATCHES = (32, 256) if GPU else (32,)
STEPS = 10 * MEGA_BATCH if GPU else MEGA_BATCH
FORECASTS = 200_000 if GPU else 2_000
PEER_BATCHES = (256, 1024) if GPU else (8, 16, 32)  # in inference, the best of these counts
PEER_WORKERS = 4 if GPU else 0  # on a CPU, a worker takes a core from the products
SHORTEST, LONGEST, MEAN, SPREAD = 16, 510, 85, 0.7


def write_task(preset: str = "paper", people: int = 4000) -> None:
    """Simulated histories, cut off at each visit, so that every length occurs."""
    study = open_study(read(simulated(people, seed=1)), Design())
    task, records = build_task(study, study.split, PRESETS[preset], seed=0), study.cohort.records
    visits = np.flatnonzero(records.starts_visit)
    windows = Windows(records.person[visits], records.day[visits].astype(np.int64), np.full(len(visits), 3.0))
    encoded = task.processor.encode(records, windows)
    task.labels = task.labels[np.random.default_rng(0).choice(np.flatnonzero(task.repeats), len(encoded))]
    task.encoded = encoded
    (WORK / f"{preset}-task.pickle").write_bytes(pickle.dumps(task))


def open_task(preset: str) -> Task:
    return pickle.loads((WORK / f"{preset}-task.pickle").read_bytes())


def draw(encoded: Any, count: int) -> np.ndarray:
    """Windows with log-normal lengths."""
    shares = (torch.arange(count) + 0.5) / count
    wanted = (MEAN * np.exp(SPREAD * torch.special.ndtri(shares).numpy() - SPREAD**2 / 2)).clip(SHORTEST, LONGEST)
    order = np.argsort(encoded.sequences.lengths)
    rows = order[np.searchsorted(encoded.sequences.lengths[order], wanted.round()).clip(max=len(order) - 1)]
    return np.random.default_rng(0).permutation(rows)


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def train(task: Task, model: Any, work: str, rows: np.ndarray, batch: int, stock: bool) -> list[float]:
    stage = replace(getattr(task.recipe, work), epochs=2, batch_size=batch)
    keywords = stage_arguments(stage, examples=len(rows), width=model.config.hidden_size, seed=0)
    keywords |= {"eval_strategy": "no", "remove_unused_columns": False, "logging_nan_inf_filter": False}
    if stock and PEER_WORKERS:
        keywords |= {"dataloader_num_workers": PEER_WORKERS, "dataloader_persistent_workers": True}
    marks = [now()]

    class Clock(TrainerCallback):
        def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
            marks.append(now())

    with tempfile.TemporaryDirectory() as folder:
        (StockTrainer if stock else EHRBertTrainer)(
            model,
            TrainingArguments(folder, disable_tqdm=True, **keywords),
            train_dataset=WindowData(task.encoded, rows, task.labels),
            data_collator=EHRBertCollator(task.processor, mlm=work == "pretraining", seed=0, only_masked=True),
            callbacks=[Clock()],
        ).train()
    return [end - start for start, end in pairwise(marks)]


@torch.inference_mode()
def stock_inference(model: Any, encoded: Any, rows: np.ndarray, batch: int) -> None:
    rows = rows[np.argsort(encoded.sequences.lengths[rows])]
    parts = [rows[start : start + batch] for start in range(0, len(rows), batch)]
    batches = torch.utils.data.DataLoader(
        parts, batch_size=None, collate_fn=lambda part: encoded.batch(part), num_workers=PEER_WORKERS, pin_memory=GPU
    )
    logits = [model(**{name: x.to(DEVICE, non_blocking=True) for name, x in one.items()}).logits for one in batches]
    torch.cat(logits).cpu()


def infer(task: Task, model: Any, rows: np.ndarray, stock: bool) -> list[float]:
    model.to(DEVICE, torch.bfloat16 if stock and has_bf16(DEVICE, model.config.hidden_size) else torch.float32).eval()
    passes = []
    for batch in PEER_BATCHES:  # the product chooses its own, and gets as many tries
        marks = [now()]
        for _ in range(2):
            stock_inference(model, task.encoded, rows, batch) if stock else run_model(model, task.encoded, rows)
            marks.append(now())
        passes.append([end - start for start, end in pairwise(marks)])
    return [passes[0][0], min(seconds[1] for seconds in passes)]


def run(task: Task, work: str, batch: int, stock: bool, people: int) -> dict[str, Any]:
    """Two passes over that many `people`."""
    torch.manual_seed(0)
    if work == "pretraining":
        model = task.pretraining_model()
    else:
        model = EHRBertForMultiTargetRegression(task.config(task.recipe.finetuning))
    if stock:
        model.ehrbert = StockEncoder(model.ehrbert)
    rows = draw(task.encoded, people)
    seconds = infer(task, model, rows, stock) if work == "inference" else train(task, model, work, rows, batch, stock)
    lengths = task.encoded.sequences.lengths[rows]
    tokens = f"{lengths.min()} to {lengths.max()}, mean {lengths.mean():.0f}"
    return {"speed": len(rows) / seconds[1], "warm-up": max(seconds[0] - seconds[1], 0.0), "tokens": tokens}


def compare_sides(works: list[str]) -> Iterator[dict[str, object]]:
    for work in works or ["pretraining", "finetuning", "inference"]:
        for batch in [0] if work == "inference" else BATCHES:
            peer, own = (
                json.loads(measure(sys.executable, __file__, "--side", side, work, batch).output.splitlines()[-1])
                for side in ("stock", "ehrbert")
            )
            row = {"Work": f"{work}, batch {batch}" if batch else work, "Stock": peer["speed"], "ehrbert": own["speed"]}
            row |= {"Ratio": own["speed"] / peer["speed"]}
            row |= {"Warm-up, stock (s)": peer["warm-up"], "Warm-up, ehrbert (s)": own["warm-up"]}
            yield row | {"Tokens": own["tokens"]}


def main(works: list[str]) -> None:
    write_task()
    hardware = torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} CPU threads"
    print_table(f"People a second on {hardware}", compare_sides(works))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        side, work, batch = sys.argv[2], sys.argv[3], int(sys.argv[4])
        print(json.dumps(run(open_task("paper"), work, batch, side == "stock", STEPS * batch or FORECASTS)))
    else:
        main(sys.argv[1:])
