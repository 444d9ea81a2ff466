import os
import shutil

import numpy as np
import pytest
import tifffile

from dcmil_jax.slides import content_keys
from dcmil_jax.slides.content_keys import compute_content_key


def invert_bytes(path, offset, length):
    """Edits the file in place, and keeps its size and modification time."""
    status = path.stat()
    data = np.fromfile(path, np.uint8)
    data[offset : offset + length] ^= 0x01
    data.tofile(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("max_fully_hashed_bytes", [0, 2**25], ids=["sampled", "whole"])
def test_key_depends_on_tags_and_chunks_only(tmp_path, monkeypatch, max_fully_hashed_bytes):
    monkeypatch.setattr(content_keys, "_MAX_FULLY_HASHED_BYTES", max_fully_hashed_bytes)
    monkeypatch.setattr(content_keys, "_SAMPLE_BYTES", 16)
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as writer:
        for _ in range(2):
            writer.write(np.zeros((512, 512, 3), np.uint8), tile=(128, 128), description="scan")
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[1]
        edits = [(page.tags["ImageDescription"].valueoffset, 1), (page.dataoffsets[2], 49152)]
    keys = {compute_content_key(path), compute_content_key(shutil.copy(path, tmp_path / "b.svs"))}
    assert len(keys) == 1
    for offset, length in edits:
        invert_bytes(path, offset, length)
        keys.add(compute_content_key(path))
    assert len(keys) == 3


@pytest.mark.parametrize(
    ("slide_name", "data_name"),
    [("a.mrxs", "a/Data0001.dat"), ("a.vms", "1.jpg"), ("a", "a/1.dcm")],
)
def test_key_covers_every_file_of_a_slide(tmp_path, slide_name, data_name):
    (tmp_path / "a").mkdir()
    (tmp_path / data_name).write_text("pixels")
    if slide_name != "a":
        (tmp_path / slide_name).write_text("ImageFile=1.jpg")
    initial_key = compute_content_key(tmp_path / slide_name)
    invert_bytes(tmp_path / data_name, 0, 1)
    assert compute_content_key(tmp_path / slide_name) != initial_key


def test_missing_or_empty_file_has_no_key(tmp_path):
    (tmp_path / "empty.svs").touch()
    assert compute_content_key(tmp_path / "empty.svs") is None
    assert compute_content_key(tmp_path / "missing.svs") is None
