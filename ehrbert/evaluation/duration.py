"""About how long a model takes to fit, from the size of the study and a short trial of this machine."""

import math
import timeit

import numpy as np
import torch

from ehrbert.baselines.tabular import MAX_PEOPLE, SIMPLE_MODELS
from ehrbert.cohort.selection import Cohort
from ehrbert.features.tokens import INPUT_OF_KIND
from ehrbert.forecast.hardware import has_bf16
from ehrbert.training.presets import Recipe, scaled_to

SIMPLE, DEFAULT, RECURRENT, PAPER = KINDS = ("simple", "default", "recurrent", "paper")  # the quickest first
# Measured work, in units of `trial_seconds`: for a step of training, and for each token or visit that it reads; and for
# each target of up to 3,000 people in the fits beside it; and for each person who is read and forecast.
A_STEP = {DEFAULT: 0.6, RECURRENT: 0, PAPER: 0.5}
A_POSITION = {DEFAULT: 0.0001, RECURRENT: 0.0016, PAPER: 0.005}
A_TARGET = {SIMPLE: 12, DEFAULT: 20, RECURRENT: 2, PAPER: 2}
A_PERSON = {SIMPLE: 0.004, DEFAULT: 0.012, RECURRENT: 0.005, PAPER: 0.005}
SECONDS_A_STEP_ON_A_GPU = 0.015
PEOPLE_SAMPLED = 1000


def kind_of(name: str, recipe: Recipe) -> str:
    if name in SIMPLE_MODELS:
        return SIMPLE
    return RECURRENT if recipe.architecture != "ehrbert" else DEFAULT if recipe.summaries else PAPER


def trial_seconds(*, may_use_bf16: bool) -> float:
    """One training step of a layer of the paper's shape on the CPU, over 1,024 tokens."""
    with torch.random.fork_rng(devices=[]):
        layer, tokens = torch.nn.TransformerEncoderLayer(288, 12, 512, 0, batch_first=True), torch.randn(16, 64, 288)

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=may_use_bf16 and has_bf16("cpu", 288)):
            loss = layer(tokens).sum()
        loss.backward()

    return min(timeit.repeat(step, number=1, repeat=4))


def seconds_to_fit(cohort: Cohort, people: int, recipes: list[tuple[str, Recipe]]) -> dict[str, float]:
    """For each kind of model among the named `recipes`, with so many training `people`, if no stage stops early.

    A recipe that is fitted in several folds is given as often.
    """
    trials = {in_bf16: trial_seconds(may_use_bf16=in_bf16) for in_bf16 in (False, True)}
    targets = (~np.isnan(cohort.labels)).any(axis=0).sum()
    seconds = dict.fromkeys(KINDS, 0.0)
    for name, recipe in recipes:
        kind = kind_of(name, recipe)
        growth = (np.clip(people, 3000, MAX_PEOPLE) / 3000) ** 0.75
        fits = trials[False] * (A_TARGET[kind] * targets * growth + A_PERSON[kind] * cohort.size)
        if kind == SIMPLE:  # the trees take most of it
            seconds[kind] += fits * (0.8 if name == "trees" else 0.05)
            continue
        recipe = scaled_to(recipe, people, is_trained=False) if kind == DEFAULT else recipe
        an_example = A_POSITION[kind] * _positions(cohort, kind, recipe)
        for stage in filter(None, (recipe.pretraining if recipe.pretrains else None, recipe.finetuning)):
            steps = min(stage.epochs * people / stage.batch_size, stage.max_steps or math.inf)
            on_cpu = trials[kind == PAPER] * (A_STEP[kind] + an_example * stage.batch_size)
            seconds[kind] += steps * (SECONDS_A_STEP_ON_A_GPU if torch.cuda.is_available() else on_cpu)
        seconds[kind] += fits
    return {kind: total for kind, total in seconds.items() if total}


def _positions(cohort: Cohort, kind: str, recipe: Recipe) -> float:
    """The mean length of what a model reads: in visits for a recurrent network, and otherwise in tokens."""
    windows = cohort.windows[:: len(cohort.windows) // PEOPLE_SAMPLED + 1]
    people = cohort.records.take(windows.person)
    is_read = np.array([INPUT_OF_KIND.get(item[-1]) not in (None, *recipe.without) for item in people.items])
    sizes = people.starts_visit.astype(int) + (kind != RECURRENT) * is_read[people.item]
    if kind != DEFAULT:  # which learns from whole records
        sizes *= people.day <= windows.cutoff[people.person]
    return float(np.bincount(people.person, sizes, len(windows)).clip(max=recipe.max_tokens).mean())


def in_words(seconds: float) -> str:
    """Such as "40 minutes", to one or two digits, since an estimate can be out by half."""
    unit, size = ("minute", 60) if seconds < 5400 else ("hour", 3600) if seconds < 172_800 else ("day", 86_400)
    count = max(round(seconds / size), 1)
    count = count if count < 15 else 5 * round(count / 5)
    return f"{count:,} {unit}{'s' * (count != 1)}"
