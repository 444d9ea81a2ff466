"""Training and encoding in the baseline's two modes.

Published: float32, one instance or bag a forward call, and one JPEG file a tile.
Tuned: whole batches on the device, cached CAMs, channels-last, batch norms folded into frozen
convolutions, fused optimizers, bfloat16 on a GPU and, optionally, `torch.compile`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from dcmil_jax.runtime.threads import get_thread_count, map_in_threads
from experiments.pytorch_baseline.networks import (
    BagOutputs,
    Branch,
    BranchOutputs,
    Encoder,
    Outcomes,
    SurvivalLoss,
    SurvivalNetwork,
    pool_instances,
)

type Instance = list[Tensor]
"""One instance's tiles at each magnification, coarsest first."""


def _apply_gradients(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


class _BranchTrainer:
    """Trains a branch's heads, its last module and, under the anchor loss, the part before it."""

    def __init__(self, branch: Branch, use_fused_optimizer: bool) -> None:
        first_module, *later_modules = branch.conv_modules
        anchored_modules = [first_module[-1], *later_modules][-2:-1]
        branch.eval().requires_grad_(False)
        for module in (*anchored_modules, branch.conv_modules[-1], branch.attention, branch.fc):
            module.train().requires_grad_(True)
        self._anchored_weights = [w for module in anchored_modules for w in module.parameters()]
        self._anchors = [weight.detach().clone() for weight in self._anchored_weights]
        trainable_weights = [weight for weight in branch.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(
            trainable_weights, 1e-5, weight_decay=0.2, fused=use_fused_optimizer or None
        )

    def _compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = functional.cross_entropy(logits.float(), labels)
        if not self._anchors:
            return loss
        pairs = zip(self._anchored_weights, self._anchors, strict=True)
        distances = torch.stack([(weight - anchor).norm() for weight, anchor in pairs])
        return loss + 1e-5 * distances.norm()


class _SurvivalTrainer:
    def __init__(self, network: SurvivalNetwork, use_fused_optimizer: bool) -> None:
        self.network = network
        self.loss_module = SurvivalLoss(network).to(next(network.parameters()).device)
        self._optimizer = torch.optim.SGD(
            self.loss_module.parameters(), 1e-4, momentum=0.9, fused=use_fused_optimizer or None
        )


def read_instances(
    directories: Sequence[Path], tile_groups: Iterable[Sequence[int]], device: torch.device
) -> Iterator[Instance]:
    """Reads each group of tile indices from one directory a magnification, on all cores."""

    def read_tiles(directory: Path, tile_indices: Sequence[int]) -> Tensor:
        paths = [str(directory / f"{index}.jpg") for index in tile_indices]
        pixels = torch.from_numpy(np.array([cv2.imread(p, cv2.IMREAD_COLOR_RGB) for p in paths]))
        return pixels.pin_memory() if device.type == "cuda" else pixels

    def read_instance(tile_indices: Sequence[int]) -> Instance:
        return [read_tiles(directory, tile_indices) for directory in directories]

    for instance in map_in_threads(read_instance, tile_groups, get_thread_count(None)):
        device_tiles = [tiles.to(device, non_blocking=True) for tiles in instance]
        yield [tiles.permute(0, 3, 1, 2).contiguous() for tiles in device_tiles]


@torch.inference_mode()
def encode_instance(encoder: Encoder, instance: Instance) -> Tensor:
    """Returns one instance's features, in the published mode."""
    return pool_instances(encoder(instance), len(instance[0]))[0]


class PublishedBranchTrainer(_BranchTrainer):
    def __init__(self, encoder: Encoder, branch_index: int) -> None:
        self._encoder, self._branch = encoder.eval(), encoder.branches[branch_index]
        super().__init__(self._branch, use_fused_optimizer=False)

    def train_batch(self, instances: Iterable[Instance], labels: Tensor) -> Tensor:
        """Makes one update. The previous branches run forward on every instance."""
        logits = []
        for *coarser_pixels, pixels in instances:
            with torch.no_grad():
                previous_outputs = self._encoder(coarser_pixels)
            outputs = self._branch(pixels, previous_outputs)
            logits.append(self._branch.fc(pool_instances(outputs, len(pixels))))
        return _apply_gradients(self._optimizer, self._compute_loss(torch.cat(logits), labels))


class PublishedSurvivalTrainer(_SurvivalTrainer):
    def __init__(self, network: SurvivalNetwork) -> None:
        super().__init__(network, use_fused_optimizer=False)

    def train_batch(self, bags: Tensor, bag_indices: np.ndarray, outcomes: Outcomes) -> Tensor:
        """Makes one update on `bags[bag_indices]`, whose outcomes are `outcomes`."""
        bag_outputs = [self.network(bags[index, None]) for index in bag_indices.tolist()]
        outputs = BagOutputs(*map(torch.cat, zip(*bag_outputs, strict=True)))
        return _apply_gradients(self._optimizer, self.loss_module(outputs, outcomes))

    @torch.no_grad()
    def predict_risks(self, bags: Tensor) -> Tensor:
        return torch.cat([self.network(bag[None]).risk for bag in bags])


def _optimize_function(
    function: Callable[..., Any], should_compile: bool, compile_mode: str | None = None
) -> Callable[..., Any]:
    """Returns `function` under bfloat16 autocast, where its first argument is on a GPU."""
    if should_compile:
        function = torch.compile(function, dynamic=False, mode=compile_mode)

    def call_function(tensor: Tensor, *arguments: Any) -> Any:
        with torch.autocast(tensor.device.type, torch.bfloat16, enabled=tensor.is_cuda):
            return function(tensor, *arguments)

    return call_function


def _convert_to_channels_last(network: nn.Module) -> None:
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]


def _fold_frozen_batch_norms(network: nn.Module) -> None:
    """Folds each frozen batch norm into the convolution before it, in channels-last format."""
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(children):
            if (
                isinstance(conv, nn.Conv2d)
                and isinstance(norm, nn.BatchNorm2d)
                and not norm.training
            ):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    _convert_to_channels_last(network)


def create_tuned_encoder(encoder: Encoder, should_compile: bool) -> Callable[..., BranchOutputs]:
    """Returns a function of one uint8 (tile, size, size, 3) a magnification. Mutates `encoder`."""
    _fold_frozen_batch_norms(encoder.eval().requires_grad_(False))

    def encode_batch(*pixels: Tensor) -> BranchOutputs:
        return encoder([images.permute(0, 3, 1, 2) for images in pixels])

    return torch.no_grad()(_optimize_function(encode_batch, should_compile))


class TunedBranchTrainer(_BranchTrainer):
    """The frozen layers come first and need no gradient, so autograd does not record them."""

    def __init__(self, branch: Branch, instance_size: int, should_compile: bool) -> None:
        # The optimizer's state and the anchors inherit the weights' memory format.
        _convert_to_channels_last(branch)
        super().__init__(branch, use_fused_optimizer=True)
        _fold_frozen_batch_norms(branch)

        def compute_batch_loss(
            pixels: Tensor, cached_outputs: Sequence[Tensor], tile_indices: Tensor, labels: Tensor
        ) -> Tensor:
            previous_outputs = None
            if cached_outputs:
                previous_outputs = BranchOutputs(*[array[tile_indices] for array in cached_outputs])
            outputs = branch(pixels[tile_indices].permute(0, 3, 1, 2), previous_outputs)
            return self._compute_loss(branch.fc(pool_instances(outputs, instance_size)), labels)

        self._compute_batch_loss = _optimize_function(compute_batch_loss, should_compile)

    def train_batch(
        self,
        pixels: Tensor,
        cached_outputs: BranchOutputs | None,
        tile_indices: Tensor,
        labels: Tensor,
    ) -> Tensor:
        """Makes one update on `tile_indices` of `pixels` and of the previous branches' outputs."""
        loss = self._compute_batch_loss(pixels, tuple(cached_outputs or ()), tile_indices, labels)
        return _apply_gradients(self._optimizer, loss)


class TunedSurvivalTrainer(_SurvivalTrainer):
    """A step launches many small kernels, so compiling also records it as a CUDA graph."""

    def __init__(self, network: SurvivalNetwork, should_compile: bool) -> None:
        super().__init__(network, use_fused_optimizer=True)

        def compute_loss(bags: Tensor, outcomes: Outcomes) -> Tensor:
            return self.loss_module(network(bags), outcomes)

        def predict_risks(bags: Tensor) -> Tensor:
            return network(bags).risk

        self._compute_loss = _optimize_function(compute_loss, should_compile, "reduce-overhead")
        self.predict_risks = torch.no_grad()(_optimize_function(predict_risks, should_compile))

    def train_batch(self, bags: Tensor, bag_indices: np.ndarray, outcomes: Outcomes) -> Tensor:
        """Makes one update on `bags[bag_indices]`, whose outcomes are `outcomes`."""
        torch.compiler.cudagraph_mark_step_begin()
        device_indices = torch.from_numpy(bag_indices).to(bags.device, non_blocking=True)
        loss = self._compute_loss(bags.index_select(0, device_indices), outcomes)
        return _apply_gradients(self._optimizer, loss)
