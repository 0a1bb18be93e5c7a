"""Check the texts that a finished run is given by `ask`, `label` and `select`."""

from collections.abc import Iterable, Mapping, Sequence

from hf_divbias.data.images import Stored
from hf_divbias.data.rows import as_dataset
from hf_divbias.data.text_checks import check_texts
from hf_divbias.run.backbones import advice
from hf_divbias.run.state import RunState
from hf_divbias.storage.ledger import Entry, Event
from hf_divbias.storage.target import Target


def check_target(run: RunState, target: Target) -> Target:
    """Say how many of the target's rows are cut, and warn if the run's backbone cannot read them. Return it."""
    if run.layout.modality == "text":
        _check(run, {target.index.name: target.inputs(range(len(target.ids)))})
    return target


def check_labelled(run: RunState, entries: Iterable[Entry]) -> None:
    """Do the same for the rows that these entries label, file by file."""
    files: dict[str, list[list[str]]] = {}
    for entry in entries if run.layout.modality == "text" else ():
        if entry.event == Event.LABEL and entry.inputs:
            files.setdefault(entry.source, []).append(entry.inputs)
    _check(run, files)


def _check(run: RunState, files: Mapping[str, Sequence[Sequence[str | Stored]]]) -> None:
    columns = run.layout.inputs
    tables = {name: as_dataset(rows, columns) for name, rows in files.items()}
    check_texts(run.preprocessor, tables, advice(run.pool.model.config.base_model, columns))
