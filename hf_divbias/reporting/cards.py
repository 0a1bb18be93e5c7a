"""What a run tells the cards of its models."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hf_divbias import builders
from hf_divbias.data.task import Task
from hf_divbias.hub.model_card import CardFacts, escaped, hub_id
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.quality import Quality
from hf_divbias.settings.classes import SEPARATOR
from hf_divbias.settings.resolve import FILE_SPLITS, Settings
from hf_divbias.storage.folder import INCIDENTAL
from hf_divbias.storage.results import Results, RunFacts
from hf_divbias.training.methods import with_method_text

_TAUGHT = """Its owner's classifier was fine-tuned as a whole, and keeps its architecture and label ids. The teacher is
a linear classifier on a pretrained backbone, adapted with labelled rows from where the model will be used."""
_STARTS = {
    "model": """Its owner's classifier is the control. Labelled rows from where the model will be used correct its last
layer. The rows that it was first trained on were not given.""",
    "names": """There were no training rows. The control gives a row the class whose name or description lies nearest
among the backbone's features (zero-shot classification). Labelled rows from where the model will be used
correct it.""",
}


def run_facts(own: CardFacts, settings: Settings, task: Task) -> RunFacts:
    """Return what every card of this run says."""
    name, built_in = settings.run.dataset, settings.run.dataset in builders.NAMES
    sources = [source.hub_id for source in builders.get_builder(str(name)).sources] if built_in else [hub_id(name)]
    return RunFacts(
        settings=dict(own.settings),
        dataset=name if built_in else hub_id(name),
        sources=list(filter(None, sources)),
        command=repeat_command(settings),
        pair=len(task.inputs) == 2,
        shows_groups=built_in or settings.run.groups_in_card,
    )


def model_facts(results: Results, selection: str | None) -> CardFacts:
    """Return the facts of the model that `selection` chose, or else of the control."""
    problem = results.inference_problem if list(results.candidates) == [CONTROL] else None
    facts = with_method_text(CardFacts("erm" if problem else results.method, head=CONTROL, **results.card.stored()))
    facts = replace(facts, about=f"{escaped(problem)} **The plain model was kept.**") if problem else facts
    facts = replace(facts, about=_STARTS[results.start], start=results.start) if results.start else facts
    quality = Quality(results, selection)
    if quality.choice and quality.choice.fine_tuned and quality.choice.distilled is None:
        facts = replace(facts, about=_TAUGHT, settings={})
    return replace(
        facts,
        head=quality.head if results.pooled else CONTROL,
        headline=quality.headline,
        metric=results.metric,
        estimated=quality.estimate is not None,
        figures=[text for text in (str(quality.main or ""), *quality.notes, quality.source_loss) if text],
        choice=" ".join(quality.repair) if quality.choice else "",
        splits={name: scores for name, scores in quality.splits.items() if name in results.tests},
        audited=results.audit.kinds if results.audit else (),
        inferred=bool(results.inferred_environments),
    )


def repeat_command(settings: Settings) -> str:
    """Return the command that repeats the run, with a placeholder for each local path."""
    flags, files = [], {f"{split}_file": "" for split in FILE_SPLITS if split in settings.data}
    for name, value in (files | settings.chosen).items():
        if name == "ignore_cues":  # They are long, and describe the user's rows.
            flags.append("--ignore_findings YOUR_FINDINGS --audit_file YOUR_AUDIT_FILE")
        elif not name.startswith(INCIDENTAL):
            value = _public(name, value)
            words = value if isinstance(value, list) else [value]
            flags.append(shlex.join([f"--{name}", *(w if isinstance(w, str) else json.dumps(w) for w in words)]))
    launcher = "hf-divbias"
    if settings.args.world_size > 1:
        launcher = f"accelerate launch --multi_gpu --num_processes {settings.args.world_size} -m hf_divbias"
        flags += ["--use_cpu"] * (settings.args.device.type == "cpu")
    return " \\\n  ".join([f"{launcher} train", *flags, "--output_dir OUT"])


def with_select_command(commands: str, new_rows: bool, settings: Mapping[str, object]) -> str:
    """Add a `select` to the commands that repeat a run. One that brings new rows makes the earlier ones needless."""
    settings = ({"selection_file": "YOUR_SELECTION_FILE"} if new_rows else {}) | dict(settings)
    flags = "".join(f" --{name} {shlex.quote(str(value))}" for name, value in settings.items() if value is not None)
    opening = "\nhf-divbias select OUT"
    earlier = commands.partition(opening)[0] if new_rows else commands.removesuffix(opening + flags)
    return earlier + opening + flags


def _public(name: str, value: object) -> object:
    if name == "ignore_words":
        return "YOUR_WORDS"
    if name == "selection_file":
        return "YOUR_SELECTION_FILE"
    if name == "class_names" and isinstance(value, dict):
        return [f"{key}{SEPARATOR} {text}" if text else key for key, text in value.items()]
    if isinstance(value, dict):
        return {key: _public(key, item) for key, item in value.items()}
    if not isinstance(value, str) or value in (*builders.NAMES, "none") or name.endswith("_column"):
        return value
    local = Path(value).exists() or any(separator in value for separator in "/\\")
    return f"YOUR_{name.upper()}" if name.endswith("_file") or (local and not hub_id(value)) else value
