"""Compare new rows with those that a run's model was last adapted to. The run is only read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_divbias.auditing.comparison import MOST_COMPARED, Comparison, compare_features
from hf_divbias.auditing.examples import Examples
from hf_divbias.auditing.records import TRAINING_ROWS, Audit, Difference, Group, Shift
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.shift import LEAST_TELLING
from hf_divbias.auditing.words import telling_words
from hf_divbias.data.layout import Layout
from hf_divbias.data.rows import Preprocessor, Processor, RawRows, as_dataset, row_key
from hf_divbias.data.text_checks import check_texts
from hf_divbias.errors import UserError
from hf_divbias.features.inference import BATCH_SIZE, Inference
from hf_divbias.features.store import feature_dtype
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.heads.pool import Pool
from hf_divbias.models.saved import load_trained
from hf_divbias.settings.declarations import Machine
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.results import Results
from hf_divbias.storage.rows import Split, StoredRows
from hf_divbias.storage.targets import adapted_to

_MOST_LABELLED = 4000
_LEAST_FRESH = 0.02  # With a smaller share of rows that the reference lacks, a file counts as the same.
_CUMULATIVE = 0.8  # A file that holds more of the reference rows has grown out of them.


@dataclass(frozen=True)
class Backbone:
    """A run's heads or its teacher's, with the features that it has stored."""

    model: PreTrainedModel
    processor: Processor
    rows: StoredRows

    @classmethod
    def load(cls, folder: RunFolder, machine: Machine) -> Self:
        """Open `heads/` and `rows/`."""
        for part in (folder.heads, folder.rows):
            if not part.is_dir():
                raise UserError(f"{part} is missing, so there is nothing to compare with. Give --train_file.")
        return cls(*load_trained(str(folder.heads), machine.use_cpu), StoredRows.load(folder.rows))


@dataclass(frozen=True)
class Reference:
    """The rows that new ones are compared with.

    Attributes:
        name: What a sentence calls them.
        backbone: What gave their features.
        note: A limit of the comparison.
    """

    name: str
    rows: Split
    backbone: Backbone
    note: str | None = None


@dataclass(frozen=True)
class Monitor:
    """Checks new rows for a run that keeps features.

    Attributes:
        classes: What to call the run's classes.
    """

    folder: RunFolder
    results: Results
    machine: Machine
    classes: Sequence[str]

    def check(self, target: Sample, found: Audit) -> None:
        """Give an audit the shift of these rows, and their groups."""
        reference, rng = self._reference(), np.random.default_rng(found.seed)
        ids = np.array([row_key(row, reference.backbone.rows.ignore_case) for row in target.rows])
        shared = np.isin(ids, reference.rows.keys)
        found.shift = Shift(detected=False, tested=False, splits={}, reference=reference.name)
        if np.mean(~shared) < _LEAST_FRESH:
            same = Difference(detected=False, auc=0.5, p_value=1.0, examples=[], shared_rows=shared.sum())
            found.shift.tested, found.shift.splits = True, {"target": same}
            return
        sides = _sides(reference.rows.keys, ids, rng)
        old, new = (side[:MOST_COMPARED] for side in sides)
        features = self._features(reference.backbone, target, new)
        found.model_rows += len(new)
        known = reference.rows.take(old)
        classes = self._answers(known.values) if known.labels is None else known.labels
        compared = compare_features(known.values, classes, features, _labelled(reference.backbone.rows), found.seed)
        if min(len(old), len(new)) < LEAST_TELLING:
            found.notes.append(f"Distinct rows to compare: {len(new):,} new ones, and {len(old):,} known ones.")
        if compared is None:
            return
        examples = Examples("target", target, self.classes)
        found.shift.tested, found.shift.detected = True, bool(compared.signs)
        found.shift.splits["target"] = _difference(compared, examples, new, int(shared.sum()), len(old))
        found.notes += [reference.note] if reference.note and compared.signs else []
        total = len(ids) * len(new) / len(sides[1])  # The rows that those compared stand for.
        for members in compared.groups:
            is_own = reference.backbone is self._own
            answers = self._answers(features[members] if is_own else self._features(self._own, target, new[members]))
            answer = self.classes[int(np.bincount(answers).argmax())]
            found.groups.append(_group(examples, new[members], new, ids, total, answer))

    def check_texts(self, target: Sample) -> None:
        """Say how many texts are cut, and warn if the model cannot read them."""
        if target.form != "image":
            check_texts(self._preprocessor(self._own), {"target": as_dataset(target.rows, target.columns)})

    @cached_property
    def _own(self) -> Backbone:
        return Backbone.load(self.folder, self.machine)

    def _reference(self) -> Reference:
        """Take the last target, or else the training rows under a backbone that has not learnt them."""
        splits = self._own.rows.splits
        if adapted := adapted_to(self.folder):
            name = f"the rows of {adapted[0]}, to which the model was last adapted"
            return Reference(name, replace(adapted[1], labels=None), self._own)
        tuned = self.folder.stored_settings().get("backbone_training") in ("first", "joint")
        if not (tuned or self.results.has_own_control):
            return Reference(TRAINING_ROWS, splits["train"], self._own)
        if (stored := RunFolder(self.folder.teacher)).heads.is_dir():
            teacher = Backbone.load(stored, self.machine)
            return Reference(TRAINING_ROWS, teacher.rows.splits["train"], teacher)
        if "validation" in splits:
            return Reference("the validation rows", splits["validation"], self._own)
        note = (
            "The backbone has learnt the training rows, which can set them apart from any others. "
            "To compare the rows themselves, give --train_file."
        )
        return Reference(TRAINING_ROWS, splits["train"], self._own, note)

    def _preprocessor(self, backbone: Backbone) -> Preprocessor:
        layout = Layout(self.results.data.columns)
        return Preprocessor(backbone.processor, layout.inputs, layout.modality)

    def _features(self, backbone: Backbone, target: Sample, indices: np.ndarray) -> np.ndarray:
        """Return (rows, features). They pass by the cache, which would grow every night."""
        model, preprocessor = backbone.model, self._preprocessor(backbone)
        if not len(indices):
            return np.empty((0, model.config.num_features), np.float32)
        dtype, shape = feature_dtype(backbone.rows.precision, model), (model.config.num_features,)
        inference = Inference(model.encode, shape, model.device, BATCH_SIZE, dtype, threads=self.machine.num_threads)
        rows = RawRows(as_dataset([target.rows[index] for index in indices], preprocessor.columns), preprocessor)
        features = torch.cat(list(inference.blocks(rows, "Features of target")))
        if not features.isfinite().all():
            raise UserError("The backbone gives non-finite features for the target rows. Its weights may be broken.")
        return features.numpy()

    def _answers(self, features: np.ndarray) -> np.ndarray:
        return Pool(self._own.model, self.results.candidates).answers_of(self.results.head, features)


def _sides(known: np.ndarray, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of distinct reference rows and of distinct new rows, in random order.

    A row that both have goes to one side at random. Were the new side to lose them all, it would keep only rare rows.
    """
    (old_ids, old), (new_ids, new) = (np.unique(own, return_index=True) for own in (known, ids))
    shared = np.intersect1d(old_ids, new_ids)
    share = len(new) / (len(old) + len(new))
    as_new = rng.random(len(shared)) < (min(share, 0.5) if len(shared) > _CUMULATIVE * len(old) else share)
    old, new = old[~np.isin(old_ids, shared[as_new])], new[~np.isin(new_ids, shared[~as_new])]
    return rng.permutation(old), rng.permutation(new)


def _labelled(rows: StoredRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and the classes of training rows and labelled target rows, with every class among them."""
    splits = [rows.splits[name] for name in ("train", "selection") if name in rows.splits]
    taken = [own.take(rare_classes_first(own.labels)[:_MOST_LABELLED]) for own in splits if own.labels is not None]
    return np.vstack([own.values for own in taken]), np.hstack([np.asarray(own.labels) for own in taken])


def _difference(found: Comparison, target: Examples, new: np.ndarray, shared: int, old: int) -> Difference:
    return Difference(
        detected=bool(found.signs),
        auc=found.linear.auc,
        p_value=found.p_value,
        examples=target.several(new[found.strangest].tolist()) if found.signs else [],
        signs=found.signs,
        shared_rows=shared,
        compared=(old, len(new)),
    )


def _group(target: Examples, members: np.ndarray, new: np.ndarray, ids: np.ndarray, total: float, answer: str) -> Group:
    """Describe a group among the rows `new`. Its size counts their repeats too."""
    sample, rows, words = target.sample, np.flatnonzero(np.isin(ids, ids[members])), []
    if sample.form != "image":
        words = telling_words([" ".join(map(str, sample.rows[index])) for index in new], np.isin(new, members))
    positions = rows if sample.indices is None else np.asarray(sample.indices)[rows]
    examples = target.several(members.tolist())
    return Group(
        rows=positions.tolist(), share=min(1.0, len(rows) / total), words=words, answer=answer, examples=examples
    )
