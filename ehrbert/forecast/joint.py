"""All of a person's targets together. Each keeps its own distribution, and a Gaussian copula ties their errors.

Shapes: W windows, T targets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ehrbert.events.conditions import Clause
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.forecasts import rounded_in_agreement

FUTURES = 4096  # the points at which a rule is tried; evenly spread, they give a chance to about 0.002
WINDOWS_AT_ONCE = 256  # their sets of futures stay in a CPU's cache


@dataclass
class JointForecast:
    """With `is_independent`, the errors are taken to be, which shows what their correlation adds."""

    calibration: Calibration
    is_independent: bool = False

    @cached_property
    def correlation(self) -> np.ndarray | None:
        """[T, T]; None if the checkpoint holds nothing that tells it."""
        processor, stored = self.calibration.processor, [fit.correlations for fit in self.calibration.targets]
        table = np.array([[(own or {}).get(name, np.nan) for name in processor.target_names] for own in stored])
        table = np.where(np.isnan(table), table.T, table)
        if np.isnan(table).any() and (process := processor.gaussian_process) is not None:
            table = np.where(np.isnan(table), process.correlation(processor.windows["gap_years"]), table)
        return None if len(table) > 1 and np.isnan(table).all() else np.nan_to_num(table + table.T) / 2

    @cached_property
    def _root(self) -> np.ndarray:
        """[T, T], which correlates independent normal scores."""
        if self.is_independent or self.correlation is None:
            return np.eye(len(self.calibration.targets))
        table = self.correlation.copy()
        np.fill_diagonal(table, 1)
        sizes, axes = np.linalg.eigh(table)  # pairs were estimated apart, so some may be below zero
        root = axes * np.sqrt(sizes.clip(min=1e-6)) @ axes.T
        return root / np.linalg.norm(root, axis=0)

    def draws(self, mean: np.ndarray, spread: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """[W, draws, T] in clinical units, from as many independent `normal` scores."""
        scores = torch.from_numpy(normal @ self._root)
        logits = (torch.special.log_ndtr(scores) - torch.special.log_ndtr(-scores)).numpy()
        each = zip(self.calibration.targets, logits.T, mean.T, spread.T, strict=True)
        values = np.array([fit.values_at(*own) for fit, *own in each]).T
        return rounded_in_agreement(self.calibration.processor, values)

    @cached_property
    def _lowest(self) -> np.ndarray:
        """[T, FUTURES + 1, words]: for each target and each n, the n futures in which it is lowest, as bits."""
        size = len(self._root)
        even = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(FUTURES, dtype=torch.float64)
        order = np.argsort(torch.special.ndtri(even.clamp(1e-9, 1 - 1e-9)).numpy() @ self._root, axis=0).T
        sets = np.zeros((size, FUTURES + 1, FUTURES // 64), np.uint64)
        bits = np.uint64(1) << (order % 64).astype(np.uint64)
        sets[np.arange(size)[:, None], np.arange(1, FUTURES + 1), order // 64] = bits
        return np.bitwise_or.accumulate(sets, axis=1, out=sets)

    def chances(
        self, mean: np.ndarray, spread: np.ndarray, clauses: Sequence[Clause], counted: np.ndarray
    ) -> np.ndarray:
        """[W, rules]: the chance that at least one of a rule's clauses holds, or NaN if it has none.

        `counted` [W, rules, clauses] marks those. Everyone meets the same futures, so a person's chances depend on
        nobody else, and differ from another's only as their forecasts do.
        """
        names, fits = self.calibration.processor.target_names, self.calibration.targets
        ranks, (least, most) = {}, np.ones((2, len(mean), len(clauses)))
        for number, clause in enumerate(clauses):
            for part in clause:
                target = names.index(part.target)
                below = np.nan_to_num(fits[target].share_below(part.value, mean[:, target], spread[:, target]))
                ranks[part], alone = (target, np.rint(below * FUTURES).astype(int)), 1 - below if part.high else below
                least[:, number] -= 1 - alone
                most[:, number] = np.minimum(most[:, number], alone)
        found = np.zeros(counted.shape[:2])
        for start in range(0, len(mean), WINDOWS_AT_ONCE):
            some = slice(start, start + WINDOWS_AT_ONCE)
            met = np.zeros((counted.shape[1], len(found[some]), FUTURES // 64), np.uint64)
            for number, clause in enumerate(clauses):
                sets = [(part.high, self._lowest[ranks[part][0], ranks[part][1][some]]) for part in clause]
                holds = np.bitwise_and.reduce([~lowest if high else lowest for high, lowest in sets])
                for rule in np.flatnonzero(counted[some, :, number].any(axis=0)):
                    np.bitwise_or(met[rule], holds, out=met[rule], where=counted[some, rule, number, None])
            found[some] = np.bitwise_count(met).sum(axis=2).T / FUTURES
        # The bounds that hold under any correlation make a rule of one comparison exact, and resolve rare ones.
        found = found.clip((counted * least[:, None]).max(axis=2, initial=0), (counted * most[:, None]).sum(axis=2))
        return np.where(counted.any(axis=2), found, np.nan)
