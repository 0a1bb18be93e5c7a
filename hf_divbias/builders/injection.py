"""Plant a shortcut in labelled text: a token that points to a label, in exact numbers.

Strength p is the share of marked rows whose token points to their own label. Prevalence α is the share of rows that
are marked at all. The scheme is that of Dranker, He and Belinkov (2021), for any number of classes.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from datasets import ClassLabel, Dataset

from hf_divbias.builders.rows import ALIGNED, MISALIGNED, UNBIASED, exact, generator, strings
from hf_divbias.coercion import require_range
from hf_divbias.errors import UserError, suggestion

NO_CUE = -1


def inject_bias(
    dataset: Dataset,
    strength: float,
    prevalence: float = 1.0,
    *,
    text_column: str = "text",
    label_column: str = "label",
    tokens: Sequence[str] | Mapping | None = None,
    group_column: str | None = None,
    seed: int = 42,
) -> Dataset:
    """Return a copy of `dataset` with a class's token and a space in front of some of its texts.

    Train on a copy with high strength and test on one with strength 0 to see how much a model leans on a shortcut.
    Rows keep their order. Those without a label (None or -1) stay as they are, and do not count towards prevalence.

    Args:
        dataset: One split, with a text column and a label column.
        strength: Of each label's marked rows, the share (rounded down) that get its own token. The rest get the other
            labels' tokens in equal numbers. With C classes, 1/C makes the token uninformative.
        prevalence: The share of rows to mark. Below 1, every label has the same number marked, so that having a token
            says nothing by itself.
        text_column: The column to put the tokens in.
        label_column: A `ClassLabel`, or integers or strings, whose classes are then the values found, sorted.
        tokens: One for each class in order, or a mapping from labels to tokens. Give a mapping to keep the tokens the
            same over splits that may lack a class. The default is `<0>`, `<1>`, and so on.
        group_column: If given, a column to add that says `aligned`, `misaligned` or `unbiased`.
        seed: Decides which rows get which token.

    Raises:
        ValueError: If a setting or column is wrong, or the rarest label has too few rows for `prevalence`.

    Example:
        >>> from datasets import Dataset
        >>> from hf_divbias import inject_bias
        >>> rows = Dataset.from_dict({"text": ["dull", "great"], "label": [0, 1]})
        >>> list(inject_bias(rows, strength=1.0)["text"])
        ['<0> dull', '<1> great']
        >>> list(inject_bias(rows, strength=0.0)["text"])
        ['<1> dull', '<0> great']
    """
    require_range("strength", strength, 0, 1)
    require_range("prevalence", prevalence, 0, 1)
    columns = read_columns(dataset, [text_column], label_column)
    if group_column in dataset.column_names:
        raise UserError(f"The data set already has a column {group_column!r}. Choose another group_column.")
    feature, values = dataset.features[label_column], columns[label_column]
    classes, chosen = _classes_and_tokens(feature, values, tokens)
    labels = number_labels(values, classes)
    cues = assign_cues(labels, len(classes), strength, prevalence, generator(seed, "inject"))
    changed = {text_column: prepend(columns[text_column], cues, chosen)}
    if group_column:
        changed[group_column] = cue_groups(labels, cues)
    return dataset.with_format(None).map(
        lambda _, index: {name: column[index].tolist() for name, column in changed.items()},
        input_columns=label_column,
        with_indices=True,
        batched=True,
        keep_in_memory=True,
    )


def assign_cues(
    labels: np.ndarray, num_classes: int, strength: float, prevalence: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the class that each row's cue points to, or `NO_CUE`. Rows with a negative label get none."""
    require_prevalence([labels], num_classes, prevalence)
    quota = None if prevalence == 1 else _quota(labels, num_classes, prevalence)
    cues = np.full(len(labels), NO_CUE)
    for label in range(num_classes):
        marked = rng.permutation(np.flatnonzero(labels == label))[:quota]
        aligned = math.floor(exact(strength) * len(marked))
        others = [other for other in reversed(range(num_classes)) if other != label]
        cues[marked[:aligned]] = label
        cues[marked[aligned:]] = np.resize(others, len(marked) - aligned)  # Odd rows go to the highest classes.
    return cues


def require_prevalence(environments: Iterable[np.ndarray], num_classes: int, prevalence: float) -> None:
    """Refuse a prevalence that asks some environment, given by its labels, for more rows of a label than it has."""
    limits = []
    for labels in environments:
        counts = np.bincount(labels[labels >= 0], minlength=num_classes)
        if prevalence < 1 and _quota(labels, num_classes, prevalence) > counts.min():
            limits.append(100 * num_classes * int(counts.min()) // int(counts.sum()))
    if limits:
        raise UserError(
            f"A prevalence of {prevalence} marks the same number of rows of every label, and the rarest label has too "
            f"few. The nearest values that work are prevalence={min(limits) / 100} and prevalence=1."
        )


def _quota(labels: np.ndarray, num_classes: int, prevalence: float) -> int:
    return math.floor(exact(prevalence) * int(np.sum(labels >= 0))) // num_classes


def cue_groups(labels: np.ndarray, cues: np.ndarray) -> np.ndarray:
    """Say of each row whether its cue is missing, right or wrong."""
    return strings(np.select([cues == NO_CUE, cues == labels], [UNBIASED, ALIGNED], MISALIGNED))


def prepend(texts: Iterable[str | None], cues: np.ndarray, tokens: Sequence[str]) -> np.ndarray:
    """Put each cue's token in front of its text. A missing text becomes the token alone."""
    pairs = zip(texts, cues, strict=True)
    return strings([text if cue == NO_CUE else f"{tokens[cue]} {text}" if text else tokens[cue] for text, cue in pairs])


def read_columns(dataset: Dataset, text_columns: Sequence[str], label_column: str) -> dict[str, list]:
    """Return the named columns as lists, having checked that they hold text and labels."""
    if not isinstance(dataset, Dataset):
        raise UserError(f"Expected one split, as a datasets.Dataset, but got a {type(dataset).__name__}.")
    names = [*text_columns, label_column]
    for name in names:
        if name not in dataset.column_names:
            known = dataset.column_names
            raise UserError(f"There is no column {name!r} among {', '.join(known)}.{suggestion(name, known)}")
        kind = str(dataset.features.arrow_schema.field(name).type).removeprefix("large_")
        if name != label_column and kind != "string":
            raise UserError(f"The column {name!r} must hold text, but holds {kind}.")
        if name == label_column and not kind.startswith(("string", "int", "uint", "bool")):
            raise UserError(f"The column {name!r} must hold one integer or string label a row, but holds {kind}.")
    return dataset.select_columns(names).to_dict()


def find_classes(feature: object, values: Iterable) -> list:
    """Return the labels that a column can hold, in order."""
    return list(range(feature.num_classes)) if isinstance(feature, ClassLabel) else sorted(set(values) - {None, -1})


def number_labels(values: Sequence, classes: Sequence) -> np.ndarray:
    """Return each label's index among `classes`, or -1 for a row without a label."""
    numbers = {None: -1, -1: -1} | {label: number for number, label in enumerate(classes)}
    if unknown := set(values) - set(numbers):
        raise UserError(f"The label {min(unknown)!r} is not among the classes {list(classes)}.")
    return np.array([numbers[value] for value in values], dtype=np.int64)


def choose_tokens(tokens: Sequence[str] | None, num_classes: int) -> list[str]:
    """Return one token for each class: those given, or the default ones."""
    if num_classes < 2:
        raise UserError(f"A token can point to a wrong label only with two classes or more, but found {num_classes}.")
    if tokens is None:
        return [f"<{number}>" for number in range(num_classes)]
    usable = isinstance(tokens, list | tuple) and all(isinstance(token, str) and token.strip() for token in tokens)
    if not usable or not len(set(tokens)) == len(tokens) == num_classes:
        raise UserError(f"tokens is {tokens!r}, but must be {num_classes} different strings, one for each class.")
    return list(tokens)


def _classes_and_tokens(
    feature: object, values: Sequence, tokens: Sequence[str] | Mapping | None
) -> tuple[list, list[str]]:
    if not isinstance(tokens, Mapping):
        classes = find_classes(feature, values)
        return classes, choose_tokens(tokens, len(classes))
    numbers = {name: number for number, name in enumerate(getattr(feature, "names", ()))}
    return [numbers.get(label, label) for label in tokens], choose_tokens(list(tokens.values()), len(tokens))
