"""Scores bags with fitted survival networks."""

from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.bags.loader import BagLoader, BatchChunk, compute_offsets
from dcmil_jax.bags.packing import split_into_batches
from dcmil_jax.runtime import hardware
from dcmil_jax.survival.interface import ModelState, Prediction
from dcmil_jax.survival.standardizer import FeatureStandardizer
from dcmil_jax.survival.steps import apply_network

EVALUATION_BATCH_SIZE = 16
_MAX_BATCHED_LENGTH = 2048
_SOFT_BAG_OUTPUTS = ("instance_scores", "selected_instances")


def stack_trees(trees: Sequence[Any]) -> Any:
    """Stacks the leaves of `trees` along a new leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _create_chunks(bags: BagDataset) -> Iterator[tuple[np.ndarray, BatchChunk]]:
    """Yields (step, bag) indices and their chunk. Each large bag is a step of its own."""
    loader = BagLoader(bags, buckets_per_doubling=4)
    is_large = bags.lengths > _MAX_BATCHED_LENGTH
    for mask, batch_size in ((~is_large, EVALUATION_BATCH_SIZE), (is_large, 1)):
        if mask.any():
            batches = split_into_batches(np.flatnonzero(mask), batch_size)
            padded_length = loader.compute_padded_length(batches) if batch_size > 1 else None
            for chunk in loader.load_chunks(batches[None], padded_length):
                yield batches[chunk.steps], chunk


def predict_bags(
    network: nn.Module, states: Sequence[ModelState], bags: BagDataset, has_soft_bag: bool = False
) -> list[Prediction]:
    """Returns the prediction of each of one group's `states`, from all instances of each bag.

    If `has_soft_bag`, the network's outputs include `instance_scores` and `selected_instances`.
    """
    standardizers = stack_trees([FeatureStandardizer.from_state(state) for state in states])
    if any((field != field[0]).any() for field in standardizers):
        raise ValueError("`states` must be of one group, whose runs share a standardizer.")
    variables, standardizer = jax.device_put(
        (stack_trees([s["variables"] for s in states]), FeatureStandardizer.from_state(states[0]))
    )
    output_names = _SOFT_BAG_OUTPUTS if has_soft_bag else ()
    risks = np.empty((len(states), len(bags)))
    scores, selected = {}, {}  # For each bag, a (run, ...) array.
    for batches, (_, packed, padded_length) in _create_chunks(bags):
        packed = packed._replace(offsets=packed.offsets[0], lengths=packed.lengths[0])
        arguments = (packed, padded_length, hardware.is_cpu_backend(), output_names, bags.is_finite)
        outputs = jax.device_get(apply_network(network, variables, standardizer, *arguments))
        risks[:, batches[batches >= 0]] = outputs["risk"].swapaxes(0, 1)[:, batches >= 0]
        offsets = compute_offsets(packed.lengths)
        for step, column in np.argwhere(batches >= 0) if has_soft_bag else ():
            index, offset = batches[step, column], offsets[step, column]
            length = bags.lengths[index]
            scores[index] = outputs["instance_scores"][step, :, offset : offset + length]
            # Entries beyond the bag's length are padding.
            selected[index] = outputs["selected_instances"][step, :, column, :length] - offset
    if not has_soft_bag:
        return [Prediction(run_risks) for run_risks in risks]
    return [
        Prediction(
            risks[run_index],
            [scores[index][run_index] for index in range(len(bags))],
            [selected[index][run_index] for index in range(len(bags))],
        )
        for run_index in range(len(states))
    ]
