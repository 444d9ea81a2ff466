"""An encoder and a survival model as a user would write them, outside the package."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from dcmil_jax.survival.interface import FitResult, Prediction


class ColorEncoder:
    """The mean and the standard deviation of each color channel of the finest tile."""

    fingerprint = "color-statistics-1"

    def __init__(self, options):
        self.tile_spec = options.tile_spec

    def encode_batch(self, pixels):
        tiles = pixels[-1] / 255
        return jnp.concatenate([tiles.mean((1, 2)), tiles.std((1, 2))], axis=1)

    def get_description(self):
        return "Each tile was reduced to six color statistics."


class CentroidModel:
    """Projects a bag's mean onto the difference between the high- and low-risk centroids."""

    default_hyperparameters: ClassVar = {"rotations": 2}

    def fit_runs(self, bags, runs, checkpoint_directory):
        means = compute_bag_means(bags)
        results = []
        for run in runs:
            features, labels = means[run.train.bag_indices], run.train.outcomes.label
            difference = features[labels == 1].mean(0) - features[labels == 0].mean(0)
            state = {"direction": difference / features.var(0)}
            results.append(FitResult(state, means[run.validation.bag_indices] @ state["direction"]))
        return results

    def predict_risks(self, state, bags):
        return Prediction(compute_bag_means(bags) @ state["direction"])


def compute_bag_means(bags):
    return np.stack([bags.read_bag(index).mean(0) for index in range(len(bags))])
