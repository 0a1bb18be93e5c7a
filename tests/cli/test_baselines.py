"""The baselines, on a mark that gives the label away in 95% of the training rows."""

import numpy as np
import pytest
from datasets import Dataset, DatasetDict
from PIL import Image

from tests.tiny import results


def marked(count, strength, seed):
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    marks = np.where(rng.random(count) < strength, labels, 1 - labels)
    pixels = rng.normal(112 + 32 * labels[:, None, None], 40, (count, 4, 4)).clip(0, 255).astype(np.uint8)
    pixels[:, :2] = 255 * marks[:, None, None]
    return Dataset.from_dict({"image": list(map(Image.fromarray, pixels)), "label": labels, "mark": marks})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    DatasetDict(train=marked(1000, 0.95, 0), test=marked(600, 0.5, 1)).save_to_disk(folder)
    return {
        "dataset": folder,
        "model_name_or_path": "none",
        "head_hidden_sizes": [],
        "max_steps": 200,
        "learning_rate": 0.05,
    }


def test_each_baseline_lifts_the_worst_group(train, data):
    def worst(out, **flags):
        test = results(train(out=out, group_column="mark", **data, **flags))["splits"]["test"]
        assert list(test["groups"]) == ["0 / 0", "0 / 1", "1 / 0", "1 / 1"]
        return test["worst_group_accuracy"]

    plain = worst("erm", method="erm")
    assert worst("balanced", method="erm", sampling="groups") > plain + 0.2
    assert worst("dro", method="group_dro") > plain + 0.2
    assert worst("dfr", method="dfr") > plain + 0.2


@pytest.mark.parametrize("method", ["group_dro", "dfr"])
def test_groups_are_needed(train, data, method, capsys):
    train(status=2, method=method, **data)
    assert "group_column" in capsys.readouterr().err


def test_dfr_never_fits_on_a_test_split(train, data, capsys):
    train(status=2, method="dfr", dfr_split="test", **data)
    assert "dfr_split" in capsys.readouterr().err
