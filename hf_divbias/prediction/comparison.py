"""Compare a classifier with an older one, on rows that neither was fitted on."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_divbias import processes
from hf_divbias.data.columns import named
from hf_divbias.data.files import Data, FileRows
from hf_divbias.data.labels import match_labels
from hf_divbias.data.rows import row_keys, subset
from hf_divbias.data.table import Table
from hf_divbias.data.writing import check_destination
from hf_divbias.errors import UserError
from hf_divbias.metrics.difference import class_gains, is_worse
from hf_divbias.metrics.scores import Difference, SplitScores, against_control, score_logits
from hf_divbias.prediction.changes import changed_rows, write_changes
from hf_divbias.prediction.classifier import Classifier
from hf_divbias.prediction.evaluation import read_tests
from hf_divbias.settings.loading import labels_and_groups
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.rows import StoredRows
from hf_divbias.storage.versions import fitted_ids, knows_fitted_ids, version_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Model:
    """One of the two.

    Attributes:
        run: The run that made it, as its `version` or else as the one in `model/`.
    """

    classifier: Classifier
    name: str
    run: RunFolder | None
    version: int | None = None

    def was_fitted_on(self, rows: Dataset) -> np.ndarray:
        """Mark the rows that it is known to have learnt."""
        layout = self.classifier.reader.layout
        if not (self.run and self.knows_its_rows and layout):
            return np.zeros(len(rows), dtype=bool)
        ignore_case = self.run.rows.is_dir() and StoredRows.load(self.run.rows).ignore_case
        return np.isin(row_keys(rows, layout.inputs, ignore_case), fitted_ids(self.run, self.version))

    @property
    def knows_its_rows(self) -> bool:
        return self.run is not None and knows_fitted_ids(self.run)


@dataclass(frozen=True)
class _Test:
    """The rows of one file that are compared.

    Attributes:
        table: Those rows as they came. `new` and `old` hold them as each model reads them.
        fitted: How many others one of the models was fitted on.
        left_out: How many others are bad, or have no label.
    """

    table: Table
    new: Dataset
    old: Dataset
    fitted: int
    left_out: int


def compare(
    classifier: Classifier,
    against: str | int | os.PathLike,
    data: Mapping[str, Data],
    output: Path | None,
    overwrite: bool,
    class_names: Sequence[str] | None = None,
) -> dict[str, SplitScores]:
    """Return a classifier's scores on each of some labelled tables, with their difference from an older model's.

    Args:
        against: A run, a model's folder, a Hub id, or the number of a version of the classifier's run.
        output: Where to write the rows that the two answer differently.
        class_names: What the files call the classifier's classes or, if only it has no names, the older model's.
    """
    if output:
        processes.on_main(lambda: check_destination(output, overwrite, "changed_rows"))
    new = _Model(classifier, classifier.name, classifier.run)
    with _older(classifier, against) as old:
        classes, old_indices = _match_classes(new, old, class_names)
        layout = classifier.reader.layout or old.classifier.reader.layout
        classifier.reader = replace(classifier.reader, classes=classes, layout=layout)
        tests = {name: _test(name, read, new, old) for name, read in read_tests(classifier.reader, data).items()}
        classifier.check_texts({name: test.new for name, test in tests.items()})
        old.classifier.check_texts({f"{name}, as the old model reads it": test.old for name, test in tests.items()})
        for model in (model for model in (new, old) if not model.knows_its_rows):
            logger.warning(
                f"Note: {model.name} does not record the rows that it was fitted on. Keep them out of the test."
            )
        splits, changes, new_indices = {}, [], list(range(len(classifier.classes)))
        for name, test in tests.items():
            after = _logits(classifier, test.new, name, new_indices, len(classes))
            before = _logits(old.classifier, test.old, name, old_indices, len(classes))
            splits[name] = _scores(classifier, old.name, test, after, before, np.intersect1d(new_indices, old_indices))
            labels = labels_and_groups(test.new, classifier.reader)[0]
            changes.append(changed_rows(name, test.table, labels, after, before, classes))
    if output:
        processes.on_main(lambda: write_changes(output, changes))
    return splits


@contextmanager
def _older(new: Classifier, against: object) -> Iterator[_Model]:
    """Load the model to compare with. A whole number is a version, so a folder of such a name is given as `./3`."""
    if isinstance(against, bool) or not isinstance(against, str | int | np.integer | os.PathLike) or against == "":
        raise UserError(f"against is {against!r}, but must be a run, a model's folder, a Hub id or a version's number.")
    settings = new.reading, None, new.machine, new.max_length
    if isinstance(against, os.PathLike) or not re.fullmatch(r"-?[0-9]+", str(against)):
        name = os.fspath(against) if isinstance(against, os.PathLike) else str(against)
        old = Classifier(name, *settings)
        yield _Model(old, name, old.run)
    elif new.run:
        with version_model(new.run, int(against)) as path:
            yield _Model(Classifier(str(path), *settings), f"version {against}", new.run, int(against))
    else:
        raise UserError(f"{new.name} is no run, so it has no version {against}. Give a folder as ./{against}.")


def _match_classes(new: _Model, old: _Model, names: Sequence[str] | None) -> tuple[list[str], list[int]]:
    """Return the new model's classes and then those that only the old one has, and the index of each old class."""
    if new.classifier.reader.modality != old.classifier.reader.modality:
        raise UserError(f"Of {new.name} and {old.name}, one reads text and the other images. They cannot be compared.")
    own, rules = new.classifier.classes, new.classifier.reader.label_rules
    if names:
        (old if _is_unnamed(old.classifier.classes) and not _is_unnamed(own) else new).classifier.rename(names)
    classes, theirs = list(new.classifier.classes), old.classifier.classes
    found = {} if names else _inherited_ids(new, old)
    for known in (own, classes):
        reverse = {theirs[at]: known.index(name) for name, at in match_labels(known, theirs, rules).items() if at >= 0}
        found = reverse | {name: at for name, at in match_labels(theirs, known, rules).items() if at >= 0} | found
    only_old = [name for name in theirs if name not in found]
    only_new = [name for index, name in enumerate(classes) if index not in found.values()]
    if not found:
        raise UserError(
            f"{new.name} has the classes {', '.join(classes[:20])}, and {old.name} has {', '.join(theirs[:20])}. None "
            "has the same name. Give the names with --class_names, or as id2label in the old model's config.json."
        )
    for model, only in (("new", only_new), ("old", only_old)):
        if only:
            logger.warning(
                f"Note: only the {model} model knows {', '.join(only[:20])}. The other has all such rows wrong."
            )
    classes += only_old
    return classes, [found[name] if name in found else classes.index(name) for name in theirs]


def _is_unnamed(classes: Sequence[str]) -> bool:
    return all(name == f"LABEL_{index}" for index, name in enumerate(classes))


def _inherited_ids(new: _Model, old: _Model) -> dict[str, int]:
    """Return the new index of each old class, if the new run began with the old model and gave its classes names."""
    settings = new.run.stored_settings() if new.run else {}
    start, names = settings.get("model_name_or_path"), settings.get("class_names") or ()
    if start not in (old.name, str(Path(old.name).expanduser().resolve())):
        return {}
    indices = match_labels(map(str, names), new.classifier.classes)
    pairs = zip(old.classifier.classes, (indices.get(str(name), -1) for name in names), strict=False)
    return {theirs: index for theirs, index in pairs if index >= 0}


def _test(name: str, read: FileRows, new: _Model, old: _Model) -> _Test:
    """Leave out, for both models, the rows that either was fitted on."""
    table = read.table.take(read.kept)
    theirs = _as_old_reads(table, read.rows, new, old)
    kept = np.flatnonzero(~(new.was_fitted_on(read.rows) | old.was_fitted_on(theirs)))
    if not len(kept):
        raise UserError(
            f"One of the models was fitted on each of the {len(table):,} rows of {name}, so none is left to compare "
            "them on. Give labelled rows that neither has seen."
        )
    rows = subset(read.rows, kept), subset(theirs, kept)
    return _Test(table.take(kept.tolist()), *rows, len(table) - len(kept), len(read.table) - len(table))


def _as_old_reads(table: Table, rows: Dataset, new: _Model, old: _Model) -> Dataset:
    """The old model reads the new one's columns, unless its run was trained on other ones and the table has those."""
    reader, ours = old.classifier.reader, new.classifier.reader.layout
    assert ours is not None
    if reader.layout and reader.layout.inputs != ours.inputs:
        is_there = all(named(column, list(table.columns)) for column in reader.layout.inputs)
        if is_there or len(reader.layout.inputs) != len(ours.inputs):
            return replace(reader, skip_bad_rows=False).read(table, labels="none").rows
        return rows.select_columns(list(ours.inputs)).rename_columns(
            dict(zip(ours.inputs, reader.layout.inputs, strict=True))
        )
    reader.layout = ours
    return rows


def _logits(classifier: Classifier, rows: Dataset, name: str, indices: Sequence[int], classes: int) -> Tensor:
    """Return logits over both models' classes, (rows, classes). One that this model lacks has the probability 0."""
    own = torch.cat(list(classifier.logit_blocks(rows, name)))
    if not own.isfinite().all():
        raise UserError(f"{classifier.name} gives no numbers for some rows of {name}. Its weights may be damaged.")
    lacking = (own.min(1, keepdim=True).values - 100).expand(-1, classes)
    return lacking.scatter_reduce(1, torch.tensor(indices).expand_as(own), own, "amax")


def _scores(new: Classifier, old: str, test: _Test, after: Tensor, before: Tensor, shared: np.ndarray) -> SplitScores:
    classes, (labels, groups) = list(new.reader.classes or ()), labels_and_groups(test.new, new.reader)
    answers, earlier, known = after.argmax(1).numpy(), before.argmax(1).numpy(), np.isin(labels, shared)
    whole = against_control(answers, earlier, labels, groups.codes)
    metric = new.results.metric if new.results else "balanced_accuracy"
    difference = Difference(
        **whole.stored(),
        model=old,
        old=score_logits([before], labels, groups, classes),
        metric=metric,
        worse=is_worse(whole, metric),
        changed=int((answers != earlier).sum()),
        fitted_rows=test.fitted,
        classes=class_gains(answers, earlier, labels, classes),
    )
    if known.any() and not known.all():
        difference.shared_classes = against_control(answers[known], earlier[known], labels[known], groups.codes[known])
    scores = score_logits([after], labels, groups, classes).stored()
    return SplitScores(rows=len(labels), left_out=test.left_out, against=difference, **scores)
