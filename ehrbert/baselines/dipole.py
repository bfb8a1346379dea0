"""Dipole (Ma et al., KDD 2017): a bidirectional GRU whose last state attends to the earlier ones.

Of the paper's three kinds of attention this is the concatenation-based one.
"""

import torch
from torch import Tensor, nn

from ehrbert.baselines.visits import code_embedding, pack_visits


class Dipole(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        num_targets: int,
        num_static: int,
        *,
        embedding_size: int = 256,
        hidden_size: int = 256,
        attention_size: int = 128,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.embedding = code_embedding(vocab_size, embedding_size)
        self.visit_bias = nn.Parameter(torch.zeros(embedding_size))
        self.forward_gru, self.backward_gru = (nn.GRU(embedding_size, hidden_size) for _ in range(2))
        # The paper's one matrix over [last; earlier], in two halves, so that the last state is projected once.
        self.query = nn.Linear(2 * hidden_size, attention_size, bias=False)
        self.key = nn.Linear(2 * hidden_size, attention_size, bias=False)
        self.score = nn.Linear(attention_size, 1, bias=False)
        self.combine = nn.Linear(4 * hidden_size, 2 * hidden_size, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(2 * hidden_size + num_static, num_targets)

    def forward(self, input_ids: Tensor, visit_ids: Tensor, code_mask: Tensor, years: Tensor, static: Tensor) -> Tensor:
        visits = pack_visits(input_ids, visit_ids, code_mask, years)
        mirror, last = visits.mirror, visits.last
        embedded = (visits.embed(self.embedding) + self.visit_bias).relu()  # [V, embedding]
        forward, backward = visits.run(self.forward_gru, embedded), visits.run(self.backward_gru, embedded[mirror])
        states = torch.cat([forward, backward[mirror]], dim=1)  # [V, 2 * hidden]
        current = states[last]

        scores = self.score((self.query(current)[visits.person] + self.key(states)).tanh()).squeeze(1).float()
        # The last visit does not attend to itself, and so a single visit has an empty context.
        scores = scores.index_fill(0, last, torch.finfo(scores.dtype).min)
        context = visits.attend(scores, states) * (visits.lengths > 1)[:, None]
        attentional = self.combine(torch.cat([context, current], dim=1)).tanh()
        return self.output(torch.cat([self.dropout(attentional), static], dim=1))
