"""A small audit of a run's control, which says what was wrong before the repair."""

import logging

from hf_divbias.auditing.model import RowFunction
from hf_divbias.auditing.records import Audit
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import LEAST_BUDGET, find_shortcuts
from hf_divbias.data.task import LABELS, Task
from hf_divbias.errors import UserError
from hf_divbias.models.multi_head import CONTROL
from hf_divbias.run.state import RunState

logger = logging.getLogger(__name__)

_MOST_MODEL_ROWS, _ROWS_PER_MODEL_ROW = 600, 4
_MOST_READ = {"text": 4000, "image": 500}


def audit_control(run: RunState, task: Task) -> Audit | None:
    """Audit on the training and target rows, unless they are too few. One process does this alone.

    The budget goes by their number and not by what was extracted, so that a cache or a restart changes no finding.
    """
    splits = {name: task.splits[name] for name in ("train", "target") if name in task.splits}
    budget = min(_MOST_MODEL_ROWS, sum(map(len, splits.values())) // _ROWS_PER_MODEL_ROW)
    if budget < LEAST_BUDGET:
        return None
    model, most = run.pool.model.eval(), _MOST_READ[task.modality]
    labels, control = splits["train"].with_format("arrow")[LABELS].to_numpy(), model.head_index(CONTROL)
    try:
        return find_shortcuts(
            Sample.of(splits["train"], task.inputs, labels, most),
            task.classes,
            RowFunction(lambda **inputs: model(**inputs).head_logits[:, control], run.preprocessor, model.device),
            target=Sample.of(splits["target"], task.inputs, most=most) if "target" in splits else None,
            features=RowFunction(model.encode, run.preprocessor, model.device),
            budget=budget,
            seed=run.results.seed,
        )
    except (UserError, OSError) as error:  # The training is worth keeping without it.
        logger.warning(f"The control was not audited. {error}")
        return None
