"""The few-label repair, as an estimator in the style of scikit-learn."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, check_X_y, column_or_1d

from hf_divbias.adaptation.checks import label_problem
from hf_divbias.adaptation.decision import final_head, metric_bias
from hf_divbias.adaptation.estimate import LEAST_LABELS, Estimate, Gain, LabelProblem, Rival, estimate_metric
from hf_divbias.adaptation.graph import TargetGraph
from hf_divbias.adaptation.hypotheses import Posterior, Start, fit_posterior, noisiness
from hf_divbias.adaptation.labels import Labels
from hf_divbias.adaptation.new_classes import asked_enough, novelty, restraint, widened, with_refit
from hf_divbias.adaptation.queries import query_by_variance
from hf_divbias.adaptation.source import keep_source, split_source
from hf_divbias.errors import UserError, require_choice
from hf_divbias.features.affine import Affine
from hf_divbias.features.repeats import Repeats, squared_distances
from hf_divbias.heads.control import fit_control
from hf_divbias.metrics.scores import METRICS
from hf_divbias.models.multi_head import CONTROL

Layers = Sequence[tuple[Any, Any]]

CANDIDATES_PRIOR = 0.2  # Of a family of candidates, beside the corrected control's 1.
_LEAST_ALIKE = 64  # Fewer labels that are all of one class change no answer: they may have missed a rare one.
_MOST_KNOWN = 2000  # The latest labelled rows that a query takes into account.
# The share of answers that the latest labels may change in a head that has stopped learning, by their number.
_SETTLED_AT, _SETTLED = (32, 256), (0.02, 0.06)
_SAME = 1e-3  # A squared distance between scaled features that rounding alone can cause.


def enough_labels(classes: int) -> int:
    """Return the number of labels under which more are always advised."""
    return max(32, 2 * classes)


def _all_alike(labels: np.ndarray) -> bool:
    return 0 < len(labels) < _LEAST_ALIKE and not np.ptp(labels)


class Adapter(ClassifierMixin, BaseEstimator):
    """Adapts a classifier on fixed features to shifted data, with a few labels that it chooses itself.

    Args:
        metric: What the answers are tuned for: `balanced_accuracy`, `accuracy`, `macro_f1` or `worst_group`.
        negative_slope: That of the leaky ReLUs in any MLP heads that `fit` is given.

    Attributes:
        classes_: The class labels, in the order of the logits.
        weights_: Each hypothesis's share in the adapted head, by name.
        held_out_: Leave-one-out logits of the current target's labelled rows, (labelled rows, classes).
        carried_: How far the labels of earlier targets count, from 0 to 1.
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
        >>> adapter.score(target, y) > 0.9, adapter.estimate().value > 0.85, adapter.gain().low > 0
        (True, True, True)
    """

    _given: Labels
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
        stand_ins: bool = False,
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
            stand_ins: Whether `X` and `y` are only target rows with the control's answers. A shift is then assumed,
                nothing is kept for a source, and the estimate has a wider prior.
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
        heads, self._trained_classes = candidates or {}, self.classes_
        priors = priors or {name: CANDIDATES_PRIOR / len(heads) for name in heads}
        self._candidates = [Start(name, self._converted(name, head), priors[name]) for name, head in heads.items()]
        check_consistent_length(unlabelled := self._checked(target), groups)
        self._repeats, self._target_rows = Repeats.of(rows, self._indices(labels), unlabelled), len(unlabelled)
        self._stand_ins = stand_ins
        self.graph_ = TargetGraph.of(rows, self._indices(labels), unlabelled, self._repeats, stand_ins)
        replayed = split_source(self._indices(labels))[0]
        self.shift_, self._source, self._source_labels = (
            self.graph_.shift,
            rows[replayed],
            self._indices(labels[replayed]),
        )
        self._noise = noisiness(self._control(self._source), self._source_labels)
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
        fitted, labels = self._posterior, self._labels
        # At first, earlier labels would steer the questions away from where the classes have changed.
        if len(labels.earlier) and len(labels.current) < LEAST_LABELS:
            fitted = self._fitted(labels.current)
        avoided = asked_enough(fitted, len(self._trained_classes))
        return query_by_variance(self.graph_, fitted, self._labelled[-_MOST_KNOWN:], rows, mask, avoided)

    def update(
        self,
        X: ArrayLike,
        y: ArrayLike,
        forget: bool = False,
        *,
        ages: ArrayLike | None = None,
        new_classes: ArrayLike = (),
    ) -> Self:
        """Add labelled rows to those given before, and fit the head anew to all of them.

        Args:
            X: The features of rows like the target's, (rows, features). They need not come from `query`.
            y: Their classes, (rows,).
            forget: Whether to drop the labels and the new classes that were given before.
            ages: For each row, 0 if it is like the target's, 1 if it came from the target before, and so on. Older
                rows count as far as they fit the current ones, and never towards an estimate.
            new_classes: Classes that the training rows lack. They are appended to `classes_`.
        """
        check_is_fitted(self)
        require_choice("metric", self.metric, METRICS)
        classes = self._trained_classes if forget else self.classes_
        added = [name for name in dict.fromkeys(np.asarray(new_classes).tolist()) if name not in classes.tolist()]
        classes = np.concatenate([classes, added]) if added else classes
        rows, labels = self._checked(X, least_rows=0), self._indices(column_or_1d(y), classes)
        check_consistent_length(rows, labels, ages)
        given = Labels(rows, labels, np.zeros_like(labels) if ages is None else np.asarray(ages, int))
        self.classes_, self._given = classes, given if forget else self._given + given
        given = self._given
        firsts = self._repeats.first_copies(given.rows, given.classes + len(classes) * given.ages)
        self._labels = given[np.unique(firsts)]
        self._counted, copies = np.unique(
            np.searchsorted(np.flatnonzero(given.ages == 0), firsts[given.ages == 0]), return_inverse=True
        )
        self._labelled = self._labels.current.rows
        fitted = self._posterior = self._fitted(self._labels)
        if _all_alike(fitted.labels) and self.metric != "accuracy":
            fitted = self._fitted(self._labels.earlier)  # The labels still steer the queries, towards another class.
        bias = metric_bias(fitted, self.metric, self._groups)
        if self._added and self.metric == "balanced_accuracy":
            bias = bias + restraint(fitted, len(self._trained_classes))
        self._on_target, self.weights_, self.carried_ = final_head(fitted, bias), fitted.weights, fitted.carried
        self.held_out_ = (
            (fitted.held_out + bias)[copies] if fitted is self._posterior else self._on_target(given.current.rows)
        )
        for name in ("_head", "_against_control"):
            self.__dict__.pop(name, None)
        return self

    @property
    def layers_(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The adapted head, in the form that `fit` takes. It is linear unless an MLP has a share in it."""
        return [(weight.numpy(), bias.numpy()) for weight, bias in self._head.layers()]

    def estimate(self) -> Estimate | None:
        """Estimate the metric on rows like the target's: its `value`, and a 90% interval from `low` to `high`.

        The result is None under 16 labels, under 64 that are all of one class, and for `worst_group` with `groups`.
        """
        return self._against_control[0] if self._can_estimate() else None

    def gain(self) -> Gain | None:
        """Estimate the metric minus the control's: its `value`, and a 90% interval from `low` to `high`.

        The result is None whenever that of `estimate` is.
        """
        return self._against_control[1] if self._can_estimate() else None

    def compare(self, rival: Rival, judged: Rival | None = None) -> tuple[Estimate, Gain]:
        """Like `estimate` and `gain`, against any other classifier. The adapter must have labels.

        Args:
            rival: That classifier's logits on the target rows `graph_.indices`, and on the labelled rows.
            judged: The same of a third classifier, to estimate in place of the adapted head.
        """
        fitted, graph, rival = self._posterior, self.graph_, Rival(rival.sample, rival.labelled[self._counted])
        recent = np.arange(len(fitted.labels))[-_MOST_KNOWN:]
        distances = squared_distances(graph.scaling(graph.rows), graph.scaling(self._labelled[recent]))
        seen = distances.min(1) < _SAME
        which, logits, theirs = recent[distances.argmin(1)[seen]], fitted.logits.copy(), rival.sample.copy()
        logits[seen], theirs[seen] = fitted.held_out[which], rival.labelled[which]  # Further rows have no label.
        answers = (judged.sample if judged else self._head(graph.rows)).argmax(1)
        if judged or self.weights_.keys() != {CONTROL}:
            unseen = (judged.labelled if judged else self.held_out_)[self._counted[which]].argmax(1)
            answers[seen] = np.where(answers[seen] == fitted.labels[which], unseen, answers[seen])
        rival = Rival(theirs, rival.labelled)
        return estimate_metric(
            fitted, logits, answers, rival, self.metric, self._source_score(), self.shift_.found, not judged
        )

    def label_problem(self) -> LabelProblem | None:
        """Say why the labels look wrong, if they do: `one_class`, `swapped` or `no_signal`."""
        check_is_fitted(self)
        return label_problem(self._posterior, self._control_logits(self._labelled), self.shift_.found)

    def is_learning(self) -> bool:
        """Say whether the labels are few, or their later half changed more than a few answers on the target."""
        check_is_fitted(self)
        labels = self._labels.current
        if len(labels) < enough_labels(len(self.classes_)):
            return True
        fits = self._fitted(self._labels.earlier + labels[: len(labels) // 2]), self._posterior
        before, after = ((one.logits + one.to_uniform).argmax(1) for one in fits)
        return bool(np.mean(before != after) > np.interp(len(labels), _SETTLED_AT, _SETTLED))

    def needs_more_labels(self) -> bool:
        """Say whether the head `is_learning`, and there are rows left to query."""
        return self.is_learning() and len(self.query(1)) > 0

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return the logits, (rows, classes).

        Args:
            X: Features, (rows, features).
        """
        check_is_fitted(self)
        return self._head(self._checked(X))

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the probabilities, (rows, classes).

        Args:
            X: Features, (rows, features).
        """
        return softmax(self.decision_function(X), 1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the classes, (rows,).

        Args:
            X: Features, (rows, features).
        """
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    @cached_property
    def _head(self) -> Affine:
        """Queries do not need the source to be kept, so that waits until the head is used."""
        if self._stand_ins or self.weights_.keys() == {CONTROL}:
            return self._on_target
        return keep_source(
            self._on_target, self._wide_control, self._source, self.graph_.rows, self._posterior, self.metric
        )

    @cached_property
    def _against_control(self) -> tuple[Estimate, Gain]:
        return self.compare(self._control_logits(self._given.current.rows))

    def _control_logits(self, labelled: np.ndarray) -> Rival:
        return Rival(self._wide_control(self.graph_.rows), self._wide_control(labelled))

    @property
    def _added(self) -> int:
        return len(self.classes_) - len(self._trained_classes)

    @property
    def _wide_control(self) -> Affine:
        """The control, which never answers a new class."""
        return self._control.with_unused_classes(self._added)

    def _can_estimate(self) -> bool:
        check_is_fitted(self)
        by_group = self.metric == "worst_group" and self._groups is not None
        return len(self._labelled) >= LEAST_LABELS and not by_group and not _all_alike(self._posterior.labels)

    def _source_score(self) -> float | None:
        """Return the control's mean confidence on any source, among the classes that the target has."""
        present = self._posterior.present[: len(self._trained_classes)]
        if self._stand_ins or not present.any():
            return None
        own = present[self._source_labels]
        confidences, labels = softmax(self._control(self._source[own])[:, present], 1).max(1), self._source_labels[own]
        return float(np.average(confidences, weights=1 / np.bincount(labels)[labels])) if own.any() else 1.0

    def _fitted(self, labels: Labels) -> Posterior:
        control, candidates, graph = self._control, self._candidates, self.graph_
        if self._added:
            how = self._added, novelty(self._source, graph).times(not self._stand_ins), graph.rows
            control = widened(control, *how)
            candidates = [replace(one, head=widened(one.head, *how)) for one in candidates]
        fitted = fit_posterior(control, candidates, graph, labels, self._noise)
        if self._stand_ins or not (labels.classes >= len(self._trained_classes)).any():
            return fitted
        source = Labels(self._source, self._source_labels, np.zeros_like(self._source_labels))
        return with_refit(fitted, source, labels, graph.rows)

    def _checked(self, X: ArrayLike, least_rows: int = 1) -> np.ndarray:
        rows = check_array(X, dtype=np.float32, ensure_min_samples=least_rows)
        if rows.shape[1] != self.n_features_in_:
            raise UserError(f"These rows have {rows.shape[1]} features, and the training rows {self.n_features_in_}.")
        return rows

    def _indices(self, labels: np.ndarray, classes: np.ndarray | None = None) -> np.ndarray:
        classes = self.classes_ if classes is None else classes
        if len(unknown := labels[~np.isin(labels, classes)]):
            raise UserError(f"The label {unknown.tolist()[0]!r} is none of the classes {classes[:20].tolist()}.")
        order = classes.argsort()
        return order[np.searchsorted(classes, labels, sorter=order)]

    def _converted(self, name: str, layers: Layers) -> Affine:
        head, wanted = Affine.of(layers, self.negative_slope), (self.n_features_in_, len(self.classes_))
        if head.weight.shape != wanted:
            raise UserError(f"The head {name!r} must map {wanted[0]} features to {wanted[1]} logits.")
        return head
