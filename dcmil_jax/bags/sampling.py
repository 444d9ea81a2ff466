"""A fixed sample of each large bag, which is read once and serves every run and epoch."""

import dataclasses
import os
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.runtime.progress import create_progress_bar


def select_instances(instance_count: int, max_count: int) -> np.ndarray:
    """Returns ascending indices: one from each of `max_count` contiguous strata of a bag.

    Tiles are stored in spatial order, so a contiguous lesion keeps its fraction of the instances.
    The result depends only on the arguments. A bag of at most `max_count` keeps all instances.
    """
    count = min(instance_count, max_count)
    edges = np.arange(count + 1) * instance_count // count
    # NumPy guarantees the stream of `RandomState` across versions.
    draws = np.random.RandomState(instance_count).random_sample(count)
    return edges[:-1] + (draws * np.diff(edges)).astype(int)


def sample_bags(bags: BagDataset, max_count: int, scratch_directory: Path) -> BagDataset:
    """Returns `bags` with at most `max_count` instances each, after reading every bag once.

    The sample is in an unnamed file in `scratch_directory`, so it takes no memory beyond the
    loader's cache, and a killed process leaves nothing. The file lasts as long as `bags`, and
    serves later calls. Each result has its own device cache, which is freed with it.
    """
    sample = bags.memoize(
        (sample_bags, max_count), lambda: _write_sample(bags, max_count, scratch_directory)
    )
    return dataclasses.replace(sample)


def _write_sample(bags: BagDataset, max_count: int, scratch_directory: Path) -> BagDataset:
    indices = [select_instances(length, max_count) for length in bags.lengths]
    lengths = np.minimum(bags.lengths, max_count)
    offsets = np.append(0, np.cumsum(lengths)) * bags.feature_dim * bags.dtype.itemsize
    feature_dim, dtype, read_all_coordinates = bags.feature_dim, bags.dtype, bags.read_coordinates
    scratch_directory.mkdir(parents=True, exist_ok=True)
    file = tempfile.TemporaryFile(dir=scratch_directory)  # noqa: SIM115 - The finalizer closes it.

    def read_bag(index: int) -> np.ndarray:
        content = os.pread(file.fileno(), offsets[index + 1] - offsets[index], offsets[index])
        return np.frombuffer(content, dtype).reshape(lengths[index], feature_dim)

    def read_coordinates(index: int) -> Mapping[str, np.ndarray | None]:
        assert read_all_coordinates
        return _select_coordinates(read_all_coordinates(index), indices[index])

    weakref.finalize(read_bag, file.close)
    with create_progress_bar("Reading features: sampling", len(bags), "bag") as progress:
        for bag, bag_indices in zip(bags, indices, strict=True):
            file.write(bag[bag_indices].astype(dtype, copy=False).data)
            progress.update()
    file.flush()
    return dataclasses.replace(
        bags,
        lengths=lengths,
        read_bag=read_bag,
        read_coordinates=read_coordinates if read_all_coordinates else None,
        auxiliary_inputs={
            name: list(map(np.ndarray.__getitem__, arrays, indices))
            for name, arrays in bags.auxiliary_inputs.items()
        },
        _view=None,
    )


def _select_coordinates(
    xy_by_slide: Mapping[str, np.ndarray | None], indices: np.ndarray
) -> Mapping[str, np.ndarray | None]:
    """`indices` refer to the concatenated slides, so one slide without coordinates voids all."""
    selected_xy, offset = {}, 0
    for name, xy in xy_by_slide.items():
        if xy is None:
            return {name: None}
        selected_xy[name] = xy[indices[(indices >= offset) & (indices < offset + len(xy))] - offset]
        offset += len(xy)
    return selected_xy
