"""Trains the full-size model on this machine's accelerator, and compares its risks with the CPU's.

    python -m experiments.device_agreement --out=out/agreement [--train_precision=float16]

Needs neither OpenSlide nor TensorFlow. The targets are a difference below 1e-3 in float32, and a
correlation above 0.99 in reduced precision.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags

from dcmil_jax.slides import pixels, synthetic
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import SlideTiles, Tile, TileSpec

_OUT = flags.DEFINE_string("out", "out/agreement", "Output directory.")
_TRAIN_PRECISION = flags.DEFINE_string("train_precision", "auto", "--precision of the training.")
_CROP_COUNT = 64
_PRECISIONS = ("float32", "bfloat16", "float16")


def write_cohort(directory: Path, patient_count: int, tile_count: int, seed: int) -> None:
    """Writes a tile store and clinical.csv, with a hazard that rises with the tumor fraction."""
    rng, spec = np.random.default_rng(seed), TileSpec()
    jpegs = []
    for texture in synthetic.draw_textures(rng, 2 * spec.tile_px):
        for y, x in rng.integers(spec.tile_px, size=(_CROP_COUNT, 2)):
            crop = texture[y : y + spec.tile_px, x : x + spec.tile_px].clip(0, 255).astype("u1")
            images = (pixels.resize_image(crop, size_px, size_px) for size_px in spec.sizes_px)
            jpegs.append(tuple(pixels.encode_jpeg(image, spec.jpeg_quality) for image in images))
    patient_ids = [f"{directory.name}{index}" for index in range(patient_count)]
    tumor_fractions = rng.random(patient_count)
    for patient_id, fraction in zip(patient_ids, tumor_fractions, strict=True):
        is_tumor = rng.random(tile_count) < fraction
        crop_indices = _CROP_COUNT * is_tumor + rng.integers(_CROP_COUNT, size=tile_count)
        tiles = (
            Tile(tile_index * spec.tile_px, 0, jpegs[crop_index])
            for tile_index, crop_index in enumerate(crop_indices)
        )
        slide = SlideTiles(slide_id=patient_id, tile_side_level0=spec.tile_px, tiles=tiles)
        path = directory / "tiles" / f"{patient_id}{store.SUFFIX}"
        store.write_slide(path, slide, spec, source_key=f"seed {seed}", metadata={})
    time_days = np.ceil(rng.exponential(1500 * np.exp(3 - 6 * tumor_fractions)).clip(max=4000))
    outcomes = {"patient_id": patient_ids, "time_days": time_days, "event": 1 * (time_days < 4000)}
    pd.DataFrame(outcomes).to_csv(directory / "clinical.csv", index=False)


def run_command(command: str, environment: dict[str, str], **command_flags: object) -> None:
    arguments = [f"--{name}={value}" for name, value in command_flags.items()]
    subprocess.run(
        [sys.executable, "-m", "dcmil_jax", command, *arguments],
        env=os.environ | environment,
        check=True,
    )


def predict_risks(directory: Path, precision: str, is_cpu: bool) -> pd.Series:
    output_directory = directory / ("cpu" if is_cpu else precision)
    environment = {"JAX_PLATFORMS": "cpu"} if is_cpu else {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    inputs = {"model_dir": directory / "study", "tiles": directory / "new"}
    run_command("predict", environment, **inputs, precision=precision, out=output_directory)
    return pd.read_csv(output_directory / "predictions.csv")["risk"]


def main(_: Sequence[str]) -> None:
    directory = Path(_OUT.value)
    write_cohort(directory / "training", patient_count=96, tile_count=100, seed=0)
    write_cohort(directory / "new", patient_count=16, tile_count=30, seed=1)
    run_command(
        "run",
        {},
        clinical=directory / "training" / "clinical.csv",
        tiles=directory / "training",
        folds=2,
        precision=_TRAIN_PRECISION.value,
        out=directory / "study",
    )
    with ThreadPoolExecutor() as pool:
        cpu_future = pool.submit(predict_risks, directory, "float32", is_cpu=True)
        risks = pool.map(lambda name: predict_risks(directory, name, is_cpu=False), _PRECISIONS)
    expected = cpu_future.result()
    for precision, actual in zip(_PRECISIONS, risks, strict=True):
        difference, correlation = (actual - expected).abs().max(), actual.corr(expected)
        print(f"{precision}: largest difference {difference:.2g}, correlation {correlation:.5f}")


if __name__ == "__main__":
    app.run(main)
