"""The networks of both curriculums, and Curriculum II's loss."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

CHANNEL_COUNT = 256
SOFT_BAG_SIZE = 3


class BranchOutputs(NamedTuple):
    """The outputs of all branches up to the current one, for a batch of tiles."""

    pooled_features: Tensor
    """(tile, branch, channel)"""
    attention_scores: Tensor
    """(tile, branch), before the softmax."""
    cam: Tensor
    """(tile, side, side), of the current branch."""


class Outcomes(NamedTuple):
    """One value a patient. `label` is the risk label, or -1 if that is unknown."""

    time: Tensor
    event: Tensor
    label: Tensor


class BagOutputs(NamedTuple):
    risk: Tensor
    bag_embedding: Tensor
    """The paper's B."""
    selected_instances: Tensor
    discarded_embedding: Tensor
    """The paper's B-bar in training mode, and otherwise empty."""


def _create_conv_norm(
    input_dim: int, output_dim: int, kernel_size: int, stride: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(input_dim, output_dim, kernel_size, stride, kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return [conv, nn.BatchNorm2d(output_dim)]


def _create_attention_scorer(input_dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_dim, 32), nn.Tanh(), nn.Linear(32, 1))


class _BasicBlock(nn.Module):
    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__()
        stride = output_dim // input_dim
        self.conv1, self.bn1 = _create_conv_norm(input_dim, output_dim, 3, stride)
        self.conv2, self.bn2 = _create_conv_norm(output_dim, output_dim, 3)
        shortcut = _create_conv_norm(input_dim, output_dim, 1, stride) if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return self.bn2(self.conv2(y)).add_(self.downsample(x)).relu_()


class _BottleneckBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = _create_conv_norm(CHANNEL_COUNT, 128, 1)
        self.conv2, self.bn2 = _create_conv_norm(128, 128, 3)
        self.conv3, self.bn3 = _create_conv_norm(128, CHANNEL_COUNT, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return self.bn3(self.conv3(y)).add_(x).relu_()


def _create_conv_module(module_index: int) -> nn.Sequential:
    """Returns ResNet-18's stem and first three stages for index 0, and else two bottlenecks."""
    if module_index:
        blocks = nn.Sequential(_BottleneckBlock(), _BottleneckBlock())
        return nn.Sequential(OrderedDict(layer=blocks))
    conv, norm = _create_conv_norm(3, 64, 7, 2)
    layers = OrderedDict(conv1=conv, bn1=norm, relu=nn.ReLU(True), pool=nn.MaxPool2d(3, 2, 1))
    for stage, (input_dim, output_dim) in enumerate([(64, 64), (64, 128), (128, CHANNEL_COUNT)], 1):
        layers[f"layer{stage}"] = nn.Sequential(
            _BasicBlock(input_dim, output_dim), _BasicBlock(output_dim, output_dim)
        )
    return nn.Sequential(layers)


def pool_instances(outputs: BranchOutputs, instance_size: int) -> Tensor:
    """Returns (instance, feature). Each `instance_size` consecutive tiles are one instance."""
    weights = outputs.attention_scores.unflatten(0, (-1, instance_size)).softmax(1)
    features = outputs.pooled_features.unflatten(0, (-1, instance_size))
    return (weights[..., None] * features).sum(1).flatten(1)


class Branch(nn.Module):
    """The feature extractor, the attention and the classifier of one magnification."""

    def __init__(self, branch_index: int) -> None:
        super().__init__()
        self.conv_modules = [_create_conv_module(index) for index in range(branch_index + 1)]
        for module_number, module in enumerate(self.conv_modules, 1):
            self.add_module(f"b{module_number}", module)
        self.attention = _create_attention_scorer(CHANNEL_COUNT)
        self.fc = nn.Sequential(nn.Linear((branch_index + 1) * CHANNEL_COUNT, 2))

    def forward(self, pixels: Tensor, previous_outputs: BranchOutputs | None) -> BranchOutputs:
        """`pixels` is uint8 (tile, 3, size, size), in the memory format of the weights."""
        x = pixels / 255
        if previous_outputs is not None:
            cam = previous_outputs.cam[:, None].float()
            cam = functional.interpolate(cam, x.shape[2:], mode="bilinear", align_corners=True)
            x = x * cam.sigmoid()
        for module in self.conv_modules:
            x = module(x)
        mean = x.mean((2, 3), dtype=torch.float32)
        features, scores = mean[:, None], self.attention(mean).float()
        if previous_outputs is not None:
            features = torch.cat([previous_outputs.pooled_features, features], 1)
            scores = torch.cat([previous_outputs.attention_scores, scores], 1)
        classifier: Any = self.fc[0]
        high_risk_weights = classifier.weight[1, -CHANNEL_COUNT:].detach()
        return BranchOutputs(features, scores, x.detach().permute(0, 2, 3, 1) @ high_risk_weights)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_branch, self.second_branch, self.third_branch = map(Branch, range(3))
        self.branches = [self.first_branch, self.second_branch, self.third_branch]

    def forward(self, pixels: Sequence[Tensor]) -> BranchOutputs | None:
        """Applies one branch for each magnification in `pixels`, coarsest first."""
        outputs = None
        for branch_index, images in enumerate(pixels):
            outputs = self.branches[branch_index](images, outputs)
        return outputs


def _compute_masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Returns 0 where `mask` is false, also if it is false everywhere."""
    return scores.masked_fill(~mask, -1e9).softmax(-1) * mask


class SurvivalNetwork(nn.Module):
    """Curriculum II, for bags of one length. The authors' checkpoints need `double_softmax`."""

    def __init__(self, feature_dim: int = 768, double_softmax: bool = False) -> None:
        super().__init__()
        self.double_softmax = double_softmax
        self.linear = nn.Sequential(nn.Linear(feature_dim, 128), nn.BatchNorm1d(128), nn.ReLU(True))
        self.attention = nn.Sequential(
            nn.Linear(128, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 1)
        )
        self.Wa = nn.ModuleList(nn.Linear(128, 32, bias=False) for _ in range(3))
        self.linear_z = nn.Sequential(nn.Linear(32 * SOFT_BAG_SIZE, 128), nn.ReLU(True))
        self.fc = nn.Sequential(nn.Linear(128, 1))
        self.linear_c = nn.Sequential(nn.Linear(128, 64), nn.ReLU(True))
        self.attention_c = _create_attention_scorer(64)

    def forward(self, bags: Tensor) -> BagOutputs:
        """`bags` is (patient, instance, feature)."""
        flat_embeddings = self.linear(bags.flatten(0, 1))
        scores = self.attention(flat_embeddings).view(bags.shape[:2]).float()
        embeddings = flat_embeddings.unflatten(0, bags.shape[:2])
        ranked_scores = scores.softmax(1) if self.double_softmax else scores
        top_scores, top_indices = ranked_scores.topk(SOFT_BAG_SIZE)
        soft_bag = embeddings.take_along_dim(top_indices[..., None], 1)
        soft_bag = soft_bag * top_scores.softmax(1)[..., None]
        query, key, value = (layer(soft_bag) for layer in self.Wa)
        bag_embedding = self.linear_z(((query @ key.mT).softmax(2) @ value).flatten(1))
        discarded_embedding = bag_embedding[:, :0]
        if self.training:
            discarded_mask = torch.ones_like(scores, dtype=torch.bool).scatter(
                1, top_indices, False
            )
            weights = _compute_masked_softmax(scores, discarded_mask)
            hidden = self.linear_c(embeddings * weights[..., None])
            weights = _compute_masked_softmax(self.attention_c(hidden)[..., 0], discarded_mask)
            discarded_embedding = (weights[:, None] @ hidden)[:, 0]
        risk = self.fc(bag_embedding)[:, 0].float()
        return BagOutputs(risk, bag_embedding, top_indices, discarded_embedding)


def compute_cox_loss(risk: Tensor, time: Tensor, event: Tensor) -> Tensor:
    """Returns the negative partial log-likelihood per patient, with Breslow's rule for ties."""
    risk_set_mask = time >= time[:, None]
    return ((torch.where(risk_set_mask, risk, -torch.inf).logsumexp(1) - risk) * event).mean()


class SurvivalLoss(nn.Module):
    """The Cox, contrastive and L1 losses, with the layers that only the contrastive loss needs."""

    def __init__(self, network: SurvivalNetwork) -> None:
        super().__init__()
        self.network = network
        self.peer_embedding = nn.Sequential(nn.Linear(128, 64), nn.ReLU(True))
        self.peer_scorer = _create_attention_scorer(64)
        self.peer_projection = nn.Linear(64, 128, bias=False)
        self.discarded_projection = nn.Linear(64, 128, bias=False)

    def forward(self, outputs: BagOutputs, outcomes: Outcomes) -> Tensor:
        sparsity_loss = sum(weight.abs().sum() for weight in self.network.Wa.parameters())
        cox_loss = compute_cox_loss(outputs.risk, outcomes.time, outcomes.event)
        return cox_loss + self._compute_contrast(outputs, outcomes.label) + 1e-3 * sparsity_loss

    def _compute_contrast(self, outputs: BagOutputs, labels: Tensor) -> Tensor:
        is_labeled = labels >= 0
        diagonal_mask = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        peer_mask = (labels == labels[:, None]) & ~diagonal_mask
        hidden = self.peer_embedding(outputs.bag_embedding)
        scores = self.peer_scorer(hidden).mT.expand(len(labels), -1)
        context = self.peer_projection(_compute_masked_softmax(scores, peer_mask) @ hidden)
        context = context + self.discarded_projection(outputs.discarded_embedding)
        logits = (outputs.bag_embedding @ context.mT).float().masked_fill(~is_labeled, -1e9)
        log_probabilities = logits.log_softmax(1).diagonal()
        return -(log_probabilities * is_labeled).sum() / is_labeled.sum().clamp(min=1)
