"""What `EHRBertTrainer` does between steps: take snapshots, and show progress."""

import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from tqdm.auto import tqdm
from transformers import TrainerCallback

from ehrbert.notebook import bar_options

SNAPSHOT_SECONDS = 5.0  # at least this far apart,
SNAPSHOT_SHARE = 0.02  # and taking no more than this share of the time
STEPS_BETWEEN_VOTES = 50  # several ranks must agree that one is due, which makes them wait for each other
WHOLE = "whole"  # the file that marks a snapshot as whole. It names the best checkpoint of that time


class SaveAtEvaluation(TrainerCallback):
    """Whatever the `save_strategy`, the best weights must be on disk for `load_best_model_at_end` to find."""

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = True


class Snapshots(TrainerCallback):
    """Looks after the `Trainer` checkpoints in `folder`, and keeps only the best and the newest whole snapshot.

    A snapshot is a checkpoint to resume from. With `timed`, one is asked for now and then.
    """

    def __init__(self, folder: Path, *, timed: bool) -> None:
        self.folder, self.timed = folder.absolute(), timed
        self.due, self.asked, self.is_asked = math.inf, 0.0, False

    def newest(self) -> Path | None:
        """None also where a rank cannot see it."""
        found = [marker.parent for marker in self.folder.glob(f"checkpoint-*/{WHOLE}")]
        newest = max(found, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
        return newest if all(seen == newest for seen in gather_object([newest])) else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.due = time.monotonic() + SNAPSHOT_SECONDS

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A resumed run would skip the evaluation, or the stop, that follows such a step.
        if not self.timed or control.should_evaluate or control.should_training_stop or state.epoch.is_integer():
            return
        if args.world_size > 1 and state.global_step % STEPS_BETWEEN_VOTES:
            return
        self.asked = time.monotonic()
        self.is_asked = broadcast_object_list([self.asked >= self.due])[0]
        control.should_save |= self.is_asked

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        PartialState().wait_for_everyone()  # each rank writes the state of its own random numbers
        if state.is_world_process_zero:
            best = Path(state.best_model_checkpoint or "").name
            if self.is_asked:
                self.seal(self.folder / f"checkpoint-{state.global_step}", best)
            whole = list(self.folder.glob(f"checkpoint-*/{WHOLE}"))
            kept = {best, *(marker.parent.name for marker in whole), *(marker.read_text() for marker in whole)}
            for path in self.folder.glob("checkpoint-*"):
                if path.name not in kept:
                    shutil.rmtree(path)
        if self.is_asked:
            self.due = time.monotonic() + max(SNAPSHOT_SECONDS, (time.monotonic() - self.asked) / SNAPSHOT_SHARE)
        self.is_asked = False
        PartialState().wait_for_everyone()  # or a rank might write its next checkpoint while older ones are removed

    def seal(self, checkpoint: Path, best: str) -> None:
        """Mark it whole once it and the best checkpoint are on the disk, where they outlive the machine's memory."""
        older, marker = set(self.folder.glob(f"checkpoint-*/{WHOLE}")), checkpoint / f"{WHOLE}.new"
        marker.write_text(best)
        for path in filter(Path.is_file, [*checkpoint.iterdir(), *(self.folder / best).glob("*")]):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path in older - {marker.replace(checkpoint / WHOLE)}:
            path.unlink()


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
