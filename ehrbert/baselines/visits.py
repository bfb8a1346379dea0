"""What RETAIN, Dipole and StageNet share: tokens gathered into visits, and recurrence over them without padding."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Visits:
    """The V visits of B people, packed: everyone's first visit, then everyone's second, and so on.

    Within a step the longest records come first, so that step t works on the first `sizes[t]` rows of the state.
    A visit without a code is left out, since it cannot be told from padding. A person without any gets one empty visit.
    """

    codes: Tensor  # [codes], by visit
    offsets: Tensor  # [V], where each visit starts in `codes`
    person: Tensor  # [V]
    step: Tensor  # [V]
    years: Tensor  # [V], before the cut-off
    rows: Tensor  # [B, steps], the row of each visit of each person; meaningless from `lengths` on
    lengths: Tensor  # [B]
    sizes: list[int]

    @property
    def last(self) -> Tensor:
        """[B]: the row of each person's last visit."""
        return self.rows.gather(1, self.lengths[:, None] - 1).squeeze(1)

    @property
    def mirror(self) -> Tensor:
        """[V]: indexing by it reverses each person's visits, and indexing again puts them back."""
        return self.rows[self.person, self.lengths[self.person] - 1 - self.step]

    def embed(self, embedding: nn.Embedding) -> Tensor:
        """[V, size]: the papers' product of a weight matrix and a visit's multi-hot vector."""
        return F.embedding_bag(self.codes, embedding.weight, self.offsets, mode="sum")

    def run(self, gru: nn.GRU, inputs: Tensor) -> Tensor:
        """[V, hidden] from `inputs` [V, size], through a GRU of one direction.

        The visits are padded at the end, which no earlier state sees. On a CPU that is quicker than packing long ones.
        """
        with torch.autocast(inputs.device.type, enabled=False):  # a step is too small for bf16 to repay its casts
            states = gru(F.embedding(self.rows.T, inputs.float()))[0]
        return F.embedding(self.step * len(self.lengths) + self.person, states.flatten(0, 1))

    def attend(self, scores: Tensor, values: Tensor) -> Tensor:
        """[B, size]: each person's `values` [V, size], weighted by the softmax of their `scores` [V]."""
        table = torch.full(self.rows.shape, -torch.inf, device=scores.device)
        weights = table.index_put((self.person, self.step), scores.float()).softmax(dim=1)[self.person, self.step]
        weighted = weights[:, None] * values
        return weighted.new_zeros(len(self.lengths), values.shape[1]).index_add(0, self.person, weighted)


def pack_visits(input_ids: Tensor, visit_ids: Tensor, code_mask: Tensor, years: Tensor) -> Visits:
    """All four are [B, L], in time order. Only the places where `code_mask` is true are read."""
    people, device = len(input_ids), input_ids.device
    owner, place = code_mask.nonzero(as_tuple=True)
    visit = visit_ids[owner, place]
    opens = torch.ones_like(owner, dtype=torch.bool)
    opens[1:] = (owner[1:] != owner[:-1]) | (visit[1:] != visit[:-1])
    counts = torch.bincount(owner[opens], minlength=people)
    code_step = opens.cumsum(0) - 1 - (counts.cumsum(0) - counts)[owner]

    lengths = counts.clamp(min=1)
    longest_first = lengths.argsort(descending=True, stable=True)
    held = torch.arange(int(lengths.max()), device=device)[:, None] < lengths[longest_first]  # [steps, B]
    step, rank = held.nonzero(as_tuple=True)
    person = longest_first[rank]
    rows = torch.zeros(people, len(held), dtype=torch.long, device=device)
    rows[person, step] = torch.arange(len(step), device=device)

    code_row = rows[owner, code_step]
    per_visit = torch.bincount(code_row, minlength=len(step))
    return Visits(
        codes=input_ids[owner, place][code_row.argsort(stable=True)],
        offsets=per_visit.cumsum(0) - per_visit,
        person=person,
        step=step,
        years=years.new_zeros(len(step)).index_put((code_row[opens],), years[owner, place][opens]),
        rows=rows,
        lengths=lengths,
        sizes=held.sum(dim=1).tolist(),
    )


def code_embedding(vocab_size: int, size: int) -> nn.Embedding:
    """A visit sums about ten codes, so torch's unit-variance start would saturate every gate."""
    embedding = nn.Embedding(vocab_size, size)
    nn.init.uniform_(embedding.weight, -0.1, 0.1)
    return embedding
