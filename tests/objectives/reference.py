"""The penalties as their papers state them: plain autograd, head by head and pair by pair."""

from itertools import permutations

import torch
from torch.nn import functional

PAIR = {
    "overlap": lambda a, b: (a.abs() * b.abs()).sum(1),
    "dot": lambda a, b: (a * b).sum(1),
    "absolute": lambda a, b: (a * b).sum(1).abs(),
    "squared": lambda a, b: (a * b).sum(1) ** 2,
    "cosine": lambda a, b: ((a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))) ** 2,
}
ALONE = {
    "gradient_l1": lambda u, h, z: u.abs(),
    "jacobian": lambda u, h, z: u**2,
    "rectified": lambda u, h, z: u.clamp_min(0) ** 2,
    "feature_gradient_l1": lambda u, h, z: (h * u).abs(),
    "feature_gradient_l2": lambda u, h, z: (h * u) ** 2,
    "spectral": lambda u, h, z: z**2,
}


def head_logits(layers, features):
    values = functional.linear(features, *layers[0])
    for weight, bias in layers[1:]:
        values = functional.linear(functional.leaky_relu(values, 0.01), weight, bias)
    return values


def head_score(logits, score):
    if score == "probability":
        return logits.softmax(1).max(1).values
    top = logits.max(1).values
    return top if score == "logit" else top - (logits.sum(1) - top) / (logits.shape[1] - 1)


def diversity(heads, features, score="margin", similarity="overlap"):
    """Return the penalty and the logits of `heads`, each a list of (weight, bias)."""
    features = features if features.requires_grad else features.detach().requires_grad_()
    logits = [head_logits(layers, features) for layers in heads]
    gradients = [torch.autograd.grad(head_score(z, score).sum(), features, create_graph=True)[0] for z in logits]
    pairs = [PAIR[similarity](a, b).mean() for a, b in permutations(gradients, 2)]
    return sum(pairs) / len(pairs), logits


def regulariser(heads, features, score, name):
    features, values = features if features.requires_grad else features.detach().requires_grad_(), []
    for layers in heads:
        logits = head_logits(layers, features)
        (gradient,) = torch.autograd.grad(head_score(logits, score).sum(), features, create_graph=True)
        values.append(ALONE[name](gradient, features.detach(), logits).sum(1).mean())
    return sum(values) / len(values)


def irm(logits, labels, form="per_class"):
    """Return one environment's penalty."""

    def slope(rows):
        dummy = torch.ones(logits.shape[1] if form == "per_class" else 1, dtype=logits.dtype, requires_grad=True)
        scaled = logits[rows] * dummy
        if logits.shape[1] == 1:
            risk = functional.binary_cross_entropy_with_logits(scaled[:, 0], labels[rows].to(scaled))
        else:
            risk = functional.cross_entropy(scaled, labels[rows])
        return torch.autograd.grad(risk, dummy, create_graph=True)[0]

    if form == "unbiased":
        return (slope(slice(0, None, 2)) * slope(slice(1, None, 2))).sum()
    return slope(slice(None)).square().sum()
