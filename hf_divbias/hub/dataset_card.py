"""The card of a published data set. Each config has a section, so one can be added to a card that others wrote."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import DatasetCard, DatasetCardData
from jinja2 import Environment, StrictUndefined

from hf_divbias.errors import UserError, first_line

DEFAULT_CONFIG = "default"

_TEMPLATE = Path(__file__).parent / "templates" / "dataset_card.md"
_SECTION = re.compile(r"<!-- hf-divbias config (\S+) (\S+) -->.*?<!-- end of config \1 -->", re.DOTALL)
_LICENSES = {"CC BY 4.0": "cc-by-4.0", "CC BY-SA 4.0": "cc-by-sa-4.0", "MIT": "mit"}
_INTRODUCTION = """# {name}

A benchmark for shortcut learning, built with hf-divbias. Its bias is deliberate: use it to test training methods,
not to train a model for real use.
"""


@dataclass(frozen=True)
class Variant:
    """What the card says of one config, in JSON values.

    Attributes:
        key: A hash of the settings that built it.
        files: For each split, its Parquet files, relative to the card.
        rows: For each split, its length.
        facts: For each split, the figures measured on it.
        sources: The `title`, `credit`, `terms` and `hub_id` of each.
        command: Builds it again. It must hold no local path.
    """

    name: str
    config: str
    key: str
    description: str
    task: str
    files: dict[str, list[str]]
    rows: dict[str, int]
    labels: list[str]
    facts: dict[str, dict]
    notes: list[str]
    sources: list[dict]
    command: str
    version: str


def configs_in(card: str | None) -> dict[str, str | None]:
    """Return the `Variant.key` of each config that a card declares, or None for one that we did not build."""
    if card is None:
        return {}
    keys = dict(_SECTION.findall(card))
    return {config["config_name"]: keys.get(config["config_name"]) for config in _parse(card).data.get("configs", [])}


def with_variant(card: str | None, variant: Variant, location: str) -> str:
    """Return `card`, or a new one, with `variant` added or put in the place of its namesake. All else is kept.

    Args:
        location: What the usage example gives to `load_dataset`.
    """
    if card is None:
        template = "---\n{{ card_data }}\n---\n\n" + _INTRODUCTION.format(name=variant.name)
        merged = DatasetCard.from_template(DatasetCardData(pretty_name=variant.name), template_str=template)
    else:
        merged = _parse(card)
    _add_metadata(merged.data, variant)
    merged.text = _with_section(merged.text, variant.config, _section(variant, location))
    return str(merged)


def _parse(card: str) -> DatasetCard:
    try:
        parsed = DatasetCard(card)
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise UserError(f"The metadata at the top of the README.md cannot be read: {first_line(error)}") from error
    if not all(isinstance(config, dict) and "config_name" in config for config in parsed.data.get("configs", [])):
        raise UserError("In the metadata at the top of the README.md, every item of `configs` needs a `config_name`.")
    return parsed


def _add_metadata(data: DatasetCardData, variant: Variant) -> None:
    additions = {
        "task_categories": [variant.task],
        "tags": ["hf-divbias", "shortcut-learning", "spurious-correlations"],
        "license": [_LICENSES.get(source["terms"], "other") for source in variant.sources],
        "source_datasets": [source["hub_id"] for source in variant.sources if source["hub_id"]],
    }
    for name, values in additions.items():
        data[name] = list(dict.fromkeys([*_as_list(data.get(name)), *values])) or None
    data["configs"] = _with_config(data.get("configs", []), variant)
    # The sizes that another tool recorded for a replaced config would fail the loader's checks.
    others = [info for info in _as_list(data.get("dataset_info")) if _config_of(info) != variant.config]
    data["dataset_info"] = others or None


def _with_config(configs: list[dict], variant: Variant) -> list[dict]:
    """List every split's files: left to guess, `datasets` would take `test_p80` and `test_p00` for one split."""
    by_name = {config["config_name"]: config for config in configs}
    chosen = next((name for name, config in by_name.items() if config.pop("default", False)), None)
    files = [{"split": split, "path": paths} for split, paths in variant.files.items()]
    by_name[variant.config] = {"config_name": variant.config, "data_files": files}
    if DEFAULT_CONFIG not in by_name:  # So that a second config does not break `load_dataset(name)`.
        by_name[chosen or next(iter(by_name))]["default"] = True
    return list(by_name.values())


def _config_of(info: dict) -> str:
    return info.get("config_name", DEFAULT_CONFIG)


def _as_list(value: object) -> list:
    return value if isinstance(value, list) else [value] if value else []


def _section(variant: Variant, location: str) -> str:
    environment = Environment(undefined=StrictUndefined)
    environment.filters["cell"] = _cell
    figures = dict.fromkeys(name for facts in variant.facts.values() for name in facts if name != "rows")
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    body = template.render(variant=variant, location=location, figures=figures)
    return f"<!-- hf-divbias config {variant.config} {variant.key} -->\n{body}\n<!-- end of config {variant.config} -->"


def _with_section(text: str, config: str, section: str) -> str:
    for match in _SECTION.finditer(text):
        if match[1] == config:
            return text[: match.start()] + section + text[match.end() :]
    return f"{text.rstrip()}\n\n{section}\n"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    if type(value) is int:
        return f"{value:,}"
    return "" if value is None else re.sub(r"([|<])", r"\\\1", " ".join(str(value).split()))
