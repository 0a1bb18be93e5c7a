"""The IRMv1 penalty in closed form, and that of V-REx."""

import torch
from torch import Tensor
from torch.nn import functional

PENALTY_FORMS = ("per_class", "scalar", "unbiased", "variance")


def irm_penalty(logits: Tensor, labels: Tensor, environments: Tensor | None = None, form: str = "per_class") -> Tensor:
    """Return the squared slope of the risk in a dummy multiplier of the logits, averaged over environments.

    From Arjovsky, Bottou, Gulrajani and Lopez-Paz, "Invariant Risk Minimization" (2019). It needs labelled rows from
    two or more environments in which the shortcut differs.

    Args:
        logits: (rows, classes). One column means a binary task with a sigmoid.
        labels: Class indices, (rows,).
        environments: Integers, (rows,). Without them all rows are one environment.
        form: `per_class` has a multiplier for each class, as in Dranker, He and Belinkov (NeurIPS 2021). `scalar` has
            one in all. `unbiased` multiplies the scalar slopes of an environment's even and odd rows, as DomainBed
            does; it needs two rows from each environment, and can be negative. `variance` is V-REx (Krueger et
            al., ICML 2021): the variance of the environments' risks takes the place of the slopes.

    Example:
        >>> import torch
        >>> from hf_divbias.objectives import irm_penalty
        >>> logits, labels = torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 1])
        >>> round(float(irm_penalty(logits, labels, environments=torch.tensor([0, 1]))), 2)
        1.58
    """
    environments = torch.zeros_like(labels) if environments is None else environments
    members = environments.unique()[:, None] == environments
    if form == "unbiased" and members.sum(1).min() < 2:
        raise ValueError("The unbiased penalty needs two or more rows from each environment.")
    return environment_terms(logits, labels, members, form)[1].mean()


def environment_terms(
    logits: Tensor, labels: Tensor, members: Tensor, form: str = "per_class", label_smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return each environment's risk and penalty, (environments,) each. `members` is a mask, (environments, rows)."""
    if form not in PENALTY_FORMS:
        raise ValueError(f"form must be one of {PENALTY_FORMS}.")
    with torch.autocast(logits.device.type, enabled=False):
        logits = two_sided(logits.float())
        classes = logits.shape[1]
        targets = functional.one_hot(labels.long(), classes) * (1 - label_smoothing) + label_smoothing / classes
        log_probabilities = logits.log_softmax(-1)
        risks = _means(-(targets * log_probabilities).sum(-1), members)
        if form == "variance":
            return risks, (risks - risks.mean()).square()
        slopes = (log_probabilities.exp() - targets) * logits
        if form != "per_class":
            slopes = slopes.sum(-1, keepdim=True)
        if form == "unbiased":
            odd = members.cumsum(1) % 2 == 0
            penalties = _means(slopes, members & odd) * _means(slopes, members & ~odd)
        else:
            penalties = _means(slopes, members).square()
        return risks, penalties.sum(-1)


def two_sided(logits: Tensor) -> Tensor:
    """Give a lone logit z the form (0, z), whose softmax is the sigmoid of z. Other logits stay as they are."""
    return functional.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


def _means(values: Tensor, members: Tensor) -> Tensor:
    return (members / members.sum(1, keepdim=True).clamp_min(1)) @ values
