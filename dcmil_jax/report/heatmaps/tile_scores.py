"""The per-tile risk and saliency of one slide: the input of every heatmap."""

import dataclasses
import math
from pathlib import Path
from typing import Self

import numpy as np

_MAX_SALIENCY_CELLS = 2**19


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileScores:
    """The scores of one slide's tiles."""

    slide_id: str
    xy: np.ndarray
    """(tile, 2): the top-left corners, in `unit`."""
    side: float
    """The side of a tile, in `unit`."""
    unit: str = "level0_px"
    """Either "level0_px" or "um"."""
    risk: np.ndarray
    """(tile,): higher risk means an earlier event."""
    instance_indices: np.ndarray
    """(tile,): the index, within the slide's features, of the instance that contains each tile."""
    saliency: tuple[np.ndarray, ...] = ()
    """For each magnification, (tile, cell, cell): the sigmoid of the branch's CAM."""

    def save(self, path: Path) -> None:
        """Writes a .npz file for `load`."""
        fields = {name: value for name, value in vars(self).items() if name != "saliency"}
        np.savez(path, *self.saliency, **fields)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as archive:
            fields = {
                name: array if array.ndim else array.item() for name, array in archive.items()
            }
        # `np.savez` names its positional arguments arr_0, arr_1 and so on.
        saliency = [fields.pop(name) for name in sorted(fields) if name.startswith("arr_")]
        return cls(**fields, saliency=tuple(saliency))

    def convert_to_pixels(self, mpp: float) -> Self:
        """Returns the scores with coordinates in level-0 pixels of a slide of resolution `mpp`."""
        if self.unit != "um":
            return self
        return dataclasses.replace(self, xy=self.xy / mpp, side=self.side / mpp, unit="level0_px")


def downsample_saliency(maps: np.ndarray) -> np.ndarray:
    """Average-pools a slide's (tile, cell, cell) maps to the detail that its heatmap can show.

    The float16 result has at most `_MAX_SALIENCY_CELLS` cells, but at least one per tile.
    """
    tile_count, side, _ = maps.shape
    max_side = min(side, max(1, math.isqrt(_MAX_SALIENCY_CELLS // tile_count)))
    output_side = max(divisor for divisor in range(1, max_side + 1) if side % divisor == 0)
    window = side // output_side
    blocks = maps.reshape(tile_count, output_side, window, output_side, window)
    return blocks.mean((2, 4), dtype=np.float32).astype(np.float16)
