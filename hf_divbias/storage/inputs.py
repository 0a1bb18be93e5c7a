"""The texts or images of labelled rows, which a run keeps if its model may be fine-tuned."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset
from pyarrow import parquet

from hf_divbias.data.images import Stored
from hf_divbias.data.rows import stored_rows
from hf_divbias.errors import UserError


def save_inputs(path: Path, rows: Dataset, columns: tuple[str, ...], indices: np.ndarray) -> None:
    """Write these rows' inputs and indices to a Parquet file. Images that lie in files stay there."""
    cells = [list(map(_absolute, row)) for row in stored_rows(rows, columns, indices)]
    parquet.write_table(pa.table({"index": indices, "inputs": cells}), path)


def load_inputs(path: Path) -> tuple[np.ndarray, list[list[str | Stored]]]:
    """Return what `save_inputs` was given: the indices, and each row's inputs."""
    table = parquet.read_table(path).to_pydict()
    for image in (cell for row in table["inputs"] for cell in row if isinstance(cell, dict)):
        if image["bytes"] is None and "://" not in image["path"] and not Path(image["path"]).is_file():
            raise UserError(
                f"Fine-tuning needs the images of {path.stem}, and {image['path']} is gone. Put them back, or add "
                "--fine_tune false."
            )
    return np.array(table["index"]), table["inputs"]


def _absolute(cell: str | Stored) -> str | Stored:
    if isinstance(cell, str) or cell["bytes"] is not None or "://" in cell["path"]:
        return cell
    return {"bytes": None, "path": str(Path(cell["path"]).absolute())}
