"""Decodes batches of JPEGs with tf.data or a thread pool. Both give identical pixels."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import cv2
import numpy as np

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import InputError
from dcmil_jax.runtime.tensorflow_import import import_tensorflow
from dcmil_jax.runtime.threads import get_thread_count, map_in_threads

type JpegBatch = Sequence[Sequence[bytes]]
"""For each magnification, one JPEG per tile."""
type PixelBatch = tuple[np.ndarray, ...]
"""For each magnification, uint8 RGB of shape (tile, size, size, 3)."""

_MAX_PIXELS_PER_TASK = 2**20
# With one tile per `map` call, tf.data's overhead is a fifth of the time at 128 px.
_MAX_TILES_PER_MAP_CALL = 8
_CORRUPT_TILE_MESSAGE = (
    "A tile in the store is not a JPEG of the expected size. Tile the slides again."
)


def select_decoder(runtime: RuntimeConfig) -> Literal["tfdata", "threads"]:
    """Returns `runtime.feed`, with `auto` resolved for this environment."""
    if runtime.feed == "threads":
        return "threads"
    tensorflow = import_tensorflow()
    if runtime.feed == "tfdata":
        if tensorflow is None:
            raise InputError("--feed=tfdata needs TensorFlow. Install it, or pass --feed=threads.")
        return "tfdata"
    # With a visible GPU, TensorFlow would allocate the memory that JAX needs.
    is_usable = tensorflow and not tensorflow.config.get_visible_devices("GPU")
    return "tfdata" if is_usable else "threads"


def decode_batches(
    batches: Iterable[JpegBatch], sizes_px: Sequence[int], runtime: RuntimeConfig
) -> Iterator[PixelBatch]:
    """Decodes `batches`, which must have equal lengths, in order and with prefetching."""
    batches = iter(batches)
    first_batch = next(batches, None)
    if first_batch is None:
        return
    decode = _decode_with_tfdata if select_decoder(runtime) == "tfdata" else _decode_with_threads
    yield from decode(
        itertools.chain([first_batch], batches),
        len(first_batch[0]),
        sizes_px,
        get_thread_count(runtime.threads),
    )


def _decode_with_threads(
    batches: Iterator[JpegBatch], batch_size: int, sizes_px: Sequence[int], thread_count: int
) -> Iterator[PixelBatch]:
    chunk_size = max(1, min(_MAX_PIXELS_PER_TASK // max(sizes_px) ** 2, batch_size // thread_count))
    chunk_starts = range(0, batch_size, chunk_size)

    def generate_tasks() -> Iterator[tuple[JpegBatch, PixelBatch, int]]:
        for batch in batches:
            pixels = tuple(np.empty((batch_size, size, size, 3), np.uint8) for size in sizes_px)
            yield from ((batch, pixels, start) for start in chunk_starts)

    def decode_chunk(task: tuple[JpegBatch, PixelBatch, int]) -> PixelBatch | None:
        """Decodes one chunk in place. Only a batch's last chunk returns the batch."""
        batch, pixels, start = task
        for jpegs, output in zip(batch, pixels, strict=True):
            for tile_index, jpeg in enumerate(jpegs[start : start + chunk_size], start):
                image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
                if image is None or image.shape != output.shape[1:]:
                    raise InputError(_CORRUPT_TILE_MESSAGE)
                output[tile_index] = image
        return pixels if start == chunk_starts[-1] else None

    buffer_size = len(chunk_starts) + thread_count
    yield from filter(
        None, map_in_threads(decode_chunk, generate_tasks(), thread_count, buffer_size)
    )


def _decode_with_tfdata(
    batches: Iterator[JpegBatch], batch_size: int, sizes_px: Sequence[int], thread_count: int
) -> Iterator[PixelBatch]:
    import tensorflow as tf

    chunk_size = math.gcd(batch_size, _MAX_TILES_PER_MAP_CALL)
    chunk_count = batch_size // chunk_size
    # The default DCT is a faster approximation that changes most pixel values.
    decode_jpeg = functools.partial(tf.io.decode_jpeg, channels=3, dct_method="INTEGER_ACCURATE")
    source_errors: list[Exception] = []

    def read_batches() -> Iterator[tuple[np.ndarray, ...]]:
        try:
            for batch in batches:
                yield tuple(np.array(jpegs, object) for jpegs in batch)
        except Exception as error:  # noqa: BLE001 Re-raised below: TensorFlow would wrap it.
            source_errors.append(error)

    def decode_chunk(*chunk: tf.Tensor) -> tuple[tf.Tensor, ...]:
        pixels = []
        for jpegs, size in zip(chunk, sizes_px, strict=True):
            images = tf.stack([decode_jpeg(jpeg) for jpeg in tf.unstack(jpegs)])
            pixels.append(tf.ensure_shape(images, (chunk_size, size, size, 3)))
        return tuple(pixels)

    options = tf.data.Options()
    options.threading.private_threadpool_size = thread_count
    options.autotune.enabled = False
    signature = tuple(tf.TensorSpec((batch_size,), tf.string) for _ in sizes_px)
    dataset = (
        tf.data.Dataset.from_generator(read_batches, output_signature=signature)
        .prefetch(2)
        .rebatch(chunk_size, drop_remainder=True)
        .map(tf.autograph.experimental.do_not_convert(decode_chunk), 2 * chunk_count)
        .batch(chunk_count, drop_remainder=True)
        .prefetch(1)
        .with_options(options)
    )
    try:
        for batch in dataset.as_numpy_iterator():
            yield tuple(chunks.reshape(batch_size, *chunks.shape[2:]) for chunks in batch)
    except tf.errors.InvalidArgumentError as error:
        raise InputError(_CORRUPT_TILE_MESSAGE) from error
    if source_errors:
        raise source_errors[0]
