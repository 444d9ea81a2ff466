"""Conversion of PyTorch state dicts to Flax variables. A missing tensor raises KeyError."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from dcmil_jax.models.resnet import BLOCK_COUNTS, ResNet

StateDict = Mapping[str, np.ndarray]


class StateDictConverter:
    """Accumulates float32 Flax variables, one layer per call.

    A `source` is a PyTorch module name after `prefix`, as in `layer1.0.conv1`. A `target` is a Flax
    module path, as in `stage1/block0/conv1`.
    """

    def __init__(self, state_dict: StateDict, prefix: str = "") -> None:
        self._state_dict = state_dict
        self._prefix = prefix
        self._flat_variables: dict[str, np.ndarray] = {}

    def add_dense(self, source: str, target: str, use_bias: bool = True) -> None:
        self._flat_variables[f"params/{target}/kernel"] = self._get_tensor(f"{source}.weight").T
        if use_bias:
            self._flat_variables[f"params/{target}/bias"] = self._get_tensor(f"{source}.bias")

    def add_batch_norm(self, source: str, target: str) -> None:
        self._flat_variables |= {
            f"params/{target}/scale": self._get_tensor(f"{source}.weight"),
            f"params/{target}/bias": self._get_tensor(f"{source}.bias"),
            f"batch_stats/{target}/mean": self._get_tensor(f"{source}.running_mean"),
            f"batch_stats/{target}/var": self._get_tensor(f"{source}.running_var"),
        }

    def add_conv_norm(self, conv_source: str, norm_source: str, target: str) -> None:
        kernel = self._get_tensor(f"{conv_source}.weight")
        self._flat_variables[f"params/{target}/kernel"] = kernel.transpose(2, 3, 1, 0)
        self.add_batch_norm(norm_source, f"{target}/norm")

    def add_stage(
        self, source: str, target: str, convolutions_per_block: int, block_count: int = 2
    ) -> None:
        for block_index in range(block_count):
            source_block, target_block = f"{source}.{block_index}", f"{target}/block{block_index}"
            for index in range(1, convolutions_per_block + 1):
                self.add_conv_norm(
                    f"{source_block}.conv{index}",
                    f"{source_block}.bn{index}",
                    f"{target_block}/conv{index}",
                )
            shortcut = f"{source_block}.downsample"
            if f"{self._prefix}{shortcut}.0.weight" in self._state_dict:
                self.add_conv_norm(f"{shortcut}.0", f"{shortcut}.1", f"{target_block}/shortcut")

    def get_variables(self) -> dict[str, Any]:
        return traverse_util.unflatten_dict(self._flat_variables, sep="/")

    def _get_tensor(self, name: str) -> np.ndarray:
        return np.asarray(self._state_dict[self._prefix + name], np.float32)


def convert_resnet_state(state_dict: StateDict, network: ResNet) -> dict[str, Any]:
    """Returns the variables of `network` from a timm or torchvision state dict."""
    converter = StateDictConverter(state_dict)
    converter.add_conv_norm("conv1", "bn1", "stem/conv1")
    convolutions_per_block = 3 if network.uses_bottlenecks else 2
    for index, block_count in enumerate(BLOCK_COUNTS[network.variant], start=1):
        converter.add_stage(f"layer{index}", f"stage{index}", convolutions_per_block, block_count)
    return converter.get_variables()
