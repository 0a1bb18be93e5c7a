"""The few-label repair, as an estimator in the style of scikit-learn."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, check_X_y, column_or_1d

from hf_divbias.adaptation.decision import final_head, metric_bias
from hf_divbias.adaptation.estimate import LEAST_LABELS, Estimate, estimate_metric
from hf_divbias.adaptation.graph import TargetGraph
from hf_divbias.adaptation.hypotheses import Posterior, Start, fit_posterior
from hf_divbias.adaptation.queries import query_by_variance
from hf_divbias.errors import UserError, require_choice
from hf_divbias.features.affine import Affine
from hf_divbias.heads.control import fit_control
from hf_divbias.metrics.scores import METRICS

Layers = Sequence[tuple[Any, Any]]

CANDIDATES_PRIOR = 0.2  # Of a family of candidates, beside the corrected control's 1.
_MOST_KNOWN = 2000  # The latest labelled rows that a query takes into account.
_SETTLED = 0.05  # The share of answers that the latest labels may change in a head that has stopped learning.


def enough_labels(classes: int) -> int:
    """Return the number of labels under which more are always advised."""
    return max(32, 2 * classes)


class Adapter(ClassifierMixin, BaseEstimator):
    """Adapts a classifier on fixed features to shifted data, with a few labels that it chooses itself.

    Args:
        metric: What the answers are tuned for: `balanced_accuracy`, `accuracy`, `macro_f1` or `worst_group`.
        negative_slope: That of the leaky ReLUs in any MLP heads that `fit` is given.

    Attributes:
        classes_: The class labels, in the order of the logits.
        weights_: Each hypothesis's share in the adapted head, by name.
        layers_: The adapted head, in the form that `fit` takes. It is linear unless an MLP has a share in it.
        held_out_: Leave-one-out logits of the labelled rows, (labelled rows, classes).
        shift_: The test for a shift between training and target rows: `found`, `auc` and `p_value`.

    Example:
        Feature 0 always tells the class. Feature 1 tells it better in training, and nothing in the target.

        >>> import numpy as np
        >>> from hf_divbias import Adapter
        >>> rng, y = np.random.default_rng(0), np.arange(400) % 2
        >>> train = rng.normal(size=(400, 2)) + np.c_[4 * y, 8 * y]
        >>> target = rng.normal(size=(400, 2)) + np.c_[4 * y, 8 * rng.permutation(y)]
        >>> adapter = Adapter().fit(train, y, target)
        >>> adapter.score(target, y) < 0.7
        True
        >>> for _ in range(4):
        ...     asked = adapter.query(8)
        ...     adapter = adapter.update(target[asked], y[asked])
        >>> adapter.score(target, y) > 0.9, adapter.estimate().value > 0.85
        (True, True)
    """

    _labelled: np.ndarray
    _posterior: Posterior

    def __init__(self, metric: str = "balanced_accuracy", negative_slope: float = 0.0) -> None:
        self.metric, self.negative_slope = metric, negative_slope

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        target: ArrayLike,
        *,
        control: Layers | None = None,
        candidates: Mapping[str, Layers] | None = None,
        priors: Mapping[str, float] | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Learn what can be learnt without target labels. Labels of earlier updates are forgotten.

        Args:
            X: The training rows' features, (rows, features).
            y: Their classes, (rows,). With a `control`, these are indices of its outputs.
            target: The features of unlabelled rows from where the model will be used, (target rows, features).
            control: The head to start from, as a list of layers, each a weight (outputs, inputs) and a bias (outputs,).
                Default: a class-balanced logistic regression on `X`.
            candidates: Other heads by name, in the same form. The labels may favour them over the control.
            priors: Each candidate's weight before any label, beside the control's 1. Default: they share 0.2.
            groups: For the metric `worst_group`, each target row's group, (target rows,).
        """
        rows, labels = check_X_y(X, y, dtype=np.float32)
        self.n_features_in_ = rows.shape[1]
        if control is None:
            self.classes_ = np.unique(labels)
            self._control = fit_control(rows, self._indices(labels), len(self.classes_))[0]
        else:
            self.classes_ = np.arange(len(control[-1][1]))
            self._control = self._converted("control", control)
        if len(self.classes_) < 2:
            raise UserError("The training rows have one class. A classifier needs two or more.")
        heads = candidates or {}
        priors = priors or {name: CANDIDATES_PRIOR / len(heads) for name in heads}
        self._candidates = [Start(name, self._converted(name, head), priors[name]) for name, head in heads.items()]
        check_consistent_length(unlabelled := self._checked(target), groups)
        self.graph_, self._target_rows = TargetGraph.of(rows, self._indices(labels), unlabelled), len(unlabelled)
        self.shift_ = self.graph_.shift
        self._groups = None if groups is None else np.asarray(groups)[self.graph_.indices]
        return self.update(rows[:0], labels[:0], forget=True)

    def query(self, rows: int = 8, allowed: ArrayLike | None = None) -> np.ndarray:
        """Return the indices of the target rows whose labels would teach most, the most useful first.

        Rows that equal a labelled one are never returned, so there may be fewer than asked for.

        Args:
            rows: How many to return.
            allowed: A mask of the target rows that may be returned, (target rows,). Default: all.
        """
        check_is_fitted(self)
        mask = np.ones(self._target_rows, bool) if allowed is None else np.asarray(allowed, bool)
        return query_by_variance(self.graph_, self._posterior, self._labelled[-_MOST_KNOWN:], rows, mask)

    def update(self, X: ArrayLike, y: ArrayLike, forget: bool = False) -> Self:
        """Add labelled rows to the earlier ones, and fit the head anew to all of them.

        Args:
            X: The features of rows like the target's, (rows, features). They need not come from `query`.
            y: Their classes, (rows,).
            forget: Whether to drop the earlier labels first.
        """
        check_is_fitted(self)
        require_choice("metric", self.metric, METRICS)
        rows, labels = self._checked(X, least_rows=0), self._indices(column_or_1d(y))
        check_consistent_length(rows, labels)
        if not forget:
            rows, labels = np.vstack([self._labelled, rows]), np.concatenate([self._posterior.labels, labels])
        self._labelled, self._posterior = rows, self._fitted(rows, labels)
        bias = metric_bias(self._posterior, self.metric, self._groups)
        self._head, self.weights_ = final_head(self._posterior, bias), self._posterior.weights
        self.layers_ = [(weight.numpy(), own.numpy()) for weight, own in self._head.layers()]
        self.held_out_ = self._posterior.held_out + bias
        return self

    def estimate(self) -> Estimate | None:
        """Estimate the metric on rows like the target's: its `value`, and a 90% interval from `low` to `high`.

        The result is None under 16 labels, and for `worst_group` with `groups`, which a few labels cannot judge.
        """
        check_is_fitted(self)
        by_group = self.metric == "worst_group" and self._groups is not None
        return None if by_group or len(self._labelled) < LEAST_LABELS else estimate_metric(self._posterior, self.metric)

    def needs_more_labels(self) -> bool:
        """Say whether the labels are few, or their later half changed over 5% of the answers on the target."""
        check_is_fitted(self)
        labels, half = self._posterior.labels, len(self._labelled) // 2
        if len(labels) < enough_labels(len(self.classes_)):
            return True
        fits = self._fitted(self._labelled[:half], labels[:half]), self._posterior
        before, after = ((one.logits + one.to_uniform).argmax(1) for one in fits)
        return bool(np.mean(before != after) > _SETTLED)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the probabilities, (rows, classes).

        Args:
            X: Features, (rows, features).
        """
        check_is_fitted(self)
        return softmax(self._head(self._checked(X)), 1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the classes, (rows,).

        Args:
            X: Features, (rows, features).
        """
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def _fitted(self, rows: np.ndarray, labels: np.ndarray) -> Posterior:
        return fit_posterior(self._control, self._candidates, self.graph_, rows, labels)

    def _checked(self, X: ArrayLike, least_rows: int = 1) -> np.ndarray:
        rows = check_array(X, dtype=np.float32, ensure_min_samples=least_rows)
        if rows.shape[1] != self.n_features_in_:
            raise UserError(f"These rows have {rows.shape[1]} features, and the training rows {self.n_features_in_}.")
        return rows

    def _indices(self, labels: np.ndarray) -> np.ndarray:
        if len(unknown := labels[~np.isin(labels, self.classes_)]):
            raise UserError(f"The label {unknown.tolist()[0]!r} is none of the classes {self.classes_[:20].tolist()}.")
        return np.searchsorted(self.classes_, labels)

    def _converted(self, name: str, layers: Layers) -> Affine:
        head, wanted = Affine.of(layers, self.negative_slope), (self.n_features_in_, len(self.classes_))
        if head.weight.shape != wanted:
            raise UserError(f"The head {name!r} must map {wanted[0]} features to {wanted[1]} logits.")
        return head
