"""timm.npz: timm's outputs on seeded weights and tiles.

To regenerate it, install timm and run `python -m tests.encoders.timm_golden`.
"""

import functools
import json
from pathlib import Path

import numpy as np

from experiments import seeded_weights

GOLDEN_PATH = Path(__file__).with_name("timm.npz")
VARIANTS = ("resnet18", "resnet34", "resnet50")
TILES = seeded_weights.draw_tiles(48, 0, 2)  # At 48 px, the last stage halves an odd side.


def draw_tensor(name, shape):
    """No batch norm is the identity, and the residual sums have a magnitude near 1."""
    if name.endswith("num_batches_tracked"):
        return np.array(7)
    if len(shape) > 1:
        return seeded_weights.draw_weight(name, shape, 0)
    noise = 0.1 * seeded_weights.draw_normal(name, shape, 0)
    return np.exp(noise) if name.endswith("var") else noise + 0.6 * name.endswith("weight")


@functools.cache
def create_state_dict(variant):
    shapes = json.loads(str(np.load(GOLDEN_PATH)[f"{variant}/layout"]))
    return {name: draw_tensor(name, shape) for name, shape in shapes.items()}


def compute_timm_features(model, tiles):
    import torch

    mean, std = (np.float32(model.pretrained_cfg[name]) for name in ("mean", "std"))
    images = torch.from_numpy((tiles / np.float32(255) - mean) / std).permute(0, 3, 1, 2)
    with torch.no_grad():
        return model.forward_head(model.eval().forward_features(images), pre_logits=True).numpy()


def write_golden_file():
    import timm
    import torch

    arrays = {"timm_version": timm.__version__}
    for variant in VARIANTS:
        model = timm.create_model(f"{variant}.a1_in1k", pretrained=False)
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        model.load_state_dict(
            {name: torch.from_numpy(draw_tensor(name, shape)) for name, shape in shapes.items()}
        )
        arrays[f"{variant}/layout"] = json.dumps(shapes)
        arrays[f"{variant}/features"] = compute_timm_features(model, TILES)
    np.savez_compressed(GOLDEN_PATH, **arrays)


if __name__ == "__main__":
    write_golden_file()
