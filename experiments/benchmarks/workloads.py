"""The amount of work in each row, and the random bags that JAX and PyTorch both train on."""

import dataclasses

import numpy as np

from dcmil_jax.tiles.spec import TileSpec
from experiments.seeded_vit import SeededViT

FOLD_COUNT = 5
SEED_COUNT = 4
FEATURE_DIM = 768
PATIENT_BATCH_SIZE = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    """The value of `--sizes`. The networks have their full width, except the tiny ViT."""

    tile_px: int = 512
    duration_seconds: float
    """The time for which a repeated call is measured."""
    instance_size: int
    instances_per_batch: tuple[int, int, int]
    """For each branch."""
    steps_per_epoch: tuple[int, int, int]
    """For each branch."""
    device_batch_size: int
    """Tiles in a call, when encoding tiles that are already on the device."""
    encode_batch_size: int | None
    """`--encode_batch_size` of `encode` and `predict`."""
    encode_tile_counts: tuple[int, int, int]
    """Tiles in the small store, in the large one for one model, and in that for all folds."""
    vit: SeededViT
    vit_tile_counts: tuple[int, int]
    """Tiles in the small input, and in the large one, which is a multiple of that."""
    predict_grids: tuple[tuple[int, int], tuple[int, int]]
    """Columns and rows of tissue tiles in the small slide and in the large slide."""
    tiling_grid: tuple[int, int] = (8, 4)
    decode_batch_size: int
    patient_counts: tuple[int, int]
    """Training patients and validation patients."""
    bag_sizes_and_epochs: tuple[tuple[int, int], tuple[int, int]]
    """Two bag sizes, each with its number of timed epochs."""
    scaling_tile_count: int = 192
    huge_slide_size: tuple[int, int] = (100_000, 80_000)
    ragged_bags_shape: tuple[int, int, int] = (1000, 20_000, 1536)
    """Patients, instances of the longest bag, and features."""

    @property
    def tile_spec(self) -> TileSpec:
        return TileSpec(tile_px=self.tile_px)

    def count_batch_tiles(self, branch_index: int) -> int:
        return self.instances_per_batch[branch_index] * self.instance_size


SIZES = {
    "large": Sizes(
        duration_seconds=2,
        instance_size=20,
        instances_per_batch=(32, 16, 16),
        steps_per_epoch=(100, 60, 40),
        device_batch_size=320,
        encode_batch_size=None,
        encode_tile_counts=(640, 12_800, 9600),
        vit=SeededViT(1024, 24, 16),
        vit_tile_counts=(640, 19_200),
        predict_grids=((8, 8), (64, 48)),
        decode_batch_size=320,
        patient_counts=(240, 80),
        bag_sizes_and_epochs=((100, 300), (2000, 150)),
        scaling_tile_count=1280,
    ),
    "small": Sizes(
        duration_seconds=1.5,
        instance_size=4,
        instances_per_batch=(8, 4, 2),
        steps_per_epoch=(2, 1, 1),
        device_batch_size=2,
        encode_batch_size=2,
        encode_tile_counts=(2, 12, 4),
        vit=SeededViT(384, 12, 6),
        vit_tile_counts=(16, 80),
        predict_grids=((2, 1), (4, 3)),
        decode_batch_size=64,
        patient_counts=(48, 16),
        bag_sizes_and_epochs=((100, 40), (2000, 3)),
    ),
    "tiny": Sizes(
        tile_px=64,
        duration_seconds=0.02,
        instance_size=2,
        instances_per_batch=(2, 2, 2),
        steps_per_epoch=(2, 2, 2),
        device_batch_size=4,
        encode_batch_size=4,
        encode_tile_counts=(4, 16, 16),
        vit=SeededViT(16, 2, 2),
        vit_tile_counts=(4, 16),
        predict_grids=((2, 1), (4, 3)),
        tiling_grid=(4, 3),
        decode_batch_size=4,
        patient_counts=(16, 16),
        bag_sizes_and_epochs=((8, 2), (16, 2)),
        scaling_tile_count=4,
        huge_slide_size=(3000, 2400),
        ragged_bags_shape=(24, 100, 16),
    ),
}


def generate_bags(patient_count: int, instance_count: int) -> np.ndarray:
    return np.random.default_rng(0).random((patient_count, instance_count, FEATURE_DIM), np.float32)


def generate_outcomes(patient_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns times in days, events, and risk labels at 3 years (-1 if unknown)."""
    rng = np.random.default_rng(0)
    time_days = rng.uniform(1, 3000, patient_count).astype(np.float32)
    event = rng.random(patient_count) < 0.5
    labels = np.where(time_days > 3 * 365, 0, np.where(event, 1, -1))
    return time_days, event, labels.astype(np.int32)
