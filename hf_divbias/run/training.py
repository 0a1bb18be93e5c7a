"""The main job: data in; a selected, checked model and its results out."""

import logging
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from hf_divbias import __version__, processes
from hf_divbias.auditing.control import audit_control
from hf_divbias.auditing.survey import environment_counts, survey
from hf_divbias.data.files import Data
from hf_divbias.data.rows import row_keys, subset
from hf_divbias.data.task import Task
from hf_divbias.errors import UserError
from hf_divbias.heads.pool import Pool
from hf_divbias.hub.upload import check_access
from hf_divbias.labelling.first import check_first_labels, first_labels
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.progress import library_bars
from hf_divbias.reporting.cards import run_facts
from hf_divbias.reporting.environments import explain_environments
from hf_divbias.reporting.gather import gather
from hf_divbias.reporting.summary import understood
from hf_divbias.run.assembly import (
    HeadTracker,
    control_notes,
    make_trainer,
    modality_wanted,
    text_notes,
    with_model_classes,
)
from hf_divbias.run.conclude import conclude
from hf_divbias.run.start import Start
from hf_divbias.run.state import RunState
from hf_divbias.run.stock import stock_student
from hf_divbias.run.student import teach
from hf_divbias.run.teacher import fit_teacher, store_inputs, store_teacher, teacher_trainer
from hf_divbias.selection.rules import selections_among
from hf_divbias.settings.loading import load_task
from hf_divbias.settings.resolve import FILE_SPLITS, Settings, Values, merge, resolve
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.lineage import inherited_ids
from hf_divbias.storage.migration import open_folder
from hf_divbias.storage.push import push
from hf_divbias.storage.results import FORMAT_VERSION, Results
from hf_divbias.storage.rows import INDEX, StoredRows
from hf_divbias.storage.target import MOST_USED_ROWS, used_rows
from hf_divbias.threads import threads_for, use_threads
from hf_divbias.training.base import BaseTrainer
from hf_divbias.training.control import control_logits
from hf_divbias.training.irm import ERM
from hf_divbias.training.irm_config import IRMConfig

logger = logging.getLogger(__name__)


def train_run(values: Values, in_memory: Mapping[str, Data]) -> RunFolder:
    """Carry a run through from wherever it stands, and upload its model if that is asked for."""
    if not values.get("output_dir"):
        raise UserError("Name the folder for the run with --output_dir.")
    resuming = str(values.get("resume_from_checkpoint")).lower() not in ("none", "false")
    folder = (open_folder if resuming else RunFolder)(str(values["output_dir"]))
    names_data = bool(in_memory) or any(values.get(name) for name in ("dataset", *(f"{s}_file" for s in FILE_SPLITS)))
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
    with use_threads(parallel=False, limit=settings.run.num_threads), library_bars(settings.args.disable_tqdm):
        if processes.on_main(folder.results.exists):
            _check_finished(settings, folder, names_data)
        else:
            _run(settings, folder)
    if destination:
        url = processes.on_main(lambda: push(folder, destination, include_heads=settings.run.push_heads))
        logger.info(f"Uploaded: {url}")
    return folder


def _check_finished(settings: Settings, folder: RunFolder, names_data: bool) -> None:
    """Refuse to pass a finished run off as the result of other rows. Rows that were not named again may be gone."""
    try:
        start = Start.of(settings)
        task, _ = load_task(settings, modality_wanted(settings.run), list(start.classes) if start else None)
    except UserError:
        if names_data:
            raise
        return
    folder.check_data(task.fingerprints(_row_ids(task, _earlier_rows(folder))))


def _earlier_rows(folder: RunFolder) -> StoredRows | None:
    """Return the rows of a run that was finished once. They hold the features of labels that have no inputs."""
    return StoredRows.load(folder.rows) if (folder.rows / INDEX).exists() else None


def _row_ids(task: Task, earlier: StoredRows | None) -> dict[str, np.ndarray]:
    return {
        name: row_keys(rows, task.inputs, bool(earlier and earlier.ignore_case)) for name, rows in task.splits.items()
    }


def _run(settings: Settings, folder: RunFolder) -> None:
    began, modality = time.perf_counter(), modality_wanted(settings.run)
    start = Start.of(settings)
    task, target = load_task(settings, modality, list(start.classes) if start else None)
    if modality and task.modality != modality:
        model = settings.run.model_name_or_path
        raise UserError(f"The model {model} reads {modality}, but the column {task.inputs[0]!r} holds {task.modality}.")
    keys = _row_ids(task, earlier := _earlier_rows(folder))
    fingerprints = task.fingerprints(keys)
    folder.check_data(fingerprints)
    check_first_labels(folder, task, settings.run.skip_bad_rows)
    task, notes = with_model_classes(settings.run, task)
    notes += start.check(settings, task, keys) if start else []
    data = processes.on_main(lambda: survey(task, keys))
    logger.info(understood(data, task.classes))
    whole, (task, keys) = task, _with_used_target(task, keys)
    trainer = make_trainer(settings, task)
    if start:
        start.require_head(settings, trainer)
    for note in (notes or control_notes(settings, trainer)) + text_notes(settings, whole, trainer):
        data.findings.append(note)
        logger.info(f"Note: {note}")
    teacher = teacher_trainer(settings, task, trainer)
    tracker = HeadTracker(trainer, task) if settings.run.head_figures else None
    with folder.claimed(settings, fingerprints):
        try:
            if start:
                task, keys = start.with_stand_ins(trainer, teacher, task, keys)
            output = trainer.train(settings.args.resume_from_checkpoint)
            rows, scored = gather(
                trainer.data,
                Pool(trainer.data.model, trainer.provenance()),
                task,
                keys,
                settings.run.max_scored_train_rows,
            )
            pool, store = Pool(trainer.bare_model(), trainer.provenance()), trainer.data.store
            if settings.run.control and not settings.method.pooled and not _is_plain(trainer):
                plain = partial(_plain_trainer, settings, task)
                for name, logits in control_logits(trainer, scored, settings.values, folder.control, plain).items():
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
                inference_problem=trainer.inference_problem,
                **trainer.result_entries(),
            )
            if tracker:
                processes.on_main(lambda: tracker.draw(results.history, folder.path))
            rows.precision, rows.ignore_case = (
                store.precision if store else "float32",
                bool(earlier and earlier.ignore_case),
            )
            rows.inherited_keys = inherited_ids(settings.run.model_name_or_path)
            run = RunState(folder, pool, trainer.processing_class, rows, results)
            if target and results.pooled:
                processes.on_main(lambda: run.target_of(target).save(folder.target))
            if earlier and "selection" in earlier.splits:
                rows.splits["selection"] = earlier.splits["selection"]
            if trainer.inferred:
                labels = trainer.data.labels(trainer.train_dataset, "train")
                results.inferred_cue, run.environments = explain_environments(task, labels, trainer.inferred)
                results.inferred_environments = environment_counts(task, labels, trainer.inferred)
            if teacher:
                taught = fit_teacher(teacher, task, keys)
                processes.on_main(lambda: store_teacher(run, teacher, taught, task))
            elif results.pooled and pool.model.config.token_heads:
                processes.on_main(lambda: store_inputs(run, task))
            processes.on_main(lambda: _finish(run, whole, settings, began))
        except BaseException as error:
            if not isinstance(error, UserError):
                error.add_note(f"To go on from what is stored:\n  {folder.resume_command()}")
            raise


def _with_used_target(task: Task, keys: dict[str, np.ndarray]) -> tuple[Task, dict[str, np.ndarray]]:
    """Leave out the target rows that no features are computed for."""
    if "target" not in keys or len(used := used_rows(keys["target"])) == len(keys["target"]):
        return task, keys
    if len(used) == MOST_USED_ROWS:
        logger.info(f"The adaptation and its questions use a random {len(used):,} of the different target rows.")
    splits = {**task.splits, "target": subset(task.splits["target"], used)}
    return replace(task, splits=splits), keys | {"target": keys["target"][used]}


def _plain_trainer(settings: Settings, task: Task, args: IRMConfig) -> BaseTrainer:
    return make_trainer(replace(settings, method=ERM, run=replace(settings.run, method="erm"), args=args), task)


def _is_plain(trainer: BaseTrainer) -> bool:
    return CONTROL in trainer.provenance() and trainer.args.sampling != "groups" and not trainer.inferred


def _finish(run: RunState, task: Task, settings: Settings, began: float) -> None:
    entries = []
    if run.results.pooled:
        with threads_for(run.pool.model.backbone):
            audited = settings.run.audit and settings.has_training_rows
            if audited and (found := audit_control(run.pool.model, run.preprocessor, task, run.results.seed)):
                run.audit, run.results.audit = found, found.summary()
        entries = first_labels(run.folder, task, run.rows.ignore_case)
    answers = run.folder.ledger.read().apply(entries)
    if run.results.pooled:
        run.take_labels(answers, task.left_out.get("selection", 0))
    selections = selections_among(run.rows.splits) if run.results.pooled else []
    if run.results.selecting:
        run.choose(selections, run.results.selecting, answers)
        if not selections:
            run.choose_unaided(run.results.selecting)
    alone = processes.world_size() == 1  # The others would not join in the fine-tuning. `select` does it later.
    student = teach(run, answers, alone and settings.run.fine_tune)
    student = student or stock_student(run, answers, alone and settings.run.fine_tune)
    conclude(run, selections, run.rows.splits, entries, began, student)
    shutil.rmtree(run.folder.control, ignore_errors=True)
