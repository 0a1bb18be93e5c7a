"""Class names, and labels matched to them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Dataset

from hf_divbias.data.columns import arrow_column, read_categories
from hf_divbias.data.spelling import cell_text, is_number, usual_spellings, value_key, value_order, written_key
from hf_divbias.errors import UserError, suggestion

UNLABELLED = -1
MOST_CLASSES = 25_000
ONE_CLASS = "each row may have only one class"

_MARK = re.compile(r"[-–—?_.…]+")  # What people type where they have no label.
_MAYBE_MISSING = re.compile(r"n/a|nan|<na>|\\n|unlabell?ed|no[ _]label|-9{2,}|-100")
_NO_NUMBER = ("na", "n/a", "nan", "<na>", "\\n", "null", "none")
_JOINERS, _PUNCTUATION = ("#", "|", ";"), (",", "/", "+", "&", " ")  # The latter may stand within a class's name.


@dataclass(frozen=True)
class LabelRules:
    """The user's settings for reading labels.

    Attributes:
        missing: Those that stand for no label.
        exact: Whether every other label is a class as it is written. None leaves that to what the labels show.
    """

    missing: Sequence[str] = ()
    exact: bool | None = None

    def names_missing(self, text: str) -> bool:
        """Say whether the user called this label missing."""
        key = written_key if self.exact else value_key
        return any(key(text) == key(cell_text(one)) for one in self.missing)

    def means_none(self, text: str, classes: Collection[str]) -> bool:
        """Say whether a label that is none of these classes stands for no label."""
        key = value_key(text)
        if self.names_missing(text) or key == str(UNLABELLED) or _MARK.fullmatch(key):
            return True
        return key in _NO_NUMBER and all(is_number(value_key(name)) for name in classes)


DEFAULT_RULES = LabelRules()


def find_classes(labels: Iterable[str], column: str, where: object, rules: LabelRules = DEFAULT_RULES) -> list[str]:
    """Return the classes of the training labels, or stop if the labels are ambiguous."""
    every = Counter(filter(None, labels))
    counts = Counter({text: count for text, count in every.items() if not rules.names_missing(text)})
    heading = f"{where}: the column {column!r} holds"
    fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d+", value_key(text))) for text in counts)
    if len(counts) > MOST_CLASSES or fractions > 20:
        raise UserError(
            f"{heading} {len(counts):,} values, which do not look like classes (whole numbers or words, "
            f"{MOST_CLASSES:,} at most). Name the right column with --label_column."
        )
    if not rules.exact:
        counts = _without_placeholders(counts, heading)
        _refuse_joined(counts, every.total(), where)
    if rules.exact is None:
        _refuse_ambiguous_spellings(counts, heading)
    classes = _exact_classes(counts) if rules.exact else list(usual_spellings(counts.elements()).values())
    if len(classes) < 2:
        held = f"a single class, {classes[0]!r}" if classes else "no label"
        raise UserError(f"{heading} {held}. A classifier needs two or more classes.")
    return classes


def _without_placeholders(counts: Counter[str], heading: str) -> Counter[str]:
    """Drop the labels that clearly mean no label. -1 is a class if the only other is 1, or if -2 occurs too."""
    keys = {value_key(text): text for text in counts}
    marks = set(filter(_MARK.fullmatch, keys))
    others = keys.keys() - marks
    none = marks if len(others) > 1 and not any(re.fullmatch(r"\W+", key) for key in others) else set()
    numbers = set(filter(is_number, others))
    if len(numbers) > 1 and others - numbers <= {*_NO_NUMBER}:
        none |= others - numbers - ({"none"} if "0" not in numbers else set())  # As in: none, 1, 2.
    left = keys.keys() - none
    scale = any(key.startswith("-") and key != "-1" and not _MAYBE_MISSING.fullmatch(key) for key in numbers)
    unclear = [
        key for key in left if _MAYBE_MISSING.fullmatch(key) and len(left) > 2 and not (scale and key in numbers)
    ]
    if left == {"-1", "0", "1"} or unclear:
        text = keys[min(unclear, default="-1")]
        rows = sum(count for one, count in counts.items() if value_key(one) == value_key(text))
        raise UserError(
            f"{heading} {text} in {rows:,} rows, which may stand for no label or be a class. To leave those rows "
            f"out, give --missing_labels {text if ' ' not in text else repr(text)}. To learn it, give --exact_labels."
        )
    if not scale and not left <= {"-1", "0", "1"}:
        none.add("-1")
    return Counter({text: count for text, count in counts.items() if value_key(text) not in none})


def joined_labels(labels: Iterable[str]) -> dict[str, str]:
    """Return each label that joins several others, such as `sport#politics`, with its joining character."""
    keys = {text: value_key(text) for text in labels}
    alone = set(keys.values())
    found: dict[str, str] = {}
    for text, key in keys.items():
        for joiner in (joiner for joiner in (*_JOINERS, *_PUNCTUATION) if joiner in key):
            parts = {part.strip() for part in key.split(joiner)} - {""}
            whole = joiner in _JOINERS or not re.fullmatch(r"\d+(,5|/\d)", key)  # A half, or a fraction.
            if len(parts) > 1 and whole and (parts & alone if joiner in _JOINERS else parts <= alone):
                found.setdefault(text, joiner)
    return found


def _refuse_joined(counts: Counter[str], rows: int, where: object) -> None:
    if joined := joined_labels(counts):
        first, joiner = next(iter(joined.items()))
        parts = sorted({part.strip() for text, by in joined.items() for part in text.split(by)})
        raise UserError(
            f"{where}: {sum(counts[text] for text in joined):,} of the {rows:,} rows hold several labels joined by "
            f"{joiner!r} (of {', '.join(parts[:20])}), such as {first!r}, but {ONE_CLASS}. Keep one label in each, "
            "leave them out with --skip_bad_rows, or make each combination a class with --exact_labels."
        )


def _refuse_ambiguous_spellings(counts: Counter[str], heading: str) -> None:
    """Stop if two spellings of one label are both too common to be typing errors."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in counts.items():
        groups[value_key(text)][written_key(text)] += count
    typical, ambiguous = median([group.total() for group in groups.values()] or [0]), {}
    for key, group in groups.items():
        (_, most), *rest = group.most_common(2)
        if rest and rest[0][1] >= max(2 if _is_code(key) else 3, min(most, typical) / 4):
            ambiguous[key] = group.most_common(2)
    # Where every class has a second spelling, and all are words, two people or programs wrote the same labels.
    if ambiguous and (len(ambiguous) < max(2, len(groups)) or any(map(_is_code, ambiguous))):
        (first, many), (second, few) = next(iter(ambiguous.values()))
        raise UserError(
            f"{heading} {first!r} in {many:,} rows and {second!r} in {few:,}, which may be one class or two. "
            "To keep them apart, give --exact_labels. To merge them, give --exact_labels false."
        )


def _is_code(key: str) -> bool:
    return len(key) < 3 or any(map(str.isdigit, key))


def _exact_classes(counts: Mapping[str, int]) -> list[str]:
    """Keep every spelling. A number that is only ever written as 1.0 is still called 1."""
    spellings = Counter(map(written_key, counts))
    names = [key if is_number(key := written_key(text)) and spellings[key] == 1 else text for text in counts]
    return sorted(names, key=lambda name: (value_order(value_key(name)), name))


def class_names(train: Dataset, column: str, rules: LabelRules = DEFAULT_RULES) -> list[str]:
    """Return the classes that a data set declares, or else those that its labels give."""
    found, feature = read_categories(train, column), train.features[column]
    labels = [found.names[code] for code in found.codes if code >= 0]
    if isinstance(feature, ClassLabel):
        return declared_classes(feature.names, labels, column, "train", rules)
    return find_classes(labels, column, "train", rules)


def declared_classes(
    names: Sequence[str], labels: Iterable[str], column: str, where: object, rules: LabelRules
) -> list[str]:
    """Return the classes of a `ClassLabel`, as they are written and in its order, if two of them have rows."""
    find_classes({*labels} & {*names}, column, where, LabelRules(rules.missing, exact=True))
    return [name for name in names if not rules.names_missing(name)]


def match_labels(labels: Iterable[str], classes: Sequence[str], rules: LabelRules = DEFAULT_RULES) -> dict[str, int]:
    """Return the class index of each label that matches exactly one class, and -1 for those that mean no label."""
    keys: list[Callable[[str], str]] = [str, written_key] if rules.exact else [str, written_key, value_key]
    lookups = [_by_key(list(map(key, classes))) for key in keys]
    lookups[-1] |= {str(index): index for index, name in enumerate(classes) if name == f"LABEL_{index}"}
    found = {}
    for text in labels:
        matches = [lookup[key(text)] for key, lookup in zip(keys, lookups, strict=True) if key(text) in lookup]
        if matches and not rules.names_missing(text):
            found[text] = matches[0]
        elif rules.means_none(text, classes):
            found[text] = UNLABELLED
    return found


def _by_key(keys: Sequence[str]) -> dict[str, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}


def label_ids(
    dataset: Any, column: str, classes: Sequence[str], where: str, rules: LabelRules = DEFAULT_RULES
) -> np.ndarray:
    """Return each row's index in `classes`, or -1 for a row with no label.

    Labels are matched by name. Integers whose names do not match are taken for the indices themselves, as `Trainer`
    takes them, unless the classes are numbers too.
    """
    found, values = read_categories(dataset, column).complete(column, where), arrow_column(dataset, column)
    named = isinstance(dataset, Dataset) and isinstance(dataset.features[column], ClassLabel)
    indices = match_labels(found.names, classes, rules)
    unknown = [name for name in found.names if name not in indices]
    if not unknown:
        ids = np.array([indices[name] for name in found.names], dtype=np.int64)[found.codes]
        return np.where(values.to_numpy() < 0, UNLABELLED, ids) if named else ids
    comparable = classes[0] != "LABEL_0" if named else classes[0].lstrip("-").isdigit()
    if pa.types.is_integer(values.type) and not comparable:
        ids = values.to_numpy().astype(np.int64)
        if ids.min() >= UNLABELLED and ids.max() < len(classes):
            return ids
        unknown = [str(ids.max() if ids.max() >= len(classes) else ids.min())]
    advice = "Mend or remove those rows."
    if classes[0] == "LABEL_0" and not unknown[0].lstrip("-").isdigit():
        advice = "Give the model your classes' names with id2label, or number the labels from 0."
    raise UserError(
        f"The column {column!r} of {where} holds the label {unknown[0]!r}, which is not among the classes "
        f"({', '.join(classes[:20])}).{suggestion(unknown[0], classes)} {advice}"
    )
