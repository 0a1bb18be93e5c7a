"""Score a run whose choices are made, and write all that follows from them."""

import io
import json
import shutil

from PIL import Image

from hf_divbias.data.rows import Batch
from hf_divbias.hub.export import ExportedModel, save_model
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.reporting.page import report_page
from hf_divbias.reporting.views import look_inside
from hf_divbias.run.cards import model_facts
from hf_divbias.run.run import Run
from hf_divbias.run.scoring import score
from hf_divbias.selection.rules import main_selection
from hf_divbias.storage import staged, write_text

_CHECKED_ROWS = 4


def conclude(run: Run, selections: list[str]) -> None:
    """Write `model/`, the models of these selection splits, the heads, the rows and the report."""
    folder, results, example = run.folder, run.results, _example_batch(run)
    results |= score(run)
    main = main_selection(results["selections"])
    head = results["selections"][main] if main else run.ids[0]
    views = look_inside(run.model, run.stored, results, run.ids, head, example)
    page = report_page(results, views, folder.path)
    for selection in dict.fromkeys([*selections, main]):
        facts = model_facts(results, selection)
        ExportedModel.of(run.model, run.processor, facts, example, facts.head).write(folder.model(selection))
    if folder.model(main) != folder.model():
        with staged(folder.model()) as draft:
            shutil.copytree(folder.model(main), draft)
    if run.num_diverse:
        run.model.config.selected_head = head if main else CONTROL
        with staged(folder.heads) as draft:
            save_model(run.model, run.processor, draft)
        run.stored.save(folder.rows)
    write_text(folder.report, page)


def write_results(run: Run) -> None:
    """Write results.json, which marks the run as finished."""
    write_text(run.folder.results, json.dumps(run.results, indent=1) + "\n")


def _example_batch(run: Run) -> Batch:
    rows = run.stored.examples.inputs[:_CHECKED_ROWS]
    rows = [[value if isinstance(value, str) else Image.open(io.BytesIO(value)) for value in row] for row in rows]
    return run.preprocessor([dict(zip(run.layout.inputs, row, strict=True)) for row in rows])
