"""Loads batches of bags onto the device, from a resident buffer or from disk."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.packing import FULL_BAGS, PackedBags, SubBagSize, round_up_to_bucket
from dcmil_jax.runtime.memory import get_cache_bytes
from dcmil_jax.runtime.threads import map_in_threads

_MAX_PADDING_RATIO = 3
_MIN_STREAMING_LENGTH = 2048
_XLA_ALIGNMENT_BYTES = 64


class BatchChunk(NamedTuple):
    """Consecutive steps, for one call of a compiled program."""

    steps: slice
    packed: PackedBags
    padded_length: int


class BagLoader:
    """Keeps a dataset that fits `--cache_gb` on the device, and reads a larger one at each step.

    Every `bag_indices` argument is (run, step, bag), with -1 for padding.
    `buckets_per_doubling` applies where each step has its own shapes: a higher value pads less,
    and compiles more programs.
    """

    def __init__(self, bags: BagDataset, buckets_per_doubling: int = 2) -> None:
        self._bags, self._buckets_per_doubling = bags, buckets_per_doubling
        self.cache_bytes = get_cache_bytes(bags.runtime)
        self.is_resident = bags.root.nbytes <= self.cache_bytes
        # Index -1 reads the appended entry.
        self._lengths = np.append(bags.lengths, 0).astype(np.int32)
        root_offsets = compute_offsets(bags.root.lengths)
        self._offsets = np.append(root_offsets[bags.root_indices], np.int32(0))

    def compute_padded_length(
        self, bag_indices: np.ndarray, sub_bag_size: SubBagSize = FULL_BAGS
    ) -> int | None:
        """Returns one padded length for all steps, or None if each step needs its own.

        That applies to bags on disk, and where a few large bags would pad every step excessively.
        """
        counts = sub_bag_size.compute_lengths(self._lengths[bag_indices]).sum(-1)
        max_length = max(_MAX_PADDING_RATIO * counts[counts > 0].mean(), _MIN_STREAMING_LENGTH)
        if self.is_resident and counts.max() <= max_length:
            return round_up_to_bucket(counts.max())
        return None

    def load_chunks(
        self,
        bag_indices: np.ndarray,
        padded_length: int | None,
        sub_bag_size: SubBagSize = FULL_BAGS,
        is_stepwise: bool = False,
    ) -> Iterator[BatchChunk]:
        """Yields one chunk a step if `is_stepwise` or `padded_length` is None, else one in all."""
        if padded_length and not is_stepwise:
            return iter([BatchChunk(slice(None), self._pack_bags(bag_indices), padded_length)])

        def load_step(step_index: int) -> BatchChunk:
            steps = slice(step_index, step_index + 1)
            packed = self._pack_bags(bag_indices[:, steps])
            instance_count = sub_bag_size.compute_lengths(packed.lengths).sum(-1).max()
            return BatchChunk(steps, packed, padded_length or self._round_up_length(instance_count))

        return map_in_threads(load_step, range(bag_indices.shape[1]), 1, buffer_size=1)

    def _round_up_length(self, instance_count: int) -> int:
        length = max(instance_count, _MIN_STREAMING_LENGTH)
        return round_up_to_bucket(length, self._buckets_per_doubling)

    def _pack_bags(self, bag_indices: np.ndarray) -> PackedBags:
        if self.is_resident:
            buffers = self._bags.memoize_on_root(_load_resident_buffers)
            offsets = self._offsets[bag_indices]
        else:
            unique_indices = np.unique(bag_indices[bag_indices >= 0])
            bags = self._bags.select(unique_indices)
            buffers = _load_buffers(bags, self._round_up_length(bags.lengths.sum()))
            unique_offsets = np.append(compute_offsets(bags.lengths), np.int32(0))
            offsets = unique_offsets[np.searchsorted(unique_indices, bag_indices)]
        return PackedBags(*buffers, offsets, self._lengths[bag_indices])


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Returns the index at which each bag starts when the last axis is concatenated."""
    return (np.cumsum(lengths, -1) - lengths).astype(np.int32)


def _create_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On CPU, JAX uses an aligned array without a copy, which would double the cache's memory."""
    byte_count = math.prod(shape) * dtype.itemsize
    memory = np.zeros(byte_count + _XLA_ALIGNMENT_BYTES, np.uint8)
    offset = -memory.ctypes.data % _XLA_ALIGNMENT_BYTES
    return memory[offset : offset + byte_count].view(dtype).reshape(shape)


def _load_resident_buffers(bags: BagDataset) -> tuple[Any, dict[str, Any]]:
    return _load_buffers(bags, round_up_to_bucket(bags.lengths.sum(), buckets_per_doubling=32))


def _load_buffers(bags: BagDataset, padded_length: int) -> tuple[Any, dict[str, Any]]:
    """Returns the concatenated features and auxiliary inputs of `bags`, on the device."""

    def fill_buffer(arrays: Iterable[np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        buffer = _create_aligned_zeros((padded_length, *shape), np.dtype(dtype))
        for offset, array in zip(compute_offsets(bags.lengths), arrays, strict=True):
            buffer[offset : offset + len(array)] = array
        return buffer

    auxiliary_buffers = {
        name: fill_buffer(bags.auxiliary_inputs[name], arrays[0].shape[1:], arrays[0].dtype)
        for name, arrays in bags.root.auxiliary_inputs.items()  # `bags` may be an empty view.
    }
    feature_buffer = fill_buffer(bags, (bags.feature_dim,), bags.dtype)
    return jax.device_put((feature_buffer, auxiliary_buffers), may_alias=True)
