"""The metrics as `evaluate` modules that need no download."""

from collections.abc import Iterable
from typing import Any

import evaluate
import numpy as np
from datasets import Features, Value

from hf_divbias.errors import require_choice
from hf_divbias.metrics import functions as metrics


class _Metric(evaluate.Metric):
    grouped = False

    def _info(self) -> evaluate.MetricInfo:
        # Floats, because an integer feature would cut a probability down to class 0 in silence.
        columns = {"predictions": Value("float64"), "references": Value("float64")}
        features: Any = Features(columns)
        if self.grouped:
            features = [Features(**columns, groups=Value(kind)) for kind in ("string", "int64")]
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def _compute(self, predictions: Iterable, references: Iterable, **groups: Iterable) -> dict[str, object]:
        indices = np.array([list(predictions), list(references)])
        if (indices != indices.round()).any():
            raise ValueError("predictions and references must be class indices. Take the argmax of scores first.")
        return self.scores(*indices.astype(np.int64), *(np.array(list(values)) for values in groups.values()))

    def scores(self, *columns: np.ndarray) -> dict[str, object]:
        return {self.name: getattr(metrics, self.name)(*columns)}


class Accuracy(_Metric):
    """The share of rows that are right."""


class BalancedAccuracy(_Metric):
    """The mean recall of the classes."""


class MacroF1(_Metric):
    """The mean F1 of the classes."""


class GroupAccuracy(_Metric):
    """The accuracy within each group."""

    grouped = True

    def scores(self, *columns: np.ndarray) -> dict[str, object]:
        return {self.name: metrics.group_accuracies(*columns)}


class WorstGroupAccuracy(_Metric):
    """The lowest accuracy of any group."""

    grouped = True


_MODULES = {
    "accuracy": Accuracy,
    "balanced_accuracy": BalancedAccuracy,
    "macro_f1": MacroF1,
    "group_accuracy": GroupAccuracy,
    "worst_group_accuracy": WorstGroupAccuracy,
}


def load_metric(name: str, **arguments: object) -> evaluate.Metric:
    """Return a metric as an `evaluate` module, with no download.

    Its `compute` takes class indices as `predictions` and `references`. The two group metrics also take `groups`, a
    word or an integer for each row.

    Args:
        name: `accuracy`, `balanced_accuracy`, `macro_f1`, `group_accuracy` or `worst_group_accuracy`.
        arguments: Passed on to `evaluate.Metric`.

    Example:
        >>> from hf_divbias import load_metric
        >>> load_metric("balanced_accuracy").compute(predictions=[0, 0, 0], references=[0, 0, 1])
        {'balanced_accuracy': 0.5}
    """
    require_choice("The metric", name, _MODULES)
    return _MODULES[name](**{"keep_in_memory": arguments.get("num_process", 1) == 1, **arguments})
