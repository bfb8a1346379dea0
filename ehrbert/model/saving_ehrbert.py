"""Load, save and push a checkpoint as a whole: weights, processor, code and card."""

import hashlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import CommitOperationAdd, HfApi
from safetensors import safe_open
from safetensors.torch import save
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import cached_file

from .configuration_ehrbert import FORMAT_VERSION, EHRBertConfig
from .processing_ehrbert import EHRBertProcessor
from .tokens_ehrbert import SPECIAL_TOKENS

if TYPE_CHECKING:  # Transformers finds a checkpoint's code by its imports
    from .pipeline_ehrbert import EHRForecastPipeline  # noqa: F401

TASK = "ehr-forecast"
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
PROCESSOR, TOKENIZER, TOKENIZER_CONFIG = "processor_config.json", "tokenizer.json", "tokenizer_config.json"
ADAPTER = "adapter_config.json"
AUTO_MODELS = {
    "AutoModel": "EHRBertModel",
    "AutoModelForMaskedLM": "EHRBertForMaskedLM",
    "AutoModelForSequenceClassification": "EHRBertForMultiTargetRegression",
}
AUTO_MAP = {
    "AutoConfig": "configuration_ehrbert.EHRBertConfig",
    "AutoProcessor": "processing_ehrbert.EHRBertProcessor",
} | {auto: f"modeling_ehrbert.{name}" for auto, name in AUTO_MODELS.items()}
PIPELINES = {TASK: {"impl": "pipeline_ehrbert.EHRForecastPipeline", "pt": ["AutoModelForSequenceClassification"]}}
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
ENCODER, MLM_HEAD = "ehrbert.", "mlm_"  # how the names of their weights start
UNSCORED_CARD = """---
library_name: transformers
tags:
- ehrbert
- ehr
---

# EHRBert

A model of electronic health records, made with `ehrbert`. Research software, not a medical device.

Where `head` in `config.json` is `correction`, a forecast is a ridge regression on summaries of the record and on a
Gaussian process over the person's readings, plus a small network for each target, plus a correction from networks that
read the summaries and a transformer. With any other head, it comes from a transformer and that head alone.

These weights have not been scored. For a forecasting model, `ehrbert evaluate` measures the errors.
"""


class CheckpointError(ValueError):
    """The message names the file and the cause."""


class WholeCheckpoint(PreTrainedModel):
    """A model that carries the rest of its checkpoint, so that saving or pushing it leaves nothing behind."""

    processor: Any = None
    card: str | None = None
    other_heads: dict[str, torch.Tensor] | None = None  # stored weights that this class does not use
    missing_weights: tuple[str, ...] = ()  # those of a head that the checkpoint did not have
    _loaded_digest = ""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Transformers, but a damaged checkpoint is refused, and only a whole new head is ever initialised."""
        if pretrained_model_name_or_path is None:  # the weights come as `state_dict`
            return super().from_pretrained(None, *args, **kwargs)
        name = os.fspath(pretrained_model_name_or_path)
        folder = fetch(name, **{option: kwargs.pop(option) for option in HUB_OPTIONS if option in kwargs})
        read_config(folder, name)
        if (folder / ADAPTER).exists():  # where PEFT is installed, Transformers would follow it
            raise CheckpointError(f"{name}/{ADAPTER}: is no part of an ehrbert checkpoint, and may name a pickle")
        stored, processor = read_weights(folder, name), read_processor(folder, name)
        wants_info = kwargs.pop("output_loading_info", False)
        model, info = super().from_pretrained(
            folder, *args, **kwargs | {"use_safetensors": True, "output_loading_info": True}
        )
        model.name_or_path = model.config.name_or_path = name
        own = model._stored_weights()
        if surplus := sorted(key for key in stored.keys() - own.keys() if key.startswith(ENCODER)):
            raise CheckpointError(f"{name}/{WEIGHTS}: holds weights that {CONFIG} has no place for: {surplus[0]}")
        model.missing_weights = tuple(sorted(own.keys() - stored.keys()))
        if model.missing_weights:
            head = {key for key in own if not key.startswith(ENCODER)}
            if set(model.missing_weights) != head or cls.__name__ in (model.config.architectures or ()):
                raise CheckpointError(f"{name}/{WEIGHTS}: lacks the weights {model.missing_weights[0]}")
            warnings.warn(
                f"{name} holds no head for {cls.__name__}, so that head is RANDOM. Train it before using its outputs.",
                stacklevel=2,
            )
        model.processor = processor
        model.other_heads = {key: value for key, value in stored.items() if key not in own}
        with naming(name, CARD):
            model.card = (folder / CARD).read_text(encoding="utf-8") if (folder / CARD).is_file() else None
        model._loaded_digest = digest(own)
        return (model, info) if wants_info else model

    @property
    def is_as_loaded(self) -> bool:
        return self._loaded_digest == digest(self._stored_weights())

    def all_weights(self) -> dict[str, torch.Tensor]:
        return (self.other_heads or {}) | self._stored_weights()

    def keep_mlm_head(self, weights: dict[str, torch.Tensor]) -> None:
        """Store the pre-trained head with this model, for `AutoModelForMaskedLM`."""
        self.other_heads = {key: value.cpu() for key, value in weights.items() if key.startswith(MLM_HEAD)}
        self.other_heads.pop("mlm_decoder.weight", None)  # it is the code embeddings

    def _stored_weights(self, state_dict: dict[str, torch.Tensor] | None = None) -> dict[str, torch.Tensor]:
        """Under the same names whichever class saves them."""
        prefix = ENCODER if self.base_model is self else ""
        weights = self.state_dict() if state_dict is None else state_dict
        return {prefix + key: value for key, value in weights.items() if key not in (self._tied_weights_keys or {})}

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, torch.Tensor] | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Once the weights have changed, the old card's scores and another class's forecasting head are left out."""
        if not is_main_process:
            return
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        weights = self._stored_weights(state_dict)
        changed = bool(self._loaded_digest) and self._loaded_digest != digest(weights)
        if self._loaded_digest and not changed:  # an untrained head must not pass for a trained one
            weights = {key: value for key, value in weights.items() if key not in self.missing_weights}
        others = (self.other_heads or {}).items()
        weights = {key: value for key, value in others if key.startswith(MLM_HEAD) or not changed} | weights
        weights = {key: value.detach().cpu().contiguous() for key, value in weights.items()}

        has_own_readme = (folder / CARD).exists() and not (folder / WEIGHTS).exists()  # the user's, and no old card
        if changed or not self.missing_weights:
            self.config.architectures = [type(self).__name__]
        self.config.format_version = FORMAT_VERSION  # its processor is written with this format's settings
        self.config.auto_map, self.config.dtype = dict(AUTO_MAP), self.dtype
        self.config.custom_pipelines = json.loads(json.dumps(PIPELINES))  # a copy, since `pipeline()` edits it
        self.config.__dict__.pop("use_cache", None)  # `Trainer` sets it, so a resumed run would save another file
        # Loaded weights stay mapped to their file, so that file is replaced, and never written to.
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
            new = Path(temporary)
            write_weights(weights, new / WEIGHTS)
            if self.processor is not None:
                self.processor.save_pretrained(new)
            entry = Path(__file__).with_name("modeling_ehrbert.py")
            for path in {entry, *map(Path, get_relative_import_files(entry))}:
                shutil.copyfile(path, new / path.name)
            if not has_own_readme:
                (new / CARD).write_text(UNSCORED_CARD if changed else self.card or UNSCORED_CARD, encoding="utf-8")
            self.config.to_json_file(new / CONFIG)
            (folder / CONFIG).unlink(missing_ok=True)  # it arrives last, so that a save cut short is never loaded
            for path in sorted(new.iterdir(), key=lambda path: path.name == CONFIG):
                path.replace(folder / path.name)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", folder.name), **kwargs)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        commit_message: str | None = None,
        commit_description: str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        token: bool | str | None = None,
    ) -> Any:
        """Upload the whole checkpoint, freshly saved, in one commit. It is private unless `private=False`."""
        if self.processor is None:
            raise CheckpointError("this model has no processor, and is of no use without it; set `model.processor`")
        api = HfApi(token=token)
        repo_id = open_repository(api, repo_id, private=private is not False)
        if revision not in (None, "main") and not str(revision).startswith("refs/pr/"):
            api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return api.create_commit(
                repo_id,
                [CommitOperationAdd(path.name, path) for path in sorted(Path(folder).iterdir())],
                commit_message=commit_message or "Upload the checkpoint",
                commit_description=commit_description,
                revision=revision,
                create_pr=create_pr,
            )


def open_repository(api: HfApi, repo_id: str, *, private: bool) -> str:
    """Create it if need be, and return its full id. One that exists keeps its visibility, so that is checked."""
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and api.model_info(repo_id).private is False:
        raise CheckpointError(f"{repo_id}: is public; to push there, say --public (in Python, private=False)")
    return repo_id


def fetch(name: str, **options: Any) -> Path:
    """The folder that holds a checkpoint. From the Hub, its data files are fetched, all of one commit, and no code."""
    if Path(name).is_dir():
        return Path(name, options.get("subfolder") or "")
    config = Path(cached_file(name, CONFIG, **options))
    commit = config.parents[len(Path(options.get("subfolder") or "").parts)].name
    for file in (WEIGHTS, PROCESSOR, TOKENIZER, TOKENIZER_CONFIG, CARD):
        cached_file(name, file, **options | {"revision": commit, "_raise_exceptions_for_missing_entries": False})
    return config.parent


@contextmanager
def naming(name: str, file: str) -> Iterator[None]:
    """Whatever goes wrong in reading a file becomes one line that names it."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{name}/{file}: is missing, so this is not a whole ehrbert checkpoint") from None
    except Exception as error:  # `tokenizers` raises plain Exception
        raise CheckpointError(f"{name}/{file}: is damaged: {' '.join(str(error).split())[:200]}") from None


def read_config(folder: Path, name: str) -> EHRBertConfig:
    """With this model's own settings alone: some of the general ones name other files, or code, to load."""
    with naming(name, CONFIG):
        stored = json.loads((folder / CONFIG).read_bytes())
        if stored["model_type"] != EHRBertConfig.model_type:
            raise CheckpointError(f"{name}/{CONFIG}: describes a {stored['model_type']!r} model, not an ehrbert one")
        if stored["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{name}/{CONFIG}: has the newer format {stored['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade ehrbert"
            )
        own = {*EHRBertConfig.__annotations__, "architectures"}
        return EHRBertConfig(**{key: value for key, value in stored.items() if key in own})


def write_weights(weights: dict[str, torch.Tensor], path: Path) -> None:
    """Safetensors puts its metadata in a random order, and the same weights should give the same bytes."""
    checksum = digest(weights)
    first, second = b'"format":"pt"', f'"sha256":"{checksum}"'.encode()
    content = save(weights, metadata={"format": "pt", "sha256": checksum})
    path.write_bytes(content.replace(second + b"," + first, first + b"," + second, 1))


def read_weights(folder: Path, name: str) -> dict[str, torch.Tensor]:
    with naming(name, WEIGHTS), safe_open(folder / WEIGHTS, "pt") as file:
        weights = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if (checksum := (file.metadata() or {}).get("sha256")) and checksum != digest(weights):
            raise ValueError("its weights do not match their checksum")
        if not all(value.isfinite().all() for value in weights.values()):
            raise ValueError("some weights are not finite")
    return weights


def read_processor(folder: Path, name: str) -> EHRBertProcessor | None:
    """None for a model that was saved with no processor at all."""
    if not any((folder / file).exists() for file in (PROCESSOR, TOKENIZER, TOKENIZER_CONFIG)):
        return None
    content = {}
    for file in (PROCESSOR, TOKENIZER, TOKENIZER_CONFIG):
        with naming(name, file):
            content[file] = json.loads((folder / file).read_bytes())
    with naming(name, TOKENIZER):
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / TOKENIZER), **SPECIAL_TOKENS)
    with naming(name, PROCESSOR):
        state = {key: value for key, value in content[PROCESSOR].items() if key not in ("processor_class", "auto_map")}
        processor = EHRBertProcessor(tokenizer, **state)
        processor.concepts  # noqa: B018  # building them shows that it agrees with the tokenizer
    return processor


def check_parts_agree(model: Any, processor: Any) -> None:
    """Before forecasting: the head must have been trained, and with this processor."""
    name, config = model.name_or_path, model.config
    if processor is None:
        raise CheckpointError(f"{name}/{PROCESSOR}: is missing, so this is not a whole ehrbert checkpoint")
    if config.vocab_size != len(processor.tokenizer) or (config.targets or []) != processor.target_names:
        raise CheckpointError(f"{name}/{PROCESSOR}: belongs to another model: the vocabulary or the targets differ")
    if model.missing_weights and model.is_as_loaded:
        raise CheckpointError(f"{name}/{WEIGHTS}: holds no forecasting head; fine-tune it with `ehrbert train --init`")


def digest(weights: dict[str, torch.Tensor]) -> str:
    total = hashlib.sha256()
    for key in sorted(weights):
        total.update(key.encode())
        total.update(weights[key].detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()
