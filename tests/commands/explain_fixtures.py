"""A model with hand-set weights that responds to blue, and slides with one blue marker tile."""

import functools

import jax
import numpy as np

from dcmil_jax import registry
from dcmil_jax.clinical.splits import Fold
from dcmil_jax.encoders.curriculum import create_encoder_state
from dcmil_jax.evaluation.calibrator import RiskCalibrator
from dcmil_jax.models import Branch
from dcmil_jax.pipeline.saved_model import save_model, write_patient_ids
from dcmil_jax.pipeline.study_patients import StudyPatients
from dcmil_jax.pipeline.trained_model import TrainedEncoders, TrainedModel, TrainedSurvivalModel
from dcmil_jax.slides.synthetic import write_slide
from dcmil_jax.survival.ensemble import Ensemble
from dcmil_jax.survival.network_model import DCMILModel
from dcmil_jax.tiles.spec import TileSpec

TILE_SPEC = TileSpec(tile_px=32, magnifications=2)
INSTANCE_SIZE = 2
FEATURE_DIM = 16
MARKER_XY = (224, 128)
"""The top-left corner of the last of the 15 tissue tiles, at 20x."""
PINK, BLUE = (230, 120, 170), (70, 40, 170)


def write_marker_slide(path, scale=1):
    """Writes a 20x slide, or with `scale` 2 the same image at 40x."""
    rgb = np.full((160, 256, 3), 244, np.uint8)
    rgb[64:, 96:] = PINK
    rgb[MARKER_XY[1] :, MARKER_XY[0] :] = BLUE
    # Tiles without fine detail are dropped as blurred.
    y, x = np.indices(rgb.shape[:2])
    rgb[(rgb[..., 1] < 244) & ((y // 4 + x // 4) % 2 == 0), 1] -= 40
    write_slide(path, rgb.repeat(scale, 0).repeat(scale, 1), 0.5 / scale)


def create_averaging_weights(key_path, leaf):
    """Each layer outputs the mean of its inputs. The first convolution is blue minus red."""
    name = key_path[-1].key
    if name != "kernel":
        return np.full(leaf.shape, name in ("scale", "var"), np.float32)
    kernel = np.full(leaf.shape, 1 / np.prod(leaf.shape[:-1]), np.float32)
    if leaf.shape[:3] == (7, 7, 3):
        kernel *= np.float32([-1.1, 0, 1])[:, None]
    return kernel


@functools.cache
def compute_branch_shapes():
    branch_shapes, outputs = [], None
    for branch_index, size_px in enumerate(TILE_SPEC.sizes_px):
        pixels = np.zeros((1, size_px, size_px, 3), np.uint8)
        initialize = Branch(branch_index, width=2).init_with_output
        outputs, shapes = jax.eval_shape(initialize, jax.random.key(0), pixels, outputs)
        branch_shapes.append(shapes)
    return branch_shapes


def create_blue_encoder_state(coefficient):
    """A tile's logit is `coefficient` times its mean feature, which increases with blue."""
    branch_variables = jax.tree.map_with_path(create_averaging_weights, compute_branch_shapes())
    for variables in branch_variables:
        variables["params"]["classifier"]["kernel"] *= np.float32([0, coefficient])
    return create_encoder_state(
        branch_variables,
        instance_size=INSTANCE_SIZE,
        saliency_guidance=True,
        mask_pixels=True,
        grouping_seed=0,
    )


def create_survival_model(soft_bag=True):
    """The risk and the instance score increase with an instance's mean. Fold 1 halves the risk."""
    model = DCMILModel(soft_bag_size=1, mean_path=False, soft_bag=soft_bag)
    features, bag_mask = np.zeros((2, FEATURE_DIM), np.float32), np.eye(2, dtype=bool)
    shapes = jax.eval_shape(model.network.init, jax.random.key(0), features, bag_mask)
    state = {
        "variables": jax.tree.map_with_path(create_averaging_weights, shapes),
        "mean": np.zeros(FEATURE_DIM, np.float32),
        "std": np.ones(FEATURE_DIM, np.float32),
    }
    create_calibrator = functools.partial(
        RiskCalibrator,
        mean=0,
        cutoff=0,
        slope=1,
        grid_days=(),
        cumulative_hazard=(),
        follow_up_days=1,
    )
    return TrainedSurvivalModel(
        name="dcmil",
        architecture=model.architecture,
        feature_dim=FEATURE_DIM,
        ensembles=dict.fromkeys((0, 1), Ensemble([state, state], np.full(2, 0.5))),
        calibrators={0: create_calibrator(std=1), 1: create_calibrator(std=2)},
        encoder_ids={},
    )


@functools.cache
def create_study_model():
    """In fold 0, which tests patient `a`, blue means high risk. In fold 1 (`b`), low risk."""
    states = {0: create_blue_encoder_state(1), 1: create_blue_encoder_state(-0.5)}
    return TrainedModel(
        encoders=TrainedEncoders(
            name=registry.CURRICULUM_ENCODER, tile_spec=TILE_SPEC, states=states
        ),
        survival=create_survival_model(),
        study_patients=StudyPatients(
            folds=[Fold(0, ("b",), ("c",), ("a",)), Fold(1, ("a",), ("c",), ("b",))],
            slides_by_patient={"a": ["a20", "a40"], "b": ["=1+1"], "c": ["c"]},
        ),
    )


def save_study_model(model, study_directory):
    write_patient_ids(
        model.study_patients, save_model(model, study_directory / "model"), study_directory
    )
