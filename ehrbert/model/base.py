"""What every EHRBert model shares, and the register of heads."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional as F
from transformers import initialization as init

from ehrbert.errors import CheckpointError
from ehrbert.model.configuration_ehrbert import UNRECORDED, EHRBertConfig
from ehrbert.model.heads import NUM_POWERS, EHRBertBlendHead, EHRBertCorrectionHead, EHRBertCurves, ParallelLinear
from ehrbert.model.layers import EHRBertEmbeddings
from ehrbert.model.objectives import Objective
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.storage.files import FORMAT_VERSION, PROCESSOR
from ehrbert.storage.remote_code import CONFIG_MODULE, MODEL_MODULE, PROCESSOR_CODE, custom_pipelines
from ehrbert.storage.whole import WholeCheckpoint

HEADS: dict[str, type["EHRBertPreTrainedModel"]] = {}

VALUE_STD = 0.3  # of the first weights on values, in a model of visits


def register_head[Head: type["EHRBertPreTrainedModel"]](auto_class: str) -> Callable[[Head], Head]:
    """A decorator that lets checkpoints of a model class be opened by name.

    Args:
        auto_class: The name of the Auto class that gives it, such as "AutoModelForSequenceClassification".
    """

    def register(head: Head) -> Head:
        head.auto_class_name = auto_class
        HEADS[head.__name__] = head
        return head

    return register


def head_for(auto_class: str, config: EHRBertConfig) -> type["EHRBertPreTrainedModel"]:
    """Of the classes under an Auto class that suit `config`, the one that saved it, or else the first."""
    heads = [head for head in HEADS.values() if head.auto_class_name == auto_class]
    return max(heads, key=lambda head: (head.suits(config), head.__name__ in (config.architectures or ())))


class EHRBertPreTrainedModel(WholeCheckpoint):
    """The base of every model. One with a head keeps its encoder in `ehrbert`, and declares an `objective`.

    Args:
        config: The model's.
    """

    config: EHRBertConfig
    config_class = EHRBertConfig
    processor: EHRBertProcessor | None
    processor_class = EHRBertProcessor
    base_model_prefix = "ehrbert"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    # Other heads' weights are kept for the next save. Any that the encoder has no place for is refused.
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"^(?!ehrbert\.)"]

    objective: Objective
    auto_class_name: ClassVar[str] = ""
    accepts_loss_kwargs = False  # the stock `Trainer` would count NaN as a label, and all targets as one
    is_transformer = True  # so that its batches may be taken in parts

    @classmethod
    def suits(cls, config: EHRBertConfig) -> bool:
        """Whether its Auto class should give this class for `config`."""
        return True

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Open the folder or Hub id `pretrained_model_name_or_path`. `args` and `kwargs` are those of Transformers."""
        from_auto = {"config", "adapter_kwargs"} <= kwargs.keys()  # an Auto class always passes both
        head = cls._head_for(kwargs["config"]) if from_auto else cls
        return super(EHRBertPreTrainedModel, head).from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @classmethod
    def _from_config(cls, config: EHRBertConfig, **kwargs: Any) -> Any:
        return super(EHRBertPreTrainedModel, cls._head_for(config))._from_config(config, **kwargs)

    @classmethod
    def _head_for(cls, config: EHRBertConfig) -> type["EHRBertPreTrainedModel"]:
        """An Auto class knows one class for each kind of config, and several of ours share one."""
        return head_for(cls.auto_class_name, config) if HEADS.get(cls.__name__) is cls else cls

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ParallelLinear):
            init.normal_(module.weight, std=module.weight.shape[1] ** -0.5)
            init.zeros_(module.bias)
        elif isinstance(module, EHRBertCorrectionHead):
            init.zeros_(module.centre)
            init.ones_(module.scale)
        elif isinstance(module, EHRBertCurves):
            init.zeros_(module.columns)
        elif isinstance(module, EHRBertBlendHead):
            init.constant_(module.share, 0.5)
            init.copy_(module.level_gain, F.pad(torch.full_like(module.level_gain[..., :1], 0.25), (0, NUM_POWERS - 1)))
            init.constant_(module.level_prior, -0.7)
            init.zeros_(module.linear.weight)
        elif isinstance(module, EHRBertEmbeddings) and self.config.positions == "visits":
            init.normal_(module.value_embeddings.weight, std=VALUE_STD)
            if self.config.related_size:
                init.zeros_(module.related)
        elif isinstance(module, nn.Linear) and self.config.positions == "visits":
            init.normal_(module.weight, std=(3 * max(module.in_features, 1)) ** -0.5)
            if module.bias is not None:
                init.zeros_(module.bias)
        else:
            super()._init_weights(module)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        """As in Transformers, with the same `args` and `kwargs`. A new token's value counts for nothing at first."""
        before = self.config.vocab_size
        resized = super().resize_token_embeddings(*args, **kwargs)
        added = self.config.vocab_size - before
        self.config.spare_tokens = max(self.config.spare_tokens + added, 0)
        if self.config.use_values and added:
            table = self.base_model.embeddings.value_embeddings
            table.weight = nn.Parameter(F.pad(table.weight.detach(), (0, 0, 0, added)), table.weight.requires_grad)
            table.num_embeddings += added
        if self.config.related_size:
            self.base_model.embeddings.related = F.pad(self.base_model.embeddings.related, (0, 0, 0, added))
        if self.other_heads and (bias := self.other_heads.get("mlm_decoder.bias")) is not None:
            self.other_heads["mlm_decoder.bias"] = F.pad(bias, (0, added), value=float(bias.min()))
        return resized

    def checked_processor(self) -> EHRBertProcessor:
        """The model's processor, once it is known to be the one that the model was made for."""
        name, config, processor = self.name_or_path, self.config, self.processor
        if processor is None:
            raise CheckpointError(f"{name}/{PROCESSOR}: is missing, so this is not a whole ehrbert checkpoint")
        has_its_tokens = config.vocab_size - config.spare_tokens <= len(processor.tokenizer) <= config.vocab_size
        if not has_its_tokens or (config.targets or []) != processor.target_names:
            raise CheckpointError(f"{name}/{PROCESSOR}: belongs to another model: the vocabulary or the targets differ")
        return processor

    def _complete_config(self, *, changed: bool) -> None:
        config = self.config
        if changed and UNRECORDED not in (config.fitted_on or ()):
            config.fitted_on = [*(config.fitted_on or ()), UNRECORDED]
        config.format_version = FORMAT_VERSION  # its processor is written with this format's settings
        config.auto_map = {"AutoConfig": f"{CONFIG_MODULE}.EHRBertConfig", "AutoProcessor": PROCESSOR_CODE}
        for auto_class in dict.fromkeys(head.auto_class_name for head in HEADS.values()):
            if (head := head_for(auto_class, config)).__module__.endswith(MODEL_MODULE):  # or its code is not carried
                config.auto_map[auto_class] = f"{MODEL_MODULE}.{head.__name__}"
        config.custom_pipelines = custom_pipelines()
        config.__dict__.pop("use_cache", None)  # `Trainer` sets it, so a resumed run would save another file
