"""Where the commands save and load a checkpoint. `storage/` knows its files."""

import difflib
import os
import re
from pathlib import Path

import torch
from huggingface_hub import get_token

from ehrbert.clinical.catalogue import Catalogue
from ehrbert.errors import CheckpointError, EHRBertError
from ehrbert.forecast.inference import check_can_forecast
from ehrbert.model.base import HEADS, EHRBertPreTrainedModel
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.modeling_ehrbert import EHRBertForMultiTargetRegression, EHRBertModel
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.quiet import quiet
from ehrbert.storage.files import CONFIG, WEIGHTS, naming, read_config
from ehrbert.storage.hub import fetch

Model = str | os.PathLike[str]
RUN_SUBFOLDER = "model"  # where `train` puts the checkpoint
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def save_checkpoint(model: EHRBertPreTrainedModel, processor: EHRBertProcessor, folder: Path) -> None:
    model.processor = processor
    with quiet():
        model.save_pretrained(folder)


def load_checkpoint(
    model: Model, *, revision: str | None = None
) -> tuple[EHRBertForMultiTargetRegression, EHRBertProcessor]:
    """Open a forecasting model, on the GPU if there is one."""
    loaded = open_checkpoint(model, revision, EHRBertForMultiTargetRegression)
    check_can_forecast(loaded)
    processor = loaded.checked_processor()
    if "conditions" not in processor.catalogue:  # format 1
        processor.catalogue["conditions"] = Catalogue.from_dict(processor.catalogue).conditions
    return loaded.to("cuda" if torch.cuda.is_available() else "cpu"), processor


def open_checkpoint(
    model: Model, revision: str | None = None, model_class: type[EHRBertPreTrainedModel] | None = None
) -> EHRBertPreTrainedModel:
    """Open a folder or a Hub id with this package's own classes. No code of the checkpoint is run, and no pickle.

    Without `model_class`, the class is the one that saved it.
    """
    name = locate(model, revision)
    try:
        folder = fetch(name, revision=revision)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise EHRBertError(f"{name}: is no folder, and could not be fetched from the Hub: {cause}") from None
    stored = read_config(folder, name)
    with naming(name, CONFIG):
        config = EHRBertConfig.from_dict(stored)
    model_class = model_class or HEADS.get((config.architectures or [""])[0], EHRBertModel)
    try:
        with quiet():
            loaded = model_class.from_pretrained(folder, config=config)
    except CheckpointError as error:  # the folder of a Hub id is in a cache
        raise CheckpointError(str(error).replace(str(folder), name)) from None
    except RuntimeError:
        raise CheckpointError(f"{name}/{WEIGHTS}: its shapes are not those that {CONFIG} describes") from None
    loaded.name_or_path = name
    loaded.checked_processor()
    return loaded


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
