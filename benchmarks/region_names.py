"""Whether SigLIP 2 can name an audit's regions of BAR. The names are printed, and the regions drawn, to be compared.

python benchmarks/region_names.py AUDIT_FOLDER --data_root DATA --output_file regions.png

`regions.py` makes such a folder. Each region is shown alone in four images, and gets the nearest of `NAMES`.
"""

import time
from pathlib import Path

import numpy as np
import torch
from datasets import load_dataset
from PIL import Image
from runs import data_flags, print_table
from transformers import AutoImageProcessor, AutoModel

from hf_divbias.auditing.definitions import FINDINGS, restore_cue
from hf_divbias.auditing.records import Audit
from hf_divbias.auditing.sample import Sample
from hf_divbias.models.names import text_tower_features

MODEL, IMAGES, SIDE = "google/siglip2-base-patch16-224", 4, 110
NAMES = """sky, clouds, water, the sea, underwater, a river, a lake, a swimming pool, a beach, sand, dirt, mud, rock,
a cliff, mountains, snow, ice, grass, a field, trees, a forest, leaves, flowers, a desert, a road, asphalt, a street,
a race track, a sports field, a stadium, a crowd, buildings, a wall, a fence, a floor, a table, a window, a room, wood,
metal, fabric, paper, text, a logo, a sign, a person, a face, hands, legs, clothes, a helmet, an animal, a dog, a bird,
a fish, a horse, a car, a motorbike, a bicycle, a boat, a plane, a wheel, a pole, a rope, a ball, food, a machine"""


@torch.no_grad()
def main() -> None:
    """Print the table, and draw one line of images for each of its rows."""
    parser = data_flags(__doc__)
    parser.add_argument("audit", type=Path)
    parser.add_argument("--output_file", type=Path, required=True)
    given, names = parser.parse_args(), [name.strip() for name in NAMES.split(",")]
    found, rows = (
        Audit.model_validate_json((given.audit / FINDINGS).read_bytes()),
        load_dataset(str(given.data_root / "bar")),
    )
    train = Sample.of(rows["train"], ["image"])
    findings = [one for one in (*found.shortcuts, *found.cleared) if one.kind == "region"]
    began, texts = time.process_time(), text_tower_features(MODEL, [f"this is a photo of {name}." for name in names])
    tower, processor = AutoModel.from_pretrained(MODEL).vision_model, AutoImageProcessor.from_pretrained(MODEL)
    sheet, table = Image.new("RGB", (IMAGES * SIDE, len(findings) * SIDE)), []
    for line, one in enumerate(findings):
        region = restore_cue(one.definition, train)
        areas = region.areas(train)
        larger = np.argsort(-areas)[: max(IMAGES, region.present(train).sum() // 2)]
        images = [region._alone(train.image(part[0])) for part in np.array_split(larger, IMAGES)]
        features = torch.nn.functional.normalize(tower(**processor(images, return_tensors="pt")).pooler_output)
        table.append(
            {"Region": one.cue, "Class": one.class_name, "Name": names[(texts @ features.mean(0).numpy()).argmax()]}
        )
        for column, image in enumerate(images):
            sheet.paste(image.resize((SIDE, SIDE)), (column * SIDE, line * SIDE))
    sheet.save(given.output_file)
    print_table(table)
    print(f"{time.process_time() - began:.0f} CPU seconds")


if __name__ == "__main__":
    main()
