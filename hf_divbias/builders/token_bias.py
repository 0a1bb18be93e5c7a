"""The splits of a synthetic-bias experiment, made from the train, validation and test rows of any labelled text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hf_divbias.builders.base import Options
from hf_divbias.builders.injection import assign_cues, cue_groups, prepend, require_prevalence
from hf_divbias.builders.rows import (
    Rows,
    count,
    fill,
    generator,
    join_environments,
    sample,
    stratified_order,
    strength_name,
    take,
)
from hf_divbias.coercion import setting
from hf_divbias.errors import UserError


@dataclass
class TokenBiasOptions(Options):
    """What every data set with planted tokens can be asked for."""

    strengths: list[float] = setting(
        [0.7, 0.9],
        "For each training environment, the share of its tokens that point to the true label.",
        least=0,
        most=1,
    )
    prevalence: float = setting(1.0, "The share of training and validation rows that get a token.", least=0, most=1)
    size: int | None = setting(None, "Training rows over all environments. Default: all.")
    validation_size: int | None = setting(None, "Validation rows over all environments. Default: all.")
    test_strengths: list[float] | None = setting(
        None, "One test split for each. Default: 0.8, chance and 0.", least=0, most=1
    )
    selection_rows: int = setting(
        300, "Validation rows for `selection`, at most half. The rest become `target`.", least=0
    )
    max_test_rows: int | None = setting(
        None, "Cap on every test split and on the out-of-distribution validation split.", least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len({*map(strength_name, self.test_strengths or ())}) < len(self.test_strengths or ()):
            raise UserError("test_strengths must differ in their first two decimals, which name the splits.")


@dataclass(frozen=True)
class TokenBias:
    """Makes splits by putting `tokens`, one for each class, in front of `column`."""

    column: str
    tokens: Sequence[str]
    options: TokenBiasOptions
    seed: int

    def splits(self, train: Rows, validation: Rows, test: Rows) -> dict[str, Rows]:
        """Return the environments, the splits with an uninformative token, and the test splits."""
        parts = {
            "train": self._cut(train, "train", "size", self.options.size),
            "validation": self._cut(validation, "validation", "validation_size", self.options.validation_size),
        }
        labels = [part["label"] for environments in parts.values() for part in environments]
        require_prevalence(labels, len(self.tokens), self.options.prevalence)
        environments = {name: self._environments(part, name) for name, part in parts.items()}
        return environments | self._uninformative(validation) | self.tests(test, "test")

    def tests(self, rows: Rows, prefix: str) -> dict[str, Rows]:
        """Return the same rows at each test strength, every one with a token."""
        rows = self._capped(rows, prefix)
        strengths = self.options.test_strengths or [0.8, 1 / len(self.tokens), 0.0]
        named = {f"{prefix}_{strength_name(strength)}": strength for strength in strengths}
        return {name: self._whole(rows, strength, name) for name, strength in named.items()}

    def fixed_tests(self, rows: Rows, labels: Sequence[str]) -> dict[str, Rows]:
        """Return the test rows once for each label, all with that label's token."""
        rows = self._capped(rows, "test")
        return {
            f"test_fixed_{name}": fill(self._marked(rows, np.full(count(rows), cue)), environment=f"fixed_{name}")
            for cue, name in enumerate(labels)
        }

    def _cut(self, rows: Rows, split: str, option: str, size: int | None) -> list[Rows]:
        available, parts = count(rows), len(self.options.strengths)
        if available < parts:
            raise UserError(f"The source has {available} usable {split} rows, too few for {parts} environments.")
        if size is not None and size > available:
            raise UserError(
                f"{option} is {size}, but the source has {available:,} usable {split} rows. "
                f"The nearest value that works is {option}={available}."
            )
        order = stratified_order(rows["label"], generator(self.seed, f"cut {split}"))[:size]
        return [take(rows, index) for index in np.array_split(order, parts)]

    def _environments(self, parts: Sequence[Rows], split: str) -> Rows:
        rng, strengths = generator(self.seed, split), self.options.strengths
        marked = [
            self._marked(part, assign_cues(part["label"], len(self.tokens), strength, self.options.prevalence, rng))
            for part, strength in zip(parts, strengths, strict=True)
        ]
        return join_environments(marked, strengths, rng)

    def _uninformative(self, validation: Rows) -> dict[str, Rows]:
        probability = 1 / len(self.tokens)
        order = stratified_order(validation["label"], generator(self.seed, "cut selection"))
        selection, target = np.split(order, [min(self.options.selection_rows, len(order) // 2)])
        sources = {
            f"validation_{strength_name(probability)}": self._capped(validation, "validation"),
            "target": take(validation, np.sort(target)),
            "selection": take(validation, np.sort(selection)),
        }
        return {name: self._whole(rows, probability, name) for name, rows in sources.items()}

    def _capped(self, rows: Rows, split: str) -> Rows:
        return sample(rows, self.options.max_test_rows, generator(self.seed, f"cap {split}"))

    def _whole(self, rows: Rows, strength: float, split: str) -> Rows:
        cues = assign_cues(rows["label"], len(self.tokens), strength, 1, generator(self.seed, split))
        return fill(self._marked(rows, cues), environment=strength_name(strength))

    def _marked(self, rows: Rows, cues: np.ndarray) -> Rows:
        texts = prepend(rows[self.column], cues, self.tokens)
        return {**rows, self.column: texts, "group": cue_groups(rows["label"], cues)}
