"""Load, save and push a checkpoint as a whole: weights, processor, code and card."""

import json
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import CommitInfo
from safetensors.torch import load_file
from transformers import PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin

from ehrbert.errors import CheckpointError
from ehrbert.features.tokens import SPECIAL_TOKENS
from ehrbert.storage.files import (
    ADAPTER_WEIGHTS,
    CARD,
    CONFIG,
    PROCESSOR,
    TOKENIZER,
    TOKENIZER_CONFIG,
    WEIGHTS,
    Weights,
    add_checksum,
    naming,
    read_config,
    read_weights,
    weight_files,
    weight_names,
    weights_digest,
)
from ehrbert.storage.hub import HUB_OPTIONS, fetch, upload
from ehrbert.storage.remote_code import MODEL_MODULE, code_in, write_code

ENCODER, MLM_HEAD = "ehrbert.", "mlm_"  # how the names of their weights start
UNSCORED_CARD = """---
library_name: transformers
tags:
- ehrbert
- ehr
---

# EHRBert

A model of electronic health records, made with `ehrbert`. Research software, not a medical device.

`architectures` in `config.json` names its class. In `EHRBertForMultiTargetRegression` with the `head` `blend`, a
forecast is a weighted mean of a transformer's, and of a ridge regression on summaries of the record and on a Gaussian
process over the person's readings. With `correction`, it is such a regression, plus a small network for each target,
plus a correction from networks that read the summaries and a transformer. Any other output comes from a transformer and
its head alone.

These weights have not been scored. For a forecasting model, `ehrbert evaluate` measures the errors.
"""


class WholeCheckpoint(PreTrainedModel):
    """A model that carries the rest of its checkpoint, so that saving or pushing it leaves nothing behind."""

    processor_class: ClassVar[type[ProcessorMixin]]
    processor: ProcessorMixin | None = None
    card: str | None = None
    other_heads: Weights | None = None  # stored weights that this class does not use
    missing_weights: tuple[str, ...] = ()  # those of a head that the checkpoint did not have
    _loaded_digest = ""

    def post_init(self) -> None:
        super().post_init()
        self.register_load_state_dict_post_hook(_excuse_other_heads)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Transformers, but a damaged checkpoint is refused, and only a whole new head is ever initialised.

        Args:
            pretrained_model_name_or_path: A folder or a Hub id.
            args, kwargs: Those of `PreTrainedModel.from_pretrained`.
        """
        if pretrained_model_name_or_path is None:  # the weights come as `state_dict`
            return super().from_pretrained(None, *args, **kwargs)
        name, variant = os.fspath(pretrained_model_name_or_path), kwargs.get("variant")
        adapter = (kwargs.pop("adapter_kwargs", None) or {}).get("_adapter_model_path")  # which an Auto class found
        folder = fetch(name, variant, **{option: kwargs.pop(option) for option in HUB_OPTIONS if option in kwargs})
        saved_by = read_config(folder, name).get("architectures") or ()
        stored, processor = read_weights(folder, name, variant), cls._read_processor(folder, name)
        wants_info = kwargs.pop("output_loading_info", False)
        model, info = super().from_pretrained(
            folder, *args, **kwargs | {"use_safetensors": True, "output_loading_info": True}
        )
        model.name_or_path = model.config.name_or_path = name
        own = model._stored_weights()
        if surplus := sorted(key for key in stored.keys() - own.keys() if key.startswith(ENCODER)):
            raise CheckpointError(f"{name}/{WEIGHTS}: holds weights that {CONFIG} has no place for: {surplus[0]}")
        if missing := tuple(sorted(own.keys() - stored.keys())):
            if set(missing) != {key for key in own if not key.startswith(ENCODER)} or cls.__name__ in saved_by:
                raise CheckpointError(f"{name}/{WEIGHTS}: lacks the weights {missing[0]}")
            if not adapter:
                message = "{} holds no head for {}, so that head is RANDOM. Train it before using its outputs."
                warnings.warn(message.format(name, cls.__name__), stacklevel=3)
        model.missing_weights, model.processor = missing, processor
        model.other_heads = {key: value for key, value in stored.items() if key not in own}
        with naming(name, CARD):
            model.card = (folder / CARD).read_text(encoding="utf-8") if (folder / CARD).is_file() else None
        model._loaded_digest = weights_digest(own)
        if adapter:
            _load_adapter(model, Path(adapter))
        return (model, info) if wants_info else model

    @classmethod
    def _read_processor(cls, folder: Path, name: str) -> ProcessorMixin | None:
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
            state = {k: value for k, value in content[PROCESSOR].items() if k not in ("processor_class", "auto_map")}
            processor = cls.processor_class(tokenizer, **state)
            processor.concepts  # noqa: B018  # building them shows that it agrees with the tokenizer
        return processor

    @property
    def is_as_loaded(self) -> bool:
        return self._loaded_digest == weights_digest(self._stored_weights())

    def all_weights(self) -> Weights:
        """With those of the heads that this class does not use."""
        return (self.other_heads or {}) | self._stored_weights()

    def keep_mlm_head(self, weights: Weights) -> None:
        """Store the pre-trained head among `weights` with this model, for `AutoModelForMaskedLM`."""
        self.other_heads = {key: value.cpu() for key, value in weights.items() if key.startswith(MLM_HEAD)}
        self.other_heads.pop("mlm_decoder.weight", None)  # it is the code embeddings

    def _stored_weights(self, state_dict: Weights | None = None) -> Weights:
        """Under the same names whichever class saves them."""
        prefix = ENCODER if self.base_model is self else ""
        weights = self.state_dict() if state_dict is None else state_dict
        return {prefix + key: value for key, value in weights.items() if key not in (self._tied_weights_keys or {})}

    def _complete_config(self, *, changed: bool) -> None:
        """Say in the config which code opens this checkpoint. `changed` is whether the loaded weights were."""
        raise NotImplementedError

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: Weights | None = None,
        push_to_hub: bool = False,
        **kwargs: Any,
    ) -> None:
        """Write the whole checkpoint. Once the weights have changed, the card's scores and a stale head are left out.

        Args:
            save_directory: The folder. An earlier checkpoint in it is replaced, and other files stay.
            is_main_process: Under several ranks, only the one that says so writes.
            state_dict: Weights to write in place of the model's own.
            push_to_hub: Also upload it, to `repo_id` or to a repository named like the folder.
            kwargs: `max_shard_size` and `variant`, as in Transformers, and the options of `push_to_hub`.
        """
        if not is_main_process:
            return
        folder = Path(save_directory)
        layout: dict[str, Any] = {name: kwargs.pop(name) for name in ("max_shard_size", "variant") if name in kwargs}
        if self._hf_peft_config_loaded:  # only the adapter is saved
            super().save_pretrained(folder, state_dict=state_dict, **layout, **({} if push_to_hub else kwargs))
        else:
            folder.mkdir(parents=True, exist_ok=True)
            # Loaded weights stay mapped to their file, so that file is replaced, and never written to.
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as new:
                self._write(Path(new), self._stored_weights(state_dict), layout)
                _replace_checkpoint(folder, Path(new), layout.get("variant"))
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", folder.name), **layout, **kwargs)

    def _write(self, folder: Path, weights: Weights, layout: dict[str, Any]) -> None:
        changed = bool(self._loaded_digest) and self._loaded_digest != weights_digest(weights)
        has_untrained_head, saved_by = self.missing_weights and not changed, self.config.architectures
        if has_untrained_head:  # which must not pass for a trained one
            weights = {key: value for key, value in weights.items() if key not in self.missing_weights}
        others = (self.other_heads or {}).items()
        weights = {key: value for key, value in others if key.startswith(MLM_HEAD) or not changed} | weights
        weights = {key: value.detach().cpu() for key, value in weights.items()}
        super().save_pretrained(folder, state_dict=weights, save_original_format=False, **layout)
        for path in list(folder.glob("*.safetensors")):
            add_checksum(path)
        if has_untrained_head:
            self.config.architectures = saved_by
        self._complete_config(changed=changed)
        self.config.to_json_file(folder / CONFIG)
        if self.processor is not None:
            self.processor.save_pretrained(folder)
        write_code(folder, MODEL_MODULE)
        (folder / CARD).write_text(UNSCORED_CARD if changed else self.card or UNSCORED_CARD, encoding="utf-8")

    def push_to_hub(
        self, repo_id: str, *, max_shard_size: int | str = "50GB", variant: str | None = None, **options: Any
    ) -> CommitInfo:
        """Upload the whole checkpoint, freshly saved, in one commit.

        Args:
            repo_id: `owner/name`. The repository is made if there is none.
            max_shard_size, variant: As in `save_pretrained`.
            options: `private`, which is true unless it is False; and `revision`, `commit_message`,
                `commit_description`, `create_pr` and `token`, as in Transformers.
        """
        if self.processor is None:
            raise CheckpointError("this model has no processor, and is of no use without it; set `model.processor`")
        return upload(partial(self.save_pretrained, max_shard_size=max_shard_size, variant=variant), repo_id, **options)


def _load_adapter(model: WholeCheckpoint, folder: Path) -> None:
    if not (folder / ADAPTER_WEIGHTS).is_file():  # PEFT would open a pickle in its place
        raise CheckpointError(f"{folder}: is no folder with {ADAPTER_WEIGHTS}; use `PeftModel.from_pretrained`")
    model.load_adapter(os.fspath(folder))
    # The oldest supported Transformers would leave the adapter's own head random.
    stored = load_file(folder / ADAPTER_WEIGHTS)
    for name, weight in model.state_dict().items():
        if ".modules_to_save." in name:
            weight.copy_(stored["base_model.model." + name.replace(".modules_to_save.default", "")])


def _replace_checkpoint(folder: Path, new: Path, variant: str | None) -> None:
    """Move the files of `new` into `folder`, and remove those of an earlier checkpoint that it does not have."""
    if (folder / CARD).exists() and not any(folder.glob("model*.safetensors")):  # the user's, and no old card
        (new / CARD).unlink()
    weights = [*weight_files(folder, str(folder), variant), weight_names(variant)[1]]
    stale = [path for path in (*code_in(folder), *map(folder.joinpath, weights)) if not (new / path.name).exists()]
    (folder / CONFIG).unlink(missing_ok=True)  # it arrives last, so that a save cut short is never loaded
    for path in stale:
        path.unlink(missing_ok=True)
    for path in sorted(new.iterdir(), key=lambda path: path.name == CONFIG):
        path.replace(folder / path.name)


def _excuse_other_heads(model: WholeCheckpoint, keys: Any) -> None:
    """`Trainer` loads its checkpoints' files as they are: with tied weights once, and with the pre-trained head."""
    keys.missing_keys[:] = [key for key in keys.missing_keys if key not in (model._tied_weights_keys or {})]
    keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if key not in (model.other_heads or {})]
