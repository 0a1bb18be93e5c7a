"""Group distributionally robust optimisation."""

import torch
from torch import Tensor


def group_dro_step(risks: Tensor, groups: Tensor, log_weights: Tensor, step_size: float) -> tuple[Tensor, Tensor]:
    """Shift weight towards the groups with high risk, and return the weighted risk and the new log-weights.

    From Sagawa, Koh, Hashimoto and Liang, "Distributionally Robust Neural Networks for Group Shifts" (ICLR 2020). It
    needs a group for every training row. A group that the batch lacks counts as having no risk.

    Args:
        risks: Each row's loss, (rows,).
        groups: Each row's group, (rows,).
        log_weights: (groups,).
    """
    sums = torch.zeros_like(log_weights).index_add(0, groups, risks.float())
    members = torch.arange(len(log_weights), device=groups.device)[:, None] == groups  # bincount would wait for a GPU.
    means = sums / members.sum(1).clamp_min(1)
    log_weights = (log_weights + step_size * means.detach()).log_softmax(0)
    return (log_weights.exp() * means).sum(), log_weights
