import io
import os
import shutil

import numpy as np
import pytest
import scipy.io
from PIL import Image

from dcmil_jax.errors import InputError
from dcmil_jax.upstream_formats.tile_directories import (
    convert_tile_directories,
    is_upstream_tile_directory,
)

SLIDE_IDS = [f"TCGA-AA-{index:04}-01Z-00-DX1" for index in range(3)]
SIZES_BY_DIRECTORY = {"5x": 128, "10X": 256, "20X": 512}
LOCATIONS = np.array([[0, 1, 1, 1, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [1, 0, 0, 0, 1]])


def create_jpeg(size_px, tile_id):
    buffer = io.BytesIO()
    Image.new("RGB", (size_px, size_px), (20 * tile_id, 90, 160)).save(buffer, "JPEG")
    return buffer.getvalue()


def write_tile_directories(root, slide_id, tile_ids):
    for name, size_px in SIZES_BY_DIRECTORY.items():
        (root / name / slide_id).mkdir(parents=True)
        for tile_id in tile_ids:
            (root / name / slide_id / f"{tile_id}.jpg").write_bytes(create_jpeg(size_px, tile_id))


@pytest.fixture
def upstream_directory(tmp_path):
    """A slide of 11 tiles with a location file, and a slide of 2 tiles without one."""
    root = tmp_path / "upstream"
    write_tile_directories(root, SLIDE_IDS[0], range(1, 12))
    write_tile_directories(root, SLIDE_IDS[1], [1, 2])
    (root / "location").mkdir()
    scipy.io.savemat(root / "location" / f"{SLIDE_IDS[0]}.mat", {"location": LOCATIONS})
    return root


def convert_slides(root):
    return convert_tile_directories(root, root.parent / "store", 2)[1]


def get_modification_times(root):
    return {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}


def test_upstream_layout_is_distinguished_from_store(upstream_directory):
    store_path = convert_slides(upstream_directory)[0].path
    assert is_upstream_tile_directory(upstream_directory)
    assert not is_upstream_tile_directory(store_path)
    assert not is_upstream_tile_directory(store_path.parent)


def test_conversion_copies_bytes_and_assigns_row_major_coordinates(upstream_directory):
    (upstream_directory / "5x" / SLIDE_IDS[0] / "Thumbs.db").touch()
    modification_times = get_modification_times(upstream_directory)
    located_slide, unlocated_slide = convert_slides(upstream_directory)
    assert [tile.images for tile in located_slide.stream_tiles().tiles] == [
        tuple(create_jpeg(size_px, tile_id) for size_px in SIZES_BY_DIRECTORY.values())
        for tile_id in range(1, 12)
    ]
    assert located_slide.coordinates[[0, 4, 10]].tolist() == [[512, 0], [0, 1024], [2048, 1536]]
    assert located_slide.coordinate_system == "finest_px"
    assert unlocated_slide.coordinates.tolist() == [[0, 0], [512, 0]]
    assert unlocated_slide.coordinate_system == "unknown"
    assert get_modification_times(upstream_directory) == modification_times


def test_slide_without_tiles_is_listed_but_not_stored(upstream_directory, tmp_path):
    write_tile_directories(upstream_directory, SLIDE_IDS[2], [])
    slide_ids, slides = convert_tile_directories(upstream_directory, tmp_path / "store", 2)
    assert slide_ids == SLIDE_IDS
    assert [slide.slide_id for slide in slides] == SLIDE_IDS[:2]


def test_only_changed_slides_are_converted_again(upstream_directory):
    initial_slides = convert_slides(upstream_directory)
    modification_time = initial_slides[1].path.stat().st_mtime_ns
    for name in SIZES_BY_DIRECTORY:
        (upstream_directory / name / SLIDE_IDS[0] / "1.jpg").unlink()
    slides = convert_slides(upstream_directory)
    assert slides[0].coordinates.tolist() == initial_slides[0].coordinates[1:].tolist()
    assert slides[1].path.stat().st_mtime_ns == modification_time

    (upstream_directory / "20X" / SLIDE_IDS[1] / "2.jpg").write_bytes(create_jpeg(512, 9))
    for name in SIZES_BY_DIRECTORY:
        shutil.rmtree(upstream_directory / name / SLIDE_IDS[0])
    (slide,) = convert_slides(upstream_directory)
    assert slide.read_jpegs(2, slice(1, 2)) == [create_jpeg(512, 9)]
    assert slide.fingerprint != initial_slides[1].fingerprint
    assert list(slide.path.parent.iterdir()) == [slide.path]


@pytest.mark.parametrize(
    ("path_template", "content", "message"),
    [
        ("10X/{}/7.jpg", None, r"10X.* lacks 1 of the slide's 11 tiles \(first: 7.jpg"),
        ("5x/{}/07.jpg", create_jpeg(128, 1), "both tile 7"),
        ("5x/{}/7.jpg", create_jpeg(256, 1), r"7\.jpg is 256 x 256 px, not 128 x 128"),
        ("20X/{}/7.jpg", create_jpeg(512, 1)[:-500], r"7\.jpg is truncated"),
        ("20X/{}/7.jpg", b"", r"7\.jpg is truncated"),
        ("location/{}.mat", b"", "has no matrix"),
        ("location/{}.mat", {"cells": LOCATIONS}, "has no matrix"),
        ("location/{}.mat", {"location": LOCATIONS[:3]}, r"tiles 1 to 9, but there is a 10\.jpg"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_file(upstream_directory, path_template, content, message):
    path = upstream_directory / path_template.format(SLIDE_IDS[0])
    if content is None:
        path.unlink()
    elif isinstance(content, dict):
        scipy.io.savemat(path, content)
    else:
        path.write_bytes(content)
    with pytest.raises(InputError, match=f"--tiles: 1 of 2 slides.*{message}"):
        convert_slides(upstream_directory)


def test_keys_depend_on_content_and_not_on_paths_or_times(upstream_directory):
    initial_slides = convert_slides(upstream_directory)
    modification_times = [slide.path.stat().st_mtime_ns for slide in initial_slides]
    copy = upstream_directory.with_name("copy")
    shutil.copytree(upstream_directory, copy, copy_function=shutil.copyfile)
    assert [slide.path.stat().st_mtime_ns for slide in convert_slides(copy)] == modification_times

    path = copy / "5x" / SLIDE_IDS[1] / "1.jpg"
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"JFIF", b"JFIX"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    write_tile_directories(copy, os.fsdecode(b"\xe9"), [1, 2])
    duplicate_slide, _, edited_slide = convert_slides(copy)
    assert edited_slide.source_key != initial_slides[1].source_key
    assert duplicate_slide.slide_id == "%E9"
    assert duplicate_slide.content_key == initial_slides[1].content_key


def test_failed_conversion_keeps_previous_store_file(upstream_directory):
    store_path = convert_slides(upstream_directory)[0].path
    (upstream_directory / "5x" / SLIDE_IDS[0] / "1.jpg").write_bytes(b"")
    with pytest.raises(InputError, match="truncated"):
        convert_slides(upstream_directory)
    assert store_path.exists()


def test_missing_magnification_directory_raises(upstream_directory):
    shutil.rmtree(upstream_directory / "10X")
    with pytest.raises(InputError, match="has no 10x directory"):
        convert_slides(upstream_directory)
