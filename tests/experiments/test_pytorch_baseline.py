import copy
import functools
import math

import cv2
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from experiments import seeded_weights  # noqa: E402
from experiments.benchmarks import workloads  # noqa: E402
from experiments.pytorch_baseline import modes, networks  # noqa: E402
from tests.reference import golden  # noqa: E402


@pytest.fixture(autouse=True)
def use_one_thread():
    """On shared cores, OpenMP's spin-waiting takes far longer than these small operations."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def load_golden_weights(network, name):
    """Omits the tensors named `block*`, which are aliases of the third branch's."""
    state_dict = golden.load_state_dict(name)
    keys = [key for key in state_dict if not key.startswith("block")]
    network.load_state_dict({key: torch.tensor(state_dict[key]) for key in keys})
    return network.eval()


def assert_matches_golden(actual, key):
    assert actual.shape == golden.GOLDEN[key].shape
    assert golden.compute_relative_error(actual.detach().numpy(), key) < 1e-3


def draw_golden_tiles():
    return [torch.from_numpy(seeded_weights.draw_tiles(s, golden.SEED)) for s in golden.TILE_SIZES]


def test_each_branch_matches_the_authors_outputs():
    encoder, outputs = (
        load_golden_weights(networks.Encoder(), "encoder").requires_grad_(False),
        None,
    )
    for branch_number, pixels in enumerate(draw_golden_tiles(), 1):
        branch = encoder.branches[branch_number - 1]
        outputs = branch(pixels.permute(0, 3, 1, 2), outputs)
        features = networks.pool_instances(outputs, 4)[0]
        assert_matches_golden(outputs.cam, f"encoder/cam{branch_number}")
        assert_matches_golden(
            outputs.attention_scores[:, -1], f"encoder/tile_scores{branch_number}"
        )
        assert_matches_golden(branch.fc(features), f"encoder/logits{branch_number}")
    assert_matches_golden(features, "encoder/z")


def test_tuned_encoder_folds_batch_norms_and_matches_the_authors_features():
    encoder = load_golden_weights(networks.Encoder(), "encoder")
    outputs = modes.create_tuned_encoder(encoder, should_compile=False)(*draw_golden_tiles())
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in encoder.modules())
    assert_matches_golden(networks.pool_instances(outputs, 4)[0], "encoder/z")


@pytest.mark.parametrize("bag_size", golden.BAG_SIZES)
def test_survival_network_matches_the_authors_risks(bag_size):
    network = load_golden_weights(networks.SurvivalNetwork(double_softmax=True), "survival")
    outputs = network(torch.from_numpy(seeded_weights.draw_bag(bag_size, golden.SEED))[None])
    assert_matches_golden(outputs.risk[0], f"survival/risk{bag_size}")
    assert_matches_golden(outputs.bag_embedding[0], f"survival/bag{bag_size}")
    expected_indices = golden.GOLDEN[f"survival/selected{bag_size}"]
    assert outputs.selected_instances[0].tolist() == expected_indices.tolist()


def test_read_instances_returns_rgb_tiles_in_the_requested_order(tmp_path):
    for index, bgr in enumerate([(255, 0, 0), (0, 0, 255)]):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), np.full((16, 16, 3), bgr, np.uint8))
    ((pixels,),) = modes.read_instances([tmp_path], [[1, 0]], torch.device("cpu"))
    np.testing.assert_allclose(pixels[:, :, 0, 0], [[255, 0, 0], [0, 0, 255]], atol=2)


def record_updates(module, train_batch):
    """Returns the loss of `train_batch()`, and the names of the tensors that it changed."""
    initial_state = copy.deepcopy(module.state_dict())
    loss = train_batch().item()
    state = module.state_dict()
    return loss, {name for name in state if (state[name] != initial_state[name]).any()}


@pytest.mark.parametrize(
    ("branch_index", "prefixes"), [(0, ("b1",)), (1, ("b1.layer3", "b2")), (2, ("b2", "b3"))]
)
def test_both_modes_have_equal_losses_and_train_the_same_layers_as_jax(branch_index, prefixes):
    torch.manual_seed(0)
    encoder, labels = networks.Encoder().eval(), torch.tensor([1])
    branch = encoder.branches[branch_index]
    tuned_branch = copy.deepcopy(branch)
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    instance = [pixels.permute(0, 3, 1, 2).contiguous()] * (branch_index + 1)
    with torch.no_grad():
        cached_outputs = encoder(instance[:-1])
    published = modes.PublishedBranchTrainer(encoder, branch_index)
    tuned = modes.TunedBranchTrainer(tuned_branch, instance_size=3, should_compile=False)
    loss, names = record_updates(branch, lambda: published.train_batch([instance], labels))
    tuned_loss, tuned_names = record_updates(
        tuned_branch, lambda: tuned.train_batch(pixels, cached_outputs, torch.arange(3), labels)
    )
    assert tuned_loss == pytest.approx(loss, rel=1e-3)
    prefixes = (*prefixes, "attention", "fc")
    expected_names = {name for name in branch.state_dict() if name.startswith(prefixes)}
    score_bias = {"attention.2.bias"}  # The softmax is invariant to it.
    assert names | score_bias == tuned_names | score_bias == expected_names


@pytest.mark.parametrize(
    "create_trainer",
    [
        modes.PublishedSurvivalTrainer,
        functools.partial(modes.TunedSurvivalTrainer, should_compile=False),
    ],
    ids=["published", "tuned"],
)
def test_survival_steps_update_every_matrix_and_reduce_the_loss(create_trainer):
    torch.manual_seed(0)
    trainer = create_trainer(networks.SurvivalNetwork())
    bags = torch.from_numpy(workloads.generate_bags(16, 6))
    outcomes = networks.Outcomes(*map(torch.from_numpy, workloads.generate_outcomes(16)))
    train_batch = functools.partial(trainer.train_batch, bags, np.arange(16), outcomes)
    steps = [record_updates(trainer.loss_module, train_batch) for _ in range(9)]
    losses, updated_names = zip(*steps, strict=True)
    matrix_names = {n for n, weight in trainer.loss_module.named_parameters() if weight.ndim == 2}
    assert matrix_names <= set.union(*updated_names)
    assert losses[-1] < losses[0]


def test_cox_loss_sums_over_events_and_their_risk_sets():
    risk, time = torch.tensor([1.0, 2, 3]).log(), torch.tensor([1.0, 2, 3])
    loss = networks.compute_cox_loss(risk, time, torch.tensor([True, False, True]))
    assert loss.item() == pytest.approx(-(math.log(1 / 6) + math.log(3 / 3)) / 3)
