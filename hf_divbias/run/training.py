"""The main job: data in; a selected, checked model and its results out."""

import logging
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace

from hf_divbias import __version__, processes
from hf_divbias.auditing.survey import environment_counts, survey
from hf_divbias.data.files import Data
from hf_divbias.data.layout import Layout
from hf_divbias.data.rows import row_keys
from hf_divbias.data.task import Task
from hf_divbias.errors import UserError
from hf_divbias.heads.pool import Pool
from hf_divbias.hub.upload import check_access
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.progress import library_bars
from hf_divbias.reporting.cards import run_facts
from hf_divbias.reporting.summary import understood
from hf_divbias.reporting.tables import keep_table
from hf_divbias.run.assembly import HeadTracker, make_trainer, modality_wanted, with_model_classes
from hf_divbias.run.conclude import conclude
from hf_divbias.run.control import control_logits
from hf_divbias.run.control_audit import audit_control
from hf_divbias.run.gather import environment_examples, gather
from hf_divbias.run.state import RunState
from hf_divbias.selection.rules import selections_among
from hf_divbias.settings.reading import load_task
from hf_divbias.settings.resolve import Settings, Values, merge, resolve
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.push import push
from hf_divbias.storage.results import FORMAT_VERSION, Results
from hf_divbias.threads import threads_for, use_threads
from hf_divbias.training.base import BaseTrainer

logger = logging.getLogger(__name__)


def train_run(values: Values, in_memory: Mapping[str, Data]) -> RunFolder:
    """Carry a run through from wherever it stands, and upload its model if that is asked for."""
    if not values.get("output_dir"):
        raise UserError("Name the folder for the run with --output_dir.")
    folder = RunFolder(str(values["output_dir"]))
    resuming = str(values.get("resume_from_checkpoint")).lower() not in ("none", "false")
    values = merge(folder.stored_settings() if resuming else {}, values, {"output_dir": str(folder.path)})
    settings = resolve(values, in_memory)
    processes.refuse_independent_copies(settings.args.world_size)
    processes.on_main(lambda: folder.check(settings))
    destination = settings.args.destination() if settings.args.push_to_hub else None
    if destination:
        if settings.run.push_heads and not settings.method.pooled:
            raise UserError("push_heads is set, but only the methods adapt and diverse make several heads.")
        processes.on_main(lambda: check_access(destination).repo_id)
        settings.args.push_to_hub = False  # The trainer would upload before a head is selected.
    if not processes.on_main(folder.results.exists):
        with use_threads(parallel=False, limit=settings.run.num_threads), library_bars(settings.args.disable_tqdm):
            _run(settings, folder)
    if destination:
        url = processes.on_main(lambda: push(folder, destination, include_heads=settings.run.push_heads))
        logger.info(f"Uploaded: {url}")
    return folder


def _run(settings: Settings, folder: RunFolder) -> None:
    began, modality = time.perf_counter(), modality_wanted(settings.run)
    task, target = load_task(settings, modality)
    if modality and task.modality != modality:
        model = settings.run.model_name_or_path
        raise UserError(f"The model {model} reads {modality}, but the column {task.inputs[0]!r} holds {task.modality}.")
    task, notes = with_model_classes(settings.run, task)
    keys = {name: row_keys(rows, task.inputs) for name, rows in task.splits.items()}
    data = processes.on_main(lambda: survey(task, keys))
    data.findings += notes
    logger.info(understood(data, task.classes))
    trainer = make_trainer(settings, task)
    tracker = HeadTracker(trainer, task) if settings.run.head_figures else None
    with folder.claimed(settings):
        try:
            if target and settings.method.pooled and not settings.run.target_file:
                processes.on_main(lambda: keep_table(target, Layout(task.columns), folder.target))
            output = trainer.train(settings.args.resume_from_checkpoint)
            rows, scored = gather(
                trainer.data,
                Pool(trainer.data.model, trainer.provenance()),
                task,
                keys,
                settings.run.max_scored_train_rows,
            )
            pool, store = Pool(trainer.bare_model(), trainer.provenance()), trainer.data.store
            if settings.run.control and not settings.method.pooled and not _is_plain(settings, trainer):
                for name, logits in control_logits(trainer, settings, task, scored, folder).items():
                    rows.splits[name] = replace(rows.splits[name], control=logits)
            training = output.metrics["train_runtime"] + trainer.fine_tuning_seconds
            results = Results(
                format_version=FORMAT_VERSION,
                version=__version__,
                method=settings.run.method,
                seed=settings.args.seed,
                processes=processes.world_size(),
                steps=output.global_step,
                classes=task.classes,
                data=data,
                candidates=pool.provenance,
                selections={},
                choices={},
                splits={},
                rows_extracted=store.rows_extracted if store else 0,
                seconds={"features": store.seconds if store else 0.0, "training": training},
                card=run_facts(trainer.card_facts(), settings, task),
                history=trainer.state.log_history,
                **trainer.result_entries(),
            )
            if tracker:
                processes.on_main(lambda: tracker.draw(results.history, folder.path))
            run = RunState(folder, pool, trainer.processing_class, rows, results)
            if trainer.inferred:
                labels = trainer.data.labels(trainer.train_dataset, "train")
                run.environments = environment_examples(task, labels, trainer.inferred)
                results.inferred_environments = environment_counts(task, labels, trainer.inferred)
            processes.on_main(lambda: _finish(run, task if settings.run.audit else None, began))
        except BaseException as error:
            if not isinstance(error, UserError):
                error.add_note(f"To go on from what is stored:\n  {folder.resume_command()}")
            raise


def _is_plain(settings: Settings, trainer: BaseTrainer) -> bool:
    return CONTROL in trainer.provenance() and settings.args.sampling != "groups" and not trainer.inferred


def _finish(run: RunState, audited: Task | None, began: float) -> None:
    with threads_for(getattr(run.pool.model, "backbone", None)):
        if audited and run.results.pooled and (found := audit_control(run, audited)):
            run.audit, run.results.audit = found, found.summary()
    selections = selections_among(run.rows.splits) if run.results.pooled else []
    if run.results.selecting:
        run.choose(selections, run.results.selecting)
        if not selections:
            run.choose_unaided(run.results.selecting)
    conclude(run, selections, run.rows.splits, began)
    shutil.rmtree(run.folder.control, ignore_errors=True)
