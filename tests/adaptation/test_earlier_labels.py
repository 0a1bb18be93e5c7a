"""Labels of earlier targets, and classes that the training rows lack."""

import numpy as np
import pytest

from hf_divbias import Adapter
from hf_divbias.adaptation.labels import Labels

CENTRES = 1.2 * np.random.default_rng(0).normal(size=(4, 12))


def rows(count, seed, classes=3, rule=(0, 1, 2, 3)):
    """The last three features give the class away in training, which has seed 0."""
    rng, kinds = np.random.default_rng(seed), np.arange(count) % classes
    cue = 6 * np.eye(3)[kinds if seed == 0 else rng.integers(3, size=count)]
    return np.c_[CENTRES[kinds], cue] + rng.normal(size=(count, 15)), np.array(rule)[kinds]


@pytest.fixture
def adapter():
    return Adapter().fit(*rows(150, 0), rows(300, 1)[0])


def test_successive_targets_have_the_correlation_that_is_asked_for():
    design = np.random.default_rng(0).normal(size=(6, 4))
    labels = Labels(design, np.zeros(6, int), np.array([0, 2, 2, 5, 6, 9]))
    wide, steps = labels.drifting(design, 0.6), np.array([0, 1, 1, 2, 3, 3])
    assert wide @ wide.T == pytest.approx(design @ design.T * 0.6 ** np.abs(steps[:, None] - steps))
    assert wide[0] == pytest.approx(np.pad(design[0], (0, 12)))


def test_earlier_labels_that_fit_count_but_give_no_estimate(adapter):
    test, few = rows(600, 2), rows(3, 3)
    alone = adapter.update(*few).score(*test)
    assert adapter.update(*rows(48, 4), ages=np.ones(48)).score(*test) > alone + 0.1
    assert adapter.carried_ > 0.6 and adapter.estimate() is None and adapter.is_learning()
    assert adapter.held_out_.shape == (3, 3)


def test_earlier_labels_that_contradict_the_current_ones_are_set_aside(adapter):
    test, (old, wrong), (new, right) = rows(600, 2), rows(60, 4, rule=(1, 2, 0)), rows(30, 3)
    alone = adapter.update(new, right).score(*test)
    pooled = adapter.update(old, wrong).score(*test)
    adapter.update(new, right, forget=True).update(old, wrong, ages=np.ones(60))
    assert adapter.score(*test) > alone - 0.02 > pooled + 0.3 and adapter.carried_ < 0.25


def test_a_new_class_follows_the_old_ones_whatever_its_name():
    names, (train, known), (target, truth) = np.array(["m", "x", "z", "a"]), rows(150, 0), rows(400, 1, classes=4)
    adapter = Adapter().fit(train, names[known], target)
    with pytest.raises(ValueError, match="'a' is none of the classes"):
        adapter.update(target[:4], names[truth[:4]])
    for _ in range(4):
        asked = adapter.query(8)
        adapter.update(target[asked], names[truth[asked]], new_classes=["a"])
    test, labels = rows(400, 2, classes=4)
    assert list(adapter.classes_) == list(names) and adapter.score(test, names[labels]) > 0.9
    assert adapter.gain().low > 0.1 and len(adapter.layers_[0][1]) == 4
    assert list(adapter.update(target[:3], names[:3], forget=True).classes_) == list(names[:3])
