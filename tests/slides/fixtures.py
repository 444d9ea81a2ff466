"""Small test slides, in the codecs that scanners use."""

import io
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

from dcmil_jax.config import SlideConfig
from dcmil_jax.slides.tiling import stream_slides
from dcmil_jax.tiles.spec import TileSpec

SPEC = TileSpec(tile_px=64)
BACKGROUND, PINK, PURPLE = (243, 243, 243), (215, 130, 180), (95, 55, 150)
TISSUE_CORNERS = {(x, y) for x in range(192, 512, 64) for y in range(128, 320, 64)}
CHUNK_PX = 128
FORMAT_1_STORE = Path(__file__).parents[1] / "formats/v1/tiles"


def draw_tissue(width, height, color=PINK, amplitude=35, feature_px=7):
    """Returns a smooth, aperiodic texture, with features of `feature_px` pixels."""
    noise_shape = height // feature_px + 2, width // feature_px + 2
    noise = np.random.default_rng(0).uniform(-amplitude, amplitude, noise_shape)
    field = cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return (field[..., None] * (0.6, 1, 0.7) + color).clip(0, 255).astype(np.uint8)


def draw_slide(background=BACKGROUND, **tissue_options):
    """Returns 640 x 448 pixels, with tissue on the 64 px tiles at `TISSUE_CORNERS`."""
    rgb = np.full((448, 640, 3), background, np.uint8)
    rgb[128:320, 192:512] = draw_tissue(320, 192, **tissue_options)
    return rgb


def read_tiles(path, spec=SPEC, thread_count=1, **slide_options):
    """Returns one slide's JPEGs by (x, y). Raises `SlideError` if the slide fails."""
    slides = stream_slides({path.stem: path}, spec, SlideConfig(**slide_options), thread_count)
    return {(tile.x, tile.y): tile.images for slide in slides for tile in slide.tiles}


def decode_jpeg(jpeg):
    return np.asarray(Image.open(io.BytesIO(jpeg)))


def _encode_image(rgb, **options):
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, **options)
    return buffer.getvalue()


def _encode_aperio_rgb_jpeg(rgb):
    """Like Aperio, omits the Adobe segment and uses the component ids 0, 1 and 2."""
    data = _encode_image(rgb, format="JPEG", quality=95, keep_rgb=True)
    adobe_offset = data.index(b"\xff\xee")
    data = data[:adobe_offset] + data[adobe_offset + 16 :]
    data = data.replace(b"R\x11\0G\x11\0B\x11\0", b"\0\x11\0\1\x11\0\2\x11\0", 1)
    return data.replace(b"\3R\0G\0B\0", b"\3\0\0\1\0\2\0", 1)


def _encode_rgb_jpeg2000(rgb):
    return _encode_image(rgb, format="JPEG2000", no_jp2=True, irreversible=True)


def _encode_ycbcr_jpeg2000(rgb):
    return _encode_rgb_jpeg2000(np.array(Image.fromarray(rgb).convert("YCbCr")))


CODECS = {
    "rgb_jpeg": (7, _encode_aperio_rgb_jpeg),
    "rgb_jpeg2000": (33005, _encode_rgb_jpeg2000),
    "ycbcr_jpeg2000": (33003, _encode_ycbcr_jpeg2000),
}


def write_aperio_slide(path, rgb, mpp, codec):
    """Writes one level, with black padding."""
    compression, encode_chunk = CODECS[codec]
    padded_rgb = np.pad(rgb, ((0, CHUNK_PX), (0, CHUNK_PX), (0, 0)))
    chunks = (
        encode_chunk(padded_rgb[y : y + CHUNK_PX, x : x + CHUNK_PX])
        for y in range(0, rgb.shape[0], CHUNK_PX)
        for x in range(0, rgb.shape[1], CHUNK_PX)
    )
    tifffile.imwrite(
        path,
        chunks,
        shape=rgb.shape,
        dtype=np.uint8,
        tile=(CHUNK_PX, CHUNK_PX),
        compression="zlib",
        description=f"Aperio test|MPP = {mpp}",
        metadata=None,
    )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["Compression"].overwrite(compression)


def write_generic_tiff(path, *levels, dpi=25400 / 0.5):
    """Writes a Deflate pyramid, which OpenSlide decodes. Levels may be RGB or RGBA."""
    with tifffile.TiffWriter(path) as tiff:
        for level_index, level in enumerate(levels):
            tiff.write(
                level,
                tile=(CHUNK_PX, CHUNK_PX),
                compression="zlib",
                photometric="rgb",
                resolution=(dpi, dpi),
                subfiletype=int(level_index > 0),
            )


def corrupt_chunks(path, chunk_indices, page_index=0, mode="all_zeros"):
    """Overwrites chunks entirely (`all_zeros`) or partly (`partial_zeros`, `partial_noise`)."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[page_index]
        offsets, lengths = page.dataoffsets, page.databytecounts
    with path.open("r+b") as file:
        for chunk_index in chunk_indices:
            offset, length = offsets[chunk_index], lengths[chunk_index]
            if mode != "all_zeros":
                offset, length = offset + length // 2, length // 3
            file.seek(offset)
            is_noise = mode == "partial_noise"
            file.write(np.random.default_rng(0).bytes(length) if is_noise else bytes(length))
