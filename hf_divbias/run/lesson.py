"""The rows that a student is fine-tuned on, and those that it is scored on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import softmax

from hf_divbias.adaptation.adapter import Adapter
from hf_divbias.adaptation.source import split_source
from hf_divbias.data.images import Stored
from hf_divbias.data.rows import sample_indices
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.heads.kind import LabelledRows
from hf_divbias.labelling.answers import inputs_of
from hf_divbias.run.state import RunState
from hf_divbias.storage.inputs import load_inputs
from hf_divbias.storage.ledger import Answers

Inputs = list[list[str | Stored]]

_SHARPNESS = 4.0  # For the teacher's logits. From probabilities near a half, a student learns next to nothing.
_MOST_TARGET_ROWS = 800
_LEAST_REPLAYED, _REPLAYED_PER_CLASS = 200, 8  # Training rows. There are also a third as many as target rows.
_MOST_HELD_OUT = 200  # Training rows that are not replayed, and show what is forgotten.


@dataclass(frozen=True)
class Lesson:
    """Target rows with the teacher's sharpened probabilities, and labelled and training rows with their labels.

    Attributes:
        probabilities: For each of the `inputs`, (rows, classes).
        sample: The inputs of the teacher's sample of the target.
        wanted: The teacher's own probabilities there, (sample, classes).
        taught: The positions there of the rows that are among the `inputs`, with those probabilities.
        sample_indices, replayed: Where the sample lies in the split `target`, and the training rows in theirs.
        scored: For each labelled split, the indices of the rows to score, and their inputs.
    """

    inputs: Inputs
    probabilities: np.ndarray
    sample: Inputs
    wanted: np.ndarray
    taught: np.ndarray
    sample_indices: np.ndarray
    replayed: np.ndarray
    scored: dict[str, tuple[np.ndarray, Inputs]]

    @classmethod
    def of(cls, run: RunState, teacher: Adapter, answers: Answers, given: LabelledRows) -> Self:
        """Gather the rows from the run's folder, for a teacher that has been given these answers.

        `given` has their features under the teacher. An earlier target's label is learnt only if it agrees with it.
        """
        scored = {path.stem: load_inputs(path) for path in sorted(run.folder.teacher.glob("*.parquet"))}
        ids, target = run.rows.splits["target"].keys[teacher.graph_.indices], run.own_target()
        sample, unlabelled = target.inputs(target.positions(ids)), np.flatnonzero(~np.isin(ids, list(answers.labels)))
        taught = unlabelled[sample_indices(len(unlabelled), _MOST_TARGET_ROWS)]
        labelled = [inputs_of(run.folder, entry.inputs or (), run.layout.modality) for entry in answers.labels.values()]
        indices, train = scored["train"]
        if run.results.start and run.teacher:  # Replaying the classifier's own mistakes would undo the lesson.
            stand_ins = run.teacher.labelled("train")
            agreed = np.flatnonzero(teacher.predict(stand_ins.features[indices]) == stand_ins.labels[indices])
            agreed = agreed[rare_classes_first(stand_ins.labels[indices[agreed]])] if len(agreed) else np.arange(1)
            agreed = agreed[: _REPLAYED_PER_CLASS * len(teacher.classes_)]
            indices, train = indices[agreed], [train[index] for index in agreed]
        replayed, held_out = split_source(run.labelled("train").labels[indices])
        replayed = replayed[: max(_LEAST_REPLAYED, _REPLAYED_PER_CLASS * len(teacher.classes_), len(taught) // 3)]
        held_out = held_out[:_MOST_HELD_OUT] if len(held_out) else replayed
        scored["train"] = indices[held_out], [train[index] for index in held_out]
        scored["selection"] = np.arange(len(labelled)), labelled
        learnt = np.flatnonzero((given.ages == 0) | (teacher.predict(given.features) == given.labels))
        labels = np.concatenate([given.labels[learnt], run.labelled("train").labels[indices[replayed]]])
        return cls(
            [
                *(sample[index] for index in taught),
                *(labelled[index] for index in learnt),
                *(train[index] for index in replayed),
            ],
            np.vstack(
                [
                    softmax(_SHARPNESS * teacher.decision_function(teacher.graph_.rows)[taught], 1),
                    np.eye(len(teacher.classes_))[labels],
                ]
            ),
            sample,
            teacher.predict_proba(teacher.graph_.rows),
            taught,
            teacher.graph_.indices,
            indices[replayed],
            scored,
        )
