"""A record as a sequence of visits. Shapes: B people, L tokens, V visits, C cut-offs, H hidden units."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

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
        sums = vectors.new_zeros(self.ago.numel(), *vectors.shape[2:]).index_add(0, self._rows(), vectors.flatten(0, 1))
        return sums.unflatten(0, self.ago.shape)

    def readings(self, tokens: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
        """[B, V, tokens] each: how often a visit has each of `tokens`, and the sum of those values."""
        size = len(tokens) + 1  # the first place takes all other events
        places = tokens.new_zeros(vocab_size).scatter(
            0, tokens.clamp(min=0), torch.arange(1, size, device=tokens.device)
        )
        cells = self.visit_ids * size + places[self.input_ids] * self.is_event
        empty, values = self.ago.new_zeros(len(cells), self.ago.shape[1] * size), self.values.float()
        count, total = (
            empty.scatter_add(1, cells, each).unflatten(1, (-1, size))[..., 1:]
            for each in (torch.ones_like(values), values)
        )
        return count, total

    def bags(self) -> tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]:
        """The ids in use, and a quicker `total` of the events' rows in a table [ids, H], times weights [B, L].

        It never makes a vector for each token, which on a CPU takes a third of a forecast's time.
        """
        events = self.is_event.flatten().nonzero()[:, 0]
        rows, order = self._rows()[events].sort(stable=True)
        events, starts = events[order], torch.searchsorted(rows, torch.arange(self.ago.numel(), device=rows.device))
        is_used = (ids := self.input_ids.flatten()[events]).bincount() > 0
        used, places = is_used.nonzero()[:, 0], is_used.cumsum(0)[ids] - 1

        def total(table: Tensor, weights: Tensor) -> Tensor:
            own = weights.flatten()[events].to(table.dtype)
            return F.embedding_bag(places, table, starts, mode="sum", per_sample_weights=own).unflatten(
                0, self.ago.shape
            )

        return used, total

    def _rows(self) -> Tensor:
        """[B * L]: each token's place among the B * V visits."""
        people, size = self.ago.shape
        return (self.visit_ids + size * torch.arange(people, device=self.ago.device)[:, None]).flatten()

    def before(self, cutoffs: Tensor) -> tuple[Tensor, Tensor]:
        """[B, C, V] each: the years from each visit to each of `cutoffs` [B, C], and whether it was over by then."""
        years = self.ago[:, None] - cutoffs[..., None]
        return years.clamp(min=0), (years > -HALF_A_DAY) & self.is_real[:, None]
