"""List a run's versions, and bring one back."""

import logging
from dataclasses import replace

from pandas import DataFrame

from hf_divbias.run.conclude import report_of
from hf_divbias.run.state import RunState
from hf_divbias.run.targets import forget_estimates
from hf_divbias.storage.folder import RunFolder
from hf_divbias.storage.results import Results
from hf_divbias.storage.versions import Version, find_version, versions_of, write_version

logger = logging.getLogger(__name__)


def history(folder: RunFolder) -> DataFrame:
    """Return a row for each version, oldest first."""
    results = folder.read_results()
    RunState.require_pool(folder, results)
    return DataFrame([_facts(one, results.model_version) for one in versions_of(folder).values()])


def _facts(version: Version, in_use: int | None) -> dict[str, object]:
    estimate, gain = version.estimate, version.gain
    return {
        "version": version.number,
        "in_use": version.number == in_use,
        "time": version.time,
        "target": version.target,
        "target_number": version.target_number,
        "labels": len(version.labelled),
        "target_labels": len(version.labelled) - version.earlier,
        "classes": len(version.classes),
        "head": version.head,
        "metric": version.metric,
        "estimate": estimate.value if estimate else float("nan"),
        "low": estimate.low if estimate else float("nan"),
        "high": estimate.high if estimate else float("nan"),
        "gain": gain.value if gain else float("nan"),
    }


def restore(run: RunState, number: int) -> None:
    """Put a version's model, heads and scores back. The labels and the current target stay. `run` is then outdated."""
    folder, now = run.folder, run.results
    version, answers = find_version(folder, number), folder.ledger.read()
    with folder.update() as new:
        write_version(folder, version, new.path)
        results = Results.read(new.results)
        then, results.data.bad_rows = results.target, now.data.bad_rows
        results.unused_labels = len(answers.labels.keys() - set(version.labelled))
        if lost := [name for name in now.classes if name not in results.classes]:
            logger.warning(f"Warning: version {number} never answers these classes: {', '.join(lost)}.")
        back = replace(run, pool=RunState.load_pool(new, results, use_cpu=True)[0], results=results)
        if now.target and (then is None or then.number != now.target.number):
            results.target = now.target.model_copy(update={"adapted_to": then.adapted_to if then else None})
            forget_estimates(back)
        if changed := results.classes != now.classes:  # The stored labels are indices of the classes.
            known = [row for row, entry in answers.labels.items() if entry.label in results.classes]
            back.take_labels(
                replace(answers, history={row: answers.history[row] for row in known}), classes=results.classes
            )
        back.rows.save(new.rows, ["selection"] * changed)
        new.report.write_text(report_of(back), encoding="utf-8")
        results.write(new.results)
