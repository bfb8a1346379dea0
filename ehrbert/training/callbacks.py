"""What `EHRBertTrainer` does between steps: keep the best weights, take snapshots, and show progress."""

import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object
from tqdm.auto import tqdm
from transformers import TrainerCallback

from ehrbert.notebook import bar_options

SNAPSHOT_SECONDS = 5.0  # at least this far apart,
SNAPSHOT_SHARE = 0.02  # and taking no more than this share of the time
STEPS_BETWEEN_VOTES = 50  # several ranks must agree that one is due, which makes them wait for each other
WHOLE = "whole"


class KeepBest(TrainerCallback):
    """Stop when the evaluation loss has not fallen for `patience` rounds, and end on the best weights."""

    FILE = "best.pt"

    def __init__(self, patience: int) -> None:
        self.patience, self.waited, self.best_loss = patience, 0, math.inf
        self.best: dict[str, torch.Tensor] = {}

    def on_evaluate(self, args: Any, state: Any, control: Any, *, model: Any, metrics: dict, **kwargs: Any) -> None:
        self.waited += 1
        if metrics["eval_loss"] < self.best_loss:
            self.waited, self.best_loss = 0, metrics["eval_loss"]
            self.best = {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
        control.should_training_stop |= self.waited >= self.patience

    def on_train_end(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        if self.best:
            model.load_state_dict(self.best)

    def save(self, checkpoint: Path) -> None:
        torch.save((self.waited, self.best_loss, self.best), checkpoint / self.FILE)

    def restore(self, checkpoint: Path) -> None:
        if (checkpoint / self.FILE).exists():
            self.waited, self.best_loss, self.best = torch.load(checkpoint / self.FILE, "cpu", weights_only=True)


class Snapshots(TrainerCallback):
    """Asks for a `Trainer` checkpoint in `folder` now and then, and keeps the newest whole one."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.due, self.asked = folder, math.inf, 0.0

    def newest(self) -> Path | None:
        """None also where a rank cannot see it."""
        found = [marker.parent for marker in self.folder.glob(f"checkpoint-*/{WHOLE}")]
        newest = max(found, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
        return newest if all(seen == newest for seen in gather_object([newest])) else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.due = time.monotonic() + SNAPSHOT_SECONDS

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A resumed run would skip the evaluation, or the stop, that follows such a step.
        if control.should_evaluate or control.should_training_stop or state.epoch.is_integer():
            return
        if args.world_size > 1 and state.global_step % STEPS_BETWEEN_VOTES:
            return
        self.asked = time.monotonic()
        control.should_save |= broadcast_object_list([self.asked >= self.due])[0]

    def seal(self, checkpoint: Path) -> None:
        """Mark it whole once it is on the disk, where it outlives the machine's memory."""
        for path in filter(Path.is_file, checkpoint.iterdir()):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        (checkpoint / WHOLE).touch()
        for older in set(self.folder.glob("checkpoint-*")) - {checkpoint}:
            (older / WHOLE).unlink(missing_ok=True)
            shutil.rmtree(older)
        self.due = time.monotonic() + max(SNAPSHOT_SECONDS, (time.monotonic() - self.asked) / SNAPSHOT_SHARE)


class ProgressBar(TrainerCallback):
    """One bar a stage, in place of `Trainer`'s bars and printed dictionaries."""

    def __init__(self, title: str) -> None:
        self.title = title

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        shown = bar_options() if state.is_world_process_zero else {"disable": True}
        steps = {"initial": state.global_step, "total": state.max_steps, "unit": "step"}
        self.bar = tqdm(desc=self.title, leave=False, **shown, **steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_evaluate(self, args: Any, state: Any, control: Any, *, metrics: dict, **kwargs: Any) -> None:
        self.bar.set_postfix(tuning_loss=f"{metrics['eval_loss']:.4f}")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()
