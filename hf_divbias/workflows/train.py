"""The main job: data in; a selected, checked model and its results out."""

import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_divbias import __version__, processes
from hf_divbias.data.task import Task
from hf_divbias.errors import UserError
from hf_divbias.evaluation.selection import main_selection
from hf_divbias.hub.export import save_model
from hf_divbias.hub.upload import check_access
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.storage import staged, write_text
from hf_divbias.training.base import BaseTrainer
from hf_divbias.workflows.assemble import load_task, make_trainer
from hf_divbias.workflows.assess import Assessment, assess, describe_target
from hf_divbias.workflows.cards import card_facts
from hf_divbias.workflows.push import push
from hf_divbias.workflows.run_folder import RunFolder
from hf_divbias.workflows.settings import Settings, merge, resolve

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def train(values: Mapping[str, Any]) -> RunFolder:
    """Carry a run through from wherever it stands, and upload its model if that is asked for."""
    if not values.get("output_dir"):
        raise UserError("Name the folder for the run with --output_dir.")
    folder = RunFolder(Path(str(values["output_dir"])).expanduser())
    resuming = str(values.get("resume_from_checkpoint")).lower() not in ("none", "false")
    settings = resolve(merge(folder.stored_settings() if resuming else {}, values, {"output_dir": str(folder.path)}))
    processes.refuse_independent_copies(settings.args.world_size)
    processes.use_the_machine(settings.run.num_threads)
    processes.on_main(lambda: folder.check(settings))
    destination = settings.args.destination() if settings.args.push_to_hub else None
    if destination:
        if settings.run.push_heads and settings.run.method != "diverse":
            raise UserError("push_heads is set, but only the method diverse makes several heads.")
        processes.on_main(lambda: check_access(destination).repo_id)
        settings.args.push_to_hub = False  # The trainer would upload before a head is selected.
    if not processes.on_main(folder.results.exists):
        _run(settings, folder)
    if destination:
        url = processes.on_main(lambda: push(folder.path, destination, include_heads=settings.run.push_heads))
        logger.info(f"Uploaded: {url}")
    return folder


def _run(settings: Settings, folder: RunFolder) -> None:
    began = time.perf_counter()
    task = load_task(settings)
    trainer = make_trainer(settings, task)
    with folder.claimed(settings):
        try:
            output = trainer.train(settings.args.resume_from_checkpoint)
            found = assess(trainer, task, settings)
            target = describe_target(trainer, task, list(found.candidates))
            processes.on_main(lambda: _export(trainer, task, found, settings, folder))
            store = trainer.feed.store
            results = {
                "format_version": FORMAT_VERSION,
                "version": __version__,
                "method": settings.run.method,
                "seed": settings.args.seed,
                "processes": processes.world_size(),
                "steps": output.global_step,
                "classes": task.classes,
                "candidates": found.candidates,
                "selections": found.choices,
                "splits": found.splits,
                **target,
                "rows_extracted": store.rows_extracted if store else 0,
                "seconds": {
                    "total": time.perf_counter() - began,
                    "features": store.seconds if store else 0.0,
                    "training": output.metrics["train_runtime"] + trainer.fine_tuning_seconds,
                },
                "history": trainer.state.log_history,
            }
            processes.on_main(lambda: write_text(folder.results, json.dumps(results, indent=1) + "\n"))
        except BaseException as error:
            if not isinstance(error, UserError):
                error.__notes__ = [f"To go on from what is stored:\n  {folder.resume_command()}"]
            raise


def _export(trainer: BaseTrainer, task: Task, found: Assessment, settings: Settings, folder: RunFolder) -> None:
    main = main_selection(found.choices)
    places = {folder.model(name): name for name in found.choices} | {folder.model(): main}
    for place, selection in places.items():
        facts = card_facts(trainer.card_facts(), settings, task, found, selection)
        trainer.export(facts, facts.head).write(place)
    if len(found.candidates) > 1:
        trainer.model.config.selected_head = found.choices[main] if main else CONTROL
        with staged(folder.heads) as draft:
            save_model(trainer.model, trainer.processing_class, draft)
