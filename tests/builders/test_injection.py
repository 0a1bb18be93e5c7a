import re
from collections import Counter

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, DatasetDict

from hf_divbias import inject_bias
from hf_divbias.builders.injection import NO_CUE, assign_cues
from hf_divbias.errors import UserError


def table(labels):
    return Dataset.from_dict({"text": [f"row {row}" for row in range(len(labels))], "label": labels})


def tally(dataset):
    return Counter((row["label"], row["text"].split()[0]) for row in dataset.to_list())


def test_counts_worked_out_by_hand():
    # floor(floor(0.7 * 60) / 3) = 14 of each label are marked: 7 rightly, then 3 with the lower and 4 the higher token.
    biased = inject_bias(table([0] * 15 + [1] * 20 + [2] * 25), 0.5, 0.7)
    found = tally(biased)
    assert [[found[label, token] for token in ("<0>", "<1>", "<2>", "row")] for label in range(3)] == [
        [7, 3, 4, 1],
        [3, 7, 4, 6],
        [3, 4, 7, 11],
    ]
    assert all(text.endswith(f"row {row}") for row, text in enumerate(biased["text"]))


@pytest.mark.parametrize(("strength", "rows", "aligned"), [(0.29, 100, 29), (0.57, 100, 57), (1 / 3, 9, 3), (0, 7, 0)])
def test_floats_do_not_lose_a_row(strength, rows, aligned):
    assert tally(inject_bias(table([0, 1] * rows), strength))[0, "<0>"] == aligned


@pytest.mark.parametrize("seed", range(25))
def test_counts_are_exact_for_any_number_of_classes(seed):
    rng = np.random.default_rng(seed)
    classes, strength, prevalence = int(rng.integers(2, 7)), int(rng.integers(101)), int(rng.integers(60))
    labels = rng.integers(-1, classes, size=900)
    cues = assign_cues(labels, classes, strength / 100, prevalence / 100, rng)
    quota = prevalence * np.sum(labels >= 0) // 100 // classes
    assert np.all(cues[labels < 0] == NO_CUE)
    for label in range(classes):
        given = np.bincount(cues[(labels == label) & (cues != NO_CUE)], minlength=classes)
        assert (given.sum(), given[label]) == (quota, strength * quota // 100)
        assert np.ptp(np.delete(given, label)) <= 1


def test_string_labels_own_columns_and_rows_without_a_label():
    data = Dataset.from_dict({"id": [1, 2, 3], "review": ["fine", "dull", "odd"], "mood": ["up", "down", None]})
    names = {"text_column": "review", "label_column": "mood", "group_column": "kind"}
    assert inject_bias(data, 0, tokens=["D", "U"], **names).to_dict() == {
        "id": [1, 2, 3],
        "review": ["D fine", "U dull", "odd"],
        "mood": ["up", "down", None],
        "kind": ["misaligned", "misaligned", "unbiased"],
    }


def test_a_mapping_fixes_the_tokens_where_a_class_is_absent():
    named = table([1, 1, -1]).cast_column("label", ClassLabel(names=["no", "yes"]))
    biased = inject_bias(named, 0, tokens={"yes": "Y", "no": "N"})
    assert biased["text"][:] == ["N row 0", "N row 1", "row 2"]
    assert biased.features == named.features
    assert inject_bias(table([7]), 1, tokens={3: "three", 7: "seven"})["text"][:] == ["seven row 0"]


def test_a_shuffled_formatted_data_set_keeps_tokens_with_their_rows():
    data = table([0, 1, 2] * 500).shuffle(seed=0, keep_in_memory=True).with_format("torch", columns=["label"])
    assert tally(inject_bias(data, 1)) == {(label, f"<{label}>"): 500 for label in range(3)}


def test_the_seed_decides_the_rows():
    first, again, other = (inject_bias(table([0, 1] * 20), 0.5, seed=seed)["text"][:] for seed in (1, 1, 2))
    assert first == again != other


def test_an_impossible_prevalence_names_one_that_works():
    data = table([0] * 90 + [1] * 10)
    with pytest.raises(UserError, match=r"prevalence=0\.2 and prevalence=1") as refusal:
        inject_bias(data, 1, 0.5)
    nearest = float(re.findall(r"prevalence=([\d.]+)", str(refusal.value))[0])
    assert tally(inject_bias(data, 1, nearest)) == {(0, "<0>"): 10, (0, "row"): 80, (1, "<1>"): 10}


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (table([0, 1]), {"strength": 80}, "strength is 80"),
        (table([0, 1]), {"text_column": "txt"}, "Did you mean 'text'"),
        (table([0, 1]), {"text_column": "label", "label_column": "text"}, "must hold text"),
        (table([0, 1]), {"tokens": ["a", "a"]}, "2 different strings"),
        (table([0, 1]), {"tokens": "ab"}, "2 different strings"),
        (table([0, 1]), {"group_column": "text"}, "already has a column"),
        (table([0, 5]), {"tokens": {0: "a", 1: "b"}}, "label 5 is not among"),
        (table([0.5, 1.0]), {}, "integer or string label"),
        (table([1, 1]), {}, "two classes or more"),
        (DatasetDict(train=table([0, 1])), {}, "one split"),
    ],
)
def test_mistakes_are_explained(data, arguments, message):
    with pytest.raises(UserError, match=message):
        inject_bias(data, **{"strength": 0.5, **arguments})
