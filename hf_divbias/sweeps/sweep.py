"""Run the cells of a sweep as child processes, and gather their results."""

import logging
import shutil
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO

import yaml
from rich.console import Console

from hf_divbias.disk import write_text
from hf_divbias.errors import UserError, suggestion
from hf_divbias.processes import share_of_cores
from hf_divbias.sweeps import children
from hf_divbias.sweeps.plan import Cell, Plan, folder_name
from hf_divbias.sweeps.plots import write_heat_map, write_plot
from hf_divbias.sweeps.tables import (
    Row,
    console_table,
    default_figures,
    known_figures,
    read_figures,
    with_means,
    write_tables,
)
from hf_divbias.training.saving import numbered_checkpoints

logger = logging.getLogger(__name__)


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

    def drop_checkpoints(self) -> None:
        """Free their space once the run is finished: only resuming reads them."""
        if self.results.exists():
            for checkpoint in numbered_checkpoints(self.results.parent):
                shutil.rmtree(checkpoint, ignore_errors=True)  # Another sweep may be at it too.


def run_sweep(plan: Plan, output_dir: Path, command: children.Command, jobs: int = 1) -> list[str]:
    """Run the unfinished cells with `command`, `jobs` at a time, and tabulate and draw all finished ones.

    Returns:
        A sentence for each thing that went wrong.
    """
    if jobs < 1:
        raise UserError(f"jobs is {jobs}, but must be at least 1.")
    runs = {cell.key: _locate(cell, output_dir) for _, cells in plan.points for cell in cells}
    for run in runs.values():  # A sweep may have been stopped between a cell's end and this.
        run.drop_checkpoints()
    waiting = [run for run in runs.values() if not run.results.exists()]
    logger.info("%d of %d cells are finished already.", len(runs) - len(waiting), len(runs))
    failures = _run_all(waiting, command, min(jobs, len(waiting)))
    rows = []
    for point, cells in plan.points:
        paths = [runs[cell.key].results for cell in cells]
        rows.append(Row(point, [read_figures(path, plan.report) for path in paths if path.exists()]))
    figures, unknown = _choose_figures(plan, rows)
    table = with_means(rows, plan.mean_over) if plan.mean_over else rows
    write_tables(table, figures, output_dir)
    _draw(plan, rows, figures, output_dir)
    for run in runs.values():
        for picture in run.results.parent.glob("*.png"):
            (output_dir / "heads").mkdir(exist_ok=True)
            shutil.copyfile(picture, output_dir / "heads" / f"{folder_name(run.cell)}-{picture.name}")
    Console().print(console_table(table, figures))
    return failures + unknown


def _draw(plan: Plan, rows: Sequence[Row], figures: Sequence[str], output_dir: Path) -> None:
    plot, heat_map = output_dir / "plot.png", output_dir / "heat_map.png"
    for path in (plot, heat_map):
        path.unlink(missing_ok=True)
    if plan.x and figures:
        write_plot(rows, figures, plan.x, plot)
        if plan.y:
            write_heat_map(rows, figures, plan.x, plan.y, heat_map)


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


def _run_all(runs: Sequence[_Run], command: children.Command, jobs: int) -> list[str]:
    """Return a sentence for each run that failed."""
    waiting, failures = deque(runs), []
    running: dict[BaseProcess, _Run] = {}
    try:
        while waiting or running:
            if waiting and len(running) < jobs:
                run = waiting.popleft()
                if process := _start(run, command, jobs):
                    running[process] = run
                elif not run.results.exists():
                    waiting.append(run)
                else:
                    run.drop_checkpoints()
            time.sleep(0.1)
            for process in [process for process in running if not process.is_alive()]:
                failures += _conclude(running.pop(process), process.exitcode)
    finally:
        for process in running:
            process.kill()  # A run goes on from its last checkpoint, however it was stopped.
            process.join()
    return failures


def _start(run: _Run, command: children.Command, jobs: int) -> BaseProcess | None:
    """Start the run, unless another sweep is at it or has finished it."""
    run.folder.mkdir(parents=True, exist_ok=True)
    with run.log.open("ab") as log:
        if not _claim(log) or run.results.exists():
            return None
        recipe, output_dir = run.folder / "cell.yaml", run.results.parent
        write_text(recipe, yaml.safe_dump(dict(run.cell.values), sort_keys=False))
        words = ["train", str(recipe), "--output_dir", str(output_dir)]
        if jobs > 1 and not run.cell.values.get("num_threads"):
            words += ["--num_threads", str(share_of_cores(jobs))]
        if output_dir.exists():
            words.append("--resume_from_checkpoint")
        logger.info("%s %s", "Resuming" if output_dir.exists() else "Starting", run.cell.title)
        return children.start(command, words, log)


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


def _conclude(run: _Run, status: int | None) -> list[str]:
    if run.results.exists():
        run.drop_checkpoints()
        logger.info("Finished %s", run.cell.title)
        return []
    reason = children.failure_of(run.log)
    logger.warning("Failed %s", run.cell.title)
    return [f"The cell {run.cell.title} failed with status {status} (see {run.log}). {reason}".strip()]
