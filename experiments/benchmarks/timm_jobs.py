"""Times a timm ViT, called as TRIDENT calls it. The tiles are JPEG files in place of a slide."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image
from torchvision import transforms

from dcmil_jax.runtime.threads import get_thread_count
from experiments import seeded_vit
from experiments.benchmarks.timing import Measurements, measure_marginal_rate
from experiments.benchmarks.workloads import Sizes

_BATCH_SIZE = 64
_WORKER_FRACTION = 0.75


class _TileDataset(torch.utils.data.Dataset):
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._transform = transforms.Compose(
            [
                transforms.Resize(seeded_vit.INPUT_PX),
                transforms.ToTensor(),
                transforms.Normalize(seeded_vit.MEAN, seeded_vit.STD),
            ]
        )

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        with Image.open(self._paths[index]) as image:
            return self._transform(image.convert("RGB"))


def create_tile_encoder(
    directory: Path, device: str, worker_count: int
) -> Callable[[Sequence[Path]], np.ndarray]:
    """Returns a function from one slide's JPEG files to its features."""
    config = json.loads((directory / "config.json").read_bytes())
    model = timm.create_model(config["architecture"], **config["model_args"])
    model.load_state_dict(safetensors.torch.load_file(directory / "model.safetensors"))
    model.eval().to(device)

    def encode_tiles(paths: Sequence[Path]) -> np.ndarray:
        loader = torch.utils.data.DataLoader(
            _TileDataset(paths),
            _BATCH_SIZE,
            num_workers=worker_count,
            multiprocessing_context="fork" if worker_count else None,
        )
        with torch.inference_mode(), torch.autocast(device, torch.float16, device == "cuda"):
            return np.concatenate([model(images.to(device)).cpu().numpy() for images in loader])

    return encode_tiles


def measure_vit_encoding(
    sizes: Sizes, is_cpu: bool, vit_directory: Path, jpeg_directory: Path
) -> Measurements:
    if not (is_cpu or torch.cuda.is_available()):
        return {"skipped": "PyTorch finds no GPU"}
    worker_count = max(1, int(_WORKER_FRACTION * get_thread_count(None)))
    encode_tiles = create_tile_encoder(vit_directory, "cpu" if is_cpu else "cuda", worker_count)
    paths = sorted(jpeg_directory.iterdir())

    def encode_slide(tile_count: int) -> int:
        return len(encode_tiles([paths[index % len(paths)] for index in range(tile_count)]))

    rates = measure_marginal_rate(encode_slide, *sizes.vit_tile_counts, sizes.duration_seconds)
    return rates | {"device_gb": None if is_cpu else torch.cuda.max_memory_allocated() / 1e9}
