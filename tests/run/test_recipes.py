"""The shipped recipes and sweeps."""

import pytest

from hf_divbias.builders import get_builder
from hf_divbias.settings.resolve import read_recipe, resolve
from hf_divbias.sweeps.plan import read_plan
from tests.tiny import ROOT, results

RECIPES, SWEEPS = ROOT / "trainers/recipes", ROOT / "trainers/sweeps"


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_setting_of_a_recipe_takes_effect(path, tmp_path):
    recipe = read_recipe(path)
    values = resolve({**recipe, "output_dir": str(tmp_path)}).values
    assert {name: values[name] for name in recipe} == recipe


@pytest.mark.parametrize(
    "name", ["biased-snli", "biased-snli-ref1", "biased-snli-ref2", "hypothesis-snli", "overlap-mnli"]
)
def test_the_studys_recipes_cut_pairs_only_at_berts_limit(name, tmp_path):
    assert resolve({**read_recipe(RECIPES / f"{name}.yaml"), "output_dir": str(tmp_path)}).run.max_length == 512


@pytest.mark.parametrize("name", ["collages", "bar", "digits"])
def test_the_papers_recipes_add_no_part_and_presets_no_setting_of_a_method(name, tmp_path):
    args = resolve({**read_recipe(RECIPES / f"{name}.yaml"), "output_dir": str(tmp_path)}).args
    assert not (args.refit or args.target_heads or args.word_head)
    assert list(get_builder(name).preset) == ["model_name_or_path"]


@pytest.mark.parametrize("path", sorted(SWEEPS.rglob("*.yaml")), ids=lambda path: path.stem)
def test_every_cell_of_a_sweep_is_valid_and_its_own(path):
    keys = [cell.key for _, cells in read_plan(path, {}).points for cell in cells]
    assert len(set(keys)) == len(keys) > 1


@pytest.mark.parametrize(("method", "steps", "on_train", "on_test"), [("erm", 100, 0.85, 0), ("irm", 600, 0.75, 1)])
def test_the_toy_experiment_comes_out_as_published(train, method, steps, on_train, on_test):
    splits = results(train(RECIPES / "toy.yaml", method=method, max_steps=steps, seed=11, control=False))["splits"]
    assert splits["train"]["accuracy"] == pytest.approx(on_train, abs=0.015)
    assert splits["test"]["accuracy"] == pytest.approx(on_test, abs=0.02)
