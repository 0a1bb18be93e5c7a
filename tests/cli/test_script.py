import errno
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from datasets import Dataset, load_dataset
from huggingface_hub import DatasetCard, HfApi

from hf_divbias.builders import NAMES
from hf_divbias.builders import publish as publish_dataset
from hf_divbias.builders.build import build_dataset
from hf_divbias.cli.script import main

SCRIPTS = Path(__file__).parents[2] / "dataset_scripts"
SMALL = {"size": 40, "validation_size": 12, "test_size": 8}
PUSH = ("--push_to_hub", "user/x")


@pytest.fixture(autouse=True)
def own_caches(hub, monkeypatch):
    monkeypatch.delenv("HF_DIVBIAS_DATA", raising=False)


def toy(folder, *flags):
    return main("toy", [f"--output_dir={folder}", *(f"--{name}={value}" for name, value in SMALL.items()), *flags])


def assert_same(opened, built):
    assert list(opened) == list(built.splits)
    for name, rows in built.splits.items():
        assert opened[name].features == rows.features
        assert opened[name].to_dict() == rows.to_dict()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def hub_card(hub):
    return hub.files("user/x", repo_type="dataset")["README.md"].decode()


@pytest.fixture
def data_root(tmp_path):
    rows = {"premise": [f"p {n}" for n in range(61)], "hypothesis": ["h"] * 61, "label": [0, 1, 2] * 20 + [-1]}
    for split in ("train", "validation", "test"):
        Dataset.from_dict(rows).to_parquet(tmp_path / "sources" / "snli" / f"{split}.parquet")
    return tmp_path / "sources"


def test_the_real_script_publishes_biased_snli(hub, tmp_path, data_root):
    flags = ["--output_dir", tmp_path / "out", "--data_root", data_root, "--strengths", "0.6", "0.8", "--seed", "3"]
    subprocess.run([sys.executable, SCRIPTS / "biased_snli.py", *flags, *PUSH, "--private"], check=True)

    built = build_dataset("biased-snli", {"strengths": [0.6, 0.8]}, data_root, 3)
    assert {"test_p80", "test_p00"} <= set(built.splits)
    assert_same(load_dataset("user/x"), built)
    assert_same(load_dataset(str(tmp_path / "out")), built)
    assert hub.repo("user/x", "dataset").private
    card = DatasetCard(hub_card(hub))
    assert card.data.license == ["cc-by-sa-4.0"]
    assert card.data.source_datasets == ["stanfordnlp/snli"]
    for text in ("Bowman et al.", "| `train` | 60 | 0.700 | 1.000 |", "1 without a label", 'load_dataset("user/x"'):
        assert text in card.text
    assert str(tmp_path) not in card.content + (tmp_path / "out" / "README.md").read_text()

    command = next(line for line in card.text.splitlines() if line.startswith("python "))
    command = command.replace("OUTPUT_DIR", str(tmp_path / "again")).replace("DATA_ROOT", str(data_root))
    assert main("biased-snli", shlex.split(command)[2:]) == 0
    assert_same(load_dataset(str(tmp_path / "again")), built)


@pytest.mark.parametrize("name", NAMES)
def test_every_data_set_has_a_script_with_help(name, capsys):
    assert f'main("{name}")' in (SCRIPTS / f"{name.replace('-', '_')}.py").read_text()
    with pytest.raises(SystemExit, match="0"):
        main(name, ["--help"])
    assert "--push_to_hub" in capsys.readouterr().out


def test_variants_join_one_folder(tmp_path):
    assert toy(tmp_path, "--config_name", "first") == 0
    assert toy(tmp_path, "--config_name", "a-weak-one", "--strengths", "0.5", "0.6") == 0

    assert_same(load_dataset(str(tmp_path)), build_dataset("toy", SMALL, None, 42))
    weak = build_dataset("toy", {**SMALL, "strengths": [0.5, 0.6]}, None, 42)
    assert_same(load_dataset(str(tmp_path), "a-weak-one"), weak)

    assert toy(tmp_path, "--seed", "1") == 0
    assert_same(load_dataset(str(tmp_path)), build_dataset("toy", SMALL, None, 1))


def test_a_variant_joins_configs_and_edits_that_only_the_hub_has(hub, tmp_path):
    assert toy(tmp_path / "a", *PUSH) == 0
    edited = (hub_card(hub) + "\nA remark.\n").encode()
    HfApi().upload_file(path_or_fileobj=edited, path_in_repo="README.md", repo_id="user/x", repo_type="dataset")

    assert toy(tmp_path / "b", *PUSH, "--config_name", "one", "--seed", "1") == 0

    assert_same(load_dataset("user/x"), build_dataset("toy", SMALL, None, 42))
    assert_same(load_dataset("user/x", "one"), build_dataset("toy", SMALL, None, 1))
    assert all(text in hub_card(hub) for text in ("A remark.", "Config `default`", "Config `one`"))


def test_a_config_is_replaced_only_on_request(hub, tmp_path, capsys):
    out = tmp_path / "out"
    assert toy(out, *PUSH) == 0
    load_dataset(str(out))
    local, remote = contents(out), hub.files("user/x", repo_type="dataset")

    assert toy(out, "--seed", "1") == 2
    assert toy(tmp_path / "other", *PUSH, "--seed", "1") == 2
    assert capsys.readouterr().err.count("already has a config 'default'") == 2
    assert (contents(out), hub.files("user/x", repo_type="dataset")) == (local, remote)

    assert toy(out, *PUSH, "--seed", "1", "--overwrite") == 0
    for place in (str(out), "user/x"):
        assert_same(load_dataset(place), build_dataset("toy", SMALL, None, 1))
    assert len(hub.files("user/x", repo_type="dataset")) == len(remote)
    assert hub_card(hub).count("Config `default`") == 1


def test_a_failed_upload_names_a_command_that_finishes_it(hub, tmp_path, capsys, monkeypatch):
    hub.fail_halfway = True
    assert toy(tmp_path / "my data", *PUSH, "--revision", "draft") == 2
    built = build_dataset("toy", SMALL, None, 42)
    assert_same(load_dataset(str(tmp_path / "my data")), built)

    hub.fail_halfway = False
    monkeypatch.setattr(publish_dataset, "build_dataset", lambda *_: pytest.fail("Built again."))
    assert main("toy", shlex.split(capsys.readouterr().err.split("To try again: ")[1].splitlines()[0])[2:]) == 0
    assert_same(load_dataset("user/x", revision="draft"), built)


def test_access_is_checked_before_building(hub, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", hub.read_token)
    assert toy(tmp_path / "out", *PUSH) == 2
    assert "no right to write" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_other_peoples_files_are_left_alone(hub, tmp_path, capsys):
    (tmp_path / "README.md").write_text("Mine.")
    assert toy(tmp_path, "--overwrite") == 2
    assert contents(tmp_path) == {tmp_path / "README.md": b"Mine."}

    HfApi().create_repo("user/x", repo_type="dataset")
    HfApi().upload_file(path_or_fileobj=b"a\n1", path_in_repo="train.csv", repo_id="user/x", repo_type="dataset")
    assert toy(tmp_path / "out", *PUSH) == 2
    assert "would hide them" in capsys.readouterr().err


def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    assert toy(tmp_path) == 0
    before = contents(tmp_path)

    def fill_up(rows, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Dataset, "to_parquet", fill_up)
    assert toy(tmp_path, "--seed", "1", "--overwrite") == 2
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config_name", "../up"], "config_name is"),
        (["--private"], "need --push_to_hub"),
        (["--strengths", "high"], "must be a list"),
        (["--seed", "-1"], "The seed is -1"),
    ],
)
def test_bad_flags(tmp_path, capsys, flags, message):
    assert toy(tmp_path / "out", *flags) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
