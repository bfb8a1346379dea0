"""Where the commands save and load a checkpoint. `model/saving_ehrbert.py` knows its files."""

import difflib
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_token
from transformers.utils import logging as transformers_logging

from ehrbert.errors import EHRBertError
from ehrbert.model.modeling_ehrbert import EHRBertForMaskedLM, EHRBertForMultiTargetRegression, EHRBertModel
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.model.saving_ehrbert import CONFIG, CheckpointError, check_parts_agree, fetch, read_config

Model = str | os.PathLike[str]
RUN_SUBFOLDER = "model"  # where `train` puts the checkpoint
_CLASSES = {found.__name__: found for found in (EHRBertForMaskedLM, EHRBertForMultiTargetRegression)}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def save_checkpoint(model: Any, processor: EHRBertProcessor, folder: Path) -> None:
    model.processor = processor
    model.save_pretrained(folder)


def load_checkpoint(
    model: Model, *, revision: str | None = None, model_class: Any = EHRBertForMultiTargetRegression
) -> tuple[Any, EHRBertProcessor]:
    """Open a folder or a Hub id with this package's own classes. No code of the checkpoint is run, and no pickle.

    With `model_class=None`, the class is the one that saved it.
    """
    name = locate(model, revision)
    try:
        folder = fetch(name, revision=revision)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise EHRBertError(f"{name}: is no folder, and could not be fetched from the Hub: {cause}") from None
    try:
        config = read_config(folder, name)
        model_class = model_class or _CLASSES.get((config.architectures or [""])[0], EHRBertModel)
        with _quiet():
            loaded = model_class.from_pretrained(folder, config=config)
        check_parts_agree(loaded, loaded.processor)
    except CheckpointError as error:
        raise EHRBertError(str(error).replace(str(folder), name)) from None
    except RuntimeError:
        raise EHRBertError(f"{name}/model.safetensors: its shapes are not those that {CONFIG} describes") from None
    loaded.name_or_path = name
    return loaded.to("cuda" if torch.cuda.is_available() else "cpu"), loaded.processor


def locate(model: Model, revision: str | None) -> str:
    """A checkpoint's folder, or a Hub id. What looks like a mistyped folder is never sent to the Hub."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise EHRBertError(f"{model}: is a folder, and --revision is for a model on the Hub")
        inner = path / RUN_SUBFOLDER
        return str(inner if inner.is_dir() and not (path / CONFIG).exists() else path)
    if path.exists():
        raise EHRBertError(f"{model}: is a file; name the checkpoint's folder")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise EHRBertError(f"{model}: no such folder (a Hub id has the form owner/name)")
    if revision is None:
        nearby = [found.parent.as_posix() for found in Path().glob(f"*/*/{CONFIG}")]
        similar = difflib.get_close_matches(model, nearby, n=1, cutoff=0.8)
        if similar or path.parent.exists() or (path.name == RUN_SUBFOLDER and not get_token()):
            hint = f"did you mean {similar[0]}? If" if similar else "if"
            raise EHRBertError(f"{model}: no such folder; {hint} it is a Hub id, add --revision main")
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """Each fault that Transformers would report at length is refused here in one line."""
    verbosity, had_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* holds no head for")
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()
