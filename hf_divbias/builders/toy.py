"""The toy inference task: are two characters the same? A third character tends to give the noisy label away."""

from dataclasses import dataclass

import numpy as np

from hf_divbias.builders.base import Builder, Built, Context, Options
from hf_divbias.builders.injection import NO_CUE, assign_cues, cue_groups, require_prevalence
from hf_divbias.builders.pairs import TEXTS
from hf_divbias.builders.rows import Rows, finish, generator, join_environments, strength_name, strings
from hf_divbias.coercion import setting

LABELS = ("non-entailment", "entailment")
SIGNALS = strings(["a", "b"])
CUES = strings(["c", "d"])


@dataclass
class ToyOptions(Options):
    """The options of `toy`."""

    strengths: list[float] = setting(
        [0.8, 0.9],
        "For each training environment, the share of bias characters that match the noisy label.",
        least=0,
        most=1,
    )
    prevalence: float = setting(
        1.0, "The share of training and validation rows that get a bias character.", least=0, most=1
    )
    label_noise: float = setting(0.25, "The chance that a training or validation label is flipped.", least=0, most=1)
    size: int = setting(20_000, "Training rows over all environments.")
    validation_size: int = setting(2_000, "Validation rows over all environments.")
    test_size: int = setting(1_000, "Rows of the test split, and of the out-of-distribution validation split.", least=1)
    test_strength: float = setting(0.0, "The strength of the bias in those two splits.", least=0, most=1)


def build(options: ToyOptions, context: Context) -> Built:
    """Draw noisy environments to train and validate on, and clean rows to test on."""
    sizes = {"train": options.size, "validation": options.validation_size}
    parts = {
        name: _environments(size, options, generator(context.seed, f"draw {name}")) for name, size in sizes.items()
    }
    require_prevalence([part["label"] for name in parts for part in parts[name]], len(LABELS), options.prevalence)
    splits = {}
    for name, environments in parts.items():
        rng = generator(context.seed, name)
        pairs = zip(environments, options.strengths, strict=True)
        marked = [_mark(rows, strength, options.prevalence, rng) for rows, strength in pairs]
        splits[name] = join_environments(marked, options.strengths, rng)
    for name in (f"validation_{strength_name(options.test_strength)}", "test"):
        rng = generator(context.seed, name)
        rows = _mark(_draw(options.test_size, 0, rng), options.test_strength, 1, rng)
        splits[name] = join_environments([rows], [options.test_strength], rng)
    return finish(splits, TEXTS, LABELS)


def _environments(size: int, options: ToyOptions, rng: np.random.Generator) -> list[Rows]:
    return [_draw(len(part), options.label_noise, rng) for part in np.array_split(range(size), len(options.strengths))]


def _draw(size: int, noise: float, rng: np.random.Generator) -> Rows:
    premise, hypothesis = rng.integers(len(SIGNALS), size=(2, size))
    labels = (premise == hypothesis) ^ (rng.random(size) < noise)
    return {"premise": SIGNALS[premise], "hypothesis": SIGNALS[hypothesis], "label": labels.astype(np.int64)}


def _mark(rows: Rows, strength: float, prevalence: float, rng: np.random.Generator) -> Rows:
    cues = assign_cues(rows["label"], len(LABELS), strength, prevalence, rng)
    hypothesis = rows["hypothesis"] + np.where(cues == NO_CUE, "", CUES[cues])
    return {**rows, "hypothesis": hypothesis, "group": cue_groups(rows["label"], cues)}


BUILDER = Builder(
    name="toy",
    description=(
        "The toy inference task of Dranker, He and Belinkov (2021). The label is entailment when the premise (`a` or "
        "`b`) equals the first character of the hypothesis, and some training labels are flipped. A bias character "
        "(`c` or `d`) after the hypothesis predicts the noisy label better than that rule does, with a strength p that "
        "differs between environments. The test split has clean labels and by default a bias that is always wrong."
    ),
    task="text-classification",
    options=ToyOptions,
    build=build,
    preset={
        "model_name_or_path": "toy",
        "method": "irm",
        "sampling": "environments",
        "per_device_train_batch_size": 1000,
        "learning_rate": 5e-3,
        "lr_scheduler_type": "constant",
        "max_steps": 600,
    },
)
