"""Name the cue by which inferred environments divide the training rows."""

import numpy as np

from hf_divbias.auditing.correlations import LEAST_ROWS, measure_correlation
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import KINDS, correlated_cues
from hf_divbias.auditing.use import Candidate

_LEAST_CORRELATION = 0.4


def dividing_cues(train: Sample, failed: np.ndarray) -> list[Candidate]:
    """Return the cues that go closely with a class outside the mask `failed`, and not within it, the clearest first.

    Real evidence also points the wrong way in the rows that a classifier gets wrong. So a weak cue explains nothing.
    """
    if min(failed.sum(), (~failed).sum()) < LEAST_ROWS:
        return []
    kinds, gaps = [kind for kind in KINDS if train.form in kind.forms], []
    for found in correlated_cues(kinds, train, np.asarray(train.labels))[0]:
        holds, fails = (measure_correlation(found.present[at], found.in_class[at]).strength for at in (~failed, failed))
        if holds >= _LEAST_CORRELATION and fails <= 0:
            gaps.append((holds - fails, found))
    return [found for _, found in sorted(gaps, key=lambda pair: -pair[0])]
