"""A slide's levels as grids of chunks, which any number of threads may decode concurrently."""

import abc
import dataclasses

import cv2
import numpy as np

from dcmil_jax.errors import SlideError
from dcmil_jax.slides.pixels import resize_image

DEFAULT_CHUNK_SIZE = (512, 512)
GRAYSCALE_REASON = "The image is greyscale: it has no colour. Use an RGB scan of the H&E slide."
TRUNCATED_REASON = "The file is truncated. Copy or download it again."


@dataclasses.dataclass(frozen=True)
class Level:
    """One pyramid level. Sizes are (width, height) in the level's pixels."""

    index: int
    size: tuple[int, int]
    downsample: float
    chunk_size: tuple[int, int]


class Pyramid(abc.ABC):
    """The pixels of one slide, as stored: no format applies an ICC profile or an orientation."""

    levels: list[Level]
    """Finest first."""
    properties: dict[str, str]
    """Metadata under OpenSlide's property names, such as `openslide.mpp-x`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _decode_chunk(self, level: Level, column: int, row: int, reduction: int) -> np.ndarray:
        """Returns a whole chunk as writable RGB, downsampled by any factor up to `reduction`."""

    def get_decoding_cost(self, level: Level) -> float:
        """Returns the approximate time to decode a pixel, relative to a direct JPEG decode."""
        return 3

    def read_chunk(self, level: Level, column: int, row: int, reduction: int) -> np.ndarray:
        """Returns RGB, downsampled by `reduction`. Transparent and out-of-bounds pixels are white.

        Raises `CorruptPixelsError` if the chunk cannot be decoded.
        """
        width, height = level.chunk_size
        remaining_width = level.size[0] - column * width
        remaining_height = level.size[1] - row * height
        if min(column, row) < 0 or min(remaining_width, remaining_height) <= 0:
            return np.full((height // reduction, width // reduction, 3), 255, np.uint8)
        try:
            rgb = self._decode_chunk(level, column, row, reduction)
        except OSError as error:
            raise SlideError(f"The slide cannot be read ({error}).") from error
        rgb = resize_image(rgb, width // reduction, height // reduction)
        if remaining_width < width or remaining_height < height:
            _clear_padding(rgb, remaining_height, reduction)
            _clear_padding(rgb.swapaxes(0, 1), remaining_width, reduction)
        return rgb


def compute_downsample(level0_size: tuple[int, int], size: tuple[int, int]) -> float:
    """Returns an integer if it explains both rounded sides, so that 4 is not taken as 3.9998."""
    sides = list(zip(level0_size, size, strict=True))
    downsample = sum(level0_side / side for level0_side, side in sides) / 2
    integer = max(1, round(downsample))
    is_integer = all(abs(level0_side / integer - side) < 1 for level0_side, side in sides)
    return integer if is_integer else downsample


def composite_over_white(rgba: np.ndarray) -> np.ndarray:
    rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    alpha = cv2.extractChannel(rgba, 3)
    if alpha.min() == 255:
        return rgb
    return 255 - cv2.multiply(255 - rgb, cv2.merge([alpha] * 3), scale=1 / 255)


def _clear_padding(rgb: np.ndarray, valid_length: int, reduction: int) -> None:
    """Sets the rows beyond `valid_length / reduction` to white, in place.

    Padding is often black, so a row that averages valid pixels and padding is replaced by the
    previous row.
    """
    valid_row_count, remainder = divmod(valid_length, reduction)
    rgb[valid_row_count:] = 255
    if remainder and 0 < valid_row_count < len(rgb):
        rgb[valid_row_count] = rgb[valid_row_count - 1]
