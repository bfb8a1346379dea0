"""Muon (Jordan et al., 2024) for the encoder's matrices, and AdamW for the rest, as one optimizer.

`torch.optim.Muon` would need a second one beside it, and computes in bf16, which is slow on many CPUs.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

MOMENTUM, NEWTON_SCHULZ = 0.95, (3.4445, -4.775, 2.0315)
STEP_SIZE = 0.2  # the root mean square of an AdamW step, over its learning rate
MATRICES = (".layers.", ".pooler.intermediate.", ".pooler.output.", ".related_embeddings.")


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except for the groups whose `muon` is true."""

    @classmethod
    def for_model(cls, model: nn.Module, args: TrainingArguments, code_decay: float) -> "MuonAdamW":
        groups: dict[str, dict[str, Any]] = {
            "matrices": {"muon": True, "lr": args.learning_rate * 2 / 3},
            "codes": {"weight_decay": code_decay, "lr": args.learning_rate / 2},
            "levels": {"weight_decay": 0.0},
            "rest": {},
        }
        for name, weight in model.named_parameters():
            kind = "codes" if ".code_embeddings." in name else "levels" if ".level_" in name else "rest"
            kind = "matrices" if weight.ndim == 2 and any(part in name for part in MATRICES) else kind
            if weight.requires_grad:
                groups[kind].setdefault("params", []).append(weight)
        used = [group for group in reversed(groups.values()) if "params" in group]  # the first one's rate is logged
        betas = args.adam_beta1, args.adam_beta2
        return cls(used, args.learning_rate, betas, args.adam_epsilon, args.weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = groups
        for group in groups:
            if group.get("muon"):
                self._muon_step(group)
        return loss

    def _muon_step(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                if not (state := self.state[weight]):  # AdamW expects a `step` in all state that it loads
                    state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
                update = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                pair = (weight.T, update.T) if len(weight) > weight.shape[1] else (weight, update)
                by_shape[pair[0].shape].append(pair)
        for (_, longer), pairs in by_shape.items():
            weights, updates = zip(*pairs, strict=True)
            for weight, update in zip(weights, orthogonalise(torch.stack(updates)), strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * STEP_SIZE * longer**0.5)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of `matrices` [count, rows, columns] near 1. They have no more rows than columns."""
    first, second, third = NEWTON_SCHULZ
    matrices = matrices.float() / (torch.linalg.matrix_norm(matrices.float(), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=second, alpha=third), matrices, beta=first)
    return matrices
