"""A stage of a recipe as `TrainingArguments`, set for the hardware at hand."""

import math
from typing import Any

import torch

from ehrbert.forecast.hardware import fast_gpu, has_bf16
from ehrbert.training.presets import Stage


def stage_arguments(stage: Stage, *, examples: int, width: int, seed: int, batches_a_step: int = 1) -> dict[str, Any]:
    """Keywords of `TrainingArguments`.

    Args:
        stage: What to run.
        examples: The rows of the training set.
        width: The model's hidden size, which decides whether bf16 pays.
        seed: Of the batches.
        batches_a_step: The number of ranks, times the batches that each accumulates.
    """
    steps = math.ceil(stage.epochs * math.ceil(examples / (stage.batch_size * batches_a_step)))
    capped = min(steps, stage.max_steps or steps)
    on_gpu = torch.cuda.is_available()
    rhythm = "epoch" if stage.evaluations is None else "steps"
    return {
        "num_train_epochs": stage.epochs,
        "max_steps": capped if capped < steps else -1,
        "learning_rate": stage.learning_rate,
        "lr_scheduler_type": stage.schedule,
        "warmup_steps": stage.warmup,
        "weight_decay": stage.weight_decay,
        "adam_epsilon": 1e-6,
        "optim": "adamw_torch_fused",
        "per_device_train_batch_size": stage.batch_size,
        "per_device_eval_batch_size": max(stage.batch_size, 128),
        "train_sampling_strategy": "group_by_length",
        "eval_strategy": rhythm,
        "logging_strategy": rhythm,
        "logging_steps": max(capped // (stage.evaluations or 1), 1),  # evaluation follows it
        "save_strategy": "no",
        "adam_beta2": stage.beta2,
        "bf16": stage.may_use_bf16 and has_bf16("cuda" if on_gpu else "cpu", width),
        "use_cpu": not on_gpu,
        "dataloader_pin_memory": on_gpu,
        "accelerator_config": {"non_blocking": on_gpu and fast_gpu()},
        "ddp_find_unused_parameters": False,
        "report_to": "none",
        "seed": seed,
    }
