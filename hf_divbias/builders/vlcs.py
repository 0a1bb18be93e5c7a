"""VLCS (Fang, Xu and Rockmore, ICCV 2013): five classes in photographs from four collections."""

from dataclasses import dataclass, replace

from hf_divbias.builders import domains
from hf_divbias.builders.base import Builder, Built, Context
from hf_divbias.builders.domains import DomainOptions
from hf_divbias.builders.sources import VLCS
from hf_divbias.coercion import setting
from hf_divbias.errors import UserError

CLASSES = ("bird", "car", "chair", "dog", "person")
COLLECTIONS = {"Caltech101": ("CALTECH",), "LabelMe": (), "SUN09": ("SUN",), "VOC2007": ("PASCAL", "VOC")}


@dataclass
class VlcsOptions(DomainOptions):
    """The options of `vlcs`."""

    test_domain: str = setting("VOC2007", "Left out: Caltech101, LabelMe, SUN09 or VOC2007.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.test_domain = domains.require_domain(self.test_domain, COLLECTIONS)


def build(options: VlcsOptions, context: Context) -> Built:
    """Read the official folders or a table, which may lack some collections, and leave one collection out."""
    folder = VLCS.local_copy(context.data_root)
    if folder is None:
        raise UserError(
            "VLCS was not found, and no Hub copy is known. Set --data_root to a folder that holds VLCS/, with "
            f"{', '.join(COLLECTIONS)} (or CALTECH, LABELME, SUN, PASCAL) in it."
        )
    if domains.domain_folders(folder, COLLECTIONS):
        return domains.leave_out(
            domains.read_folders(folder, COLLECTIONS, CLASSES), options.test_domain, options, context.seed
        )
    rows = domains.read_table(VLCS, context.data_root, COLLECTIONS)
    present = sorted(set(rows["environment"][:]))
    if options.test_domain not in present or len(present) < 2:
        raise UserError(
            f"{folder} holds {', '.join(present)}. It needs {options.test_domain}, and another to train on."
        )
    built = domains.leave_out(rows, options.test_domain, options, context.seed)
    partial = [f"This copy of VLCS is partial: it holds only {', '.join(present)}."] * (len(present) < len(COLLECTIONS))
    return replace(built, notes=(*built.notes, *partial))


BUILDER = Builder(
    name="vlcs",
    description=f"VLCS: five classes in four photo collections, or domains, of which one is left out. {domains.SPLITS}",
    task="image-classification",
    options=VlcsOptions,
    build=build,
    sources=(VLCS,),
    preset=domains.PRESET,
)
