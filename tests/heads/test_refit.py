import numpy as np
import torch

from hf_divbias.heads.kind import Schedule
from hf_divbias.heads.linear import Moments
from hf_divbias.heads.refit import claims, refit_heads
from hf_divbias.models.bank import HeadBank, apply_head


def test_heads_are_refitted_on_what_they_claim_and_on_nothing_else():
    """Features 0 and 1 share their noise, and so do 2 and 3. Each head's slopes are set by hand."""
    rng, labels = np.random.default_rng(0), np.arange(2000) % 2
    noise = rng.normal(size=(2000, 3)).repeat([2, 2, 1], axis=1) + 0.3 * rng.normal(size=(2000, 5))
    features = (noise + 4 * labels[:, None]).astype(np.float32)
    slopes = torch.tensor([[1, 1, 1, 1, 1], [9, 0.1, 0, 0.2, 0.1], [0, 0, 5, 0, 0]])
    bank = HeadBank.of([[(torch.stack([row, -row]), torch.zeros(2))] for row in slopes], 0.01, torch.device("cpu"))
    bank.set_statistics(torch.full((5,), 2.0), 4.0)
    found = claims(bank, [{"a": 1, "b": 2}], Moments.of(features, labels, 2))
    assert [(one.source, one.kind, one.mask.nonzero().flatten().tolist()) for one in found] == [
        ("a", "strongest", [0, 1, 3, 4]),
        ("a", "related", [0, 1]),
        ("b", "strongest", [2]),
        ("b", "related", [2, 3]),
    ]
    refitted = refit_heads(bank, found, features, labels, Schedule([], 0 * labels, 100, 0.1, 0, True))
    for claim, one in zip(found, refitted.values(), strict=True):
        assert torch.equal(one.head[0][0].any(0), claim.mask)
        assert (apply_head(one.head, torch.tensor(features), 0.01).argmax(1).numpy() == labels).mean() > 0.95
