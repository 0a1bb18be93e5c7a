"""The demo, from the checkout and from installed copies. None of it may need the network."""

import shutil
import sys
import zipfile

import pytest

from tests.children import commit_all, program
from tests.tiny import ROOT, results

PIP = [sys.executable, "-m", "pip", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def assert_the_demo_worked(run):
    test = results(run)["splits"]["test"]
    assert test["heads"]["selected_on"] == "selection"
    assert test["accuracy"] >= test["heads"]["control"] + 0.15


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for name in ("hf_divbias", "trainers"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_the_demo_under_accelerate_needs_no_hub(tmp_path, hub):
    hub.down = True
    words = ["accelerate", "launch", ROOT / "trainers/run.py", "--dataset", "digits", "--output_dir", "run"]
    output = program(*words, "--max_steps=100", "--num_threads=1", cwd=tmp_path)  # Other tests use the other cores.
    assert_the_demo_worked(tmp_path / "run")
    assert all(title in output for title in ("Control", "Model"))


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(source, tmp_path, way):
    if way == "wheel":
        program(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
        tops = {name.partition("/")[0] for name in zipfile.ZipFile(requirement).namelist()}
        assert {top for top in tops if not top.endswith(".dist-info")} == {"hf_divbias"}
        static = {file.relative_to(ROOT).as_posix() for file in ROOT.glob("hf_divbias/labelling/static/*")}
        assert static and static <= {*zipfile.ZipFile(requirement).namelist()}
    else:
        commit_all(source)
        requirement = f"git+{source.as_uri()}"
    site = tmp_path / "site"
    program(*PIP, "install", *OFFLINE, "--target", site, requirement, cwd=tmp_path)
    shutil.rmtree(source)
    place = {"cwd": tmp_path, "PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    assert str(site) in program(sys.executable, "-c", "import hf_divbias; print(hf_divbias.__file__)", **place)
    words = ["train", "--dataset", "digits", "--output_dir", "run", "--max_steps", 100]
    program(site / "bin/hf-divbias", *words, **place)
    assert_the_demo_worked(tmp_path / "run")


def test_the_command_leaves_the_garbage_collector_running(tmp_path):
    code = "import atexit, gc, hf_divbias.cli as c; atexit.register(lambda: print(gc.isenabled())); c.main()"
    assert program(sys.executable, "-c", code, "push", "--help", cwd=tmp_path).endswith("True\n")


def test_importing_and_the_top_help_need_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from hf_divbias.cli import main; main(['--help'])"
    assert "sweep" in program(sys.executable, "-c", code, cwd=tmp_path)
