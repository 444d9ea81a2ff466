"""OME-TIFF, striped TIFF, PNG and JPEG: the same pixels from each, or a reason for failing."""

import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from dcmil_jax.config import SlideConfig
from dcmil_jax.errors import SlideError
from dcmil_jax.slides.reader import open_slide
from tests.slides.fixtures import TISSUE_CORNERS, corrupt_chunks, draw_slide, read_tiles

RGB = draw_slide()
PLANES = np.moveaxis(RGB, 2, 0)
TILED = {"tile": (96, 144)}
RESOLUTION_TAGS = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER"}
OME_SIZE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
OME_CHANNELS = {"axes": "CYX", **OME_SIZE}
NANOMETRES = {
    f"PhysicalSize{axis}{key}": value for axis in "XY" for key, value in [("", 500), ("Unit", "nm")]
}

TIFF_VARIANTS = {
    "striped": (RGB, {"rowsperstrip": 7, "compression": "lzw", **RESOLUTION_TAGS}),
    "striped_jpeg": (RGB, {"rowsperstrip": 16, "compression": "jpeg", **RESOLUTION_TAGS}),
    "striped_planar": (PLANES, {"planarconfig": "separate", **RESOLUTION_TAGS}),
    "striped_uint16": (RGB * np.uint16(257), {"byteorder": ">", **RESOLUTION_TAGS}),
    "imagej": (RGB, {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "micron"}}),
    "jpeg2000": (RGB, {"compression": "jpeg2000", **TILED, **RESOLUTION_TAGS}),
    "ome_jpeg": (RGB, {"compression": "jpeg", "metadata": OME_SIZE, "ome": True, **TILED}),
    "ome_nanometres": (RGB, {"metadata": NANOMETRES, "ome": True, "bigtiff": True, **TILED}),
    "ome_planar": (
        PLANES,
        {"planarconfig": "separate", "metadata": OME_SIZE, "ome": True, **TILED},
    ),
    "ome_striped_channel_pages": (
        PLANES,
        {"photometric": "minisblack", "metadata": OME_CHANNELS, "ome": True},
    ),
    "ome_reversed_channel_pages": (
        PLANES[::-1],
        {
            "photometric": "minisblack",
            "metadata": {**OME_CHANNELS, "Channel": {"Color": [65535, 16711935, -16776961]}},
            "ome": True,
            **TILED,
        },
    ),
}


def assert_slide_equals_image(path, **slide_options):
    with open_slide(path, SlideConfig(**slide_options)) as slide:
        assert (slide.mpp, slide.dimensions) == (pytest.approx(0.5), (640, 448))
        assert cv2.PSNR(slide.read_thumbnail((640, 448), (640, 448)), RGB) > 38
    assert set(read_tiles(path, thread_count=3, **slide_options)) == TISSUE_CORNERS


@pytest.mark.parametrize("variant", TIFF_VARIANTS)
def test_tiff_variant_gives_its_pixels_and_resolution(tmp_path, variant):
    pixels, options = TIFF_VARIANTS[variant]
    tifffile.imwrite(tmp_path / "a.tif", pixels, **{"photometric": "rgb", **options})
    assert_slide_equals_image(tmp_path / "a.tif")


@pytest.mark.parametrize("has_channel_pages", [False, True])
def test_subifd_pyramid_is_read_and_label_is_not(tmp_path, has_channel_pages):
    def arrange_axes(rgb):
        return np.moveaxis(rgb, 2, 0) if has_channel_pages else rgb

    path = tmp_path / "a.ome.tif"
    photometric = "minisblack" if has_channel_pages else "rgb"
    options = {"photometric": photometric, "compression": "jpeg", **TILED}
    metadata = OME_CHANNELS if has_channel_pages else OME_SIZE
    coarse_rgb = cv2.resize(RGB, (160, 112), interpolation=cv2.INTER_AREA)
    with tifffile.TiffWriter(path) as writer:
        writer.write(RGB[:50, :50], photometric="rgb", metadata={"Name": "label"})
        writer.write(arrange_axes(RGB), subifds=1, metadata=metadata, **options)
        writer.write(arrange_axes(coarse_rgb), subfiletype=1, **options)
    with open_slide(path, SlideConfig()) as slide:
        assert [level.downsample for level in slide.pyramid.levels] == [1, 4]
        assert cv2.PSNR(slide.read_thumbnail((640, 448), (160, 112)), coarse_rgb) > 32
    assert_slide_equals_image(path)


def test_bio_formats_conventions_are_read_in_renamed_file(tmp_path):
    """Big-endian BigTIFF, YCbCr JPEG data tagged as RGB, and XML that names the original file."""
    xml = (
        '<?xml version="1.0" encoding="UTF-8"?>'
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:1">'
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" '
        'Interleaved="true" SizeX="640" SizeY="448" SizeC="3" SizeZ="1" SizeT="1" '
        'PhysicalSizeX="0.5" PhysicalSizeXUnit="µm" PhysicalSizeY="0.5" PhysicalSizeYUnit="µm">'
        '<Channel ID="Channel:0:0" SamplesPerPixel="3"/>'
        '<TiffData FirstC="0" FirstT="0" FirstZ="0" IFD="0" PlaneCount="1">'
        '<UUID FileName="original.ome.tif">urn:uuid:1</UUID></TiffData></Pixels></Image></OME>'
    )
    path = tmp_path / "a.ome.tif"
    options = {"bigtiff": True, "byteorder": ">", "compression": "jpeg", "metadata": None}
    tifffile.imwrite(path, RGB, description=xml.encode(), **options, **TILED)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.RGB)
    assert_slide_equals_image(path)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_flat_image_needs_slide_mpp_whatever_its_dpi(tmp_path, name):
    Image.fromarray(RGB).save(tmp_path / name, quality=95, dpi=(1200, 1200))
    assert_slide_equals_image(tmp_path / name, slide_mpp="0.5")
    with pytest.raises(SlideError, match="--slide_mpp"):
        read_tiles(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_pillow_pixel_limit_does_not_apply(tmp_path, monkeypatch, name):
    Image.fromarray(np.tile(RGB, (2, 2, 1))).save(tmp_path / name, progressive=True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 512 * 512)
    assert len(read_tiles(tmp_path / name, slide_mpp="0.5")) == 4 * len(TISSUE_CORNERS)


def test_transparent_png_pixels_are_white(tmp_path):
    alpha = np.where(RGB[..., 1:2] < 200, 255, 0).astype(np.uint8)
    Image.fromarray(np.dstack([RGB & alpha, alpha])).save(tmp_path / "a.png")
    with open_slide(tmp_path / "a.png", SlideConfig(slide_mpp="0.5")) as slide:
        assert slide.read_tile(0, 0, 64, 64).min() == 255


@pytest.mark.parametrize("options", [{}, TILED], ids=["striped", "tiled"])
def test_icc_profile_is_ignored(tmp_path, options):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    tifffile.imwrite(tmp_path / "a.tif", RGB, iccprofile=profile, **options, **RESOLUTION_TAGS)
    assert_slide_equals_image(tmp_path / "a.tif")


@pytest.mark.parametrize("layout", [{}, TILED], ids=["striped", "tiled"])
@pytest.mark.parametrize(
    ("pixels", "options", "message"),
    [
        (RGB[..., 1], {}, "no colour"),
        (RGB[..., [1, 1, 1]], {}, "no colour"),
        (RGB / np.float32(255), {"photometric": "rgb"}, "type float32"),
        (np.vstack([PLANES, PLANES]), {"ome": True, "metadata": OME_CHANNELS}, "6 channels"),
        (np.stack([RGB, RGB]), {"ome": True, "metadata": {"axes": "ZYXS"}}, "stack of 2"),
    ],
    ids=["grayscale", "grayscale_as_rgb", "float", "multiplex", "focus_stack"],
)
def test_unusable_pixel_format_is_named(tmp_path, layout, pixels, options, message):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **layout, **options)
    with pytest.raises(SlideError, match=message):
        read_tiles(tmp_path / "a.tif", slide_mpp="0.5")


def test_ome_tiff_with_two_scanned_regions_raises(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(RGB, metadata=OME_SIZE, **TILED)
        writer.write(RGB[:200, :200], metadata=OME_SIZE, **TILED)
    with pytest.raises(SlideError, match="2 scanned regions"):
        read_tiles(tmp_path / "a.ome.tif")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.mrxs", r"a/ with its Slidedat\.ini"), ("a.vsi", r"\.vsi is not"), ("a.jpg", "no colour")],
)
def test_unreadable_file_has_specific_reason(tmp_path, name, message):
    Image.fromarray(RGB[..., 1]).save(tmp_path / name, "JPEG")
    with pytest.raises(SlideError, match=message):
        read_tiles(tmp_path / name, slide_mpp="0.5")


@pytest.mark.parametrize("size_fraction", [0.001, 0.6])
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.ome.tif"])
def test_truncated_image_raises(tmp_path, name, size_fraction):
    path = tmp_path / name
    if name == "a.ome.tif":
        tifffile.imwrite(path, RGB, **TILED)
    else:
        Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(SlideError, match="truncated"):
        read_tiles(path, slide_mpp="0.5")


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_corrupt_ome_chunk_drops_only_its_tiles(tmp_path, compression):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, RGB, tile=(64, 64), compression=compression, metadata=OME_SIZE)
    corrupt_chunks(path, [23])
    assert set(read_tiles(path)) == TISSUE_CORNERS - {(192, 128)}


def test_flat_image_over_limit_is_rejected_from_its_header(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 40_000, 30_000) + data[24:29]
    checksum = struct.pack(">I", zlib.crc32(header))
    (tmp_path / "a.png").write_bytes(data[:12] + header + checksum + data[33:])
    with pytest.raises(SlideError, match="40,000 x 30,000 pixels and is not tiled"):
        read_tiles(tmp_path / "a.png", slide_mpp="0.5")
