"""The model's configuration. The defaults are the shape of the paper's model."""

from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from ehrbert.features.tokens import END, PAD
from ehrbert.storage.files import FORMAT_VERSION
from ehrbert.storage.remote_code import IN_PACKAGE, RegisteredTasks

UNRECORDED = "unrecorded"  # in `fitted_on`: the model was also fitted to people of whom it keeps no sums
# Settings that Transformers gives a config, though they are no attribute of its class.
_STOCK_SETTINGS = (
    *("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation"),
    *("finetuning_task", "quantization_config", "use_cache"),
)


@strict
class EHRBertConfig(PreTrainedConfig):
    """Configuration of every EHRBert model.

    Args:
        vocab_size: The rows of the table of tokens.
        spare_tokens: How many of them `resize_token_embeddings` added.
        positions: What the encoder attends over. "tokens" is BERT. With "visits", a position is the sum of a visit's
            events, and sees only those before it.
        hidden_size, num_hidden_layers, num_attention_heads, intermediate_size: The encoder's shape, as in BERT.
        hidden_dropout_prob, attention_probs_dropout_prob, initializer_range, layer_norm_eps: As in BERT. With
            "visits", `hidden_dropout_prob` also sets the share of codes that training hides.
        pad_token_id, eos_token_id, tie_word_embeddings: As in BERT.
        max_tokens: The longest input; a longer record keeps its most recent visits.
        max_age: Ages are embedded in quarter years up to this many years.
        num_sexes, num_races, num_ethnicities: Categories, with id 0 for "unknown". 1 leaves the input out.
        use_values: Also embed each value as a number and each event's time before the cut-off.
        related_size: For "visits": the length of each code's fixed vector of the company that it keeps.
        num_summaries: Width of the person's summaries, which the "blend" and "correction" heads read.
        targets: Names of the forecasting model's outputs, in order.
        head: "blend" for a weighted mean of the encoder's forecast and a linear one from the summaries; "mtr" for
            shared maxout layers and then layers per target; "linear" for one layer; "correction" for that of format 1.
        horizons, gap_years: For "blend": the years ahead that it learns, and the one of them that is scored.
        years_column: For "blend": the place, among the summaries, of the horizon that is asked for.
        target_token_ids: For "blend": each target's token, if its readings are inputs.
        head_size, maxout_pieces, head_members, head_dropout_prob: That head's width, and the rest of its shape.
        label_mean, label_std: A numeric label is predicted as `label_mean + label_std * output`.
        forecasts_in_bf16: Forecast with the encoder's products in bf16, on hardware where that is quicker.
        fitted_people: For each source that the model was fitted to, sums of signed hashes over its people, by which
            `evaluate` recognises a source that shares many of them.
        fitted_on: For each source that has no such sums, as in format 1, a digest of its totals.
        format_version: Of the checkpoint.

    `num_labels`, `id2label` and `problem_type` are unset unless they are given. Giving one asks for the head of
    `EHRBertForSequenceClassification`. A setting that is not known is refused.
    """

    model_type = "ehrbert"

    vocab_size: int = 2048
    spare_tokens: int = 0
    positions: str = "tokens"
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
    related_size: int = 0
    num_summaries: int = 0
    targets: list[str] | None = None
    head: str = "mtr"
    horizons: list[float | int] | None = None
    gap_years: float | int = 3.0
    years_column: int = 0
    target_token_ids: list[int] | None = None
    head_size: int = 100
    maxout_pieces: int = 5
    head_members: int = 4
    head_dropout_prob: float | int = 0.3
    label_mean: float | int = 0.0
    label_std: float | int = 1.0
    pad_token_id: int | None = PAD
    eos_token_id: int | None = END
    tie_word_embeddings: bool = True
    forecasts_in_bf16: bool = False
    fitted_people: list[dict[str, str]] | None = None
    fitted_on: list[str] | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        known = {*_STOCK_SETTINGS, *dir(type(self))}
        if unknown := sorted(name for name in kwargs.keys() - known if not name.startswith("_")):
            raise TypeError(f"{type(self).__name__} has no setting {unknown[0]!r}")
        if "custom_pipelines" in kwargs and IN_PACKAGE:
            kwargs["custom_pipelines"] = RegisteredTasks(kwargs["custom_pipelines"])
        names_labels = vars(self)["id2label"] is not None or kwargs.get("num_labels") is not None
        super().__post_init__(**kwargs if names_labels else kwargs | {"num_labels": 2})
        if not names_labels:  # Transformers would assume two
            self.id2label = self.label2id = None

    @property
    def has_labels(self) -> bool:
        return self.id2label is not None or self.problem_type is not None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """As in Transformers, with `kwargs` over `config_dict`.

        A file's other settings are dropped: some name a pickle to open, or a kernel to download and run.
        """
        known = {field.name for field in fields(cls)} | {"auto_map", "custom_pipelines", "output_attentions"}
        # Loading options of Transformers come here too, so only what is nearly a setting can be told for a mistake.
        for name in kwargs.keys() - known - set(dir(cls)):
            if meant := get_close_matches(name, [*known, "num_labels"], n=1, cutoff=0.85):
                raise TypeError(f"{cls.__name__} has no setting {name!r}; did you mean {meant[0]!r}?")
        return super().from_dict({key: value for key, value in config_dict.items() if key in known}, **kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        """What is saved. Transformers would leave out two labels, which it takes for the default."""
        return super().to_diff_dict() | {"id2label": self.id2label, "label2id": self.label2id}

    def validate_shape(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(f"checkpoint format {self.format_version} is newer than this release reads; upgrade it")
        if self.hidden_size % self.num_attention_heads or self.hidden_size % 2:
            raise ValueError("hidden_size must be even and a multiple of num_attention_heads")
        if self.head not in ("blend", "mtr", "linear", "correction"):
            raise ValueError(f"head must be 'blend', 'mtr', 'linear' or 'correction', not {self.head!r}")
        if self.positions not in ("tokens", "visits"):
            raise ValueError(f"positions must be 'tokens' or 'visits', not {self.positions!r}")
        if (self.head == "blend") != (self.positions == "visits") or (self.head == "blend" and not self.use_values):
            raise ValueError("the head 'blend' and positions='visits' go together, and need use_values")
