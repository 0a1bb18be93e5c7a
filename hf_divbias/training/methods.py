"""The values of `--method`. Each is imported when it is asked for, so that listing them needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from jinja2 import Template

if TYPE_CHECKING:
    from hf_divbias.hub.model_card import CardFacts

METHODS = {
    "adapt": "hf_divbias.training.adapt:ADAPT",
    "diverse": "hf_divbias.training.diversity:DIVERSE",
    "irm": "hf_divbias.training.irm:IRM",
    "vrex": "hf_divbias.training.irm:VREX",
    "erm": "hf_divbias.training.irm:ERM",
    "group_dro": "hf_divbias.training.group_dro:GROUP_DRO",
    "dfr": "hf_divbias.training.dfr:DFR",
    "afr": "hf_divbias.training.afr:AFR",
}


@dataclass(frozen=True)
class Method:
    """A way to train. Its settings are those of its trainer's `config_class`.

    Attributes:
        trainer: A subclass of `BaseTrainer`.
        summary: Ends the sentence "This model was ...".
        about: Markdown for the model card, with its citation. It is a Jinja template, which is given `settings`.
        limit: A sentence for the card's limits.
        fixed: Settings that it overrides.
        pooled: Whether it gives a pool of heads to select from, the control among them.
        plain: Whether it is itself the control.
        with_environments: Whether environments, given or inferred, have a place in it.
    """

    trainer: type[Any]
    summary: str
    about: str = ""
    limit: str = ""
    fixed: Mapping[str, object] = field(default_factory=dict)
    pooled: bool = False
    plain: bool = False
    with_environments: bool = False


def get_method(name: str) -> Method:
    """Return one of `METHODS`."""
    return resolve_name(METHODS[name])


def with_method_text(facts: "CardFacts") -> "CardFacts":
    """Add what a card says of the method, if that is a registered one."""
    if facts.method not in METHODS:
        return facts
    method = get_method(facts.method)
    about = Template(method.about).render(settings=facts.settings)
    return replace(facts, about=about, limit=method.limit, pooled=method.pooled, plain=method.plain)
