"""ABMIL in a plain PyTorch loop over whole bags, with the procedure of Patch-GCN's comparison.

Each forward pass takes one bag, the loss is the discrete-time likelihood of four time bins, and
Adam steps after every 32 bags. The bags stay in memory, standardized, which favors this side.
"""

import copy
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from dcmil_jax.bags.dataset import BagDataset
from dcmil_jax.models import Outcomes
from dcmil_jax.models.baselines.graph_networks import TIME_BIN_COUNT
from dcmil_jax.survival.interface import LabeledBags
from dcmil_jax.survival.patch_gcn import compute_time_bins
from dcmil_jax.survival.standardizer import FeatureStandardizer
from dcmil_jax.survival.steps import compute_c_index

_EPOCH_COUNT = 20
_ACCUMULATION_COUNT = 32


class ABMIL(nn.Module):
    """The layers of `dcmil_jax.models.baselines.attention_networks.ABMIL`, with a logit a bin."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(feature_dim, 512), nn.ReLU(), nn.Dropout(0.25))
        self.value, self.gate = nn.Linear(512, 256), nn.Linear(512, 256)
        self.score = nn.Sequential(nn.Dropout(0.25), nn.Linear(256, 1))
        self.head = nn.Sequential(
            nn.Linear(512, 256), nn.ReLU(), nn.Dropout(0.25), nn.Linear(256, TIME_BIN_COUNT)
        )

    def forward(self, bag: Tensor) -> Tensor:
        instances = self.embed(bag)
        scores = self.score(self.value(instances).tanh() * self.gate(instances).sigmoid())
        return self.head(scores[:, 0].softmax(0) @ instances)


def _compute_loss(logits: Tensor, time_bin: int, has_event: bool) -> Tensor:
    """The patient survives every earlier bin, and survives `time_bin` unless `has_event`."""
    targets = torch.zeros(time_bin + 1)
    targets[-1] = float(has_event)
    return nn.functional.binary_cross_entropy_with_logits(
        logits[: time_bin + 1], targets, reduction="sum"
    )


def evaluate_risks(risks: np.ndarray, outcomes: Outcomes) -> float:
    """Returns Harrell's C, as the JAX trainer computes it."""
    return float(compute_c_index(jnp.asarray(risks), outcomes, where=jnp.ones(len(risks), bool)))


def fit_abmil(
    bags: BagDataset, train: LabeledBags, validation: LabeledBags
) -> Callable[[BagDataset], np.ndarray]:
    """Returns a function from bags to risks, under the epoch with the best validation C-index."""
    torch.manual_seed(0)
    standardizer = FeatureStandardizer.from_bags(bags.select(train.bag_indices))
    network = ABMIL(bags.feature_dim)
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-4, weight_decay=1e-5)

    def load_tensors(dataset: BagDataset) -> list[Tensor]:
        return [torch.from_numpy(standardizer(bag.astype(np.float32))) for bag in dataset]

    @torch.no_grad()
    def predict_risks(tensors: list[Tensor]) -> np.ndarray:
        logits = torch.stack([network.eval()(bag) for bag in tensors])
        return -(-logits).sigmoid().cumprod(1).sum(1).numpy()

    train_bags, validation_bags = (
        load_tensors(bags.select(split.bag_indices)) for split in (train, validation)
    )
    time_bins = compute_time_bins(train.outcomes)["time_bins"]
    best_c_index, best_weights = -np.inf, network.state_dict()
    for _ in range(_EPOCH_COUNT):
        network.train()
        for indices in torch.randperm(len(train_bags)).split(_ACCUMULATION_COUNT):
            for index in indices.tolist():
                logits = network(train_bags[index])
                loss = _compute_loss(logits, time_bins[index], bool(train.outcomes.event[index]))
                (loss / len(indices)).backward()
            optimizer.step()
            optimizer.zero_grad()
        c_index = evaluate_risks(predict_risks(validation_bags), validation.outcomes)
        if c_index > best_c_index:
            best_c_index, best_weights = c_index, copy.deepcopy(network.state_dict())
    network.load_state_dict(best_weights)
    return lambda test_bags: predict_risks(load_tensors(test_bags))
