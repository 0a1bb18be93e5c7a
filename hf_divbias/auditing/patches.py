"""Describe the patches of images with a pretrained vision transformer, whichever model is audited."""

import hashlib
from collections.abc import Iterable
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm.auto import tqdm
from transformers import AutoModel

from hf_divbias.disk import cache_folder, cache_key, lock, staged
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import loading

REGION_MODEL = "facebook/dinov2-small"
SMALLEST_SIDE = 64  # In smaller images, a patch would have too few pixels to show anything.
CELLS = 11  # Patches along each side: half as many in all as DINOv2 usually reads.

_BATCH_SIZE, _KEPT_IN_MEMORY = 16, 4000
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class PatchReader:
    """Gives each image's last patch tokens, in 8 bits. They are cached on disk by the image's pixels."""

    def __init__(self, name: str, device: torch.device | None = None) -> None:
        with loading(name):
            self.model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).eval()
        if not isinstance(patch := getattr(self.model.config, "patch_size", None), int):
            raise UserError(f"The model {name} is no vision transformer, so it cannot find regions.")
        self.name, self.side = str(Path(name).absolute()) if Path(name).is_dir() else name, CELLS * patch
        sums = [round(float(weight.detach().flatten()[:64].double().sum()), 6) for weight in self.model.parameters()]
        self.identity = cache_key(sums, CELLS)
        self.model.to(device or "cpu")
        self._known: dict[str, np.ndarray] = {}

    def __call__(self, images: Iterable[Image.Image], total: int | None = None) -> np.ndarray:
        """Return (images, CELLS * CELLS, width). The whole image is read, squeezed into a square."""
        waiting, found = iter(images), []
        with tqdm(desc="Finding regions", total=total, unit="image", delay=2, disable=None) as progress:
            while batch := list(islice(waiting, _BATCH_SIZE)):
                found += self._batch([np.asarray(image.resize((self.side, self.side))) for image in batch])
                progress.update(len(batch))
        return np.array(found)

    def _batch(self, squares: list[np.ndarray]) -> list[np.ndarray]:
        if len(self._known) > _KEPT_IN_MEMORY:
            self._known.clear()
        keys = [hashlib.sha256(square.tobytes()).hexdigest()[:32] for square in squares]
        folder = cache_folder("patches") / self.identity
        paths = {key: folder / f"{key}.npy" for key in keys if key not in self._known}
        self._known |= {key: np.load(path) for key, path in paths.items() if path.exists()}
        if new := {key: square for key, square in zip(keys, squares, strict=True) if key not in self._known}:
            self._known |= dict(zip(new, self._encode(np.array([*new.values()])), strict=True))
            with lock(folder):
                for key in new:
                    with staged(paths[key]) as draft, draft.open("wb") as file:
                        np.save(file, self._known[key])
        return [self._known[key] for key in keys]

    @torch.no_grad()
    def _encode(self, squares: np.ndarray) -> np.ndarray:
        pixels = torch.from_numpy((squares / np.float32(255) - _MEAN) / _DEVIATION).permute(0, 3, 1, 2)
        resizing = {} if self.model.config.model_type.startswith("dino") else {"interpolate_pos_encoding": True}
        tokens = self.model(pixel_values=pixels.to(self.model.device), **resizing).last_hidden_state[:, -(CELLS**2) :]
        return (127 * tokens / tokens.abs().amax(2, keepdim=True)).round().to(torch.int8).cpu().numpy()


@cache
def patch_reader(name: str, device: torch.device | None = None) -> PatchReader:
    """Return the reader of that model, which is loaded once."""
    return PatchReader(name, device)
