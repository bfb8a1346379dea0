"""How much each part of one person's history moves their forecasts: Shapley values, by Kernel SHAP.

The method is Lundberg and Lee's (2017), with Covert and Lee's (2021) paired sampling. A part is absent when its events
are deleted from the record, and every such record goes through the whole processor, so the values cover the summaries
and the Gaussian process as well as the tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import comb

from ehrbert.features.tokens import Readings
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.inference import Regressor, run_model
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.arrays import chunks, first_of_run, run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows

LATEST = 3  # readings of each target that stand alone; its earlier ones are one part
MOST_PARTS = 64
FEWEST_SETS, MOST_SETS, SETS_A_PART = 256, 4096, 12  # each set of parts is one edited record to forecast
# The work allowed: readings encoded, and tokens times the size of the network that reads them.
MOST_READINGS, MOST_PRODUCTS = 6_000_000, 2e10
READINGS_AT_ONCE = 500_000


@dataclass
class Attribution:
    """`baseline` plus all the parts' `values` is the forecast."""

    part: np.ndarray  # [readings]: the part that each belongs to
    values: np.ndarray  # [parts, targets], in clinical units
    errors: np.ndarray  # their standard errors, from the sampling of sets
    baseline: np.ndarray  # [targets]: the forecast from age and demographics alone


def attribute(
    model: Regressor, processor: EHRBertProcessor, records: Records, window: Windows, readings: Readings
) -> Attribution:
    """`records` hold one person, and `readings` are those up to the cut-off of their one `window`."""

    def forecast(kept: np.ndarray, part: np.ndarray) -> np.ndarray:
        pieces = chunks(kept @ np.bincount(part), READINGS_AT_ONCE)
        return np.concatenate(
            [_forecast(model, processor, records, window, readings, kept[p][:, part]) for p in pieces]
        )

    tokens = min(len(readings.day), processor.max_tokens)
    products = tokens * model.config.num_hidden_layers * model.config.hidden_size**2
    affordable = min(MOST_READINGS / len(readings.day), MOST_PRODUCTS / products)
    sets = int(np.clip(affordable, FEWEST_SETS, MOST_SETS))
    part, most = split_history(readings, processor.concepts.is_target), min(MOST_PARTS, sets // SETS_A_PART)
    if part.max() >= most:
        # The parts that do least by themselves become one.
        alone = forecast(np.eye(part.max() + 1, dtype=bool), part)
        size = np.abs(alone - np.median(alone, axis=0)) / processor.scales.scale
        part = np.minimum(np.argsort(np.argsort(-size.max(axis=1), kind="stable")), most - 1)[part]
    return Attribution(part, *shapley_values(lambda kept: forecast(kept, part), int(part.max()) + 1, sets))


def split_history(readings: Readings, is_target: np.ndarray) -> np.ndarray:
    """Number the parts. All copies of a diagnosis or a drug are one, since each would hide the loss of another."""
    order = np.lexsort((-readings.day, readings.concept))
    newer = np.empty(len(order), dtype=np.int64)
    newer[order] = np.arange(len(order)) - first_of_run(run_starts(readings.concept[order]))
    place = np.minimum(newer, LATEST) * is_target[readings.concept]
    return np.unique(readings.concept * (LATEST + 1) + place, return_inverse=True)[1]


def shapley_values(
    play: Callable[[np.ndarray], np.ndarray], parts: int, sets: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values [parts, outputs], their standard errors, and the outputs with no part.

    `play` takes the parts kept [sets, parts] to [sets, outputs], and is asked about at most `sets` sets. Each set is
    paired with its complement, which makes the estimate exact wherever parts act alone or two at a time.
    """
    kept, weight, sampled = _choose_sets(parts, sets // 2 - 1)
    ends = np.repeat([[False], [True]], parts, axis=1)
    outputs = play(np.concatenate([ends, kept, ~kept]))
    total, (inside, outside) = outputs[1] - outputs[0], np.split(outputs[2:], 2)
    # Centred rows leave each part an equal share of the total, plus a difference from it; these add up to nothing.
    share, root = kept.mean(axis=1, keepdims=True), np.sqrt(weight)[:, None]
    design, observed = root * (kept - share), root * ((inside - outside + total) / 2 - share * total)
    solver = np.linalg.pinv(design, rcond=1e-8)
    differences = solver @ observed
    variance = solver[:, sampled] ** 2 @ (observed - design @ differences)[sampled] ** 2
    return differences + total / parts, np.sqrt(variance), outputs[0]


def _choose_sets(parts: int, pairs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One set of each pair [pairs, parts], its weight under the Shapley kernel, and whether it was drawn by chance."""
    sizes = np.arange(1, parts)
    mass = 1 / (sizes * (parts - sizes))  # of all the sets of each size
    if 2 ** (parts - 1) - 1 <= pairs:
        kept = (np.arange(1, 2 ** (parts - 1))[:, None] >> np.arange(parts)) % 2 == 1
        return kept, (mass / comb(parts, sizes))[kept.sum(axis=1) - 1], np.zeros(len(kept), dtype=bool)
    rng, draws, middle = np.random.default_rng(0), pairs - parts, mass[1:-1]
    size = rng.choice(sizes[1:-1], draws, p=middle / middle.sum())
    drawn = rng.permuted(np.tile(np.arange(parts), (draws, 1)), axis=1) < size[:, None]
    weight = np.repeat([2 * mass[0] / parts, middle.sum() / draws], [parts, draws])
    return np.concatenate([np.eye(parts, dtype=bool), drawn]), weight, np.arange(pairs) >= parts


def _forecast(
    model: Regressor,
    processor: EHRBertProcessor,
    records: Records,
    window: Windows,
    readings: Readings,
    kept: np.ndarray,
) -> np.ndarray:
    """[copies, targets], for copies of the person that each keep some of the readings [copies, readings]."""
    copy, row = np.nonzero(kept)
    edited = replace(readings[row], person=copy, visit=readings.visit[row] + copy * (readings.visit.max() + 1))
    same = np.zeros(len(kept), dtype=int)
    copies, windows = records.take(same, stop=same), replace(window[same], person=np.arange(len(kept)))
    encoded = processor.encode_readings(copies, windows, edited)
    logits = run_model(model, encoded, np.arange(len(kept)))
    return Calibration.of(processor).centre_and_spread(encoded.evidence, logits)[0]
