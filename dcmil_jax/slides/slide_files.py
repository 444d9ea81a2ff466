"""File names and file sets of slides: suffixes, slide ids, and formats with several files."""

import contextlib
import re
from pathlib import Path

from dcmil_jax.tiles.store import escape_undecodable_bytes

DICOM_SUFFIXES = (".dcm", ".dicom")
SCANNER_SUFFIXES = (
    *(".svs", ".ndpi", ".vms", ".vmu", ".scn", ".mrxs", ".svslide", ".bif", ".czi", ".avs"),
    *(".tif", ".tiff", ".btf", ".tf2", ".tf8", ".ptif", ".ptiff", ".qptiff", ".bigtiff"),
    *DICOM_SUFFIXES,
)
UNSUPPORTED_SCANNER_SUFFIXES = (
    *(".vsi", ".isyntax", ".i2syntax", ".kfb", ".sdpc", ".mds", ".mdsx", ".tmap", ".ibl"),
    *(".nd2", ".lif", ".zvi", ".oib", ".oir", ".lsm", ".ims", ".zif", ".szi", ".dzi", ".zarr"),
)
FLAT_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".jp2", ".j2k", ".jpx", ".jxl", ".jxr", ".bmp", ".gif", ".webp", ".heic", ".avif"),
)

_DICOM_SIGNATURE, _DICOM_SIGNATURE_OFFSET = b"DICM", 128
# The series UID precedes a DICOM file's ICC profile and per-frame metadata.
_DICOM_HEADER_BYTES = 2**16
_MAX_INDEX_FILE_BYTES = 2**20


def get_slide_id(path: Path) -> str:
    """Returns the file name without its suffix or `.ome`, or the name of a DICOM directory."""
    has_suffix = path.suffix.lower() == ".zarr" or not (path.is_dir() or _has_no_suffix(path))
    name = path.stem if has_suffix else path.name
    return escape_undecodable_bytes(re.sub(r"(?i)(?<=.)\.ome$", "", name))


def get_slide_names(slide_id: str, path: Path) -> list[str]:
    """Returns the names that `--regions` and `--slide_mpp` accept for a slide, its id first."""
    file_names = [path.name] if path.is_dir() else [path.stem, path.name]
    return list(dict.fromkeys([slide_id, *file_names]))


def read_file_header(path: Path, length: int) -> bytes:
    """Returns the first `length` bytes, or none if `path` is not a readable regular file."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(length)
    return b""


def is_dicom_file(path: Path) -> bool:
    """Decides by the suffix or, as exports are often named by a UID, by the signature."""
    if not _has_no_suffix(path):
        return path.suffix.lower() in DICOM_SUFFIXES
    header = read_file_header(path, _DICOM_SIGNATURE_OFFSET + len(_DICOM_SIGNATURE))
    return header[_DICOM_SIGNATURE_OFFSET:] == _DICOM_SIGNATURE and path.name != "DICOMDIR"


def list_dicom_files(directory: Path) -> list[Path]:
    """Returns the largest file first. Hidden files are omitted."""
    paths = [path for path in directory.glob("[!.]*") if path.is_file() and is_dicom_file(path)]
    return sorted(paths, key=lambda path: (-path.stat().st_size, path))


def read_dicom_series_uid(path: Path) -> str | None:
    """Returns None if OpenSlide cannot open `path` as a part of a DICOM slide."""
    import openslide

    try:
        with openslide.OpenSlide(path) as slide:
            return slide.properties.get("dicom.SeriesInstanceUID")
    except openslide.OpenSlideError:
        return None


def list_slide_files(path: Path) -> list[Path]:
    """Returns every file that holds the pixels or the metadata of the slide at `path`."""
    if path.is_dir():
        return list_dicom_files(path)
    if path.suffix.lower() == ".mrxs":
        data_paths = sorted(path.with_suffix("").glob("[!.]*"))
        return [path, *(file for file in data_paths if file.suffix.lower() in (".ini", ".dat"))]
    if path.suffix.lower() in (".vms", ".vmu"):  # An INI file whose values name the other files.
        index_text = read_file_header(path, _MAX_INDEX_FILE_BYTES).decode(errors="surrogateescape")
        values = {line.partition("=")[2].strip() for line in index_text.splitlines()}
        return [path, *sorted(file for file in path.parent.iterdir() if file.name in values)]
    if is_dicom_file(path) and (series_uid := read_dicom_series_uid(path)):
        uid_pattern = re.compile(re.escape(series_uid.encode()) + rb"(?![\d.])")
        return [
            file
            for file in list_dicom_files(path.parent)
            if uid_pattern.search(read_file_header(file, _DICOM_HEADER_BYTES))
        ] or [path]
    return [path]


def _has_no_suffix(path: Path) -> bool:
    return not path.suffix or path.suffix[1:].isdigit()
