"""StageNet (Gao et al., WWW 2020): an LSTM that tracks the stage of illness, and a convolution weighted by stage."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ehrbert.baselines.visits import Visits, code_embedding, pack_visits


class StageAwareLstm(nn.Module):
    """The cell has ordered levels. Master gates keep history in the high ones and write news to the low ones."""

    def __init__(self, vocab_size: int, hidden_size: int, levels: int, dropconnect: float) -> None:
        super().__init__()
        if hidden_size % levels:
            raise ValueError(f"hidden_size ({hidden_size}) must be a multiple of levels ({levels})")
        self.hidden_size, self.levels = hidden_size, levels
        # Two master gates; the forget, input and output gates; the candidate.
        self.parts = [2 * levels, 3 * hidden_size, hidden_size]
        self.from_codes = code_embedding(vocab_size, sum(self.parts))
        # The paper joins the gap to both the visit and the state. Those two weights only ever act as their sum.
        self.from_gap = nn.Parameter(torch.zeros(sum(self.parts)))
        self.bias = nn.Parameter(torch.zeros(sum(self.parts)))
        self.from_state = nn.Parameter(nn.init.orthogonal_(torch.empty(hidden_size, sum(self.parts))))
        self.dropconnect = dropconnect

    def forward(self, visits: Visits) -> tuple[Tensor, Tensor]:
        """The states [V, hidden], and the stage variation [V]: the share of its history that a visit threw away."""
        previous = visits.rows[visits.person, (visits.step - 1).clamp(min=0)]
        gap = (visits.years[previous] - visits.years).abs()
        from_codes = F.dropout(visits.embed(self.from_codes), self.dropconnect, self.training)
        given = torch.addcmul(from_codes + self.bias, gap[:, None], self.from_gap)
        from_state: Tensor = self.from_state
        if self.training:
            # One mask for the whole batch. On a CPU, comparing uniform numbers is far quicker than `F.dropout`.
            from_state = from_state * torch.rand_like(from_state).ge_(self.dropconnect).div_(1 - self.dropconnect)
        # Products with these sum a softmax upwards, for the master forget gate, and downwards, for the input gate.
        upwards = given.new_ones(self.levels, self.levels).triu()
        running_sums = torch.block_diag(upwards, upwards.T)

        state = given.new_zeros(visits.sizes[0], self.hidden_size)
        cell = given.new_zeros(visits.sizes[0], self.levels, self.hidden_size // self.levels)
        states, kept = [], []
        # A step is too small for bf16 to repay its casts.
        with torch.autocast(given.device.type, enabled=False):
            for size, from_visit in zip(visits.sizes, given.split(visits.sizes), strict=True):
                masters, gates, candidate = torch.addmm(from_visit, state[:size], from_state).split(self.parts, dim=1)
                masters = masters.view(size, 2, -1).softmax(dim=2).view(size, -1) @ running_sums
                master_forget, master_input = masters.view(size, 2, -1, 1).unbind(1)  # [size, levels, 1]
                forget, write, show = gates.sigmoid().view(size, 3, self.levels, -1).unbind(1)
                # Where the master gates overlap this is a plain LSTM; elsewhere a level is only kept or only written.
                overlap = master_forget * master_input
                forget = torch.addcmul(master_forget - overlap, overlap, forget)
                write = torch.addcmul(master_input - overlap, overlap, write)
                cell = torch.addcmul(forget * cell[:size], write, candidate.tanh().view_as(write))
                state = (show * cell.tanh()).view(size, -1)
                states.append(state)
                kept.append(master_forget)
        return torch.cat(states), 1 - torch.cat(kept).mean(dim=(1, 2))


class StageNet(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        num_targets: int,
        num_static: int,
        *,
        hidden_size: int = 384,
        window: int = 10,
        levels: int = 3,
        dropconnect: float = 0.5,
        dropout: float = 0.5,
        residual_dropout: float = 0.3,
    ) -> None:
        super().__init__()
        self.window = window
        self.lstm = StageAwareLstm(vocab_size, hidden_size, levels, dropconnect)
        # Only the last visit is forecast from, and a convolution at one place is a linear layer over its window.
        self.convolution = nn.Linear(window * hidden_size, hidden_size)
        squeezed = max(hidden_size // 6, 1)
        self.recalibrate = nn.Sequential(
            nn.Linear(hidden_size, squeezed), nn.ReLU(), nn.Linear(squeezed, hidden_size), nn.Sigmoid()
        )
        self.residual_dropout = nn.Dropout(residual_dropout)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden_size + num_static, num_targets)

    def forward(self, input_ids: Tensor, visit_ids: Tensor, code_mask: Tensor, years: Tensor, static: Tensor) -> Tensor:
        visits = pack_visits(input_ids, visit_ids, code_mask, years)
        states, variation = self.lstm(visits)

        # The last `window` visits, with zeros before the first.
        steps = visits.lengths[:, None] + torch.arange(-self.window, 0, device=states.device)  # [B, window]
        rows, held = visits.rows.gather(1, steps.clamp(min=0)), steps >= 0
        stage_weights = (variation[rows] * held).cumsum(dim=1).softmax(dim=1) * held
        weighted = F.embedding(rows, states) * stage_weights[:, :, None]  # [B, window, hidden]
        patterns = self.convolution(weighted.flatten(1)) * self.recalibrate(weighted.mean(dim=1))
        final = patterns + self.residual_dropout(states[visits.last])
        return self.output(torch.cat([self.dropout(final), static], dim=1))
