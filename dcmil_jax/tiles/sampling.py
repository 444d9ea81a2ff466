"""Groups tiles into instances and batches. Each result is a pure function of its seed."""

import math
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_DIHEDRAL_GROUP_ORDER = 8


class BatchIndices(NamedTuple):
    """The tiles of each training or validation batch, and their augmentation parameters."""

    slide_indices: np.ndarray
    """(step, instance): the index of each instance's slide."""
    tile_indices: np.ndarray
    """(step, instance, tile): indices within that slide. Padding repeats valid indices."""
    tile_mask: np.ndarray
    """(step, instance, tile): false for padding."""
    dihedral_codes: np.ndarray
    """(step, instance, tile): one of the square's 8 symmetries. 0 is the identity."""
    stain_factors: np.ndarray
    """(step, instance, tile, 3): the factor on each color channel's optical density."""
    positions: np.ndarray
    """(step,): increasing. Batches of any folds with close positions have tiles in common."""

    def skip_steps(self, step_count: int) -> "BatchIndices":
        return BatchIndices(*(values[step_count:] for values in self))


def group_tiles(
    coordinates: np.ndarray, instance_size: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns tile indices and a mask, both (instance, tile), that use each tile exactly once.

    The last instance may be padded. The instances depend on `seed` and on the set of
    `coordinates`, but not on their order.
    """
    sorted_indices = np.lexsort(coordinates.T)
    shuffled_indices = np.random.default_rng(seed).permutation(sorted_indices)
    return split_into_groups(shuffled_indices, instance_size)


def create_validation_batches(
    slide_coordinates: Sequence[np.ndarray], *, instance_size: int, batch_size: int, seed: int
) -> BatchIndices:
    """Returns batches of each slide's `group_tiles` instances, without augmentation."""
    slide_tile_indices, slide_tile_masks = zip(
        *(group_tiles(coordinates, instance_size, seed) for coordinates in slide_coordinates),
        strict=True,
    )
    slide_indices = _get_slide_indices(slide_tile_indices)
    instance_indices, instance_mask = split_into_groups(np.arange(len(slide_indices)), batch_size)
    tile_indices = np.concatenate(slide_tile_indices)[instance_indices]
    return BatchIndices(
        slide_indices=slide_indices[instance_indices],
        tile_indices=tile_indices,
        tile_mask=np.concatenate(slide_tile_masks)[instance_indices] & instance_mask[..., None],
        dihedral_codes=np.zeros_like(tile_indices, np.uint8),
        stain_factors=np.ones((*tile_indices.shape, 3), np.float32),
        positions=np.arange(len(tile_indices)),
    )


def sample_training_batches(
    tile_counts_by_slide: Mapping[str, int],
    *,
    instance_size: int,
    batch_size: int,
    seed: Sequence[int],
    fold_index: int,
    augment: bool = True,
    stain_jitter: float = 0.0,
) -> BatchIndices:
    """Returns one epoch's batches: every tile, in random instances. `seed` includes the epoch.

    A slide's instances and their positions in the epoch depend only on `seed` and its id. So all
    folds read a tile at about the same time, and no fold depends on another one's slides.

    Each slide's last instance and the last batch wrap around to the first, so that batch norm
    never sees blank tiles. Only a slide with fewer than `instance_size` tiles masks its repeats.
    """
    slide_tile_indices, slide_positions = [], []
    for slide_id, tile_count in tile_counts_by_slide.items():
        rng = np.random.default_rng([*seed, 0, zlib.crc32(os.fsencode(slide_id))])
        slide_tile_indices.append(split_into_groups(rng.permutation(tile_count), instance_size)[0])
        slide_positions.append(rng.random(len(slide_tile_indices[-1])))
    slide_indices, positions = (
        _get_slide_indices(slide_tile_indices),
        np.concatenate(slide_positions),
    )
    instance_indices, _ = split_into_groups(np.argsort(positions, stable=True), batch_size)
    tile_counts = np.array(list(tile_counts_by_slide.values()))
    rng = np.random.default_rng([*seed, 1, fold_index])
    batch_slide_indices = slide_indices[instance_indices]
    tile_indices = np.concatenate(slide_tile_indices)[instance_indices]
    code_count = _DIHEDRAL_GROUP_ORDER if augment else 1
    dihedral_codes = rng.integers(code_count, size=tile_indices.shape, dtype=np.uint8)
    log_stain_factors = rng.uniform(-stain_jitter, stain_jitter, (*instance_indices.shape, 1, 3))
    return BatchIndices(
        slide_indices=batch_slide_indices,
        tile_indices=tile_indices,
        tile_mask=np.arange(instance_size) < tile_counts[batch_slide_indices, None],
        dihedral_codes=dihedral_codes,
        stain_factors=np.exp(log_stain_factors).astype(np.float32).repeat(instance_size, axis=2),
        positions=positions[instance_indices].max(axis=1),
    )


def split_into_groups(indices: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `indices` as (group, `group_size`), and a mask that is false for padding.

    The last group is padded with the first indices.
    """
    groups = np.resize(indices, (math.ceil(len(indices) / group_size), group_size))
    return groups, np.arange(groups.size).reshape(groups.shape) < len(indices)


def _get_slide_indices(slide_tile_indices: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the slide index of each instance, for the slides' instances concatenated."""
    instance_counts = [len(tile_indices) for tile_indices in slide_tile_indices]
    return np.repeat(np.arange(len(instance_counts)), instance_counts)
