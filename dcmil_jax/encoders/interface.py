"""The interface between the pipeline and an encoder. An encoder sees only pixels."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Array, Float, UInt8

from dcmil_jax.tiles.spec import TileSpec

TileOutputs = Any
"""Features (tile, feature). For a `PoolingEncoder`, any tree of arrays with a leading tile axis."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderState:
    """What a saved model stores of an encoder."""

    fingerprint: str
    architecture: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """JSON values. Every value that determines the features is explicit."""
    arrays: Any = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """The one argument with which the pipeline calls the class that `--tile_features` names."""

    name: str
    """The value of `--tile_features`, or the name that a saved model records."""
    tile_spec: TileSpec
    """The tiles that the flags, the tile store or the saved model specify."""
    precision: str = "float32"
    """The name of the dtype to compute in."""
    state: EncoderState | None = None
    """When a saved model is loaded: the result of `export_state`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderProfile:
    """What an encoder's optional static method `get_profile(name)` knows without the weights."""

    feature_dim: int
    """For one magnification."""
    parameter_count: int
    count_flops: Callable[[int], float]
    """Takes the side of one image, in pixels."""
    tile_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Values of `TileConfig` for the flags that the user did not give."""
    mpp_range: tuple[float, float] | None = None
    """If set, `tile_px` must have its default, and `mpp` its default or an explicit value in this
    range."""


@runtime_checkable
class Encoder(Protocol):
    """Maps tiles to features. Each tile is one instance, unless this is a `PoolingEncoder`."""

    @property
    def tile_spec(self) -> TileSpec:
        """The tiles that `encode_batch` takes."""

    @property
    def fingerprint(self) -> str:
        """Identifies the weights and the computation. Cached features are keyed on it."""

    def encode_batch(self, pixels: Sequence[UInt8[Array, "tile _ _ 3"]]) -> TileOutputs:
        """Encodes RGB tiles, given as one array a magnification, coarsest first.

        Every batch has the same shape, and may mix slides and padding, so a tile's output must not
        depend on the other tiles.
        """

    def get_description(self) -> str:
        """Returns the sentence about this encoder in the report's Methods."""


class SlideInstances(NamedTuple):
    features: Float[np.ndarray, "instance feature"]
    instance_indices: np.ndarray
    """(tile,): the instance that holds each tile."""


@runtime_checkable
class PoolingEncoder(Protocol):
    """Optional: an encoder whose instances are groups of tiles."""

    def pool_instances(self, outputs: TileOutputs, coordinates: np.ndarray) -> SlideInstances:
        """Pools one slide's `encode_batch` outputs. `coordinates` is (tile, 2)."""


class TileExplanation(NamedTuple):
    outputs: TileOutputs
    """Equal to the result of `encode_batch`."""
    logits: Float[Array, " tile"]
    """Each tile's log odds of an early event."""
    cams: Sequence[Float[Array, "tile _ _"]]
    """One class activation map a magnification, before the sigmoid; or empty."""


@runtime_checkable
class ExplainableEncoder(Protocol):
    """Optional: an encoder that scores tiles. Otherwise `explain` uses the survival model."""

    def explain_batch(self, pixels: Sequence[UInt8[Array, "tile _ _ 3"]]) -> TileExplanation: ...


@runtime_checkable
class StatefulEncoder(Protocol):
    """Optional: an encoder whose weights are stored in the saved model."""

    def export_state(self) -> EncoderState: ...
