"""The heads that the training loop gives."""

from collections.abc import Mapping

from hf_divbias.heads.kind import Provenance
from hf_divbias.heads.pool import HeadKind


class Plain(HeadKind):
    """The control."""

    description, prior = "trained plainly", 1.0

    def describe(self, provenance: Provenance) -> str:
        if provenance.details.get("own"):
            return "the given classifier's own last layer"
        if provenance.details.get("start") == "names":
            return "made from the names of the classes, with no label"
        if "strength" in provenance.details:
            return "fitted plainly, as a class-balanced logistic regression"
        return self.description

    @staticmethod
    def provenance(details: Mapping[str, object] | None = None) -> Provenance:
        """Return that of a control."""
        return Provenance.model_validate({"kind": "plain", **(details or {})})


class Diverse(HeadKind):
    """Heads under the penalty on like input gradients."""

    description = "trained to look at other features than the other heads of its set (weight {weight:.3g})"

    def describe(self, provenance: Provenance) -> str:
        text = super().describe(provenance)
        return text.replace("features", "words or patches") if provenance.details.get("space") == "tokens" else text

    @staticmethod
    def provenance(details: Mapping[str, object]) -> Provenance:
        """Return that of a diverse head."""
        return Provenance.model_validate({"kind": "diverse", **details})
