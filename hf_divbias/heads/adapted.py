"""The head that the `Adapter` makes, as a pool holds and describes it."""

from hf_divbias.heads.kind import Provenance
from hf_divbias.heads.pool import HeadKind
from hf_divbias.models.multi_head import CONTROL

CORRECTED, SELF_TRAINED = "corrected", "self-trained"  # The hypotheses that start from the control and change it.


class Adapted(HeadKind):
    """Its details hold each hypothesis's share under `of`, and under `base` any head that replaced the control."""

    def describe(self, provenance: Provenance) -> str:
        base = f"the head {name}" if (name := provenance.details.get("base")) else "the control"
        texts = {
            CONTROL: base,
            CORRECTED: f"{base}, corrected by the labels",
            SELF_TRAINED: f"{base}, moved towards the target's clusters",
        }
        shares = provenance.details.get("of", {}).items()
        parts = "; ".join(f"{texts.get(name, f'the head {name}')} ({share:.0%})" for name, share in shares)
        return "adapted to the target rows" + f", from {parts}" * bool(parts)
