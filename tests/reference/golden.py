"""golden.npz: the outputs of the authors' PyTorch networks on seeded weights and inputs.

The file stores only the vectors of each state dict. Kernels and matrices are drawn from `SEED`.
"""

import json
from pathlib import Path

import numpy as np

from experiments import seeded_weights

GOLDEN = np.load(Path(__file__).with_name("golden.npz"))
SEED = int(GOLDEN["seed"])
TILE_SIZES = (128, 256, 512)
BAG_SIZES = (3, 4, 10, 200)


def load_state_dict(network):
    """Returns the full state dict of "encoder" or "survival", with its aliased tensors."""
    layout = json.loads(str(GOLDEN[f"{network}/layout"]))
    return {
        name: GOLDEN[f"{network}/state/{source_name}"]
        if len(shape) < 2
        else seeded_weights.draw_weight(source_name, tuple(shape), SEED)
        for name, (source_name, shape) in layout.items()
    }


def compute_relative_error(actual, key):
    """Returns the norm of `actual - GOLDEN[key]` divided by the norm of `GOLDEN[key]`."""
    return np.linalg.norm(actual - GOLDEN[key]) / np.linalg.norm(GOLDEN[key])
