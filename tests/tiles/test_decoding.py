import io

import numpy as np
import pytest
from PIL import Image

from dcmil_jax.config import RuntimeConfig
from dcmil_jax.errors import InputError
from dcmil_jax.tiles.decoding import decode_batches

SIZES_PX = (16, 32)


@pytest.fixture(params=["tfdata", "threads"])
def runtime(request):
    if request.param == "tfdata":
        pytest.importorskip("tensorflow")
    return RuntimeConfig(feed=request.param, threads=3)


def create_jpeg(size_px, seed):
    buffer = io.BytesIO()
    rgb = np.random.default_rng(seed).integers(256, size=(size_px, size_px, 3), dtype=np.uint8)
    Image.fromarray(rgb).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


@pytest.mark.parametrize("batch_size", [7, 24])
def test_decoded_batches_equal_pillow_in_order(runtime, batch_size):
    batches = [
        [[create_jpeg(size_px, seed) for seed in seeds] for size_px in SIZES_PX]
        for seeds in np.arange(5 * batch_size).reshape(5, batch_size)
    ]
    for batch, pixels in zip(batches, decode_batches(batches, SIZES_PX, runtime), strict=True):
        for jpegs, actual in zip(batch, pixels, strict=True):
            np.testing.assert_array_equal(actual, [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs])


@pytest.mark.parametrize(
    "invalid_jpeg", [b"not an image", create_jpeg(8, 0)], ids=["not_jpeg", "wrong_size"]
)
def test_invalid_jpeg_raises_input_error(runtime, invalid_jpeg):
    with pytest.raises(InputError, match="not a JPEG"):
        list(decode_batches([[[create_jpeg(16, 0), invalid_jpeg]]], [16], runtime))


@pytest.mark.parametrize("error_type", [InputError, RuntimeError])
def test_exception_in_source_iterator_propagates_unchanged(runtime, error_type):
    def generate_batches():
        yield [[create_jpeg(16, 0)]]
        raise error_type("read failed")

    with pytest.raises(error_type, match=r"^read failed$"):
        list(decode_batches(generate_batches(), [16], runtime))
