"""Tiny inputs and assertions that the encoder tests share."""

import re

import cv2
import jax
import numpy as np

from dcmil_jax.encoders.branch_steps import BranchSteps
from dcmil_jax.encoders.tile_loader import TileBatch
from dcmil_jax.models.branch import Branch, BranchOutputs
from dcmil_jax.tiles import store
from dcmil_jax.tiles.spec import SlideTiles, Tile

WIDTH, TILE_COUNT = 2, 8


def create_steps(
    branch_index, hierarchical_transfer=True, freeze_layers=True, train_whole_module=False
):
    return BranchSteps(
        branch=Branch(branch_index, WIDTH),
        instance_size=2,
        hierarchical_transfer=hierarchical_transfer,
        freeze_layers=freeze_layers,
        train_whole_module=train_whole_module,
    )


def create_batch(branch_index, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(TILE_COUNT, branch_index, 4 * WIDTH), (TILE_COUNT, branch_index), (TILE_COUNT, 2, 2)]
    return TileBatch(
        pixels=rng.integers(256, size=(TILE_COUNT, 32, 32, 3), dtype=np.uint8),
        previous_outputs=BranchOutputs(*(np.float32(rng.normal(size=shape)) for shape in shapes)),
        dihedral_codes=np.arange(TILE_COUNT, dtype=np.uint8),
        stain_factors=np.ones((TILE_COUNT, 3), np.float32),
        tile_mask=np.arange(TILE_COUNT) != 1,
        labels=np.repeat([0, 1, 1, 0], 2),
        loss_weights=np.ones(TILE_COUNT, np.float32),
    )


def write_random_slides(directory, spec, tile_counts):
    """Returns stored slides of random pixels."""
    rng = np.random.default_rng(0)

    def draw_jpeg(size_px):
        pixels = rng.integers(256, size=(size_px, size_px, 3), dtype=np.uint8)
        return cv2.imencode(".jpg", pixels)[1].tobytes()

    for slide_index, tile_count in enumerate(tile_counts):
        tiles = (Tile(x, 0, tuple(map(draw_jpeg, spec.sizes_px))) for x in range(tile_count))
        slide = SlideTiles(slide_id=f"slide{slide_index}", tile_side_level0=1.0, tiles=tiles)
        path = directory / f"{slide.slide_id}{store.SUFFIX}"
        store.write_slide(path, slide, spec, source_key="random", metadata={})
    return store.open_store(directory)


def are_trees_equal(first_tree, second_tree):
    return jax.tree.all(jax.tree.map(np.array_equal, first_tree, second_tree))


def assert_highest_precision(function, *arguments):
    program = jax.jit(function).lower(*arguments).as_text()
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", program)
    assert products
    assert all("HIGHEST" in product for product in products)
