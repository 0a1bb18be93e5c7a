"""PACS (Li, Yang, Song and Hospedales, ICCV 2017): seven classes in four styles."""

from dataclasses import dataclass

from hf_divbias.builders import domains
from hf_divbias.builders.base import Builder, Built, Context
from hf_divbias.builders.domains import DomainOptions
from hf_divbias.builders.sources import PACS
from hf_divbias.coercion import setting

CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
STYLES = {"art_painting": ("art",), "cartoon": (), "photo": (), "sketch": ()}


@dataclass
class PacsOptions(DomainOptions):
    """The options of `pacs`."""

    test_domain: str = setting("art_painting", "Left out: art_painting, cartoon, photo or sketch.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.test_domain = domains.require_domain(self.test_domain, STYLES)


def build(options: PacsOptions, context: Context) -> Built:
    """Read the official folders or the Hub's table, and leave one style out."""
    folder = PACS.local_copy(context.data_root)
    if folder and domains.domain_folders(folder, STYLES):
        rows = domains.read_folders(folder, STYLES, CLASSES)
    else:
        rows = domains.read_table(PACS, context.data_root, STYLES)
    return domains.leave_out(rows, options.test_domain, options, context.seed)


BUILDER = Builder(
    name="pacs",
    description=f"PACS: seven classes in four styles, or domains, of which one is left out. {domains.SPLITS}",
    task="image-classification",
    options=PacsOptions,
    build=build,
    sources=(PACS,),
    preset=domains.PRESET,
)
