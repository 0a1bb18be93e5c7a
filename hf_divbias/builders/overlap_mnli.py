"""MultiNLI in environments that differ in how often word overlap gives the label away."""

from dataclasses import dataclass

import numpy as np

from hf_divbias.builders.base import Builder, Built, Context
from hf_divbias.builders.injection import cue_groups
from hf_divbias.builders.natural import NaturalBiasOptions, held_out, natural_splits
from hf_divbias.builders.pairs import CPU_MODEL, CPU_PRESET, PARSE, TEXTS, read_pairs
from hf_divbias.builders.rows import Rows, finish, take
from hf_divbias.builders.sources import HANS, MNLI
from hf_divbias.coercion import setting
from hf_divbias.errors import UserError

LABELS = ("non-entailment", "entailment")
SPLITS = {"train": "train", "validation": "validation_matched", "test": "validation_mismatched"}


@dataclass
class OverlapMnliOptions(NaturalBiasOptions):
    """The options of `overlap-mnli`."""

    unbiased_threshold: float = setting(
        0.11, "A row is unbiased if its scores are this near to uniform.", least=0, most=1
    )
    margin_threshold: float = setting(
        0.4, "Any other row is biased if its two highest scores differ by more.", least=0, most=1
    )
    bias_model: str = setting(CPU_MODEL, "The frozen encoder whose vectors give the similarity features.")
    hans_tests: bool = setting(True, "Add a test split for each heuristic of HANS.")


def build(options: OverlapMnliOptions, context: Context) -> Built:
    """Score MultiNLI with models of overlap features, draw the environments, and add HANS."""
    pairs, notes = read_pairs(MNLI, context.data_root, SPLITS, extra=[PARSE])
    if not all(PARSE in rows for rows in pairs.values()):
        notes.append(f"The source has no column {PARSE}, so the biased model goes without the constituent feature.")
    hans: dict[str, Rows] = {}
    if options.hans_tests and HANS.is_available(context.data_root):
        read, hans_notes = read_pairs(HANS, context.data_root, {"test": "validation"}, extra=["heuristic"])
        hans = held_out(_by_heuristic(_two_classes(read["test"])), options, context)
        notes += hans_notes
    elif options.hans_tests:
        notes.append(f"There are no HANS splits, as they need {HANS.folder}/ under the data root.")
    merged = {name: _two_classes(rows) for name, rows in pairs.items()}
    splits, drawn = natural_splits("overlap", len(LABELS), merged, options, context)
    return finish(splits | hans, TEXTS, LABELS, notes + drawn)


def _two_classes(rows: Rows) -> Rows:
    """Entailment is 0 in both sources, and 1 here."""
    return {**rows, "label": (rows["label"] == 0).astype(np.int64)}


def _by_heuristic(rows: Rows) -> dict[str, Rows]:
    """Split HANS by heuristic. Its rows are all written so that their heuristic points to entailment."""
    if "heuristic" not in rows:
        raise UserError("HANS has no column 'heuristic'. Use a whole copy, or set the option hans_tests to false.")
    rows = {**rows, "group": cue_groups(rows["label"], np.ones_like(rows["label"]))}
    return {f"test_hans_{name}": take(rows, rows["heuristic"] == name) for name in dict.fromkeys(rows["heuristic"])}


BUILDER = Builder(
    name="overlap-mnli",
    description=(
        "MultiNLI as entailment or not, regrouped by its word-overlap bias, after Dranker, He and Belinkov (2021). "
        "Models that see only how much the two sentences overlap label each row as unbiased, aligned (confidently "
        "right), misaligned (confidently wrong) or ambiguous. The training environments differ in strength p, the "
        "share of biased rows that are aligned. The matched development set validates, and the mismatched one and "
        "HANS test. No text is changed."
    ),
    task="text-classification",
    options=OverlapMnliOptions,
    build=build,
    sources=(MNLI, HANS),
    preset=CPU_PRESET,
)
