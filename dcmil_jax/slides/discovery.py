"""Finds slides and assigns their ids. An image in a format that cannot be read is found too."""

import collections
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from dcmil_jax.errors import InputError
from dcmil_jax.slides import slide_files
from dcmil_jax.slides.slide_files import get_slide_id

logger = logging.getLogger(__name__)

# Of the files that share a slide id, the one in the earliest group is the slide.
_SUFFIX_GROUPS = (
    slide_files.SCANNER_SUFFIXES,
    slide_files.UNSUPPORTED_SCANNER_SUFFIXES,
    slide_files.FLAT_IMAGE_SUFFIXES,
    slide_files.UNSUPPORTED_IMAGE_SUFFIXES,
)
_RANKS_BY_SUFFIX = {suffix: rank for rank, group in enumerate(_SUFFIX_GROUPS) for suffix in group}
_FLAT_IMAGE_RANK = _SUFFIX_GROUPS.index(slide_files.FLAT_IMAGE_SUFFIXES)
_PREVIEW_WORDS = ("thumbnail", "thumb", "preview", "overview", "macro", "label", "mask")
_PREVIEW_ENDING = re.compile(
    rf"([._ -]({'|'.join(_PREVIEW_WORDS)})|{'|'.join(map(re.escape, _RANKS_BY_SUFFIX))}|\.ome)+$"
)
# Names of the directories of images that the commands write, and of the marker files beside them.
_OUTPUT_DIRECTORIES = ("qc", "figures", "heatmaps", "explain")
_OUTPUT_MARKERS = (".dcmil.json", "slides.csv", "report.html")
_DATA_DIRECTORY_TEMPLATES = {".mrxs": "{}", ".vsi": "_{}_", ".dzi": "{}_files"}


def find_slides(path: Path) -> dict[str, Path]:
    """Returns the slide at `path`, or all slides below it, by sorted id.

    A value is a file, or a directory that holds one DICOM series. Previews and unreadable copies
    of another slide are omitted, and logged.
    """
    if path.is_file():
        return {get_slide_id(path): path}
    image_paths = list(_walk_directory(path))
    if not image_paths:
        suffixes = ", ".join((*slide_files.SCANNER_SUFFIXES, *slide_files.FLAT_IMAGE_SUFFIXES))
        raise InputError(f"--slides: {path} contains no slides ({suffixes}).")
    paths_by_id = _group_by_slide_id(image_paths)
    if duplicates := [paths for paths in paths_by_id.values() if len(paths) > 1]:
        raise InputError(
            f"--slides: {len(duplicates)} of {len(paths_by_id)} slide ids in {path} belong to "
            f"several files (first: {duplicates[0][0]} and {duplicates[0][1]}). A slide's id is "
            "its file name without the suffix: rename or move one of them."
        )
    slide_paths = {paths[0] for paths in paths_by_id.values()}
    if omitted_paths := sorted(set(image_paths) - slide_paths):
        logger.info(
            "--slides: omitted %d images as previews or copies of another slide (first: %s).",
            len(omitted_paths),
            omitted_paths[0],
        )
    return dict(sorted((get_slide_id(slide_path), slide_path) for slide_path in slide_paths))


def _group_by_slide_id(image_paths: list[Path]) -> dict[str, list[Path]]:
    """Groups by case-folded id, as ids become file names. Previews and copies are omitted."""
    candidates_by_id = collections.defaultdict(list)
    for path in image_paths:
        candidates_by_id[get_slide_id(path).casefold()].append(path)
    slide_directories = {
        path.parent for path in image_paths if path.stem.casefold() not in _PREVIEW_WORDS
    }

    def is_preview(path: Path, slide_id: str) -> bool:
        if _get_rank(path) < _FLAT_IMAGE_RANK:
            return False
        if slide_id in _PREVIEW_WORDS:
            return path.parent in slide_directories
        subject_id = _PREVIEW_ENDING.sub("", slide_id)
        return subject_id != slide_id and subject_id in candidates_by_id

    paths_by_id = {}
    for slide_id, candidates in candidates_by_id.items():
        if paths := [path for path in candidates if not is_preview(path, slide_id)]:
            best_rank = min(map(_get_rank, paths))
            paths_by_id[slide_id] = [path for path in paths if _get_rank(path) == best_rank]
    return paths_by_id


def _get_rank(path: Path) -> int:
    return _RANKS_BY_SUFFIX.get(path.suffix.lower(), 0)  # DICOM may have no suffix.


def _walk_directory(root: Path) -> Iterator[Path]:
    """Yields image paths. Skips hidden entries, and visits each symlinked directory once."""
    visited_directories = {root.resolve()}
    output_directories: list[Path] = []
    for directory_name, subdirectory_names, file_names in os.walk(
        root, onerror=_raise_listing_error, followlinks=True
    ):
        directory = Path(directory_name)
        paths = [directory / name for name in sorted(file_names) if not name.startswith(".")]
        skipped_names = {
            template.format(path.stem)
            for path in paths
            if (template := _DATA_DIRECTORY_TEMPLATES.get(path.suffix.lower()))
        }
        if any(marker in file_names for marker in _OUTPUT_MARKERS):
            output_directories += [directory / name for name in _OUTPUT_DIRECTORIES]
        if any(map(directory.is_relative_to, output_directories)):
            paths = [path for path in paths if _get_rank(path) < _FLAT_IMAGE_RANK]
        visible_names = sorted(name for name in subdirectory_names if not name.startswith("."))
        subdirectory_names.clear()
        for name in visible_names:
            subdirectory = directory / name
            if subdirectory.suffix.lower() == ".zarr":
                yield subdirectory
            elif (
                name not in skipped_names
                and (target := subdirectory.resolve()) not in visited_directories
            ):
                visited_directories.add(target)
                subdirectory_names.append(name)
        yield from _select_images(directory, paths, is_root=directory == root)


def _raise_listing_error(error: OSError) -> None:
    raise InputError(f"--slides: cannot list {error.filename} ({error.strerror}).") from error


def _select_images(directory: Path, paths: list[Path], *, is_root: bool) -> list[Path]:
    """Returns one path for each image among `paths`, the files of `directory`."""
    dicom_paths = set(filter(slide_files.is_dicom_file, paths))
    component_paths = {
        component_path
        for path in paths
        if path.suffix.lower() in (".vms", ".vmu")
        for component_path in slide_files.list_slide_files(path)[1:]
    }
    omitted_paths = dicom_paths | component_paths
    image_paths = [
        path
        for path in paths
        if path.suffix.lower() in _RANKS_BY_SUFFIX and path not in omitted_paths
    ]
    if not dicom_paths:
        return image_paths
    largest_by_series: dict[str, Path] = {}
    readable_paths = set()
    for path in slide_files.list_dicom_files(directory):
        if series_uid := slide_files.read_dicom_series_uid(path):
            largest_by_series.setdefault(series_uid, path)
            readable_paths.add(path)
    unreadable_paths = sorted(dicom_paths - readable_paths)
    has_other_slides = any(_get_rank(path) < _FLAT_IMAGE_RANK for path in image_paths)
    # `--slides` itself names the slide only if its files are evidently the parts of one.
    is_slide_directory = not is_root or len(readable_paths) == len(dicom_paths) > 1
    if len(largest_by_series) > 1 or has_other_slides or not is_slide_directory:
        return [*image_paths, *largest_by_series.values(), *unreadable_paths]
    if largest_by_series and unreadable_paths:
        logger.warning(
            "--slides: %d of %d DICOM files in %s are corrupt or are not slide images (first: %s).",
            *(len(unreadable_paths), len(dicom_paths), directory, unreadable_paths[0].name),
        )
    image_paths = [path for path in image_paths if path.stem.casefold() not in _PREVIEW_WORDS]
    return [*image_paths, directory if directory.name not in ("", "..") else directory.resolve()]
