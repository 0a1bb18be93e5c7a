"""Explain inferred environments: the cue that sets them apart, and a few rows of each."""

from collections.abc import Sequence

import numpy as np

from hf_divbias.auditing.control import MOST_READ
from hf_divbias.auditing.cue import Cue
from hf_divbias.auditing.division import dividing_cues
from hf_divbias.auditing.examples import Examples
from hf_divbias.auditing.records import BriefFinding, Example
from hf_divbias.auditing.regions import with_regions
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.use import Candidate
from hf_divbias.data.columns import Categories
from hf_divbias.data.rows import stored_rows
from hf_divbias.data.task import Task
from hf_divbias.heads.control import rare_classes_first
from hf_divbias.reporting.views import ShownEnvironment

_SHOWN_ROWS = 6


def explain_environments(
    task: Task, labels: np.ndarray, environments: Categories
) -> tuple[BriefFinding | None, list[ShownEnvironment]]:
    """Return the cue, if one is found, and rows of each environment from as many classes as can be, with it marked."""
    sample = Sample.of(task.splits["train"], task.inputs, labels, MOST_READ[task.modality])
    failed, shown = environments.codes[np.asarray(sample.indices)] == 1, []
    if not (found := dividing_cues(sample, failed)) and (sample := with_regions(sample)).patch_reader:
        found = dividing_cues(sample, failed)
    for code, name in enumerate(environments.names):
        members = np.flatnonzero(environments.codes == code)
        chosen = members[rare_classes_first(labels[members])[:_SHOWN_ROWS]]
        rows = Sample(stored_rows(task.splits["train"], task.inputs, chosen), labels[chosen], task.inputs, [*chosen])
        examples = _marked(Examples("train", rows, task.classes), [one.cue for one in found])
        shown.append(ShownEnvironment(name, len(members), examples))
    return _brief(found[0], sample, task.classes) if found else None, shown


def _marked(examples: Examples, cues: Sequence[Cue]) -> list[Example]:
    """Mark in each row the first of the cues that it has."""
    masks = {cue: cue.present(examples.sample) for cue in cues}
    return [examples.of(n, next((cue for cue in cues if masks[cue][n]), None)) for n in range(len(examples.sample))]


def _brief(found: Candidate, sample: Sample, classes: Sequence[str]) -> BriefFinding:
    cue = found.cue
    return BriefFinding(
        cue=cue.name,
        kind=cue.kind,
        column=sample.columns[cue.column] if sample.form == "pair" and cue.column is not None else None,
        class_name=classes[cue.label],
        status="suspected",
        in_class=found.correlation.in_class,
        elsewhere=found.correlation.elsewhere,
    )
