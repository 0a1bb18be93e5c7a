"""The digits, collages and BAR builders, on sources made here."""

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from PIL import Image

from hf_divbias.builders.bar import ACTIONS
from hf_divbias.builders.build import build_dataset
from hf_divbias.errors import UserError
from tests.children import commit_all

# For each block: its folder, image column, side, the source's labels for 0 and 1, and its corner in a collage.
BLOCKS = {
    "mnist": ("mnist", "image", 28, (0, 1), (0, 0)),
    "cifar": ("cifar10", "img", 32, (1, 9), (32, 0)),
    "fashion": ("fashion_mnist", "image", 28, (2, 4), (0, 32)),
    "svhn": ("svhn", "image", 32, (0, 1), (32, 32)),
}
SMALL = {"train_size": 200, "test_size": 40, "selection_size": 20, "target_size": 20, "stride": 1}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A picture's one grey is 60 × its block + 30 × its label + its number. Numbers from 21 are test pictures."""
    root = tmp_path_factory.mktemp("sources")
    for place, (folder, column, side, ids, _) in enumerate(BLOCKS.values()):
        splits = {}
        for split, numbers in (("train", range(1, 21)), ("test", range(21, 26))):
            greys = [60 * place + 30 * label + number for label in (0, 1) for number in numbers]
            colours = [grey if side == 28 else (grey + 2, grey - 1, grey - 1) for grey in greys]
            pictures = [Image.new("L" if side == 28 else "RGB", (side, side), colour) for colour in [*colours, 0]]
            rows = Dataset.from_dict({column: pictures, "label": [*np.repeat(ids, len(numbers)), 7]})
            splits[split] = rows.cast_column("label", ClassLabel(num_classes=10))
        DatasetDict(splits).save_to_disk(root / folder)
    return root


def collages(sources, seed=0, **options):
    return build_dataset("collages", SMALL | options, sources, seed).splits


def greys(rows, block):
    top, left = BLOCKS[block][4]
    return np.array([np.asarray(image)[top + 16, left + 16] for image in rows["image"]])


def test_each_block_lies_in_its_corner_and_tells_the_label_only_where_it_should(sources):
    for name, rows in collages(sources).items():
        labels = np.array(rows["label"][:])
        assert set(labels) == {-1} if name == "target" else labels.mean() == 0.5
        for place, block in enumerate(BLOCKS):
            shown = greys(rows, block)
            assert set(shown // 60) == {place}
            assert list(shown % 60 // 30) == rows[block][:]
            if name != "target":
                telling = name in ("train", "validation") or name.endswith(block)
                assert (shown % 60 // 30 == labels).mean() == (1 if telling else 0.5)


def test_training_selection_and_test_share_no_source_picture(sources):
    splits = collages(sources)
    for block in BLOCKS:
        train, held, test = (set(greys(splits[name], block)) for name in ("train", "selection_svhn", "test_svhn"))
        assert not train & (held | set(greys(splits["target"], block)))
        assert max(grey % 30 for grey in train | held) <= 20 < min(grey % 30 for grey in test)


def test_small_pictures_are_padded_and_a_stride_keeps_every_nth_pixel(sources):
    whole, strided = (np.asarray(collages(sources, stride=n)["train"][0]["image"]) for n in (1, 4))
    assert (whole[:32, :32] > 0).sum() == (whole[2:30, 2:30] > 0).sum() == 28 * 28
    assert np.array_equal(strided, whole[::4, ::4])


def test_two_blocks_shuffled_blocks_and_upper_bounds(sources):
    two = collages(sources, blocks=2)
    assert two["train"][0]["image"].size == (32, 64)
    assert [name for name in two if name.startswith("test")] == ["test_mnist", "test_cifar"]
    assert set(greys(collages(sources, shuffle_blocks=True)["train"], "mnist") // 60) == {0, 1, 2, 3}
    bound = collages(sources, train_block="svhn")["train"]
    assert [np.equal(bound[block][:], bound["label"][:]).mean() for block in BLOCKS] == [0.5, 0.5, 0.5, 1]


def test_the_seed_decides_the_collages(sources, cache):
    first, other = (greys(collages(sources, seed)["train"], "svhn") for seed in (0, 1))
    assert list(first) == list(greys(collages(sources, 0, test_size=20)["train"], "svhn")) != list(other)


def test_the_mark_beside_a_digit_tells_the_label_only_in_training():
    splits = build_dataset("digits", {}, None, 0).splits
    assert splits["train"]["group"][:] == splits["train"]["label"][:]
    assert np.equal(splits["test"]["group"][:], splits["test"]["label"][:]).mean() == 0.5
    digits = [{np.asarray(image)[:, :8].tobytes() for image in rows["image"]} for rows in splits.values()]
    assert len(set().union(*digits)) == sum(map(len, digits))


def test_bar_is_cloned_and_read_as_its_authors_lay_it_out(tmp_path, cache):
    official = tmp_path / "BAR"
    for split in ("train", "test"):
        (official / split).mkdir(parents=True)
        for number, action in enumerate(ACTIONS * 3):
            Image.new("RGB", (8, 8), number).save(official / split / f"{action}_{number}.jpg", "PNG")
    commit_all(official)
    for options, root in (({"repository": official.as_uri()}, None), ({}, tmp_path)):
        splits = build_dataset("bar", options | {"selection_per_class": 1}, root, 0).splits
        assert sorted(splits["selection_shifted"]["label"]) == list(range(6))
        numbers = {name: [row["image"].getpixel((0, 0))[0] for row in rows] for name, rows in splits.items()}
        assert sorted(numbers["selection_shifted"] + numbers["test_shifted"]) == sorted(numbers["test"])
        assert [number % 6 for number in numbers["train"]] == splits["train"]["label"][:]
    with pytest.raises(UserError, match="could not clone"):
        build_dataset("bar", {"repository": (tmp_path / "nothing").as_uri()}, None, 0)


@pytest.mark.parametrize("options", [{"stride": 17}, {"blocks": 3}, {"train_size": 7}, {"train_block": "emnist"}])
def test_impossible_collages_are_refused(sources, options):
    with pytest.raises(UserError, match=next(iter(options))):
        collages(sources, **options)
