"""Run the cells of a sweep as child processes, and gather their results."""

import logging
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import yaml

from hf_divbias.errors import UserError, suggestion
from hf_divbias.processes import share_of_cores
from hf_divbias.reporting.sweep import Row, default_figures, known_figures, read_figures, write_plot, write_tables
from hf_divbias.storage import write_text
from hf_divbias.workflows.sweep_plan import Cell, Plan, folder_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """A sweep's table, and a sentence for each thing that went wrong."""

    rows: list[Row]
    figures: list[str]
    problems: list[str]


@dataclass(frozen=True)
class _Run:
    """A cell and its folder, which holds cell.yaml, train.log and the run folder `run`."""

    cell: Cell
    folder: Path

    @property
    def results(self) -> Path:
        return self.folder / "run" / "results.json"

    @property
    def log(self) -> Path:
        return self.folder / "train.log"


def run_sweep(plan: Plan, output_dir: Path, jobs: int = 1) -> Outcome:
    """Run the unfinished cells, `jobs` at a time, and write the tables and the plot of all that have finished."""
    if jobs < 1:
        raise UserError(f"jobs is {jobs}, but must be at least 1.")
    runs = {cell.key: _locate(cell, output_dir) for _, cells in plan.points for cell in cells}
    waiting = [run for run in runs.values() if not run.results.exists()]
    logger.info("%d of %d cells are finished already.", len(runs) - len(waiting), len(runs))
    failures = _run_all(waiting, min(jobs, len(waiting)))
    rows = []
    for point, cells in plan.points:
        paths = [runs[cell.key].results for cell in cells]
        rows.append(Row(point, [read_figures(path) for path in paths if path.exists()]))
    figures, unknown = _choose_figures(plan, rows)
    write_tables(rows, figures, output_dir)
    if plan.x and figures:
        write_plot(rows, figures, plan.x, output_dir / "plot.png")
    else:
        (output_dir / "plot.png").unlink(missing_ok=True)
    return Outcome(rows, figures, failures + unknown)


def _locate(cell: Cell, output_dir: Path) -> _Run:
    """Look for the key alone: the rest of a folder's name changes when the grid gains an axis."""
    cells = output_dir / "cells"
    return _Run(cell, next(cells.glob(f"*-{cell.key}"), cells / folder_name(cell)))


def _choose_figures(plan: Plan, rows: Sequence[Row]) -> tuple[list[str], list[str]]:
    known = known_figures(rows)
    asked = plan.report or default_figures(rows)
    unknown = [path for path in asked if known and path not in known]
    problems = [f"No results.json has the number {path!r} to report.{suggestion(path, known)}" for path in unknown]
    return [path for path in asked if path in known], problems


def _run_all(runs: Sequence[_Run], jobs: int) -> list[str]:
    """Return a sentence for each run that failed."""
    waiting, failures = deque(runs), []
    running: dict[subprocess.Popen[bytes], _Run] = {}
    try:
        while waiting or running:
            if waiting and len(running) < jobs:
                run = waiting.popleft()
                if process := _start(run, jobs):
                    running[process] = run
                elif not run.results.exists():
                    waiting.append(run)
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                failures += _conclude(running.pop(process), process.returncode)
    finally:
        for process in running:
            process.kill()  # A run goes on from its last checkpoint, however it was stopped.
            process.wait()
    return failures


def _start(run: _Run, jobs: int) -> subprocess.Popen[bytes] | None:
    """Start the run, unless another sweep is at it or has finished it."""
    run.folder.mkdir(parents=True, exist_ok=True)
    with run.log.open("ab") as log:
        if not _claim(log) or run.results.exists():
            return None
        recipe, output_dir = run.folder / "cell.yaml", run.results.parent
        write_text(recipe, yaml.safe_dump(dict(run.cell.values), sort_keys=False))
        command = [sys.executable, "-m", "hf_divbias", "train", str(recipe), "--output_dir", str(output_dir)]
        if jobs > 1 and not run.cell.values.get("num_threads"):
            command += ["--num_threads", str(share_of_cores(jobs))]
        if output_dir.exists():
            command.append("--resume_from_checkpoint")
        logger.info("%s %s", "Resuming" if output_dir.exists() else "Starting", run.cell.title)
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT)


def _claim(log: IO[bytes]) -> bool:
    """Lock the log. The child inherits the lock with the file, so it holds even if this process is killed."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # Some network file systems have no locks.
            pass
    return True


def _conclude(run: _Run, status: int) -> list[str]:
    if run.results.exists():
        logger.info("Finished %s", run.cell.title)
        return []
    lines = run.log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
    reason = next((line for line in reversed(lines) if line.startswith("error: ")), "") if status == 2 else lines[-1]
    logger.warning("Failed %s", run.cell.title)
    return [f"The cell {run.cell.title} failed with status {status} (see {run.log}). {reason}".strip()]
