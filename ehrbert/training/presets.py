"""Every neural model as a recipe over the same classes and the same training loop."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ehrbert.errors import EHRBertError
from ehrbert.fitting.vocabulary import InputSettings

INPUTS = ("age", "sex", "race", "ethnicity", "conditions", "drugs", "measurements")


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Pre-training or fine-tuning. It ends early after `patience` evaluations without a gain on the tuning people."""

    epochs: float
    learning_rate: float
    batch_size: int
    weight_decay: float = 0.01
    schedule: str = "linear"
    warmup: float = 0.1
    patience: int = 3
    max_steps: int | None = None
    evaluations: int | None = None  # spread evenly over the stage; by default one an epoch
    config: dict[str, Any] = field(default_factory=dict)  # changes to the model's configuration


@dataclass(frozen=True, kw_only=True)
class Recipe(InputSettings):
    """A model's inputs, the settings of its config, and its stages. `horizons` are learnt besides the scored one."""

    finetuning: Stage
    pretraining: Stage | None = None
    architecture: str = "ehrbert"
    config: dict[str, Any] = field(default_factory=dict)
    horizons: tuple[float, ...] = ()

    @property
    def preset(self) -> str:
        return preset_of(self.config.get("head"))

    @property
    def summaries(self) -> bool:
        """Whether it starts from a Gaussian process and a linear fit, and learns from many windows of each person."""
        return self.preset == "forecast"


def preset_of(head: str | None) -> str:
    """The head decides which preset a model is trained by."""
    return "forecast" if head == "correction" else "paper"


FORECAST = Recipe(
    config={
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 128,
        "head": "correction",
        "head_size": 64,
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
        "head_dropout_prob": 0.1,
        "use_values": True,
    },
    scaling="standard",
    horizons=(1, 2, 3, 4, 5),
    max_tokens=128,
    pretraining=Stage(epochs=2, learning_rate=2e-3, batch_size=64, max_steps=400, evaluations=3),
    finetuning=Stage(epochs=2, learning_rate=2e-3, batch_size=256, weight_decay=1, max_steps=600, evaluations=3),
)

PAPER = Recipe(
    config={"forecasts_in_bf16": True},
    pretraining=Stage(epochs=50, learning_rate=3e-5, batch_size=32),
    finetuning=Stage(
        epochs=20,
        learning_rate=3e-5,
        batch_size=32,
        config={"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2},
    ),
)
ONLY_CONDITIONS = ("sex", "race", "ethnicity", "drugs", "measurements")
RECURRENT = Stage(epochs=50, learning_rate=1e-3, batch_size=128, schedule="constant", warmup=0)

PRESETS = {"forecast": FORECAST, "paper": PAPER}
RECIPES = {
    "retain": Recipe(architecture="retain", finetuning=replace(RECURRENT, batch_size=100)),
    "dipole": Recipe(architecture="dipole", finetuning=replace(RECURRENT, batch_size=100)),
    "stagenet": Recipe(architecture="stagenet", finetuning=RECURRENT),
    "behrt": replace(PAPER, without=ONLY_CONDITIONS, config=PAPER.config | {"head": "linear"}),
    "only_conditions": replace(PAPER, without=ONLY_CONDITIONS),
    "no_mtr": replace(PAPER, config=PAPER.config | {"head": "linear"}),
    "paper": PAPER,
    "ehrbert": FORECAST,
}


def adjust(
    recipe: Recipe,
    *,
    without: str | Iterable[str] = (),
    vocabulary_size: int | None = None,
    horizons: str | Iterable[float] | None = None,
    epochs: float | None = None,
    pretraining_epochs: float | None = None,
    max_steps: int | None = None,
) -> Recipe:
    """A recipe with the user's choices applied."""
    names = [name.lower() for name in split_list(without)]
    if unknown := set(names) - set(INPUTS):
        raise EHRBertError(f"--without: unknown input {min(unknown)!r}; choose from {', '.join(INPUTS)}")
    recipe = replace(recipe, without=tuple(name for name in INPUTS if name in (*recipe.without, *names)))
    if {"conditions", "drugs", "measurements"} <= set(recipe.without):
        raise EHRBertError("--without: the model needs at least one of conditions, drugs and measurements")
    for option, value in {"--vocabulary-size": vocabulary_size, "--epochs": epochs, "--max-steps": max_steps}.items():
        if value is not None and not value > 0:
            raise EHRBertError(f"{option} must be above 0")
    if horizons is not None and recipe.summaries:
        try:
            recipe = replace(recipe, horizons=tuple(sorted({float(years) for years in split_list(horizons)})))
        except ValueError:
            raise EHRBertError("--horizons takes numbers of years, such as 1,2,3") from None
        if not all(0 <= years <= 100 for years in recipe.horizons):
            raise EHRBertError("--horizons must lie from 0 to 100 years")

    def limit(stage: Stage, most: float | None) -> Stage:
        if most is None:
            return replace(stage, max_steps=max_steps or stage.max_steps)
        return replace(stage, epochs=most, max_steps=max_steps)

    pretraining = recipe.pretraining and limit(recipe.pretraining, pretraining_epochs)
    return replace(
        recipe,
        vocabulary_size=vocabulary_size or recipe.vocabulary_size,
        pretraining=pretraining if pretraining and pretraining.epochs > 0 else None,
        finetuning=limit(recipe.finetuning, epochs),
    )


def with_config(recipe: Recipe, overrides: dict[str, Any]) -> Recipe:
    """A recipe whose models have these settings, in every stage."""
    if preset_of((recipe.config | overrides).get("head")) != recipe.preset:
        raise EHRBertError('--config_overrides: the head "correction" comes and goes with --preset forecast')
    stages: dict[str, Any] = {
        name: stage
        and replace(stage, config={key: value for key, value in stage.config.items() if key not in overrides})
        for name, stage in (("pretraining", recipe.pretraining), ("finetuning", recipe.finetuning))
    }
    config = {key: value for key, value in (recipe.config | overrides).items() if key != "max_tokens"}
    return replace(recipe, config=config, max_tokens=overrides.get("max_tokens", recipe.max_tokens), **stages)


def capped(recipe: Recipe, adjusted: Recipe) -> Recipe:
    """`adjusted`, but with no stage longer than the recipe's own. In a comparison, a budget only ever shortens."""

    def shorter(own: Any, other: Any) -> Any:
        if own is None or other is None or other.epochs < own.epochs:
            return other
        return replace(own, max_steps=min(filter(None, (own.max_steps, other.max_steps)), default=None))

    stages = {name: shorter(getattr(recipe, name), getattr(adjusted, name)) for name in ("pretraining", "finetuning")}
    return replace(adjusted, **stages)


def split_list(values: str | Iterable[Any]) -> list[str]:
    """A list, given as one or as text with commas."""
    parts = values.split(",") if isinstance(values, str) else map(str, values)
    return [part.strip() for part in parts if part.strip()]
