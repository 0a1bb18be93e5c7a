"""The penalties: tensors in, a float32 scalar out. This package imports torch alone."""

from hf_divbias.objectives.diversity import diversity_penalty
from hf_divbias.objectives.irm import irm_penalty
from hf_divbias.objectives.regularisers import regulariser_penalty

__all__ = ["diversity_penalty", "irm_penalty", "regulariser_penalty"]
