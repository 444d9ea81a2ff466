import hashlib
import types
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from dcmil_jax.encoders.imagenet_weights import HUB_FILES, load_resnet_weights
from dcmil_jax.errors import InputError
from dcmil_jax.models.resnet import ResNet
from tests.encoders import timm_golden
from tests.encoders.fixtures import are_trees_equal
from tests.encoders.timm_golden import create_state_dict


def load_weights(source):
    return load_resnet_weights(str(source))


@pytest.fixture
def load_state_dict(tmp_path):
    def save_and_load(state_dict):
        path = tmp_path / "weights.safetensors"
        save_file(state_dict, path)
        try:
            return load_weights(path)
        finally:
            path.unlink()

    return save_and_load


@pytest.mark.parametrize("variant", timm_golden.VARIANTS)
def test_variant_is_detected_and_features_match_timm(load_state_dict, variant):
    detected_variant, variables = load_state_dict(create_state_dict(variant))
    assert detected_variant == variant
    actual = jax.jit(ResNet(variant).apply)(variables, timm_golden.TILES)
    expected = np.load(timm_golden.GOLDEN_PATH)[f"{variant}/features"]
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_nested_torch_checkpoint_equals_flat_safetensors(resnet18_path, tmp_path):
    torch = pytest.importorskip("torch")
    state_dict = {
        f"module.{name}": torch.from_numpy(tensor)
        for name, tensor in create_state_dict("resnet18").items()
    }
    torch.save({"epoch": 3, "state_dict": state_dict}, tmp_path / "a.pth")
    assert are_trees_equal(load_weights(tmp_path / "a.pth"), load_weights(resnet18_path))


def test_bfloat16_weights_are_converted_to_float32(load_state_dict):
    state_dict = jax.tree.map(
        lambda array: array.astype(jnp.bfloat16), create_state_dict("resnet18")
    )
    kernel = load_state_dict(state_dict)[1]["params"]["stem"]["conv1"]["kernel"]
    expected = np.float32(state_dict["conv1.weight"])
    np.testing.assert_array_equal(kernel.transpose(3, 2, 0, 1), expected, strict=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layer4.1.bn2.bias": None}, "lacks layer4.1.bn2.bias"),
        ({"layer1.0.conv1.weight": None}, "lacks layer1.0.conv1.weight"),
        ({"layer1.0.se.fc1.weight": np.ones(2)}, "1 more tensors than resnet18"),
        ({"layer1.0.conv2.weight": np.ones((64, 2, 3, 3))}, "other shapes"),
        ({"bn1.bias": np.full(64, np.nan)}, "NaN"),
        ({"teacher.layer1.0.conv1.weight": np.ones(2)}, "holds 2 networks"),
    ],
)
def test_invalid_state_dict_raises(load_state_dict, overrides, message):
    state_dict = create_state_dict("resnet18") | overrides
    with pytest.raises(InputError, match=message):
        load_state_dict({name: tensor for name, tensor in state_dict.items() if tensor is not None})


def test_truncated_file_and_unknown_variant_raise(tmp_path):
    (tmp_path / "a.safetensors").write_bytes(b"\x10\0\0")
    with pytest.raises(InputError, match=r"a\.safetensors cannot be read"):
        load_weights(tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=r"--tile_features: .* one of resnet18, resnet34"):
        load_weights("resnet101")


@pytest.fixture
def mock_hub(resnet18_path, tmp_path, monkeypatch):
    """Serves `content` into an empty cache, and records each download's `force_download`."""
    content, revision = Path(resnet18_path).read_bytes(), HUB_FILES["resnet18"].revision
    path = tmp_path / "models--timm--resnet18.a1_in1k/snapshots" / revision / "model.safetensors"
    hub = types.SimpleNamespace(content=content, cached_path=path, downloads=[])

    def download_file(repository, file_name, *, revision, force_download):
        assert (repository, file_name) == ("timm/resnet18.a1_in1k", path.name)
        assert revision == path.parent.name
        hub.downloads.append(force_download)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hub.content)
        return str(path)

    hub_file = HUB_FILES["resnet18"]._replace(sha256=hashlib.sha256(content).hexdigest())
    monkeypatch.setitem(HUB_FILES, "resnet18", hub_file)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return hub


def test_pinned_revision_is_downloaded_again_only_if_damaged(mock_hub):
    for _ in range(2):
        assert load_weights("resnet18")[0] == "resnet18"
    assert mock_hub.downloads == [False]
    mock_hub.cached_path.write_bytes(mock_hub.content[:-4] + bytes(4))
    load_weights("resnet18")
    assert mock_hub.downloads == [False, True]


def test_wrong_hash_raises_after_one_retry(mock_hub):
    mock_hub.content = b"truncated"
    with pytest.raises(InputError, match=r"resnet18 could not be downloaded \(SHA-256 is"):
        load_weights("resnet18")
    assert mock_hub.downloads == [False, True]
