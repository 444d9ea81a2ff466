"""tensorflow-datasets builders of tiles and of bags, over a tile store and a study's folds.

Patients who have the same role in every fold share one TFDS split, a partition. Each role of each
fold is a union of partitions, so a tile is stored once regardless of the number of folds.
"""

import abc
import collections
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_datasets as tfds

from dcmil_jax.commands.study_slides import read_study_slides
from dcmil_jax.errors import InputError
from dcmil_jax.runtime import files
from dcmil_jax.tiles.store import StoredSlide

type _Example = dict[str, Any]

_UNKNOWN_LABEL = -1
_MAX_BAG_BYTES = 2 * 10**9
"""A record is a protocol buffer, whose limit is 2 GiB."""


class _StudyBuilder(tfds.core.GeneratorBasedBuilder):
    """The folds, the outcomes and the readers. A subclass defines the examples of one patient."""

    VERSION = tfds.core.Version("1.0.0")
    # There are no downloads. To look up their checksums TFDS would import `importlib_resources`,
    # which it does not install.
    url_infos = None

    def __init__(
        self,
        *,
        study: str | os.PathLike[str],
        tiles: str | os.PathLike[str] | None = None,
        data_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        outcomes, self._split_table, self._slides_by_patient, self._spec = read_study_slides(
            Path(study), Path(tiles) if tiles else None
        )
        self._outcomes = outcomes.fillna({"label": _UNKNOWN_LABEL})
        has_slides = self._split_table["patient_id"].isin(list(self._slides_by_patient))
        self._partitions = _partition_patients(self._split_table[has_slides])
        name = f"study_{self._compute_cache_key()}"
        if file_format := kwargs.get("file_format"):
            name += f"_{tfds.core.FileFormat.from_value(file_format).value}"
        config = tfds.core.BuilderConfig(name=name, version=self.VERSION)
        super().__init__(data_dir=data_dir or Path(study, "tfds"), config=config, **kwargs)
        self._original_state = {"study": study, "tiles": tiles, "data_dir": data_dir, **kwargs}
        self._original_state |= self._get_example_options()

    def split(self, fold: int, role: str) -> str:
        """Returns the TFDS split for one `role` of one `fold`, such as `part0+part3`."""
        table = self._split_table
        patient_ids = set(table["patient_id"][(table["fold"] == fold) & (table["role"] == role)])
        if names := [name for name, ids in self._partitions.items() if ids[0] in patient_ids]:
            return "+".join(names)
        folds, roles = (sorted(set(table[column].tolist())) for column in ("fold", "role"))
        raise InputError(
            f"No tiles have fold={fold!r} and role={role!r}. splits.csv has the folds {folds} "
            f"and the roles {roles}."
        )

    def as_dataset(
        self, split: Any = None, *, fold: int | None = None, role: str | None = None, **kwargs: Any
    ) -> Any:
        """Extends TFDS's method to accept `fold` and `role` instead of `split`."""
        decoders = kwargs.pop("decoders", None) or {}
        if isinstance(decoders, Mapping):
            decoders = {name: _decode_exact_jpeg() for name in self._spec.names} | dict(decoders)
        return super().as_dataset(
            self._select_split(split, fold, role), decoders=decoders, **kwargs
        )

    def as_data_source(
        self, split: Any = None, *, fold: int | None = None, role: str | None = None, **kwargs: Any
    ) -> Any:
        """Returns a sequence with random access, and first writes its records unless they exist.

        TFDS has random access to ArrayRecord files, and `as_dataset` cannot read those. So they
        have their own directory, and a caller who needs only them skips `download_and_prepare`.
        """
        split = self._select_split(split, fold, role)
        if self.info.file_format not in tfds.core.FileFormat.with_random_access():
            builder = type(self)(**self._original_state | {"file_format": "array_record"})
            return builder.as_data_source(split, **kwargs)
        self.download_and_prepare()
        return super().as_data_source(split, **kwargs)

    def download_and_prepare(self, *, download_config: Any = None, **kwargs: Any) -> None:
        """Writes the records unless they exist, without any network request."""
        config = (download_config or tfds.download.DownloadConfig()).replace(try_download_gcs=False)
        super().download_and_prepare(download_config=config, **kwargs)

    def _select_split(self, split: Any, fold: int | None, role: str | None) -> Any:
        if (fold is None) != (role is None) or (split is None) == (fold is None):
            raise InputError("Pass either both fold and role, or split='all'.")
        return split if fold is None or role is None else self.split(fold, role)

    def _compute_cache_key(self) -> str:
        signatures_by_patient = {
            patient_id: [
                (slide.fingerprint, files.get_file_signature(slide.path)) for slide in slides
            ]
            for patient_id, slides in self._slides_by_patient.items()
        }
        return files.compute_cache_key(
            self._partitions,
            self._outcomes.to_csv(),
            signatures_by_patient,
            *self._get_example_options().items(),
        )

    def _info(self) -> tfds.core.DatasetInfo:
        image_features = {
            name: tfds.features.Image(shape=(size_px, size_px, 3), encoding_format="jpeg")
            for name, size_px in zip(self._spec.names, self._spec.sizes_px, strict=True)
        }
        features = {
            **self._create_features(image_features | {"x": np.int64, "y": np.int64}),
            "patient_id": np.str_,
            "time_days": np.float32,
            "event": np.bool_,
            "label": tfds.features.ClassLabel(names=["low_risk", "high_risk"]),
        }
        return _OfflineDatasetInfo(
            builder=self,
            description="Tiles of whole slide images at several magnifications, with outcomes.",
            features=tfds.features.FeaturesDict(features),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {name: self._generate_examples(ids) for name, ids in self._partitions.items()}

    def _generate_examples(self, patient_ids: Sequence[str]) -> Iterator[tuple[str, _Example]]:
        for patient_id in patient_ids:
            row = self._outcomes.loc[patient_id]
            outcome = {
                "patient_id": patient_id,
                "time_days": row["time_days"],
                "event": bool(row["event"]),
                "label": int(row["label"]),
            }
            for key, example in self._read_examples(
                patient_id, self._slides_by_patient[patient_id]
            ):
                yield key, example | outcome

    def _get_example_options(self) -> dict[str, Any]:
        """Returns the subclass's own constructor arguments."""
        return {}

    @abc.abstractmethod
    def _create_features(self, tile_features: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the features of an example, other than the patient's."""

    @abc.abstractmethod
    def _read_examples(
        self, patient_id: str, slides: Sequence[StoredSlide]
    ) -> Iterator[tuple[str, _Example]]:
        """Yields a unique key, and the values of `_create_features`."""


class DcmilTiles(_StudyBuilder):
    """An example is one position's aligned tiles, with its coordinates and its patient's outcome.

    `study` is the output directory of `dcmil run` or `dcmil cohort`, and `tiles` is a tile store,
    by default the one in `study`. The builder config is named after a cache key of both.
    """

    def _create_features(self, tile_features: Mapping[str, Any]) -> dict[str, Any]:
        return {**tile_features, "slide_id": np.str_}

    def _read_examples(
        self, patient_id: str, slides: Sequence[StoredSlide]
    ) -> Iterator[tuple[str, _Example]]:
        for slide in slides:
            for tile_index, tile in enumerate(slide.stream_tiles().tiles):
                images = dict(zip(self._spec.names, tile.images, strict=True))
                example = {"x": tile.x, "y": tile.y, "slide_id": slide.slide_id, **images}
                yield f"{slide.slide_id}/{tile_index}", example


class DcmilBags(_StudyBuilder):
    """An example is one patient: the tiles of all their slides on a leading axis, and the outcome.

    A bag of more than `max_bag_size` tiles is reduced to a sample that depends only on the
    patient's id and tile count. The other arguments are those of `DcmilTiles`.
    """

    def __init__(self, *, max_bag_size: int | None = None, **kwargs: Any) -> None:
        if max_bag_size is not None and max_bag_size < 1:
            raise InputError(f"max_bag_size must be at least 1, or None, not {max_bag_size}.")
        self._max_bag_size = max_bag_size
        super().__init__(**kwargs)
        for patient_id, slides in self._slides_by_patient.items():
            byte_count = sum(
                slide.byte_ranges[:, indices, 1].sum()
                for slide, indices in self._sample_tiles(patient_id, slides)
            )
            if byte_count > _MAX_BAG_BYTES:
                raise InputError(
                    f"The bag of {patient_id} has {byte_count / 1e9:.1f} GB of JPEGs, and a TFDS "
                    f"record holds {_MAX_BAG_BYTES / 1e9:g} GB. Pass a lower max_bag_size."
                )

    def as_data_source(self, split: Any = None, *, decoders: Any = None, **kwargs: Any) -> Any:
        """As for `DcmilTiles`. Each field of the tiles is one array, as in `as_dataset`."""
        names = (*self._spec.names, "x", "y", "slide_index")
        decoders = {name: _StackingDecoder() for name in names} | dict(decoders or {})
        return super().as_data_source(split, decoders=decoders, **kwargs)

    def get_slide_ids(self, patient_id: str) -> list[str]:
        """Returns the ids that an example's `slide_index` refers to."""
        return [slide.slide_id for slide in self._slides_by_patient[patient_id]]

    def _get_example_options(self) -> dict[str, Any]:
        return {"max_bag_size": self._max_bag_size}

    def _create_features(self, tile_features: Mapping[str, Any]) -> dict[str, Any]:
        # PyTorch cannot collate an array of strings, so slides have indices.
        features = {**tile_features, "slide_index": np.int64}
        return {name: tfds.features.Sequence(feature) for name, feature in features.items()}

    def _sample_tiles(
        self, patient_id: str, slides: Sequence[StoredSlide]
    ) -> list[tuple[StoredSlide, np.ndarray]]:
        """Returns each slide with the sorted indices of its tiles in the bag."""
        offsets = np.cumsum([0, *map(len, slides)])
        rng = np.random.default_rng(list(patient_id.encode()))
        is_selected = rng.permutation(offsets[-1]) < (self._max_bag_size or offsets[-1])
        return list(
            zip(slides, map(np.flatnonzero, np.split(is_selected, offsets[1:-1])), strict=True)
        )

    def _read_examples(
        self, patient_id: str, slides: Sequence[StoredSlide]
    ) -> Iterator[tuple[str, _Example]]:
        example: _Example = collections.defaultdict(list)
        for slide_index, (slide, indices) in enumerate(self._sample_tiles(patient_id, slides)):
            for magnification_index, name in enumerate(self._spec.names):
                example[name] += slide.read_jpegs(magnification_index, indices)
            example["x"] += slide.coordinates[indices, 0].tolist()
            example["y"] += slide.coordinates[indices, 1].tolist()
            example["slide_index"] += [slide_index] * len(indices)
        yield patient_id, dict(example)


class _OfflineDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Does nothing. The base method requests metadata from TFDS's public GCS bucket."""


class _StackingDecoder(tfds.decode.Decoder):
    """Decodes a sequence to one array. TFDS's NumPy decoder returns a list of its elements."""

    def decode_example(self, serialized_example: Any) -> Any:
        return self.feature.decode_example(serialized_example)

    def decode_batch_example_np(self, serialized_examples: Any) -> np.ndarray:
        return np.stack(self.feature.decode_batch_example_np(serialized_examples))


@tfds.decode.make_decoder()
def _decode_exact_jpeg(jpeg: tf.Tensor, feature: Any) -> tf.Tensor:
    """Returns the pixels that training uses. TFDS's default decoder uses an approximate DCT."""
    return tf.ensure_shape(tf.io.decode_jpeg(jpeg, 3, dct_method="INTEGER_ACCURATE"), feature.shape)


def _partition_patients(split_table: pd.DataFrame) -> dict[str, list[str]]:
    """Groups the patient ids that have the same role in every fold, by TFDS split name."""
    patients_by_roles = collections.defaultdict(list)
    for patient_id, rows in split_table.groupby("patient_id"):
        roles = frozenset(zip(rows["fold"], rows["role"], strict=True))
        patients_by_roles[roles].append(patient_id)
    return {f"part{index}": ids for index, ids in enumerate(patients_by_roles.values())}
