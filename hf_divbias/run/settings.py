"""The settings of a run: defaults, under a data set's preset, under a recipe, under flags."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, get_args

import yaml

from hf_divbias import builders
from hf_divbias.builders.build import parse_options
from hf_divbias.coercion import coerce
from hf_divbias.errors import UserError, first_line, require_choice, suggestion
from hf_divbias.models.backbones import POOLINGS
from hf_divbias.models.multi_head import NUM_HEADS
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.config import HEAD_DEFAULTS, BaseConfig, setting
from hf_divbias.training.dfr import DFRTrainer
from hf_divbias.training.diversity import DiversityTrainer
from hf_divbias.training.group_dro import GroupDROTrainer
from hf_divbias.training.irm import IRMTrainer

logger = logging.getLogger(__name__)

FILE_SPLITS = ("train", "validation", "target", "selection", "test")

_CURVE_POINTS = 25


@dataclass(frozen=True)
class Method:
    """A value of `--method`.

    Attributes:
        fixed: Settings that it overrides.
    """

    trainer: type[BaseTrainer]
    fixed: Mapping[str, Any] = field(default_factory=dict)


METHODS = {
    "diverse": Method(DiversityTrainer),
    "irm": Method(IRMTrainer),
    "erm": Method(IRMTrainer, {"penalty_weight": 0.0}),
    "group_dro": Method(GroupDROTrainer),
    "dfr": Method(DFRTrainer, {"head_hidden_sizes": []}),
}


@dataclass
class RunSettings:
    """The data and the model. In Python these are objects, so no trainer's config holds them."""

    train_file: str | None = setting(None, "Your labelled rows: CSV, TSV, xlsx, JSON, Parquet or a folder of images.")
    validation_file: str | None = setting(None, "Labelled rows like the training ones.")
    target_file: str | None = setting(None, "Rows from where the model will be used. Their labels are never read.")
    selection_file: str | None = setting(None, "A few labelled rows from there, which choose the head.")
    test_file: str | None = setting(None, "Labelled rows that are reported on, and never used for a choice.")
    encoding: str = setting("utf-8", "The encoding of text files, such as cp1252 or utf-16.")
    skip_bad_rows: bool = setting(False, "Leave out and list the rows of files that cannot be used, rather than stop.")
    dataset: str | None = setting(
        None, f"In place of files, a built-in name ({', '.join(builders.NAMES)}), a Hub id or a folder."
    )
    dataset_config_name: str | None = setting(None, "The config of a Hub data set or folder.")
    dataset_options: dict = field(
        default_factory=dict, metadata={"help": "A built-in data set's options, as in '{stride: 2}' or stride=2."}
    )
    data_root: str | None = setting(None, "Local copies of built-in data sets' sources. Default: HF_DIVBIAS_DATA.")
    text_column: str | None = setting(None, "Needed only where the usual names do not settle it.")
    text_pair_column: str | None = setting(None, "The second text of a pair.")
    image_column: str | None = setting(None, "Needed only where there are several.")
    label_column: str | None = setting(None, "Needed only where the usual names do not settle it.")
    method: str = setting("diverse", f"One of: {', '.join(METHODS)}.")
    model_name_or_path: str | None = setting(None, "A transformers or timm model; none for raw pixels; or toy.")
    num_heads: int = setting(NUM_HEADS, "The number of diverse heads, beside the control.")
    head_hidden_sizes: list[int] = field(
        default_factory=list,
        metadata={"help": "The widths of a head's hidden layers. Default: none (linear heads); on raw pixels 16 16."},
    )
    pooling: str = setting("auto", "classifier (what the stock classifier reads), mean, cls or auto.")
    max_length: int | None = setting(None, "Tokens kept of each row. Default: the model's limit, or 512 if lower.")
    image_size: int | None = setting(None, "For raw pixels, the side of the square that images are resized to.")
    max_scored_train_rows: int = setting(20_000, "Under joint, train is scored on a sample of at most this size.")
    num_threads: int | None = setting(None, "CPU threads for each process. Default: its share of the cores.")
    head_figures: bool = setting(
        False, "With diverse heads on fixed features, draw their training curves and, on raw pixels, gradient maps."
    )
    push_heads: bool = setting(False, "With push_to_hub, upload all heads too, under heads/.")

    def __post_init__(self) -> None:
        require_choice("pooling", self.pooling, POOLINGS)
        for name in ("num_heads", "max_length", "image_size", "max_scored_train_rows", "num_threads"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise UserError(f"{name} is {getattr(self, name)}, but must be 1 or more.")

    @property
    def files(self) -> dict[str, str]:
        """The user's file for each split that has one."""
        return {split: name for split in FILE_SPLITS if (name := getattr(self, f"{split}_file"))}


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run.

    Attributes:
        values: Every setting by name, as plain YAML values. Resolving them again gives the same run.
        chosen: Those that neither a default nor the data set's preset would give.
    """

    run: RunSettings
    args: BaseConfig
    values: dict[str, Any]
    chosen: dict[str, Any]

    @property
    def method(self) -> Method:
        """The method that `run.method` names."""
        return METHODS[self.run.method]


@cache
def all_fields() -> dict[str, Field]:
    """Return the settings of every method by name."""
    owners = [RunSettings, BaseConfig, *(method.trainer.config_class for method in METHODS.values())]
    return {name: found for owner in owners for name, found in _fields(owner).items()}


def read_recipe(path: str | Path) -> dict[str, Any]:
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


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Lay settings over one another. Mappings, such as `dataset_options`, are merged key by key."""
    merged: dict[str, Any] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def resolve(values: Mapping[str, Any]) -> Settings:
    """Check the user's settings, and fill in the rest."""
    # A stored run of heads has no number of epochs, and leaves the choice to the method.
    given = {name: _typed(name, value) for name, value in values.items() if (name, value) != ("num_train_epochs", None)}
    _check_source(given)
    preset = _preset(given)
    method_name = given.get("method") or preset.get("method", RunSettings.method)
    require_choice("method", method_name, METHODS)
    method, config_class = METHODS[method_name], METHODS[method_name].trainer.config_class
    known = _fields(RunSettings) | _fields(config_class)
    _warn_of_idle(given, known, method_name)
    defaults = {name: _default(found) for name, found in known.items()}
    if merge(defaults, given)["backbone_training"] == "joint":
        preset = merge(preset, preset.get("joint", {}))
    defaults |= _head_defaults(merge(preset, given))
    defaults = merge(defaults, {"logging_steps": 1 / _CURVE_POINTS}, _giving_way(preset, given), method.fixed)
    resolved = {name: value for name, value in merge(defaults, given, method.fixed).items() if name in known}
    resolved["data_root"] = resolved["data_root"] or os.environ.get("HF_DIVBIAS_DATA") or None
    run = RunSettings(**{name: resolved[name] for name in _fields(RunSettings)})
    try:
        args = config_class(**{name: resolved[name] for name in _fields(config_class)})
    except UserError:
        raise
    except (ValueError, ImportError) as error:
        raise UserError(f"The settings cannot be used: {first_line(error)}") from error
    chosen = {name: value for name, value in resolved.items() if value != defaults[name]}
    return Settings(run, args, resolved, chosen)


def _fields(owner: type) -> dict[str, Field]:
    return {found.name: found for found in fields(owner) if found.init}


def _default(found: Field) -> Any:
    value = found.default if found.default_factory is MISSING else found.default_factory()
    return value.value if isinstance(value, Enum) else value


def _typed(name: str, value: Any) -> Any:
    if name not in all_fields():
        raise UserError(f"There is no setting {name!r}.{suggestion(name, all_fields())}")
    kind = all_fields()[name].type
    if name == "resume_from_checkpoint":
        kind = bool | str | None
    elif value is False and bool not in (kind, *get_args(kind)):
        value = "no"  # YAML reads the `no` of `save_strategy: no` as false.
    elif value is None and name in ("dataset_options", "head_hidden_sizes"):
        value = _default(all_fields()[name])
    if name == "hub_token":  # Never quoted in a message.
        return value and str(value)
    return coerce(f"The setting {name}", value, kind)


def _warn_of_idle(given: Mapping[str, Any], known: Collection[str], method: str) -> None:
    if unused := [name for name in given if name not in known]:
        logger.warning(f"The method {method} does not use: {', '.join(unused)}.")
    # A run.yaml lists every setting, so only another value than the default is a sign of a slip.
    changed = {name for name, value in given.items() if value != _default(all_fields()[name])}
    if "num_heads" in changed and method != "diverse":
        logger.warning(f"The method {method} trains one head, whatever num_heads is.")
    if "regulariser_weight" in changed and "regulariser" not in changed and method == "diverse":
        logger.warning("regulariser_weight has no effect, since no regulariser is named.")


def _check_source(given: Mapping[str, Any]) -> None:
    files = [f"--{split}_file" for split in FILE_SPLITS if given.get(f"{split}_file")]
    if given.get("dataset") and files:
        raise UserError(
            f"--dataset brings its own splits, so {files[0]} cannot be given with it. Use one or the other."
        )
    if not given.get("dataset") and not given.get("train_file"):
        raise UserError(
            "Name the data: your own with --train_file, or with --dataset a Hub id, a folder, or one of "
            f"{', '.join(builders.NAMES)}."
        )


def _preset(given: Mapping[str, Any]) -> Mapping[str, Any]:
    name = given.get("dataset") or given["train_file"]
    if name not in builders.NAMES:
        if given.get("dataset_options"):
            raise UserError(f"dataset_options are for built-in data sets. For {name}, give dataset_config_name.")
        return {}
    if given.get("dataset_config_name"):
        raise UserError(f"The built-in data set {name} has no configs. Give dataset_options.")
    parse_options(builders.get_builder(name), given.get("dataset_options", {}), seed=0)
    return builders.get_builder(name).preset


def _giving_way(preset: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a preset's `max_steps` where the user counts in epochs, as it would override them."""
    return {name: value for name, value in preset.items() if name != "max_steps" or not given.get("num_train_epochs")}


def _head_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults for training a head alone. Those of `Trainer` are meant for whole pretrained models."""
    if given.get("model_name_or_path") == "none":
        return HEAD_DEFAULTS | {"head_hidden_sizes": [16, 16]}
    return {} if given.get("backbone_training", "joint") == "joint" else HEAD_DEFAULTS
