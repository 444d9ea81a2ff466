"""Feature files grouped by encoder, and a `--features` directory as a source of such sets."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from dcmil_jax.bags.feature_files import (
    FeatureFile,
    Provenance,
    compute_content_key,
    find_feature_files,
    map_with_progress,
    open_feature_files,
)
from dcmil_jax.errors import InputError
from dcmil_jax.upstream_formats import features as upstream_features

_FOLD_DIRECTORY = re.compile(rf"(?:fold_|{upstream_features.FOLD_DIRECTORY_PREFIX})(\d+)")

FeaturesByFold = dict[int, Mapping[str, FeatureFile]]
"""For each fold and slide id, the input file of the fold's survival model."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureSet:
    """The files of one encoder, by slide id."""

    files: dict[str, FeatureFile]
    provenance: Provenance
    directory_fold: int | None = None
    """K, for files without a recorded encoder that are in a directory named fold_K."""
    _content_keys: dict[str, str] = dataclasses.field(default_factory=dict, init=False)

    @property
    def feature_dim(self) -> int:
        return next(iter(self.files.values())).feature_dim

    @property
    def fold_index(self) -> int | None:
        """The fold to which the encoder belongs, if that is known."""
        return self.provenance.fold.index if self.provenance.fold else self.directory_fold

    def get_content_keys(self, thread_count: int) -> dict[str, str]:
        """Returns a hash of each slide's features. The files are read on the first call only."""
        if not self._content_keys:
            keys = map_with_progress(
                compute_content_key, self.files.values(), thread_count, "hashing"
            )
            self._content_keys.update(zip(self.files, list(keys), strict=True))
        return self._content_keys

    @property
    def encoder_id(self) -> str | None:
        """The id that a model trained on this set requires of later features, if any."""
        if self.provenance.encoder_fingerprint or self.provenance.outcome_exposure == "none":
            return self.provenance.encoder_fingerprint
        return "unknown fold" if self.directory_fold is None else f"fold {self.directory_fold}"


@dataclasses.dataclass(frozen=True)
class FeatureSource:
    """The files of each fold_K directory or, under the key None, of a plain directory."""

    path: Path
    paths_by_fold: Mapping[int | None, Mapping[str, Path]]

    @property
    def slide_ids(self) -> list[str]:
        return sorted({slide_id for paths in self.paths_by_fold.values() for slide_id in paths})

    def open_sets(self, slide_ids: Sequence[str], thread_count: int) -> list[FeatureSet]:
        """Reads the headers of the files of `slide_ids`, converting the authors' format."""
        feature_sets = []
        for fold, paths in self.paths_by_fold.items():
            if missing_ids := [slide_id for slide_id in slide_ids if slide_id not in paths]:
                directory = next(iter(paths.values())).parent
                raise InputError(
                    f"--features: {directory} lacks {len(missing_ids)} of the {len(slide_ids)} "
                    f"slides that other folds have (first: {missing_ids[0]}). Run `dcmil encode` "
                    "again to complete it."
                )
            files = open_feature_files(
                {slide_id: paths[slide_id] for slide_id in slide_ids},
                thread_count,
                convert=upstream_features.convert_feature_file,
            )
            feature_sets.append(_create_feature_set(files, fold))
        feature_dims = {feature_set.feature_dim for feature_set in feature_sets}
        if len(feature_dims) > 1:
            raise InputError(
                f"--features: the fold directories of {self.path} have different feature "
                f"dimensions, {sorted(feature_dims)}. Encode all folds with one model."
            )
        return feature_sets


def open_feature_source(path: Path) -> FeatureSource:
    """Finds the fold_K directories of `path/features` or `path`, or else the files at `path`."""
    for parent in (path / "features", path):
        directories = {
            int(match[1]): directory
            for directory in sorted(parent.glob("*fold_*/"))
            if (match := _FOLD_DIRECTORY.fullmatch(directory.name))
        }
        if directories:
            return FeatureSource(
                path, {fold: find_feature_files(directories[fold]) for fold in sorted(directories)}
            )
    paths = find_feature_files(path)
    directory_names = {file.resolve().parent.name for file in paths.values()}
    match = _FOLD_DIRECTORY.fullmatch(directory_names.pop()) if len(directory_names) == 1 else None
    return FeatureSource(path, {int(match[1]) if match else None: paths})


def _create_feature_set(files: dict[str, FeatureFile], directory_fold: int | None) -> FeatureSet:
    files_by_encoder = collections.defaultdict(list)
    for file in files.values():
        files_by_encoder[file.provenance.encoder_fingerprint].append(file)
    majority, *minorities = sorted(files_by_encoder.values(), key=len, reverse=True)
    if minorities:
        raise InputError(
            f"--features: {len(files) - len(majority)} of {len(files)} files come from another "
            f"encoder than the rest (first: {minorities[0][0].path}). Encode all slides with one "
            "model."
        )
    if majority[0].provenance.encoder_fingerprint:
        return FeatureSet(files=files, provenance=majority[0].provenance)
    # By convention, a fold_K directory holds the features of an encoder trained on fold K.
    is_fitted_to_outcomes = directory_fold is not None or any(
        file.provenance.outcome_exposure != "none" for file in majority
    )
    provenance = Provenance(outcome_exposure="unknown" if is_fitted_to_outcomes else "none")
    return FeatureSet(files=files, provenance=provenance, directory_fold=directory_fold)
