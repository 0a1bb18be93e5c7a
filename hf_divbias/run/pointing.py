"""Ask which of the control's cues should matter, and make a finished run blind to the others."""

from collections.abc import Mapping

import numpy as np

from hf_divbias.auditing.records import Shortcut
from hf_divbias.auditing.sample import Sample
from hf_divbias.data.rows import RawRows, as_dataset, row_keys, stored_rows
from hf_divbias.disk import write_text
from hf_divbias.errors import UserError
from hf_divbias.features.inference import BATCH_SIZE
from hf_divbias.features.store import FeatureStore
from hf_divbias.heads.blind import BLIND, Blind
from hf_divbias.heads.kind import Columns, FitData, NamedCue
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.diagnosis import ignorable
from hf_divbias.run.conclude import report_of
from hf_divbias.run.rounds import select
from hf_divbias.run.state import RunState
from hf_divbias.settings.loading import load_task
from hf_divbias.settings.resolve import FILE_SPLITS, resolve

_MOST_ASKED, _GIVEAWAY = 6, 0.4


def open_cues(run: RunState) -> list[Shortcut]:
    """Return the findings to ask about. There are none if a repair is made already, or could not be."""
    settings, choice = run.folder.stored_settings(), run.results.choice
    can_read = settings.get("train_file") or settings.get("dataset")
    repaired = run.pool.base != CONTROL or (choice and choice.fine_tuned)
    if run.audit is None or run.results.method != "adapt" or repaired or not can_read:
        return []
    # The model would turn next to a word that gives the class away, although it does without it now.
    spare = (one for one in run.audit.cleared if one.status == "unused" and one.words and one.tie.strength >= _GIVEAWAY)
    found = [*run.audit.shortcuts, *spare] if run.audit.shortcuts else []
    asked = ignorable(one for one in found if one.words or one.definition)[:_MOST_ASKED]
    return [one for one in asked if one.matters is None]


def answer_cues(run: RunState, matters: Mapping[int, bool]) -> None:
    """Store, by the findings' numbers, whether they should matter. If some should not, refit and export."""
    if run.audit is None or not (answered := [one for one in open_cues(run) if one.number in matters]):
        raise UserError("Another command has answered for these cues, or has repaired the model.")
    for one in answered:
        one.matters = matters[one.number]
    if not (ignored := [one for one in answered if not one.matters]):
        write_text(run.folder.audit, run.audit.model_dump_json(indent=1) + "\n")
        return
    words = [word for one in ignored for word in one.words]
    cue = NamedCue(words, None, [one.definition for one in ignored if not one.words])
    fitted = Blind().fit(run.pool, _fit_data(run, cue))
    run.pool.drop("selection")
    run.pool.add("blind", fitted)
    for cached in ("selector", "teacher"):
        vars(run).pop(cached, None)
    flags = "--ignore_findings YOUR_FINDINGS --audit_file YOUR_AUDIT_FILE --output_dir OUT"
    run.results.card.command = run.results.card.command.replace("--output_dir OUT", flags, 1)
    select(run, head=None if run.folder.ledger.read().labels else BLIND)
    run.folder.write_settings(run.folder.stored_settings() | {"ignore_words": words, "ignore_cues": cue.definitions})
    write_text(run.folder.report, report_of(run))  # It names the cues from those settings.


def _fit_data(run: RunState, cue: NamedCue) -> FitData:
    """Read the training rows again, since the run keeps only their features."""
    others = {f"{split}_file": None for split in FILE_SPLITS if split != "train"}
    settings = resolve(run.folder.stored_settings() | others | {"new_classes": [], "disable_tqdm": True})
    task, layout = load_task(settings, run.layout.modality)[0], run.layout
    rows, train = task.splits["train"], run.labelled("train")
    if not np.array_equal(row_keys(rows, task.inputs, run.rows.ignore_case), run.rows.splits["train"].keys):
        raise UserError("The training rows have changed since the run. Train again, with --ignore_findings.")
    store = FeatureStore(run.pool.model, BATCH_SIZE, run.rows.precision, quiet=True)

    def sample(indices: np.ndarray) -> Sample:
        return Sample(stored_rows(rows, task.inputs, indices), train.labels[indices], layout.inputs)

    def encode(changed: Columns) -> np.ndarray:
        cells = as_dataset(list(zip(*changed.values(), strict=True)), layout.inputs)
        return store.features(RawRows(cells, run.preprocessor), "changed training rows")

    return FitData(train, encode=encode, cue=cue, sample=sample)
