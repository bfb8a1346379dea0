"""The model's configuration. The defaults are the shape of the paper's model."""

from dataclasses import fields
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

FORMAT_VERSION = 2


class RegisteredTasks(dict):
    """`pipeline()` demands the trust flag for any task `in` a config, though the installed package provides it."""

    def __contains__(self, task: object) -> bool:
        return False


@strict
class EHRBertConfig(PreTrainedConfig):
    """Configuration of every EHRBert model.

    Args:
        max_tokens: The longest input; a longer record keeps its most recent visits.
        max_age: Ages are embedded in quarter years up to this many years.
        num_sexes, num_races, num_ethnicities: Categories, with id 0 for "unknown". 1 leaves the input out.
        use_values: Also embed each value as a number and each event's time before the cut-off.
        num_summaries: Width of the person's summaries, which the "correction" head reads.
        targets: Names of the outputs, in order.
        head: "mtr" for shared maxout layers and then layers per target; "linear" for one layer; "correction" for a
            linear forecast from the summaries plus the mean of `head_members` small networks.
        forecasts_in_bf16: Forecast with the encoder's products in bf16, on hardware where that is quicker.
        fitted_people: For each source that the model was fitted to, sums of signed hashes over its people, by which
            `evaluate` recognises a source that shares many of them.
        fitted_on: For each source that has no such sums, as in format 1, a digest of its totals.
    """

    model_type = "ehrbert"

    vocab_size: int = 2048
    hidden_size: int = 288
    num_hidden_layers: int = 6
    num_attention_heads: int = 12
    intermediate_size: int = 512
    hidden_dropout_prob: float | int = 0.1
    attention_probs_dropout_prob: float | int = 0.1
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    max_tokens: int = 512
    max_age: int = 110
    num_sexes: int = 3
    num_races: int = 6
    num_ethnicities: int = 5
    use_values: bool = False
    num_summaries: int = 0
    targets: list[str] | None = None
    head: str = "mtr"
    head_size: int = 100
    maxout_pieces: int = 5
    head_members: int = 4
    head_dropout_prob: float | int = 0.3
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    forecasts_in_bf16: bool = False
    fitted_people: list[dict[str, str]] | None = None
    fitted_on: list[str] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if "custom_pipelines" in kwargs and __package__ == "ehrbert.model":
            kwargs["custom_pipelines"] = RegisteredTasks(kwargs["custom_pipelines"])
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """A file's other settings are dropped: some name a pickle to open, or a kernel to download and run."""
        known = {field.name for field in fields(cls)} | {"auto_map", "custom_pipelines", "output_attentions"}
        return super().from_dict({key: value for key, value in config_dict.items() if key in known}, **kwargs)

    def validate_shape(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"checkpoint format {self.format_version} is newer than this release reads; upgrade it")
        if self.hidden_size % self.num_attention_heads or self.hidden_size % 2:
            raise ValueError("hidden_size must be even and a multiple of num_attention_heads")
        if self.head not in ("mtr", "linear", "correction"):
            raise ValueError(f"head must be 'mtr', 'linear' or 'correction', not {self.head!r}")
