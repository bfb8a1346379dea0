"""Every neural model as a recipe over the same classes and the same training loop."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ehrbert.errors import EHRBertError
from ehrbert.features.tokens import CODED_INPUTS
from ehrbert.fitting.related import RELATED_SIZE
from ehrbert.fitting.vocabulary import InputSettings
from ehrbert.training.scaling import SIZES, Scale

RECORDED = (*CODED_INPUTS, "measurements")
INPUTS = ("age", "sex", "race", "ethnicity", *RECORDED)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Pre-training or fine-tuning. It ends early after `patience` evaluations without a gain on the tuning people."""

    epochs: float
    learning_rate: float
    batch_size: int
    weight_decay: float = 0.01
    code_decay: float | None = None  # as in `EHRBertTrainer`
    l2_penalty: float = 0.0  # added to the gradient, as Adam does, in place of weight decay
    beta2: float = 0.999
    may_use_bf16: bool = True
    schedule: str = "linear"
    warmup: float = 0.1
    patience: int = 3
    max_steps: int | None = None
    grows: bool = False  # whether the cohort's size limits the steps too
    evaluations: int | None = None  # spread evenly over the stage; by default one an epoch
    config: dict[str, Any] = field(default_factory=dict)  # changes to the model's configuration


@dataclass(frozen=True, kw_only=True)
class Recipe(InputSettings):
    """A model's inputs, the settings of its config, and its stages. `horizons` are learnt besides the scored one."""

    finetuning: Stage
    pretraining: Stage | None = None
    pretrains: bool = True  # whether `train` and `compare` run that stage unasked. `run_mlm.py` always does
    architecture: str = "ehrbert"
    config: dict[str, Any] = field(default_factory=dict)
    horizons: tuple[float, ...] = ()
    has_own_rate: bool = False  # whether the user chose the learning rate
    size: str | None = None  # of a model of visits; by default it follows from the cohort

    @property
    def preset(self) -> str:
        return preset_of(self.config.get("head"))

    @property
    def summaries(self) -> bool:
        """Whether a Gaussian process and a linear fit stand beside it, and it learns from many cut-offs."""
        return self.preset == "forecast"


def preset_of(head: str | None) -> str:
    """The head decides which preset a model is trained by."""
    return "forecast" if head in ("blend", "correction") else "paper"


# Its shape, dropout, decay and steps are completed for each cohort by `scaled_to`.
OF_VISITS = Stage(
    epochs=24,
    learning_rate=6e-3,
    batch_size=64,
    weight_decay=0.25,
    code_decay=15,
    beta2=0.98,
    may_use_bf16=False,
    warmup=0.04,
    grows=True,
    evaluations=3,
)
FORECAST = Recipe(
    config={
        "head": "blend",
        "positions": "visits",
        "use_values": True,
        "related_size": RELATED_SIZE,
        "attention_probs_dropout_prob": 0,
        "layer_norm_eps": 1e-5,
    },
    scaling="standard",
    vocabulary_size=20_000,
    max_measurements=1_000,
    max_tokens=16_384,
    positions="visits",
    horizons=(1, 2, 3, 4, 5),
    pretraining=replace(OF_VISITS, epochs=5, code_decay=0.3),
    pretrains=False,
    finetuning=OF_VISITS,
)
TRAINED_DECAY, TRAINED_RATE = 0.1, 0.1  # shares of the usual ones, for a model that goes on from a trained one
NOT_IN_THE_PAPER = ("procedures", "observations")

PAPER = Recipe(
    without=NOT_IN_THE_PAPER,
    config={"forecasts_in_bf16": True},
    pretraining=Stage(epochs=50, learning_rate=3e-5, batch_size=32),
    finetuning=Stage(
        epochs=20,
        learning_rate=3e-5,
        batch_size=32,
        config={"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2},
    ),
)
ONLY_CONDITIONS = ("sex", "race", "ethnicity", "drugs", *NOT_IN_THE_PAPER, "measurements")
RECURRENT = Stage(epochs=50, learning_rate=1e-3, batch_size=128, schedule="constant", warmup=0)
PENALISED = replace(RECURRENT, weight_decay=0, l2_penalty=1e-3)

NO_TRANSFORMER = "no_transformer"  # the row of scores that comes with every "ehrbert"
PRESETS = {"forecast": FORECAST, "paper": PAPER}
RECIPES = {
    "retain": Recipe(architecture="retain", scaling="standard", finetuning=replace(PENALISED, batch_size=100)),
    "dipole": Recipe(architecture="dipole", finetuning=replace(RECURRENT, batch_size=100)),
    "stagenet": Recipe(architecture="stagenet", scaling="standard", finetuning=PENALISED),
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
    size: str | None = None,
    learning_rate: float | None = None,
) -> Recipe:
    """A recipe with the user's choices applied."""
    names = [name.lower() for name in split_list(without)]
    if unknown := set(names) - set(INPUTS):
        raise EHRBertError(f"--without: unknown input {min(unknown)!r}; choose from {', '.join(INPUTS)}")
    recipe = replace(recipe, without=tuple(name for name in INPUTS if name in (*recipe.without, *names)))
    if set(RECORDED) <= {*recipe.without, *NOT_IN_THE_PAPER}:
        raise EHRBertError("--without: the model needs at least one of conditions, drugs and measurements")
    if size is not None and (size := size.lower()) not in SIZES:
        raise EHRBertError(f"--size: unknown size {size!r}; choose from {', '.join(SIZES)}")
    if learning_rate is not None and not 0 < learning_rate < 1:
        raise EHRBertError("--learning-rate must lie between 0 and 1, as 0.003 does")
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
        stage = replace(stage, learning_rate=learning_rate or stage.learning_rate)
        if most is None and max_steps is None:
            return stage
        return replace(stage, epochs=stage.epochs if most is None else most, max_steps=max_steps, grows=False)

    return replace(
        recipe,
        vocabulary_size=vocabulary_size or recipe.vocabulary_size,
        pretraining=recipe.pretraining and limit(recipe.pretraining, pretraining_epochs),
        pretrains=recipe.pretrains if pretraining_epochs is None else pretraining_epochs > 0,
        finetuning=limit(recipe.finetuning, epochs),
        has_own_rate=learning_rate is not None,
        size=size if recipe.summaries else None,
    )


def with_config(recipe: Recipe, overrides: dict[str, Any]) -> Recipe:
    """A recipe whose models have these settings, in every stage."""
    if (head := overrides.get("head")) == "correction" or (head and preset_of(head) != recipe.preset):
        raise EHRBertError(
            '--config_overrides: --preset forecast has the head "blend", and paper has "mtr" or "linear"'
        )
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
        return own and replace(other, epochs=min(own.epochs, other.epochs), grows=own.grows)

    stages = {name: shorter(getattr(recipe, name), getattr(adjusted, name)) for name in ("pretraining", "finetuning")}
    return replace(adjusted, **stages)


def scaled_to(recipe: Recipe, people: int, *, is_trained: bool) -> Recipe:
    """A recipe of the forecast preset, completed for this many training `people`. What it already sets, stays.

    A model that `is_trained` has less to learn, and must not have what it knows decayed away.
    """
    scale = Scale.of(people)

    def scaled(stage: Stage) -> Stage:
        steps = min(filter(None, (stage.max_steps, stage.grows and scale.steps)), default=None)
        decay = scale.restraint * (TRAINED_DECAY if is_trained else 1)
        decays: dict[str, Any] = {name: decay * getattr(stage, name) for name in ("weight_decay", "code_decay")}
        rate = stage.learning_rate * (TRAINED_RATE if is_trained and not recipe.has_own_rate else 1)
        return replace(stage, learning_rate=rate, batch_size=scale.batch_size, max_steps=steps, **decays)

    config = SIZES[recipe.size or scale.size] | {"hidden_dropout_prob": round(0.1 * scale.restraint, 3)} | recipe.config
    pretraining = recipe.pretraining and scaled(recipe.pretraining)
    return replace(recipe, config=config, pretraining=pretraining, finetuning=scaled(recipe.finetuning))


def split_list(values: str | Iterable[Any]) -> list[str]:
    """A list, given as one or as text with commas."""
    parts = values.split(",") if isinstance(values, str) else map(str, values)
    return [part.strip() for part in parts if part.strip()]
