"""The settings of a run: defaults, under a data set's preset, under a recipe, under flags."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, dataclass, fields
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, get_args

import yaml

from hf_divbias import builders
from hf_divbias.auditing.definitions import read_findings
from hf_divbias.builders.build import parse_options
from hf_divbias.coercion import coerce
from hf_divbias.data.columns import asks_to_infer
from hf_divbias.data.files import Data
from hf_divbias.data.paths import existing_path
from hf_divbias.errors import UserError, first_line, require_choice, suggestion
from hf_divbias.models.backbones import POOLINGS
from hf_divbias.settings.classes import typed_class_names
from hf_divbias.settings.declarations import RunSettings
from hf_divbias.training.config import HEAD_DEFAULTS, BaseConfig
from hf_divbias.training.methods import METHODS, Method, get_method

logger = logging.getLogger(__name__)

FILE_SPLITS = ("train", "validation", "target", "selection", "test")
IGNORING = ("ignore_words", "ignore_column", "ignore_cues")  # The settings that hold a cue to ignore.

Values = dict[str, Any]
"""Settings by name, as plain YAML values."""

_CURVE_POINTS = 25
# Beside those that only `DiversityConfig` has, the settings that ask for heads trained by gradient steps.
_OF_TRAINED_HEADS = ("num_heads", "head_hidden_sizes", "head_figures", "learning_rate", "max_steps", "num_train_epochs")


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run.

    Attributes:
        data: The rows of each split, unless `run.dataset` brings them.
        values: Every setting by name, as plain YAML values. Resolving them again gives the same run.
        chosen: Those that neither a default nor the data set's preset would give.
    """

    run: RunSettings
    method: Method
    args: BaseConfig
    data: dict[str, Data]
    values: Values
    chosen: Values

    @property
    def has_training_rows(self) -> bool:
        """False if the run starts from a classifier, or from the names of the classes."""
        return bool(self.run.dataset) or "train" in self.data


@cache
def all_fields() -> dict[str, Field]:
    """Return the settings of every method by name."""
    owners = [RunSettings, BaseConfig, *(get_method(name).trainer.config_class for name in METHODS)]
    return {name: found for owner in owners for name, found in _fields(owner).items()}


def read_recipe(path: str | Path) -> Values:
    """Read a YAML file whose keys are the flags' names."""
    try:
        recipe = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"The recipe {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(recipe, dict | None):
        raise UserError(f"The recipe {path} must hold lines such as 'dataset: digits', with a space after the colon.")
    return {str(key).lstrip("-").replace("-", "_"): value for key, value in (recipe or {}).items()}


def merge(*layers: Mapping) -> Values:
    """Lay settings over one another. Mappings, such as `dataset_options`, are merged key by key.

    Classes are not: later ones replace the earlier.
    """
    merged: Values = {}
    for key, value in (item for layer in layers for item in layer.items()):
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping) and key != "class_names"
        merged[key] = merge(merged[key], value) if both else value
    return merged


def resolve(values: Values, in_memory: Mapping[str, Data] | None = None) -> Settings:
    """Check the user's settings, and fill in the rest. `in_memory` has the splits that are frames or `Dataset`s."""
    given = {name: _typed(name, value) for name, value in values.items()}
    data = {split: given[f"{split}_file"] for split in FILE_SPLITS if given.get(f"{split}_file")} | dict(
        in_memory or {}
    )
    data = dict(sorted(data.items(), key=lambda item: (*FILE_SPLITS, item[0]).index(item[0])))
    given = _with_ignored(given)
    _check_source(given, data)
    preset = _preset(given)
    method_name = given.get("method") or preset.get("method") or _implied_method(given)
    require_choice("method", method_name, METHODS)
    if not given.get("dataset") and "train" not in data:
        _check_without_training_rows(given, method_name)
    method = get_method(method_name)
    config_class = method.trainer.config_class
    known = _fields(RunSettings) | _fields(config_class)
    _warn_of_idle(given, known, method_name)
    given["method"] = method_name
    defaults = {name: _default(found) for name, found in known.items()}
    if merge(defaults, given)["backbone_training"] == "joint":
        preset = merge(preset, preset.get("joint", {}))
    layered = merge(defaults, preset, given)
    pixels = layered["model_name_or_path"] == "none"
    defaults |= config_class.open_defaults(pixels or layered["backbone_training"] != "joint")
    with_hidden = pixels and layered.get("diversity_space") != "tokens"
    defaults |= {"logging_steps": 1 / _CURVE_POINTS, "head_hidden_sizes": [16, 16] * with_hidden}
    defaults = merge(defaults, _giving_way(preset, given), method.fixed)
    resolved = {name: value for name, value in merge(defaults, given, method.fixed).items() if name in known}
    resolved["data_root"] = resolved["data_root"] or os.environ.get("HF_DIVBIAS_DATA") or None
    run = RunSettings(**{name: resolved[name] for name in _fields(RunSettings)})
    require_choice("pooling", run.pooling, POOLINGS)
    try:
        args = config_class(**{name: resolved[name] for name in _fields(config_class)})
    except UserError:
        raise
    except (ValueError, ImportError) as error:
        raise UserError(f"The settings cannot be used: {first_line(error)}") from error
    if asks_to_infer(args.environment_column) and args.sampling == "shuffled" and not method.with_environments:
        raise UserError(
            f"The method {method_name} needs no environments. environment_column auto is for irm, vrex and group_dro."
        )
    chosen = {name: value for name, value in resolved.items() if value != defaults[name]}
    return Settings(run, method, args, data, resolved, chosen)


def _implied_method(given: Values) -> str:
    """Diverse heads add nothing on a backbone's fixed features, so they are trained there only if asked for."""
    diverse, adapt = (_fields(get_method(name).trainer.config_class) for name in ("diverse", "adapt"))
    asked = any(name in given for name in (*_OF_TRAINED_HEADS, *(diverse.keys() - adapt.keys())))
    unsuited = given.get("model_name_or_path") == "none" or given.get("backbone_training") == "joint"
    return "diverse" if asked or unsuited else "adapt"


def _fields(owner: type) -> dict[str, Field]:
    return {found.name: found for found in fields(owner) if found.init}


def _default(found: Field) -> object:
    value = found.default if found.default_factory is MISSING else found.default_factory()
    return value.value if isinstance(value, Enum) else value


def _typed(name: str, value: object) -> Any:
    if name not in all_fields():
        raise UserError(f"There is no setting {name!r}.{suggestion(name, all_fields())}")
    if name == "class_names":
        return typed_class_names(value)
    kind = all_fields()[name].type
    if name == "resume_from_checkpoint":
        kind = bool | str | None
    elif value is False and bool not in (kind, *get_args(kind)):
        value = "no"  # YAML reads the `no` of `save_strategy: no` as false.
    elif value is None and name in ("dataset_options", "head_hidden_sizes"):
        value = _default(all_fields()[name])
    elif name == "selection_file" and isinstance(value, list | tuple) and len(value) < 2:
        value = next(iter(value), None)  # One file is stored as a path, however it was given.
    if name == "hub_token":  # Never quoted in a message.
        return value and str(value)
    return coerce(f"The setting {name}", value, kind)


def _warn_of_idle(given: Values, known: Collection[str], method: str) -> None:
    if any(given.get(name) and name not in known for name in IGNORING):
        raise UserError(f"The method {method} cannot ignore a cue. Leave out --method, or the flag that names the cue.")
    if unused := [name for name in given if name not in known]:
        logger.warning(f"The method {method} does not use: {', '.join(unused)}.")
    # A run.yaml lists every setting, so only another value than the default is a sign of a slip.
    changed = {
        name for name, value in given.items() if value not in (_default(all_fields()[name]), HEAD_DEFAULTS.get(name))
    }
    if method == "adapt" and (idle := [name for name in _OF_TRAINED_HEADS if name in changed]):
        logger.warning(f"The method adapt trains no heads, and so does not use: {', '.join(idle)}.")
    elif "num_heads" in changed and not get_method(method).pooled:
        logger.warning(f"The method {method} trains one head, whatever num_heads is.")
    if "regulariser_weight" in changed and "regulariser" not in changed and "regulariser" in known:
        logger.warning("regulariser_weight has no effect, since no regulariser is named.")


def _with_ignored(given: Values) -> Values:
    """Read the files of words and findings in, so that the settings hold them. A marking column gives the groups."""
    given = _with_findings(dict(given))
    if name := given.pop("ignore_words_file", None):
        try:
            text = existing_path(name)[0].read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read {name} as UTF-8 text: {first_line(error)}") from error
        if not (words := [word.strip(' "') for word in re.split(r"[\n,;\t]", text) if word.strip(' "')]):
            raise UserError(f"{name} holds no word to ignore.")
        given["ignore_words"] = list(dict.fromkeys([*given.get("ignore_words", []), *words]))
    if any(given.get(name) for name in IGNORING):
        given |= _with_earlier_cue(given)
    if given.get("ignore_column") and not given.get("group_column"):
        given["group_column"] = given["ignore_column"]
    return given


def _with_findings(given: Values) -> Values:
    """Turn findings into words and cues. A later audit may give their numbers to others."""
    numbers, path = given.pop("ignore_findings", None), given.pop("audit_file", None)
    if numbers and not path:
        raise UserError("ignore_findings needs the audit that numbered them. Give its audit.json as --audit_file.")
    if path and not numbers:
        raise UserError("audit_file is given, but no finding of it. Name their numbers, as in --ignore_findings 1 3.")
    for found in read_findings(existing_path(path)[0], numbers) if numbers else ():
        name, new = ("ignore_words", found.words) if found.words else ("ignore_cues", [found.definition])
        given[name] = _union(given.get(name), new)
    return given


def _union(first: list | None, second: list | None) -> list:
    both = [*(first or []), *(second or [])]
    return [one for index, one in enumerate(both) if one not in both[:index]]


def _with_earlier_cue(given: Values) -> Values:
    """The blind head is fitted afresh. So if the model lies in a run that ignored a cue, ignore that one again."""
    model = Path(given.get("model_name_or_path") or "").expanduser().resolve()
    if model.name != "model" or not (recipe := model.with_name("run.yaml")).is_file():
        return {}
    earlier = read_recipe(recipe)
    lists = {name: _union(earlier.get(name), given.get(name)) for name in ("ignore_words", "ignore_cues")}
    return lists | {"ignore_column": given.get("ignore_column") or earlier.get("ignore_column")}


def _check_source(given: Values, splits: Collection[str]) -> None:
    if (dataset := given.get("dataset")) and splits:
        raise UserError(
            f"--dataset brings its own splits, so --{min(splits)}_file cannot be given with it. Use one or the other."
        )
    if dataset or "train" in splits:
        return
    model = given.get("model_name_or_path")
    if model in ("none", "toy") or not (given.get("class_names") or (model and "target" in splits)):
        raise UserError(
            "Name the data: your own with --train_file, or with --dataset a Hub id, a folder, or one of "
            f"{', '.join(builders.NAMES)}. With no labelled rows, give --target_file, and either --class_names or a "
            "trained classifier as --model_name_or_path."
        )
    if "target" not in splits:
        raise UserError("With no --train_file, give rows from where the model will be used as --target_file.")


def _check_without_training_rows(given: Values, method: str) -> None:
    """Refuse what only training rows make possible."""
    wanted = {
        f"The method {method}": method != "adapt",
        f"--backbone_training {given.get('backbone_training')}": given.get("backbone_training", "frozen") != "frozen",
        "Ignoring a cue": any(given.get(name) for name in IGNORING),
        "--environment_column auto": asks_to_infer(given.get("environment_column")),
    }
    for what in (what for what, holds in wanted.items() if holds):
        raise UserError(f"{what} needs labelled training rows. Give --train_file, or leave that setting out.")


def _preset(given: Values) -> Values:
    name = given.get("dataset") or "your own rows"
    if name not in builders.NAMES:
        if given.get("dataset_options"):
            raise UserError(f"dataset_options are for built-in data sets. For {name}, give dataset_config_name.")
        return {}
    if given.get("dataset_config_name"):
        raise UserError(f"The built-in data set {name} has no configs. Give dataset_options.")
    parse_options(builders.get_builder(name), given.get("dataset_options", {}), seed=0)
    return {"method": "diverse", **builders.get_builder(name).preset}


def _giving_way(preset: Values, given: Values) -> Values:
    """Drop a preset's `max_steps` where the user counts in epochs, as it would override them."""
    return {name: value for name, value in preset.items() if name != "max_steps" or not given.get("num_train_epochs")}
