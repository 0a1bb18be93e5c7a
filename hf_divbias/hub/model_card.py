"""The card of an exported model. It holds no row of the data and no local path."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers import PreTrainedModel

from hf_divbias.hub.upload import UNPUBLISHED
from hf_divbias.metrics.scores import METRICS, GroupScore, Scores, SplitScores

_TEMPLATE = Path(__file__).parent / "templates" / "model_card.md"
_METRICS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro-F1",
    "worst_group_accuracy": "Worst-group accuracy",
}


@dataclass(frozen=True)
class CardFacts:
    """What a card says beyond the model's own configuration.

    Attributes:
        choice: Sentences on how `head` was chosen; empty if nothing chose it.
        headline, figures: The run's verdict on this model, in plain sentences.
        metric: What the verdict goes by.
        estimated: Whether its figures are an estimate from the labels.
        dataset: The name of a built-in data set or a Hub id. None stands for the user's own data.
        sources: The Hub ids of the data.
        splits: This model's scores by split.
        command: The command that repeats the run.
        shows_groups: Whether it may name groups, which are values from the rows. Otherwise it names only the classes.
        audited: The kinds of cue that the run's control was audited for. The findings quote users' rows, and stay out.
        inferred: Whether the environments were inferred.
        start: `model` or `names`, if the run started from those and had no training rows.
        about: This and what follows come from the `Method`.
    """

    method: str
    settings: Mapping[str, object] = field(default_factory=dict)
    head: str | None = None
    choice: str = ""
    headline: str = ""
    figures: Sequence[str] = ()
    metric: str = "accuracy"
    estimated: bool = False
    dataset: str | None = None
    sources: Sequence[str] = ()
    splits: Mapping[str, SplitScores] = field(default_factory=dict)
    command: str | None = None
    pair: bool = False
    shows_groups: bool = False
    audited: Sequence[str] = ()
    inferred: bool = False
    start: str | None = None
    about: str = ""
    limit: str = ""
    pooled: bool = False
    plain: bool = False


def escaped(text: object) -> str:
    """Return `text` on one line, in a form that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", " ".join(str(text).split()))


def hub_id(name: str | None) -> str | None:
    """Return `name` if it is a Hub id, and None if it is or may be a local path."""
    return name if name and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not Path(name).exists() else None


def model_card(facts: CardFacts, model: PreTrainedModel, repo_id: str | None = None, prompt: str = "") -> ModelCard:
    """Return the card of `model`, whose tokenizer puts `prompt` before each text."""
    config = model.config
    task = "text-classification" if model.main_input_name == "input_ids" else "image-classification"
    base_model = hub_id(getattr(config, "base_model", None) or config.name_or_path)
    results = [
        EvalResult(
            task_type=task,
            dataset_type=facts.dataset or "private",
            dataset_name=facts.dataset or "private data",
            dataset_split=split,
            metric_type=metric,
            metric_name=title,
            metric_value=round(getattr(scores, metric), 4),
        )
        for split, scores in facts.splits.items()
        for metric, title in _METRICS.items()
    ]
    data = ModelCardData(
        base_model=base_model,
        datasets=list(facts.sources) or None,
        eval_results=results or None,
        library_name="transformers",
        model_name=f"{(facts.dataset or 'classifier').rpartition('/')[2]}-{facts.method}",
        pipeline_tag=task,
        tags=["hf-divbias", facts.method],
    )
    return ModelCard.from_template(
        data,
        template_path=str(_TEMPLATE),
        title=data.model_name,
        facts=facts,
        classes=list(config.id2label.values()),
        own_class=config.model_type.startswith("hf_divbias"),
        prompt=prompt,
        location=repo_id or UNPUBLISHED,
        parts=partial(_parts, by_group=facts.shows_groups),
        metric_name=METRICS[facts.metric],
        text=escaped,
        percent=lambda fraction: f"{100 * fraction:.1f}",
    )


def _parts(scores: Scores, by_group: bool) -> dict[str, GroupScore]:
    if by_group:
        return scores.groups
    return {name: GroupScore(rows=own.rows, accuracy=own.recall) for name, own in scores.classes.items() if own.rows}
