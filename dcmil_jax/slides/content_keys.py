"""Hashes a slide's content. No key depends on a file's name, directory or modification time."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tifffile

from dcmil_jax.runtime import files
from dcmil_jax.slides.slide_files import list_slide_files
from dcmil_jax.slides.tiff_pyramid import TIFF_ERRORS

_MAX_FULLY_HASHED_BYTES = 2**23
_HEADER_BYTES = 2**18
_SAMPLE_COUNT, _SAMPLE_BYTES = 128, 2**15


def compute_content_key(path: Path) -> str | None:
    """Returns a hash of the files of the slide at `path`, or None if they are unreadable or empty.

    A slide of up to 8 MiB is hashed whole. Of a larger one, the hash covers each file's first and
    last 256 KiB, every TIFF tag (so the position and length of every chunk), and 128 evenly spaced
    blocks of 32 KiB.
    """
    try:
        sizes_by_path = {file: file.stat().st_size for file in list_slide_files(path)}
        if not (total_size := sum(sizes_by_path.values())):
            return None
        digests = [_hash_file(file, size, total_size) for file, size in sizes_by_path.items()]
    except OSError:
        return None
    return files.compute_cache_key(sorted(digests))


def _hash_file(path: Path, size: int, total_size: int) -> str:
    ranges = [(0, size)]
    if total_size > _MAX_FULLY_HASHED_BYTES and size > 2 * _HEADER_BYTES:
        sample_count = max(1, round(_SAMPLE_COUNT * size / total_size))
        offsets = np.linspace(0, size - _SAMPLE_BYTES, sample_count + 2, dtype=np.int64)[1:-1]
        ranges = [(0, _HEADER_BYTES), (size - _HEADER_BYTES, _HEADER_BYTES)]
        ranges += [(offset, _SAMPLE_BYTES) for offset in offsets.tolist()]
        ranges += _list_tiff_tag_ranges(path)
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for offset, length in ranges:
            digest.update(os.pread(file.fileno(), length, offset))
    return digest.hexdigest()


def _list_tiff_tag_ranges(path: Path) -> Iterator[tuple[int, int]]:
    """Yields the offset and length of each tag's value, or nothing if `path` is not a TIFF file."""
    with contextlib.suppress(*TIFF_ERRORS), tifffile.TiffFile(path) as tiff:
        for page in tiff.pages:
            yield from ((tag.valueoffset, tag.valuebytecount) for tag in page.aspage().tags)
