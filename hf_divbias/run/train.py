"""The main job: data in; a selected, checked model and its results out."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_divbias import __version__, processes
from hf_divbias.data.rows import row_keys
from hf_divbias.diagnostics.survey import survey
from hf_divbias.errors import UserError
from hf_divbias.hub.upload import check_access
from hf_divbias.reporting.understood import understood
from hf_divbias.run.assembly import load_task, make_trainer
from hf_divbias.run.cards import run_facts
from hf_divbias.run.conclude import conclude, write_results
from hf_divbias.run.folder import RunFolder
from hf_divbias.run.gather import gather
from hf_divbias.run.push import push
from hf_divbias.run.run import FORMAT_VERSION, Run
from hf_divbias.run.scoring import choose
from hf_divbias.run.settings import Settings, merge, resolve
from hf_divbias.run.tracking import HeadTracker
from hf_divbias.selection.choose import Selecting
from hf_divbias.selection.rules import selections_among

logger = logging.getLogger(__name__)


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
    keys = {name: row_keys(rows, task.inputs) for name, rows in task.splits.items()}
    data = processes.on_main(lambda: survey(task, keys))
    logger.info(understood(data, task.classes))
    trainer = make_trainer(settings, task)
    tracker = HeadTracker(trainer, task) if settings.run.head_figures else None
    with folder.claimed(settings):
        try:
            output = trainer.train(settings.args.resume_from_checkpoint)
            stored = gather(trainer.data, task, keys, settings.run.max_scored_train_rows)
            store = trainer.data.store
            results = {
                "format_version": FORMAT_VERSION,
                "version": __version__,
                "method": settings.run.method,
                "seed": settings.args.seed,
                "processes": processes.world_size(),
                "steps": output.global_step,
                "classes": task.classes,
                "data": data,
                "candidates": trainer.candidates(),
                **({"fitted_on": settings.args.dfr_split} if settings.run.method == "dfr" else {}),
                **({"selecting": vars(settings.args.selecting())} if settings.run.method == "diverse" else {}),
                "selections": {},
                "choices": {},
                "splits": {},
                "rows_extracted": store.rows_extracted if store else 0,
                "seconds": {
                    "features": store.seconds if store else 0.0,
                    "training": output.metrics["train_runtime"] + trainer.fine_tuning_seconds,
                },
                "card": run_facts(trainer.card_facts(), settings, task),
                "history": trainer.state.log_history,
            }
            if tracker:
                processes.on_main(lambda: tracker.draw(trainer.state.log_history, folder.path))
            run = Run(folder, trainer.bare_model(), trainer.processing_class, stored, results)
            processes.on_main(lambda: _finish(run, began))
        except BaseException as error:
            if not isinstance(error, UserError):
                error.__notes__ = [f"To go on from what is stored:\n  {folder.resume_command()}"]
            raise


def _finish(run: Run, began: float) -> None:
    selections = selections_among(run.stored.splits) if run.num_diverse else []
    if selections:
        choose(run, selections, Selecting(**run.results["selecting"]))
    conclude(run, selections)
    run.results["seconds"]["total"] = time.perf_counter() - began
    write_results(run)
