"""Text rows as plain columns, which are quick to cut and join, and the splits and figures made from them."""

import math
import zlib
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict, Features, Value

from hf_divbias.builders.base import Built

Rows = dict[str, np.ndarray]
"""Columns of one length. `label` holds class numbers, and the rest hold strings."""

UNBIASED, ALIGNED, MISALIGNED = "unbiased", "aligned", "misaligned"


def exact(share: float) -> Fraction:
    """Return the fraction that a float stands for, so that 0.29 of 100 rows is 29 and 1/3 of 3 rows is 1."""
    return Fraction(float(share)).limit_denominator(10**6)


def strings(values: object) -> np.ndarray:
    """Return a column of Python strings, which NumPy would otherwise pad to the longest."""
    return np.array(values, dtype=object)


def count(rows: Rows) -> int:
    """Return the number of rows."""
    return len(rows["label"])


def take(rows: Rows, index: np.ndarray | slice) -> Rows:
    """Return the rows at some positions, or under a mask."""
    return {name: column[index] for name, column in rows.items()}


def concatenate(parts: Sequence[Mapping[str, np.ndarray]]) -> Rows:
    """Return the parts one after another, with the columns that all of them have."""
    shared = [name for name in parts[0] if all(name in part for part in parts)]
    return {name: np.concatenate([part[name] for part in parts]) for name in shared}


def fill(rows: Rows, **values: str) -> Rows:
    """Return `rows` with columns that hold one value throughout."""
    return {**rows, **{name: np.full(count(rows), value, dtype=object) for name, value in values.items()}}


def generator(seed: int, purpose: str) -> np.random.Generator:
    """Return a random stream for one purpose, so that resizing one split leaves the others as they were."""
    return np.random.default_rng([seed % 2**32, zlib.crc32(purpose.encode())])


def stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random order in which every stretch of rows has the labels in the same shares as the whole."""
    index = np.zeros(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        index[members] = (rng.permutation(len(members)) + 0.5) / len(members)
    return np.argsort(index, kind="stable")


def sample(rows: Rows, limit: int | None, rng: np.random.Generator) -> Rows:
    """Return at most `limit` rows, in their order and with their label shares."""
    return rows if limit is None else take(rows, np.sort(stratified_order(rows["label"], rng)[:limit]))


def strength_name(strength: float) -> str:
    """Return `p80` for 0.8, `p33` for 1/3 and `p00` for 0."""
    return f"p{math.floor(exact(strength) * 100):02d}"


def join_environments(parts: Sequence[Rows], strengths: Sequence[float], rng: np.random.Generator) -> Rows:
    """Return the parts as one shuffled split, each an environment named after its strength."""
    names = [strength_name(strength) for strength in strengths]
    if len(set(names)) < len(names):
        names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
    joined = concatenate([fill(part, environment=name) for part, name in zip(parts, names, strict=True)])
    return take(joined, rng.permutation(count(joined)))


def measure(rows: Rows) -> dict[str, float]:
    """Return the strength and prevalence found in the `group` column, overall and in each of several environments."""
    facts = _strength_and_prevalence(rows["group"])
    environments = sorted(set(rows["environment"]))
    for name in environments if len(environments) > 1 else ():
        groups = rows["group"][rows["environment"] == name]
        own = {"rows": len(groups), **_strength_and_prevalence(groups)}
        facts |= {f"{figure} ({name})": value for figure, value in own.items()}
    return facts


def _strength_and_prevalence(groups: np.ndarray) -> dict[str, float]:
    aligned = int(np.sum(groups == ALIGNED))
    biased = aligned + int(np.sum(groups == MISALIGNED))
    return {"p": aligned / biased, "alpha": biased / len(groups)} if biased else {"alpha": 0.0}


def finish(splits: Mapping[str, Rows], texts: Sequence[str], labels: Sequence[str], notes: Sequence[str] = ()) -> Built:
    """Measure the splits and give them one set of features. `target` then loses whatever tells its labels."""
    filled = {name: rows for name, rows in splits.items() if count(rows)}
    empty = [f"There is no split {name}, as no row belongs in it." for name in splits if name not in filled]
    facts = {name: measure(rows) for name, rows in filled.items()}
    if "target" in filled:
        filled["target"] = {**fill(filled["target"], group=""), "label": np.full(count(filled["target"]), -1)}
    features = Features(
        dict.fromkeys(texts, Value("string")),
        label=ClassLabel(names=list(labels)),
        environment=Value("string"),
        group=Value("string"),
    )
    tables = {
        name: Dataset.from_dict({column: rows[column].tolist() for column in features}, features)
        for name, rows in filled.items()
    }
    return Built(DatasetDict(tables), facts, (*notes, *empty))
