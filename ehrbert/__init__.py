"""Forecast cardiovascular risk factors from electronic health records.

Names are imported on first use, since importing Transformers takes seconds.
"""

import importlib
from pathlib import Path
from typing import Any

from ehrbert.errors import EHRBertError
from ehrbert.notebook import in_notebook, report_progress, show
from ehrbert.registration import register_on_import
from ehrbert.version import VERSION

__version__ = VERSION
METRIC = str(Path(__file__).parent / "evaluation" / "masked_regression")  # for `evaluate.load`

COMMANDS = ("demo", "simulate", "prepare", "train", "risks", "predict", "compare", "evaluate", "explain", "push")
_NAMES = {f"commands.{name}": [name] for name in COMMANDS} | {
    "model.configuration_ehrbert": ["EHRBertConfig"],
    "model.processing_ehrbert": ["EHRBertProcessor"],
    "model.layers": ["EHRBertEmbeddings"],
    "model.base": ["EHRBertPreTrainedModel", "register_head"],
    "model.objectives": ["Objective"],
    "model.modeling_ehrbert": [
        "EHRBertModel",
        "EHRBertForMaskedLM",
        "EHRBertForMultiTargetRegression",
        "EHRBertForSequenceClassification",
    ],
    "training.datasets": ["build_dataset"],
    "training.collator": ["EHRBertCollator"],
    "training.trainer": ["EHRBertTrainer"],
    "scripts.arguments": ["DataArguments", "ModelArguments", "ScriptParser"],
    "scripts.run": ["training_run"],
    "scripts.predictions": ["check_predictions_file", "write_predictions"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = ["METRIC", "EHRBertError", "show", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ehrbert' has no attribute {name!r}")
    if in_notebook():
        report_progress()
    return getattr(importlib.import_module(f"ehrbert.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


register_on_import()
