"""The one route from any input to feature files, with one cache and one decode for all folds."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from dcmil_jax.bags import feature_files
from dcmil_jax.bags.feature_files import Provenance
from dcmil_jax.bags.formats import FeatureCoordinates
from dcmil_jax.config import RuntimeConfig
from dcmil_jax.encoders.interface import Encoder, PoolingEncoder, SlideInstances
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline.feature_sets import FeatureSet, FeatureSource
from dcmil_jax.pipeline.tile_sources import StoreSource, TileSource
from dcmil_jax.runtime import distributed, files
from dcmil_jax.runtime.hardware import get_precision
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.runtime.source_hash import hash_component_source, hash_source
from dcmil_jax.runtime.threads import get_thread_count, map_in_threads
from dcmil_jax.tiles.spec import SlideTiles
from dcmil_jax.tiles.streaming import SlideFailure, map_tiles

logger = logging.getLogger(__name__)

Source = TileSource | FeatureSource
_ENCODER_NETWORK_MODULES = (
    *("branch", "resnet", "convolution", "attention"),
    *("vit", "vit_conversion"),
)


class FoldEncoder(NamedTuple):
    """An encoder, and whose outcomes it was fitted to."""

    encoder: Encoder
    provenance: Provenance

    @classmethod
    def from_frozen(cls, encoder: Encoder) -> Self:
        return cls(encoder, Provenance(encoder.fingerprint))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodedSlide:
    slide_id: str
    tile_side_level0: float
    mpp: float | None
    coordinates: np.ndarray
    instances: list[SlideInstances]
    """One for each encoder."""
    logits: np.ndarray | None
    """(tile,): the mean over the encoders. None unless an explanation was requested."""
    saliency: Sequence[np.ndarray]
    """For each magnification, the mean over the encoders of the sigmoid of the CAM."""


class ExtractedFeatures(NamedTuple):
    feature_sets: list[FeatureSet]
    failures: dict[str, str]
    """The reason for each slide that has no features."""


def extract_features(
    source: Source,
    slide_ids: Sequence[str],
    encoders: Sequence[FoldEncoder],
    get_directory: Callable[[FoldEncoder], Path],
    runtime: RuntimeConfig,
    on_slide: Callable[[EncodedSlide], None] | None = None,
) -> ExtractedFeatures:
    """Returns the features of `slide_ids`: one set an encoder, or a `FeatureSource`'s own sets.

    Each encoder's files go to `get_directory(encoder)`, where up-to-date files are reused. With
    `on_slide`, every slide is encoded, explained if the encoders can, and passed to that callback.
    """
    thread_count = get_thread_count(runtime.threads)
    if isinstance(source, FeatureSource):
        feature_sets = source.open_sets(slide_ids, thread_count)
        failures = {
            slide_id: "empty feature file"
            for feature_set in feature_sets
            for slide_id, file in feature_set.files.items()
            if not file.instance_count
        }
        return ExtractedFeatures(feature_sets, failures)
    cache = FeatureCache(source, encoders, list(map(get_directory, encoders)), runtime)
    failures = source.get_failures()
    local_ids = distributed.get_process_shard([id_ for id_ in slide_ids if id_ not in failures])
    pending_ids = [slide_id for slide_id in local_ids if on_slide or not cache.has_slide(slide_id)]
    if reused_count := len(local_ids) - len(pending_ids):
        logger.info("%d of %d slides are already encoded.", reused_count, len(local_ids))
    slides = source.stream_slides(pending_ids)
    with create_progress_bar("Encoding", len(pending_ids), "slide") as progress_bar:
        for slide in encode_slides([e.encoder for e in encoders], slides, runtime, bool(on_slide)):
            if isinstance(slide, SlideFailure):
                failures[slide.slide_id] = slide.reason
            else:
                cache.write_slide(slide)
                if on_slide:
                    on_slide(slide)
            progress_bar.update()
    for process_failures in distributed.all_gather_json(failures):
        failures |= process_failures
    encoded_ids = [slide_id for slide_id in slide_ids if slide_id not in failures]
    return ExtractedFeatures(cache.open_sets(encoded_ids, thread_count), failures)


def collect_content_keys(
    source: Source, sets: Iterable[FeatureSet], slide_ids: Sequence[str], runtime: RuntimeConfig
) -> dict[str, set[str]]:
    """Returns, for each of `slide_ids`, the hashes of its slide file and of its feature files."""
    thread_count = get_thread_count(runtime.threads)
    key_tables: list[Mapping[str, str | None]] = [s.get_content_keys(thread_count) for s in sets]
    if not isinstance(source, FeatureSource):
        slide_keys = map_in_threads(source.get_content_key, slide_ids, thread_count)
        key_tables.append(dict(zip(slide_ids, slide_keys, strict=True)))
    return {id_: {key for table in key_tables if (key := table.get(id_))} for id_ in slide_ids}


def get_cache_directory(cache_root: Path, fold_encoder: FoldEncoder) -> Path:
    """Returns the directory below `cache_root` for the features of one encoder."""
    return cache_root / f"features-{files.compute_cache_key(fold_encoder.encoder.fingerprint)}"


def raise_if_all_failed(slide_ids: Sequence[str], failures: dict[str, str]) -> None:
    if all(slide_id in failures for slide_id in slide_ids):
        raise InputError(
            f"0 of {len(slide_ids)} slides can be used. "
            f"First, {slide_ids[0]}: {failures[slide_ids[0]]}"
        )


def encode_slides(
    encoders: Sequence[Any],
    slides: Iterable[SlideTiles],
    runtime: RuntimeConfig,
    should_explain: bool = False,
) -> Iterator[EncodedSlide | SlideFailure]:
    """Decodes each tile once, and applies all `encoders`, which must have one `tile_spec`."""
    batch_size = runtime.encode_batch_size or getattr(encoders[0], "default_batch_size", None)
    runtime = dataclasses.replace(runtime, encode_batch_size=batch_size)

    def encode_batch(pixels: Sequence[jax.Array], _: Any) -> tuple[Any, ...]:
        if not (should_explain and hasattr(encoders[0], "explain_batch")):
            return [encoder.encode_batch(pixels) for encoder in encoders], None, []
        outputs, logits, cams = zip(*(e.explain_batch(pixels) for e in encoders), strict=True)
        return list(outputs), *_average_explanations(logits, cams)

    for slide in map_tiles(encode_batch, slides, encoders[0].tile_spec.sizes_px, runtime):
        if isinstance(slide, SlideFailure):
            yield slide
            continue
        outputs, logits, saliency = slide.values
        yield EncodedSlide(
            slide_id=slide.slide_id,
            tile_side_level0=slide.tile_side_level0,
            mpp=slide.mpp,
            coordinates=slide.coordinates,
            instances=[
                _pool_instances(encoder, encoder_outputs, slide.coordinates)
                for encoder, encoder_outputs in zip(encoders, outputs, strict=True)
            ],
            logits=logits,
            saliency=saliency,
        )


@jax.jit
def _average_explanations(logits: Any, cams: Any) -> tuple[jax.Array, list[jax.Array]]:
    saliency = [jax.nn.sigmoid(jnp.stack(maps)).mean(0) for maps in zip(*cams, strict=True)]
    return jnp.stack(logits).mean(0), [maps.astype(jnp.float16) for maps in saliency]


def _pool_instances(encoder: Encoder, outputs: Any, coordinates: np.ndarray) -> SlideInstances:
    if isinstance(encoder, PoolingEncoder):
        features, instance_indices = encoder.pool_instances(outputs, coordinates)
    else:
        features, instance_indices = outputs, np.arange(len(coordinates))
    if not isinstance(features, np.ndarray) or features.ndim != 2:
        raise InputError(
            f"--tile_features: {type(encoder).__name__} returned features of shape "
            f"{jax.tree.map(np.shape, features)}. Expected one array (instance, feature)."
        )
    if features.dtype != np.float16:
        features = features.astype(np.float32, copy=False)
    return SlideInstances(features, instance_indices)


@dataclasses.dataclass(frozen=True)
class FeatureCache:
    """One file for each encoder and slide, valid while its provenance and source key match."""

    source: TileSource
    encoders: Sequence[FoldEncoder]
    directories: Sequence[Path]
    runtime: RuntimeConfig

    def _get_source_key(self, slide_id: str) -> str:
        return files.compute_cache_key(self.source.get_source_key(slide_id), self._encoding_key)

    @functools.cached_property
    def _encoding_key(self) -> str:
        """Hashes what determines the features besides the tiles and the encoder's fingerprint."""
        return files.compute_cache_key(
            get_precision(self.runtime),
            hash_source("encoders", *(f"models/{name}.py" for name in _ENCODER_NETWORK_MODULES)),
            hash_component_source(self.encoders[0].encoder),
        )

    def has_slide(self, slide_id: str) -> bool:
        source_key = self._get_source_key(slide_id)
        for encoder, directory in zip(self.encoders, self.directories, strict=True):
            try:
                file = feature_files.open_feature_file(directory / f"{slide_id}.h5")
            except (InputError, FileNotFoundError):
                return False
            if (file.provenance, file.source_key) != (encoder.provenance, source_key):
                return False
        return True

    def write_slide(self, slide: EncodedSlide) -> None:
        outputs = zip(self.encoders, self.directories, slide.instances, strict=True)
        source_key = self._get_source_key(slide.slide_id)
        for (encoder, provenance), directory, instances in outputs:
            if not np.isfinite(instances.features).all():
                raise InputError(
                    f"The features of {slide.slide_id} are not finite at --precision="
                    f"{get_precision(self.runtime)}. Use --precision=float32, or another encoder."
                )
            feature_files.write_features(
                directory / f"{slide.slide_id}.h5",
                instances.features,
                provenance,
                source_key,
                None if isinstance(encoder, PoolingEncoder) else self._get_coordinates(slide),
                tile_count=len(slide.coordinates),
            )

    def _get_coordinates(self, slide: EncodedSlide) -> FeatureCoordinates | None:
        coordinate_system = "level0_px"
        if isinstance(self.source, StoreSource):
            coordinate_system = self.source.slides[slide.slide_id].coordinate_system
        if coordinate_system == "unknown":
            return None
        spec = self.source.spec
        mpp = slide.mpp if coordinate_system == "level0_px" else spec.mpp
        unit = getattr(self.encoders[0].encoder, "coordinate_unit", "level0_px")
        if mpp and (unit == "um" or coordinate_system == "finest_px"):
            side_um = spec.tile_px * spec.mpp
            return FeatureCoordinates(slide.coordinates * mpp, "um", side_um, spec.tile_px)
        return FeatureCoordinates(slide.coordinates, "level0_px", slide.tile_side_level0)

    def open_sets(self, slide_ids: Sequence[str], thread_count: int) -> list[FeatureSet]:
        feature_sets = []
        for encoder, directory in zip(self.encoders, self.directories, strict=True):
            paths = {slide_id: directory / f"{slide_id}.h5" for slide_id in slide_ids}
            opened_files = feature_files.open_feature_files(paths, thread_count)
            feature_sets.append(FeatureSet(files=opened_files, provenance=encoder.provenance))
        return feature_sets
