"""Survival models that are one Flax module on the bags as they are: DC-MIL, ABMIL, a user's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import flax.linen as nn

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.models import DCMIL
from dcmil_jax.models.baselines.attention_networks import ABMIL
from dcmil_jax.survival.inference import predict_bags
from dcmil_jax.survival.interface import FitResult, ModelState, Prediction, TrainingRun
from dcmil_jax.survival.large_bags import fit_on_samples
from dcmil_jax.survival.trainer import Trainer

LOSS_WEIGHT_FLAGS = ("contrast_weight", "sparsity_weight")


def create_baseline_defaults(**hyperparameters: Any) -> Mapping[str, Any]:
    """Returns a comparison method's defaults: ResNet-50 features at one magnification."""
    return MappingProxyType({"tile_features": "resnet50", "magnifications": 1, **hyperparameters})


class NetworkModel:
    """Trains a Flax module as a `SurvivalModel`.

    The module is called as `network(features, bag_mask, train=...)`. `features` is (instance,
    feature): the standardized instances of several bags, concatenated and padded with zeros.
    `bag_mask` is (bag, instance), and a bag may be empty. The result is the (bag,) risks, or an
    object whose `risk` they are. The module may use `dropout` keys and `batch_stats`.

    The loss is the Cox loss, unless the module has a method `compute_loss_terms(features,
    bag_mask, outcomes, ties)` that returns a dictionary of terms to add. Such a module takes
    `--strata` only if it sets `supports_strata = True`; `outcomes.compute_cox_loss` respects them.
    """

    default_hyperparameters: Mapping[str, Any] = MappingProxyType({})

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    @property
    def supported_flags(self) -> tuple[str, ...]:
        has_default_loss = not hasattr(self.network, "compute_loss_terms")
        supports_strata = getattr(self.network, "supports_strata", has_default_loss)
        return ("start_from", "strata") if supports_strata else ("start_from",)

    @property
    def ignored_flags(self) -> tuple[str, ...]:
        """The fields of `SurvivalTrainingConfig` that are known to have no effect on this model."""
        return () if hasattr(self.network, "compute_loss_terms") else LOSS_WEIGHT_FLAGS

    def fit_runs(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[FitResult]:
        return fit_on_samples(self._fit_network, bags, runs, checkpoint_directory)

    def _fit_network(
        self, bags: BagDataset, runs: Sequence[TrainingRun], checkpoint_directory: Path
    ) -> list[FitResult]:
        return Trainer(self.network, self.prepare_bags(bags)).fit_runs(runs, checkpoint_directory)

    def predict_risks(self, state: ModelState, bags: BagDataset) -> Prediction:
        return self.predict_group([state], bags)[0]

    def predict_group(self, states: Sequence[ModelState], bags: BagDataset) -> list[Prediction]:
        return predict_bags(self.network, states, self.prepare_bags(bags))

    def prepare_bags(self, bags: BagDataset) -> BagDataset:
        """Returns the network's input. A subclass may add auxiliary inputs that need no fitting."""
        return bags


class DCMILModel(NetworkModel):
    """DC-MIL. The arguments are those of `dcmil_jax.models.DCMIL`."""

    def __init__(
        self,
        soft_bag_size: int = 3,
        soft_bag: bool = True,
        self_attention: bool = True,
        contrast: bool = True,
        mean_path: bool = True,
        double_softmax: bool = False,
    ) -> None:
        self.architecture: dict[str, Any] = {
            "soft_bag_size": soft_bag_size,
            "soft_bag": soft_bag,
            "self_attention": self_attention,
            "contrast": contrast,
            "mean_path": mean_path,
            "double_softmax": double_softmax,
        }
        super().__init__(DCMIL(**self.architecture))

    @property
    def ignored_flags(self) -> tuple[str, ...]:
        has_loss_term = {
            "contrast_weight": self.network.contrast,
            "sparsity_weight": self.network.soft_bag and self.network.self_attention,
        }
        return tuple(flag for flag in LOSS_WEIGHT_FLAGS if not has_loss_term[flag])

    def predict_group(self, states: Sequence[ModelState], bags: BagDataset) -> list[Prediction]:
        return predict_bags(self.network, states, bags, self.architecture["soft_bag"])


class ABMILModel(NetworkModel):
    """ABMIL (Ilse et al., 2018)."""

    default_hyperparameters = create_baseline_defaults(
        optimizer="adamw", learning_rate=2e-4, weight_decay=0.0, batch_size=32, epochs=20
    )

    def __init__(self) -> None:
        super().__init__(ABMIL())
