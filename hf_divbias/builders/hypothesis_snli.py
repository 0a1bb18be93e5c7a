"""SNLI in environments that differ in how often the hypothesis alone gives the label away."""

from dataclasses import dataclass

from hf_divbias.builders.base import Builder, Built, Context
from hf_divbias.builders.natural import NaturalBiasOptions, natural_splits
from hf_divbias.builders.pairs import CPU_PRESET, LABELS, TEXTS, read_pairs
from hf_divbias.builders.rows import finish
from hf_divbias.builders.sources import SNLI, SNLI_HARD
from hf_divbias.coercion import setting


@dataclass
class HypothesisSnliOptions(NaturalBiasOptions):
    """The options of `hypothesis-snli`."""

    hard_tests: bool = setting(True, "Add SNLI-hard, if the data root holds snli_hard/.")


def build(options: HypothesisSnliOptions, context: Context) -> Built:
    """Score SNLI with hypothesis-only models, and draw the environments."""
    pairs, notes = read_pairs(SNLI, context.data_root, {name: name for name in ("train", "validation", "test")})
    if SNLI_HARD.is_available(context.data_root):  # Scored even when unwanted, so that the option keeps the cache.
        hard, hard_notes = read_pairs(SNLI_HARD, context.data_root, {"test_hard": "test"})
        pairs, notes = pairs | hard, notes + hard_notes
    elif options.hard_tests:
        notes.append(f"There is no SNLI-hard split, as it needs {SNLI_HARD.folder}/ under the data root.")
    splits, drawn = natural_splits("hypothesis", len(LABELS), pairs, options, context)
    if not options.hard_tests:
        splits.pop("test_hard", None)
    return finish(splits, TEXTS, LABELS, notes + drawn)


BUILDER = Builder(
    name="hypothesis-snli",
    description=(
        "SNLI regrouped by its hypothesis-only bias, after Dranker, He and Belinkov (2021). Models that see only the "
        "hypothesis label each row as unbiased, aligned (confidently right), misaligned (confidently wrong) or "
        "ambiguous. The training environments differ in strength p, the share of biased rows that are aligned. No "
        "text is changed."
    ),
    task="text-classification",
    options=HypothesisSnliOptions,
    build=build,
    sources=(SNLI, SNLI_HARD),
    preset=CPU_PRESET,
)
