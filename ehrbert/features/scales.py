"""The scales on which a model and its Gaussian process see the targets."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TargetScales:
    """Each field is [targets].

    Args:
        offset, scale: Clinical units are `offset + scale * output`.
        log: Whether the Gaussian process sees the logarithm, as it does of a skewed target.
        centre, spread: The mean and standard deviation of what it sees.
    """

    offset: np.ndarray
    scale: np.ndarray
    log: np.ndarray
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, targets: list[dict[str, Any]]) -> "TargetScales":
        """From a processor's `targets`."""
        return cls(*(np.array([target[one.name] for target in targets]) for one in fields(cls)))

    def to_model(self, values: np.ndarray) -> np.ndarray:
        """Clinical units [..., targets] on the scale of the model's outputs."""
        return ((values - self.offset) / self.scale).astype(np.float32)

    def to_clinical(self, outputs: np.ndarray) -> np.ndarray:
        """The model's outputs [..., targets] in clinical units."""
        return outputs * self.scale + self.offset
