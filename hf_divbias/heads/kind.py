"""A head that was fitted outside the training loop, and how."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_divbias.models.bank import Head


@dataclass(frozen=True)
class Candidate:
    """One more head for selection to choose from.

    Attributes:
        provenance: Its entry under `candidates` in results.json.
        held_out: If it was fitted on selection rows, its logits for each of them from a fit without that row.
    """

    head: Head
    provenance: dict[str, Any]
    held_out: Tensor | None = None
