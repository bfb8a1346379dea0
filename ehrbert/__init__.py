"""Forecast cardiovascular risk factors from electronic health records.

Names are imported on first use, since importing Transformers takes seconds.
"""

import importlib
from pathlib import Path
from typing import Any

from ehrbert.errors import EHRBertError
from ehrbert.notebook import in_notebook, report_progress, show
from ehrbert.registration import register_on_import

METRIC = str(Path(__file__).parent / "evaluation" / "masked_regression")  # for `evaluate.load`

COMMANDS = ("demo", "simulate", "prepare", "train", "predict", "compare", "evaluate", "explain", "push")
_MODULES = {name: f"commands.{name}" for name in COMMANDS} | {
    "EHRBertConfig": "model.configuration_ehrbert",
    "EHRBertEmbeddings": "model.modeling_ehrbert",
    "EHRBertModel": "model.modeling_ehrbert",
    "EHRBertForMaskedLM": "model.modeling_ehrbert",
    "EHRBertForMultiTargetRegression": "model.modeling_ehrbert",
    "EHRBertProcessor": "model.processing_ehrbert",
    "EHRBertTrainer": "training.trainer",
}
__all__ = ["METRIC", "EHRBertError", "show", *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ehrbert")
    if name not in _MODULES:
        raise AttributeError(f"module 'ehrbert' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ehrbert.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


register_on_import()
if in_notebook():
    report_progress()
