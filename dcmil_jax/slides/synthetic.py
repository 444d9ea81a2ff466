"""Synthetic slides with a known prognostic signal, for the demo and for tests."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import tifffile

from dcmil_jax.runtime import files
from dcmil_jax.runtime.threads import get_thread_count, map_in_threads
from dcmil_jax.slides.pixels import create_stain_lookup_table, encode_jpeg, resize_image

_BACKGROUND_COLOR = (244, 243, 245)
_LOG_HAZARD_PER_TUMOR_FRACTION = 8.5


def write_slide(
    path: Path,
    rgb: np.ndarray,
    mpp: float | None,
    *,
    objective_power: float | None = None,
    downsamples: Sequence[int] = (1, 4),
    chunk_px: int = 240,
    quality: int = 90,
) -> None:
    """Writes a tiled JPEG pyramid that OpenSlide opens as an Aperio slide."""
    metadata = {"AppMag": objective_power, "MPP": mpp}
    fields = [f"{key} = {value}" for key, value in metadata.items() if value]
    description = "|".join(["Aperio format, written by dcmil-jax", *fields])
    with files.write_file_atomically(path) as temporary_path:
        with tifffile.TiffWriter(temporary_path) as writer:
            for downsample in downsamples:
                height, width = (max(1, side // downsample) for side in rgb.shape[:2])
                level = resize_image(
                    rgb[: height * downsample, : width * downsample], width, height
                )
                writer.write(
                    _encode_chunks(level, chunk_px, quality),
                    shape=level.shape,
                    dtype=np.uint8,
                    tile=(chunk_px, chunk_px),
                    compression="zlib",
                    photometric="ycbcr",
                    description=description,
                    metadata=None,
                )
        # tifffile needs imagecodecs for compression="jpeg" even if the chunks are already encoded.
        # Overwriting the tags afterwards works without it.
        with tifffile.TiffFile(temporary_path, mode="r+") as tiff:
            for tags in (page.aspage().tags for page in tiff.pages):
                tags["Compression"].overwrite(tifffile.COMPRESSION.JPEG)
                tags["YCbCrSubSampling"].overwrite((2, 2))


def _encode_chunks(rgb: np.ndarray, chunk_px: int, quality: int) -> Iterator[bytes]:
    height, width = rgb.shape[:2]
    padded_rgb = cv2.copyMakeBorder(
        rgb, 0, -height % chunk_px, 0, -width % chunk_px, cv2.BORDER_REPLICATE
    )
    for y, x in itertools.product(range(0, height, chunk_px), range(0, width, chunk_px)):
        yield encode_jpeg(padded_rgb[y : y + chunk_px, x : x + chunk_px], quality)


def write_demo_cohort(
    directory: Path, *, patient_count: int, seed: int, size: tuple[int, int] = (768, 576)
) -> None:
    """Writes `slides/`, `clinical.csv` and `truth.csv`, deterministically.

    A patient's log hazard is linear in the fraction of tumor (dense dark nuclei) in their tissue.
    Stage correlates with that fraction; age, site and stain carry no signal. `size` is a slide's
    width and height at 20x: the default has about 50 tiles of 64 px. Every tenth patient is
    scanned at 40x, and every twelfth has two slides, named in the `slide_id` column.
    """
    rng = np.random.default_rng(seed)
    textures = draw_textures(rng, 2 * max(size))
    patient_ids = [f"DEMO-{index + 1:03d}" for index in range(patient_count)]
    quantiles = (rng.permutation(patient_count) + 0.5) / patient_count
    tumor_fractions = 0.03 + 0.9 * quantiles
    log_hazards = _LOG_HAZARD_PER_TUMOR_FRACTION * (tumor_fractions - tumor_fractions.mean())
    event_days = 1550 * rng.exponential(size=patient_count) ** 0.85 * np.exp(-0.85 * log_hazards)
    censoring_days = rng.uniform(700, 3300, patient_count)
    stage_indices = np.digitize(quantiles + rng.normal(0, 0.45, patient_count), [0.15, 0.5, 0.85])
    patients = pd.DataFrame(
        {
            "patient_id": patient_ids,
            "time_days": np.ceil(np.minimum(event_days, censoring_days)).astype(int),
            "event": (event_days <= censoring_days).astype(int),
            "age": rng.normal(64, 10, patient_count).clip(30, 90).astype(int),
            "stage": np.array(["I", "II", "III", "IV"])[stage_indices],
            "site": rng.choice(["North", "South", "East", "West"], patient_count),
        }
    )
    stain_strengths = rng.uniform(0.85, 1.15, (patient_count, 1))
    stain_gains = stain_strengths * rng.uniform(0.94, 1.06, (patient_count, 3))
    patient_indices, slide_ids = [], []
    for patient_index, patient_id in enumerate(patient_ids):
        for suffix in ("", "-B") if patient_index % 12 == 5 else ("",):
            patient_indices.append(patient_index)
            slide_ids.append(patient_id + suffix)

    def write_demo_slide(slide_index: int) -> None:
        patient_index = patient_indices[slide_index]
        slide_rng = np.random.default_rng([seed, slide_index])
        rgb = _draw_slide(
            slide_rng, textures, size, tumor_fractions[patient_index], stain_gains[patient_index]
        )
        scale = 2 if patient_index % 10 == 3 else 1
        rgb = resize_image(rgb, size[0] * scale, size[1] * scale)
        path = directory / "slides" / f"{slide_ids[slide_index]}.svs"
        write_slide(path, rgb, 0.5 / scale, objective_power=20 * scale)

    list(map_in_threads(write_demo_slide, range(len(slide_ids)), get_thread_count(None)))
    clinical_table = patients.iloc[patient_indices].assign(slide_id=slide_ids)
    files.write_csv(directory / "clinical.csv", clinical_table)
    truth_table = pd.DataFrame({"patient_id": patient_ids, "log_hazard": log_hazards.round(4)})
    files.write_csv(directory / "truth.csv", truth_table)


def _generate_noise(rng: np.random.Generator, size: tuple[int, int], scale_px: float) -> np.ndarray:
    """Returns a smooth field of about unit variance, with a correlation length of `scale_px`."""
    coarse_shape = [math.ceil(side / scale_px) + 1 for side in size[::-1]]
    coarse_noise = rng.standard_normal(coarse_shape, np.float32)
    return cv2.resize(coarse_noise, size, interpolation=cv2.INTER_CUBIC)


def draw_textures(rng: np.random.Generator, side_px: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns square RGB textures of stroma (pink fibers, sparse thin nuclei) and of tumor."""

    def generate_noise(scale_px: float) -> np.ndarray:
        return _generate_noise(rng, (side_px, side_px), scale_px)

    fiber_phase = generate_noise(260)
    fibers = np.sin(60 * fiber_phase + 1.5 * generate_noise(14)) + 0.7 * generate_noise(4)
    stroma = _colorize_field(0.45 * fibers + 0.3 * generate_noise(50), (232, 166, 198), (9, 26, 17))
    tumor = _colorize_field(generate_noise(6), (192, 136, 192), (13, 18, 11))
    gradient_y, gradient_x = np.gradient(fiber_phase)
    fiber_angles = np.degrees(np.arctan2(gradient_y, gradient_x)) + 90
    _draw_nuclei(rng, stroma, fiber_angles, spacing_px=30, radii=(5.5, 1.7), color=(128, 74, 150))
    random_angles = 90 * generate_noise(8)
    _draw_nuclei(rng, tumor, random_angles, spacing_px=12, radii=(5.2, 4.0), color=(88, 48, 134))
    pixel_noise = rng.integers(0, 14, (side_px, side_px, 1), np.uint8).repeat(3, axis=2)
    stroma, tumor = (
        cv2.GaussianBlur(cv2.subtract(rgb, pixel_noise), (3, 3), 0.6) for rgb in (stroma, tumor)
    )
    return stroma, tumor


def _colorize_field(
    field: np.ndarray, mean_color: Sequence[int], amplitude: Sequence[int]
) -> np.ndarray:
    return (field[..., None] * amplitude + mean_color).clip(0, 255).astype(np.uint8)


def _draw_nuclei(
    rng: np.random.Generator,
    rgb: np.ndarray,
    angles_degrees: np.ndarray,
    *,
    spacing_px: int,
    radii: tuple[float, float],
    color: Sequence[int],
) -> None:
    """Draws ellipses on a jittered grid, in place."""
    side_px = len(rgb)
    grid = np.mgrid[0:side_px:spacing_px, 0:side_px:spacing_px].reshape(2, -1).T
    jitter = rng.normal(0, 0.27 * spacing_px, grid.shape)
    centers = (grid + jitter).clip(0, side_px - 1).astype(int)
    diameters = 2 * rng.uniform(0.75, 1.25, grid.shape) * radii
    colors = rng.uniform(0.8, 1.25, (len(grid), 1)) * color
    nuclei = zip(centers.tolist(), diameters.tolist(), colors.tolist(), strict=True)
    for (x, y), axes, fill_color in nuclei:
        cv2.ellipse(rgb, ((x, y), axes, float(angles_degrees[y, x])), fill_color, cv2.FILLED)


def _draw_slide(
    rng: np.random.Generator,
    textures: tuple[np.ndarray, np.ndarray],
    size: tuple[int, int],
    tumor_fraction: float,
    stain_gains: np.ndarray,
) -> np.ndarray:
    width, height = size
    field_width, field_height = width // 4, height // 4

    def generate_noise(scale_px: float) -> np.ndarray:
        return _generate_noise(rng, (field_width, field_height), scale_px)

    def crop_texture(texture: np.ndarray) -> np.ndarray:
        left, top = rng.integers(len(texture) - np.array(size))
        return cv2.flip(texture[top : top + height, left : left + width], int(rng.integers(-1, 2)))

    def blend_images(
        foreground: np.ndarray, background: np.ndarray, field: np.ndarray
    ) -> np.ndarray:
        alpha = (cv2.resize(field.astype(np.float32), size) + 0.5).clip(0, 1)
        return cv2.blendLinear(foreground, background, alpha, 1 - alpha)

    # Tissue lies where `tissue_field` is positive, and tumor where `tumor_field` is too.
    y, x = np.ogrid[-1 : 1 : field_height * 1j, -1 : 1 : field_width * 1j]
    noise = 0.13 * generate_noise(field_width / 4) + 0.025 * generate_noise(field_width / 18)
    height_map = (noise - np.hypot(x, y) - 0.6 * (x**8 + y**8)).astype(np.float32)
    tissue_field = height_map - np.quantile(height_map, rng.uniform(0.54, 0.62))
    tumor_field = generate_noise(36) + 0.25 * generate_noise(9)
    tumor_field -= np.quantile(tumor_field[tissue_field > 0], 1 - tumor_fraction)

    stroma, tumor = map(crop_texture, textures)
    tissue = blend_images(tumor, stroma, 8 * tumor_field)
    tissue = cv2.LUT(tissue, create_stain_lookup_table(stain_gains))
    background = np.full((height, width, 3), _BACKGROUND_COLOR, np.uint8)
    return blend_images(tissue, background, 90 * tissue_field)
