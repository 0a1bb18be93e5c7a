"""Small tables and images that tests write, and what a task made of them holds."""

import csv
import io

from PIL import Image

from hf_divbias.data.dataset_files import find_sources
from hf_divbias.data.files import FileReader
from hf_divbias.data.sources import read_dataset, read_task

THINGS = ["kettle", "lamp", "blanket", "ladder", "clock", "pillow"]
REVIEWS = [
    (f"the {thing} {verdict}", label)
    for thing in THINGS
    for verdict, label in (("works well for me", "good"), ("broke in a day", "bad"))
]
TEXTS = [text for text, _ in REVIEWS]


def delimited(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **options}).writerows(rows)
    return buffer.getvalue()


def write(path, content):
    """Write bytes, text, or rows as CSV."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else delimited(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def reviews(path, rows=REVIEWS):
    return write(path, [("text", "label"), *rows])


def paint(root, **colours):
    """Write an image of each colour at each of its paths."""
    for colour, names in colours.items():
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4), colour).save(root / name, "PNG")


def from_files(train, reader=None, **others):
    return read_task(reader or FileReader(), {"train": train, **others}, False, bundled=False)[0]


def from_folder(folder, reader=None, config=None):
    return read_dataset(reader or FileReader(), find_sources(str(folder), config), False)[0]


def rows_of(task, split="train"):
    """Return each row's inputs and label. An image is given by its colour."""
    rows, colours = task.splits[split], {(255, 0, 0): "red", (0, 0, 255): "blue"}
    columns = [rows[name][:] for name in task.inputs]
    if task.modality == "image":
        columns = [[colours[image.getpixel((0, 0))] for image in columns[0]]]
    labels = [] if split == "target" else [[task.classes[index] for index in rows["labels"]]]
    return list(zip(*columns, *labels, strict=True))


def sizes(task):
    return {name: len(rows) for name, rows in task.splits.items()}
