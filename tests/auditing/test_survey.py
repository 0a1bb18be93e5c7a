import numpy as np
import pytest
from datasets import Dataset

from hf_divbias.auditing.survey import survey
from hf_divbias.data.rows import row_keys
from hf_divbias.data.task import prepare_task


def look(**splits):
    task = prepare_task({name: Dataset.from_dict(rows) for name, rows in splits.items()}, {})
    return survey(task, {name: row_keys(rows, task.inputs) for name, rows in task.splits.items()}).stored()


def test_counts_and_rows_that_stand_in_two_splits():
    train = {"text": [*"abcde"], "label": [*"xxxyy"], "env": [*"nnsss"]}
    found = look(train=train, test={"text": [*"aqb"], "label": [*"xyy"]})
    assert found["class_counts"] == {"train": [3, 2], "test": [1, 2]}
    assert found["environment_counts"] == {"n": [2, 0], "s": [1, 2]}
    assert found["findings"][0].startswith("2 of the 3 rows of test also stand in train")


def test_the_same_input_under_two_labels_is_noted():
    rows = {"text": [*"aabbbcc"], "label": [*"xyxyyxx"]}
    assert look(train=rows)["findings"][0].startswith("2 texts of train stand under both 'x' and 'y', such as ")
    assert not look(train=rows | {"text_pair": [*"pqpqqrr"]})["findings"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("strengths", "rows", "words"),
    [
        ((0.7, 0.9), 1500, "IRM can use: the word 'cue'"),
        ((0.8, 0.97), 500, "IRM can use: the word 'cue'"),
        ((0.8, 0.8), 1500, "IRM has little to work with"),
    ],
)
def test_whether_the_environments_differ(strengths, rows, words, seed):
    rng = np.random.default_rng(seed)
    labels, sites = rng.integers(2, size=(2, rows))
    cues = np.where(rng.random(rows) < np.array(strengths)[sites], labels, 1 - labels)
    texts = [f"{'cue ' * cue}word{rng.integers(20)} local{site}" for cue, site in zip(cues, sites, strict=True)]
    assert words in look(train={"text": texts, "label": labels, "env": sites})["findings"][-1]
