"""RETAIN (Choi et al., NeurIPS 2016): two GRUs read the visits backwards, and weigh each visit and each dimension."""

import torch
from torch import Tensor, nn

from ehrbert.baselines.visits import code_embedding, pack_visits


class Retain(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        num_targets: int,
        num_static: int,
        *,
        embedding_size: int = 128,
        hidden_size: int = 128,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.embedding = code_embedding(vocab_size, embedding_size)
        self.alpha_gru, self.beta_gru = (nn.GRU(embedding_size, hidden_size) for _ in range(2))
        self.alpha = nn.Linear(hidden_size, 1)
        self.beta = nn.Linear(hidden_size, embedding_size)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(embedding_size + num_static, num_targets)

    def forward(self, input_ids: Tensor, visit_ids: Tensor, code_mask: Tensor, years: Tensor, static: Tensor) -> Tensor:
        visits = pack_visits(input_ids, visit_ids, code_mask, years)
        # The context is a sum over visits, so nothing needs turning back into time order.
        newest_first = self.dropout(visits.embed(self.embedding))[visits.mirror]  # [V, embedding]
        for_alpha, for_beta = visits.run(self.alpha_gru, newest_first), visits.run(self.beta_gru, newest_first)
        context = visits.attend(self.alpha(for_alpha).squeeze(1), self.beta(for_beta).tanh() * newest_first)
        return self.output(torch.cat([self.dropout(context), static], dim=1))
