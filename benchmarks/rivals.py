"""Two other ways to get heads from unlabelled target rows, to compare ours with."""

import numpy as np
import torch
from torch import Tensor, nn

from hf_divbias.heads.linear import Moments, Spectrum
from hf_divbias.heads.target import SHRINKAGE, blind_discriminant
from hf_divbias.models.bank import Head


def closed_form(train: Moments, target: np.ndarray, control: Tensor) -> Head:
    """Return the discriminant that is blind to the differences between the control's classes on the target."""
    spectrum = Spectrum.of(train.residuals)
    rows, members = spectrum.shrunk(train.scaled(target), SHRINKAGE), nn.functional.one_hot(control).float()
    shortcut = members.T @ (rows - rows.mean(0)) / members.sum(0).clamp_min(1)[:, None]
    weight, bias = blind_discriminant(spectrum.shrunk(train.means, SHRINKAGE), shortcut, 0 * rows[0], train.shares)
    return train.head(spectrum.shrunk(weight, SHRINKAGE), bias)


def divdis(train: Moments, target: np.ndarray, strength: float, seed: int) -> list[Head]:
    """Return two linear heads with little mutual information on the target (Lee, Yao and Finn, ICLR 2023)."""
    torch.manual_seed(seed)
    classes, scale = len(train.means), target.shape[1] ** 0.5
    layer, rows = nn.Linear(target.shape[1], 2 * classes), scale * train.scaled(target)
    optimizer = torch.optim.Adam(layer.parameters(), 3e-3)
    for step in range(1000):
        indices = torch.randint(len(train.rows), (128,))
        logits = layer(scale * train.rows[indices]).view(-1, 2, classes)
        risk = nn.functional.cross_entropy(logits.mT, train.labels[indices, None].expand(-1, 2))
        first, second = layer(rows).view(-1, 2, classes).softmax(-1).unbind(1)
        joint = (first.T @ second / len(rows)).clamp_min(1e-9)
        information = (joint * (joint / joint.sum(1).outer(joint.sum(0))).log()).sum()
        balance = sum((own.mean(0) * (own.mean(0) / train.shares + 1e-9).log()).sum() for own in (first, second))
        optimizer.zero_grad()
        (risk + strength * (information + balance)).backward()
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / 1000)
        optimizer.step()
    weights, biases = layer.weight.detach().chunk(2), layer.bias.detach().chunk(2)
    return [train.head(scale * weight, bias) for weight, bias in zip(weights, biases, strict=True)]
