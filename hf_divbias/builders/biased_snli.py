"""SNLI with a token in front of each hypothesis that tends to give its label away."""

from dataclasses import dataclass

from hf_divbias.builders.base import Builder, Built, Context
from hf_divbias.builders.pairs import CPU_PRESET, LABELS, TEXTS, read_pairs
from hf_divbias.builders.rows import finish
from hf_divbias.builders.sources import SNLI, SNLI_HARD
from hf_divbias.builders.token_bias import TokenBias, TokenBiasOptions
from hf_divbias.coercion import setting

TOKENS = ("<e>", "<n>", "<c>")


@dataclass
class BiasedSnliOptions(TokenBiasOptions):
    """The options of `biased-snli`."""

    hard_tests: bool = setting(True, "Add SNLI-hard at every test strength, if the data root holds snli_hard/.")
    fixed_token_tests: bool = setting(False, "Add three test splits, each with one and the same token on every row.")


def build(options: BiasedSnliOptions, context: Context) -> Built:
    """Plant the tokens in SNLI, and in SNLI-hard where there is a copy."""
    pairs, notes = read_pairs(SNLI, context.data_root, {name: name for name in ("train", "validation", "test")})
    bias = TokenBias("hypothesis", TOKENS, options, context.seed)
    splits = bias.splits(**pairs)
    if options.hard_tests and SNLI_HARD.is_available(context.data_root):
        hard, hard_notes = read_pairs(SNLI_HARD, context.data_root, {"test": "test"})
        splits |= bias.tests(hard["test"], "test_hard")
        notes += hard_notes
    elif options.hard_tests:
        notes.append(f"There are no SNLI-hard splits, as they need {SNLI_HARD.folder}/ under the data root.")
    if options.fixed_token_tests:
        splits |= bias.fixed_tests(pairs["test"], LABELS)
    return finish(splits, TEXTS, LABELS, notes)


BUILDER = Builder(
    name="biased-snli",
    description=(
        "SNLI with a synthetic bias, after Dranker, He and Belinkov (2021). A token (`<e>`, `<n>` or `<c>`) in front "
        "of the hypothesis names a label. It is right with strength p, which differs between the training "
        "environments, and is present on a share α of their rows. The test splits hold the same pairs at several "
        "strengths, down to a token that is always wrong."
    ),
    task="text-classification",
    options=BiasedSnliOptions,
    build=build,
    sources=(SNLI, SNLI_HARD),
    preset=CPU_PRESET,
)
