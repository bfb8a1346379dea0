"""A record as a sequence of visits. Shapes: B people, L tokens, V visits, C cut-offs, H hidden units."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ehrbert.features.tokens import FIRST_CODE, MASK
from ehrbert.timeline.windows import YEAR

HALF_A_DAY = 0.5 / YEAR


@dataclass
class Visits:
    """Which visit each token belongs to, and when that was.

    Args:
        input_ids, values, visit_ids: [B, L], as the model gets them.
        is_event: [B, L], false for padding and for the tokens that only mark a visit's edges.
        ago: [B, V], the years from a visit's last event to the cut-off. Padding has 0, and so has an empty record.
        is_real: [B, V], false for padding. An empty record has one empty visit.
        age: [B], in years at the cut-off; 0 for a model that does not read it.
    """

    input_ids: Tensor
    values: Tensor
    visit_ids: Tensor
    is_event: Tensor
    ago: Tensor
    is_real: Tensor
    age: Tensor

    @classmethod
    def of(
        cls, input_ids: Tensor, age_ids: Tensor, visit_ids: Tensor, mask: Tensor | None, values: Tensor, times: Tensor
    ) -> "Visits":
        is_event = (input_ids >= FIRST_CODE) | (input_ids == MASK)
        is_event = is_event if mask is None else is_event & mask.bool()
        visit_ids = visit_ids * is_event
        # A traced shape cannot follow the data, and no record has more visits than tokens.
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or visit_ids.is_meta
        size = visit_ids.shape[1] if is_traced else int(visit_ids.max()) + 1
        never = times.new_full((len(times), size), torch.inf, dtype=torch.float32)
        ago = never.scatter_reduce(1, visit_ids, torch.where(is_event, times.float(), torch.inf), "amin")
        is_real = ago.isfinite() | (torch.arange(size, device=ago.device) == 0)
        return cls(input_ids, values, visit_ids, is_event, ago.nan_to_num(posinf=0), is_real, age_ids[:, 0] / 4)

    def total(self, vectors: Tensor) -> Tensor:
        """[B, V, ...]: the sum of each visit's `vectors` [B, L, ...], which must be 0 for what is no event."""
        people, size = self.ago.shape
        rows = self.visit_ids + size * torch.arange(people, device=vectors.device)[:, None]
        sums = vectors.new_zeros(people * size, *vectors.shape[2:]).index_add(0, rows.flatten(), vectors.flatten(0, 1))
        return sums.unflatten(0, (people, size))

    def before(self, cutoffs: Tensor) -> tuple[Tensor, Tensor]:
        """[B, C, V] each: the years from each visit to each of `cutoffs` [B, C], and whether it was over by then."""
        years = self.ago[:, None] - cutoffs[..., None]
        return years.clamp(min=0), (years > -HALF_A_DAY) & self.is_real[:, None]
