from collections import Counter

import numpy as np
import pytest

from hf_divbias.builders import get_builder
from hf_divbias.builders.base import Context
from hf_divbias.builders.natural import classify
from hf_divbias.builders.score_bias import score_bias
from hf_divbias.errors import UserError
from tests.builders.nli_sources import HINTS, pairs, save, save_snli

HINTED = {f"a dog {word}": label for label, word in enumerate(HINTS)}


def by_hint(model, splits):
    """A biased model that is sure of a hint word's label, ambiguous on each tenth premise, and else undecided."""

    def score(premise, hypothesis):
        if premise.endswith("0"):
            return [0.5, 0.5, 0]
        return np.eye(3)[HINTED[hypothesis]] if hypothesis in HINTED else [1 / 3] * 3

    scores = {name: np.array(list(map(score, rows["premise"], rows["hypothesis"]))) for name, rows in splits.items()}
    if model.num_labels == 3:
        return scores
    return {name: np.stack([s[:, 1:].sum(1), s[:, 0]], 1).clip(0, 1) * 0.6 + 0.2 for name, s in scores.items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    snli = save_snli(folder, train=3000, validation=900)
    save(folder / "snli_hard", test=pairs(30, "h"))
    save(
        folder / "mnli", train=snli["train"], validation_matched=snli["validation"], validation_mismatched=snli["test"]
    )
    hans = {**pairs(4, "h"), "label": [0, 1, 1, 0], "heuristic": ["subsequence"] * 3 + ["constituent"]}
    save(folder / "hans", ["entailment", "non-entailment"], validation=hans)
    return folder


def make(root, name="hypothesis-snli", seed=0, scorer=by_hint, **options):
    builder = get_builder(name)
    return builder.build(builder.options(**options), Context(root, seed, scorer))


def test_classing_worked_out_by_hand():
    # Distances from uniform: 0.197, 0.217, 0.367, 0.367, 0.417. Margins: 0.28, 0.3, 0.55, 0.55, exactly 0.5.
    scores = np.array([[0.53, 0.25, 0.22], [0.55, 0.25, 0.2], [0.7, 0.15, 0.15], [0.15, 0.15, 0.7], [0.75, 0.25, 0]])
    groups = classify(scores, np.zeros(5), 0.205, 0.5)
    assert groups.tolist() == ["unbiased", "ambiguous", "aligned", "misaligned", "ambiguous"]


def test_the_overlap_thresholds_lie_at_61_and_70_per_cent():
    options, top = get_builder("overlap-mnli").options(), np.array([0.609, 0.611, 0.699, 0.701])
    groups = classify(np.stack([top, 1 - top], 1), np.ones(4), options.unbiased_threshold, options.margin_threshold)
    assert groups.tolist() == ["unbiased", "ambiguous", "ambiguous", "misaligned"]


@pytest.mark.parametrize("options", [{}, {"prevalence": 0.6, "size": 1000}])
def test_the_strength_holds_for_every_predicted_class(root, options):
    built = make(root, **options)
    for split in ("train", "validation"):
        rows = built.splits[split].to_list()
        assert len({row["premise"] for row in rows}) == len(rows)
        assert not any(row["premise"].endswith("0") for row in rows)
        for name, strength in {"p70": 0.7, "p90": 0.9}.items():
            own = [row for row in rows if row["environment"] == name]
            found = Counter((HINTED[r["hypothesis"]], r["label"]) for r in own if r["hypothesis"] in HINTED)
            for cue in range(3):
                assert abs(found[cue, cue] - strength * sum(found[cue, label] for label in range(3))) <= 1
            assert built.facts[split][f"p ({name})"] == sum(found[cue, cue] for cue in range(3)) / found.total()
            assert built.facts[split][f"alpha ({name})"] == found.total() / len(own)
    if options:
        assert (len(built.splits["train"]), built.facts["train"]["alpha"]) == (1000, 0.6)


def test_the_test_subsets_are_whole_and_every_row_is_accounted_for(root):
    built = make(root)
    expected = {"unbiased": [], "aligned": [], "misaligned": []}
    for premise, hypothesis, label in zip(*pairs(150, "x", 2).values(), strict=True):
        group = "unbiased" if hypothesis not in HINTED else "aligned" if HINTED[hypothesis] == label else "misaligned"
        expected[group] += [] if premise.endswith("0") else [premise]
    assert {group: built.splits[f"test_{group}"]["premise"][:] for group in expected} == expected
    assert (len(built.splits["test"]), len(built.splits["test_hard"])) == (150, 30)
    assert built.facts["validation_misaligned"] == {"p": 0, "alpha": 1}
    notes = " ".join(built.notes)
    assert "300 ambiguous" in notes and f"and {2700 - len(built.splits['train']):,} that they have no room" in notes


def test_the_seed_draws_the_environments_but_not_the_biased_model(root):
    models = []

    def spy(model, splits):
        models.append((model, {name: len(rows["label"]) for name, rows in splits.items()}))
        return by_hint(model, splits)

    first = make(root, seed=1, scorer=spy)
    other = make(root, seed=2, scorer=spy, max_test_rows=10, hard_tests=False)
    assert first.splits["train"][:] == make(root, seed=1).splits["train"][:] != other.splits["train"][:]
    assert models[0] == models[1]
    assert len(other.splits["test_aligned"]) == 10 and "test_hard" not in other.splits


def test_mnli_and_hans_both_have_entailment_as_1(root):
    built = make(root, "overlap-mnli", unbiased_threshold=0.15)
    assert built.splits["test"]["label"][:] == [int(label == 0) for label in pairs(150, "x", 2)["label"]]
    assert built.splits["test_hans_subsequence"]["label"][:] == [1, 0, 0]
    assert built.splits["test_hans_subsequence"]["group"][:] == ["aligned", "misaligned", "misaligned"]
    assert all(split.features == built.splits["train"].features for split in built.splits.values())
    assert any("without the constituent feature" in note for note in built.notes)


def test_an_impossible_size_names_one_that_works(root):
    largest = len(make(root, prevalence=0.8).splits["train"])
    with pytest.raises(UserError, match=f"work are: size={largest}"):
        make(root, prevalence=0.8, size=largest + 1)
    assert len(make(root, prevalence=0.8, size=largest).splits["train"]) == largest


@pytest.mark.parametrize(
    "options", [{"bias_folds": 1}, {"margin_threshold": 50}, {"bias_learning_rate": 0}, {"prevalence": "all"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        get_builder("overlap-mnli").options(**options)


@pytest.mark.real_data
def test_real_snli_has_a_hypothesis_bias_that_snli_hard_lacks(data_root):
    built = make(data_root, scorer=score_bias, bias_folds=2)
    assert built.facts["test"]["p"] > 0.75 and built.facts["test_hard"]["p"] < 0.5
    assert built.facts["train"]["p (p70)"] == pytest.approx(0.7, abs=1e-3)
