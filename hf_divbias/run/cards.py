"""What a run tells the cards of its models."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_divbias import builders
from hf_divbias.data.task import Task
from hf_divbias.hub.model_card import CardFacts, hub_id
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.verdict import origin
from hf_divbias.run.folder import INCIDENTAL
from hf_divbias.run.settings import Settings
from hf_divbias.selection.rules import Choice


def run_facts(own: CardFacts, settings: Settings, task: Task) -> dict[str, Any]:
    """Return what every card of this run says, as the entry `card` of results.json."""
    name = settings.run.dataset
    dataset: str | None
    sources: list[str | None]
    if name in builders.NAMES:
        dataset, sources = name, [source.hub_id for source in builders.get_builder(str(name)).sources]
    else:
        dataset, sources = hub_id(name), [hub_id(name)]
    return {
        "settings": dict(own.settings),
        "dataset": dataset,
        "sources": list(filter(None, sources)),
        "command": repeat_command(settings),
        "pair": len(task.inputs) == 2,
    }


def model_facts(results: Mapping[str, Any], selection: str | None) -> CardFacts:
    """Return the facts of the model that `selection` chose, or else of the control."""
    tests = {split: scores for split, scores in results["splits"].items() if split.startswith("test")}
    if not selection:
        tests = {split: scores | scores.get("control", {}) for split, scores in tests.items()}
        return CardFacts(results["method"], head=CONTROL, splits=tests, **results["card"])
    choice = Choice(**results["choices"][selection])
    return CardFacts(
        results["method"],
        head=choice.head,
        choice=str(choice),
        origin=origin(results["candidates"][choice.head]),
        # Another test split may hold the rows that made the choice.
        splits={split: scores for split, scores in tests.items() if scores["heads"]["selected_on"] == selection},
        **results["card"],
    )


def repeat_command(settings: Settings) -> str:
    """Return the command that repeats the run, with a placeholder for each local path."""
    flags = []
    for name, value in settings.chosen.items():
        if not name.startswith(INCIDENTAL):
            value = _public(name, value)
            words = value if isinstance(value, list) else [value]
            flags.append(shlex.join([f"--{name}", *(w if isinstance(w, str) else json.dumps(w) for w in words)]))
    launcher = "hf-divbias"
    if settings.args.world_size > 1:
        launcher = f"accelerate launch --multi_gpu --num_processes {settings.args.world_size} -m hf_divbias"
        flags += ["--use_cpu"] * (settings.args.device.type == "cpu")
    return " \\\n  ".join([f"{launcher} train", *flags, "--output_dir OUT"])


def with_select_command(commands: str, new_rows: bool, settings: Mapping[str, Any]) -> str:
    """Add a `select` to the commands that repeat a run. One that brings new rows makes the earlier ones needless."""
    settings = ({"selection_file": "YOUR_SELECTION_FILE"} if new_rows else {}) | dict(settings)
    flags = "".join(f" --{name} {shlex.quote(str(value))}" for name, value in settings.items() if value is not None)
    opening = "\nhf-divbias select OUT"
    earlier = commands.partition(opening)[0] if new_rows else commands.removesuffix(opening + flags)
    return earlier + opening + flags


def _public(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(key, item) for key, item in value.items()}
    if not isinstance(value, str) or value in (*builders.NAMES, "none") or name.endswith("_column"):
        return value
    local = Path(value).exists() or any(separator in value for separator in "/\\")
    return f"YOUR_{name.upper()}" if name.endswith("_file") or (local and not hub_id(value)) else value
