"""A small audit of a run's control, which says what was wrong before the repair."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace

from safetensors.torch import load_file, save, save_file
from torch import Tensor

from hf_divbias.auditing.model import RowFunction
from hf_divbias.auditing.patches import REGION_MODEL
from hf_divbias.auditing.records import Audit
from hf_divbias.auditing.regions import with_regions
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import LEAST_BUDGET, find_shortcuts
from hf_divbias.auditing.vocabulary import Vocabulary
from hf_divbias.data.rows import Preprocessor
from hf_divbias.data.task import LABELS, Task
from hf_divbias.disk import cache_folder, cache_key, lock, staged
from hf_divbias.errors import UserError
from hf_divbias.features.store import backbone_identity
from hf_divbias.models.multi_head import CONTROL, MultiHeadModel

logger = logging.getLogger(__name__)

_MOST_MODEL_ROWS, _ROWS_PER_MODEL_ROW = 600, 4
_LEAST_FOR_REGIONS = 2000  # Images. Finding regions then adds at most a quarter to the time for their features.
MOST_READ = {"text": 4000, "image": 500}


def audit_control(model: MultiHeadModel, preprocessor: Preprocessor, task: Task, seed: int) -> Audit | None:
    """Audit on the training and target rows, unless they are too few. One process does this alone.

    The budget goes by their number and not by what was extracted, so that a cache or a restart changes no finding.
    """
    splits = {name: task.splits[name] for name in ("train", "target") if name in task.splits}
    budget = min(_MOST_MODEL_ROWS, sum(map(len, splits.values())) // _ROWS_PER_MODEL_ROW)
    if budget < LEAST_BUDGET:
        return None
    model, most = model.eval(), MOST_READ[task.modality]
    labels, control = splits["train"].with_format("arrow")[LABELS].to_numpy(), model.head_index(CONTROL)
    encode, batches = (
        model.encode if model.backbone is None else _cached_encode(model),
        (preprocessor, model.device),
    )
    try:
        train = Sample.of(splits["train"], task.inputs, labels, most)
        train = replace(train, vocabulary=Vocabulary.of(model.backbone, preprocessor.processor))
        if model.config.base_model == REGION_MODEL and sum(map(len, splits.values())) >= _LEAST_FOR_REGIONS:
            train = with_regions(train, model.device)
        return find_shortcuts(
            train,
            task.classes,
            RowFunction(lambda **inputs: model(features=encode(**inputs)).head_logits[:, control], *batches),
            target=Sample.of(splits["target"], task.inputs, most=most) if "target" in splits else None,
            features=RowFunction(encode, *batches),
            budget=budget,
            seed=seed,
        )
    except (UserError, OSError) as error:  # The training is worth keeping without it.
        logger.warning(f"The control was not audited. {error}")
        return None


def _cached_encode(model: MultiHeadModel) -> Callable[..., Tensor]:
    """Return `model.encode`, with each batch's features cached. Runs on the same rows edit them in the same way."""
    identity = backbone_identity(model)

    def encode(**inputs: Tensor) -> Tensor:
        digest = hashlib.sha256(save({name: value.cpu().contiguous() for name, value in inputs.items()})).hexdigest()
        path = cache_folder("audit") / f"{cache_key(identity, digest)}.safetensors"
        with lock(path):
            if not path.exists():
                with staged(path) as draft:
                    save_file({"features": model.encode(**inputs).cpu().contiguous()}, draft)
        return load_file(path)["features"].to(model.device)

    return encode
