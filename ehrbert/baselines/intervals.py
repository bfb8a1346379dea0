"""A baseline's own intervals: the errors that it made on people with a like forecast, among those it was fitted to."""

import numpy as np

from ehrbert.forecast.calibration import LEVEL
from ehrbert.forecast.forecasts import CRPS_LEVELS, crps

GROUP_SIZE, MOST_GROUPS = 150, 8
FEWEST_IN_A_GROUP = 30  # or it takes everyone's errors


def own_intervals(
    errors: np.ndarray, known: np.ndarray, had_reading: np.ndarray, asked: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> np.ndarray:
    """[3, asked]: the ends of each forecast's interval, and the CRPS of its label. All is for one target.

    Args:
        errors: Labels less their forecasts, where those came from fits without the person.
        known, had_reading: Those forecasts, and whether the person had a reading. People without one are a group.
        asked: The forecasts to give intervals to, whether each has a reading, and their labels.
    """
    forecast, _, label = asked
    groups = min(had_reading.sum() // GROUP_SIZE, MOST_GROUPS)
    edges = np.quantile(known[had_reading], np.arange(1, groups) / groups) if groups else np.empty(0)
    old, new = (np.where(has, np.searchsorted(edges, of), -1) for of, has in ((known, had_reading), asked[:2]))
    # These ends are those of conformal prediction, which allow for a small group.
    ends, quantiles = np.empty((groups + 2, 2)), np.empty((groups + 2, len(CRPS_LEVELS)))
    for group in np.unique(new):
        own = errors[old == group] if (old == group).sum() >= FEWEST_IN_A_GROUP else errors
        ends[group] = np.quantile(own, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], method="weibull")
        quantiles[group] = np.quantile(own, CRPS_LEVELS)
    return np.vstack([forecast + ends[new].T, crps(lambda rows: quantiles[new[rows]], label - forecast)])
