"""The specification of a tile, and the stream of one slide's tiles."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Final, Literal, NamedTuple, Self

from dcmil_jax.config import TileConfig
from dcmil_jax.errors import InputError

MPP_AT_1X: Final = 10.0
"""Micrometres per pixel at magnification 1x, so that 0.5 um/px is 20x."""

TISSUE_MASK_VERSION: Final = 2
"""The version of the rules that select tiles. Release 0.1.0 has version 1."""

UNKNOWN_HISTOGRAM: Final = "unknown"
"""The tiles were histogram-matched to a reference image that is not available."""

type Histogram = tuple[tuple[int, ...], ...] | Literal["unknown"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileSpec(TileConfig):
    """Every setting that determines a slide's tiles. Tile stores and saved models record it."""

    normalise_stain: bool = False
    """Whether each slide's optical density is scaled. No flag sets it; a saved spec may."""
    histogram: Histogram = None
    """Pixel counts (3 channels, 256 values) of the reference image that tiles are matched to."""
    tissue_mask_version: int = TISSUE_MASK_VERSION
    """The version of the tissue mask that selected the tiles."""
    uses_regions: bool | None = False
    """Whether `--regions` restricted the tiles. None if that was not recorded, as in 0.1.0."""

    def __post_init__(self) -> None:
        if self.tile_px % (divisor := 2 ** (self.magnifications - 1)):
            raise InputError(
                f"--tile_px must be a multiple of {divisor} with "
                f"--magnifications={self.magnifications}, not {self.tile_px}."
            )

    @property
    def sizes_px(self) -> tuple[int, ...]:
        """The side of a tile at each magnification, coarsest first."""
        return tuple(self.tile_px >> exponent for exponent in reversed(range(self.magnifications)))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the magnifications, such as `5x`, coarsest first."""
        return tuple(
            f"{MPP_AT_1X / self.mpp * size_px / self.tile_px:.3g}x" for size_px in self.sizes_px
        )

    @property
    def pixel_settings(self) -> tuple[Any, ...]:
        """What a frozen encoder's fingerprint covers. Saved models record it: do not change it."""
        return self.mpp, self.sizes_px, self.histogram, self.normalise_stain

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        histogram = values["histogram"]
        if histogram not in (None, UNKNOWN_HISTOGRAM):
            histogram = tuple(map(tuple, histogram))
        format1_values = {"tissue_mask_version": 1, "uses_regions": None}
        return cls(**{**format1_values, **values, "histogram": histogram})

    def resolve_histogram(self, histogram: Histogram) -> Self:
        """Returns this spec with `UNKNOWN_HISTOGRAM` replaced by `histogram`, unless that is None.

        A spec with any other histogram is returned unchanged.
        """
        if self.histogram == UNKNOWN_HISTOGRAM and histogram:
            return dataclasses.replace(self, histogram=histogram)
        return self


class Tile(NamedTuple):
    """One field of view: its top-left corner in level-0 pixels, and its JPEGs, coarsest first."""

    x: int
    y: int
    images: tuple[bytes, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlideTiles:
    """One slide's tiles, read lazily from the slide or from the store."""

    slide_id: str
    tile_side_level0: float
    """NaN for a slide that failed before its tile grid was computed."""
    tiles: Iterator[Tile]
    """Raises `SlideError` if the slide has no tissue or fails, possibly after yielding tiles."""
    mpp: float | None = None
    """Micrometres per level-0 pixel, if known."""
