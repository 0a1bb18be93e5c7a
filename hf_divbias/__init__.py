"""Find a Hugging Face classifier's shortcuts, and repair them with a few labels, diverse heads or the IRM penalty.

The names in `__all__`, here and in `hf_divbias.objectives`, are the public interface. They are imported on first use,
so that importing the package needs no torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.5.1"

_HOMES = {
    "Adapter": "adaptation.adapter",
    "DiversityConfig": "training.diversity_config",
    "DiversityTrainer": "training.diversity",
    "GroupDROConfig": "training.group_dro",
    "GroupDROTrainer": "training.group_dro",
    "IRMConfig": "training.irm_config",
    "IRMTrainer": "training.irm",
    "MultiHeadModel": "models.multi_head",
    "Run": "run.run",
    "audit": "prediction.audit",
    "inject_bias": "builders.injection",
    "load_metric": "metrics.modules",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
