"""The steps of `gpu_check.py` that are no command of ehrbert. Each prints its figures as lines of JSON.

python benchmarks/gpu_workers.py tasks | gradients | speed PRESET SIDE
"""

import copy
import json
import sys
from typing import Any

import torch
from model import DEVICE, GPU, open_task, run, write_task

from ehrbert import EHRBertCollator, EHRBertForMaskedLM, EHRBertForMultiTargetRegression, EHRBertPreTrainedModel
from ehrbert.training.graphs import GraphedSteps
from ehrbert.training.presets import PRESETS
from ehrbert.training.task import Task
from ehrbert.training.window_data import WindowData

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "head_dropout_prob": 0}
# (work, batch size, people in a pass). A rehearsal only shows that it runs.
TIMED = [("finetuning", 32, 3200), ("finetuning", 256, 12_800), ("inference", 0, 40_000)]
REHEARSED = [("finetuning", 8, 16), ("inference", 0, 16)]


def say(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def tasks() -> None:
    for preset in PRESETS:
        write_task(preset, people=500)


def gradients() -> None:
    """Of a step in fp32, beside the ordinary one on the CPU. For `paper`, the second batch replays a graph."""
    for preset in PRESETS:
        task = open_task(preset)
        config = task.config(None)
        config.update(NO_DROPOUT)
        data = WindowData(task.encoded, (task.encoded.sequences.lengths == 20).nonzero()[0], task.labels)
        for model_class in (EHRBertForMaskedLM, EHRBertForMultiTargetRegression):
            if task.timelines is not None:
                gradient_over_visits(task, model_class(config))
                continue
            torch.manual_seed(0)
            plain, collator = (
                model_class(config).train(),
                EHRBertCollator(task.processor, model_class is EHRBertForMaskedLM),
            )
            graphed = copy.deepcopy(plain).to(DEVICE)
            steps, errors = GraphedSteps(graphed, compiled=False), []
            for places in ([0, 1, 2, 3], [4, 5, 6, 7]):
                batch = collator(data.__getitems__(places))
                plain.zero_grad()
                graphed.zero_grad()
                plain(**batch).loss.backward()
                steps({name: tensor.to(DEVICE) for name, tensor in batch.items()})
                expected = torch.cat([weight.grad.flatten() for weight in plain.parameters()])
                errors.append(float((steps.total.cpu() - expected).norm() / expected.norm()))
            say(preset=preset, model=model_class.__name__, graphs=len(steps.graphs), relative_error=max(errors))


def gradient_over_visits(task: Task, model: EHRBertPreTrainedModel) -> None:
    """The default model changes shape with the data, so it has no graphed step."""
    is_mlm, found = isinstance(model, EHRBertForMaskedLM), []
    data = (task.pretraining_data if is_mlm else task.finetuning_data)()[0]
    batch = EHRBertCollator(task.processor, is_mlm)(data.__getitems__(list(range(100, 132))))
    for own in (model.train(), copy.deepcopy(model).to(DEVICE)):
        own(**{name: tensor.to(own.device) for name, tensor in batch.items()}).loss.backward()
        found.append(torch.cat([weight.grad.flatten().cpu() for weight in own.parameters() if weight.grad is not None]))
    error = float((found[1] - found[0]).norm() / found[0].norm())
    say(preset="forecast", model=type(model).__name__, graphs=0, relative_error=error)


def speed(preset: str, side: str) -> None:
    task = open_task(preset)
    for work, batch, people in TIMED if GPU else REHEARSED:
        say(work=f"{work}, batch {batch}" if batch else work, **run(task, work, batch, side == "stock", people))


if __name__ == "__main__":
    {"tasks": tasks, "gradients": gradients, "speed": speed}[sys.argv[1]](*sys.argv[2:])
