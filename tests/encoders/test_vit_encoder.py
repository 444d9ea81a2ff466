"""Finding, validating and restoring a ViT's weights. These tests need no PyTorch."""

import json
import os
import shutil
import subprocess
import sys
import types
from unittest import mock

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, errors

from dcmil_jax.encoders import vit_encoder
from dcmil_jax.errors import InputError
from dcmil_jax.models import ViT
from dcmil_jax.pipeline.components import create_encoder
from dcmil_jax.pipeline.redaction import redact_flags
from dcmil_jax.tiles.spec import TileSpec
from experiments.seeded_vit import SeededViT

TINY_VIT = SeededViT(width=16, depth=2, head_count=2)
SPEC = TileSpec(tile_px=32, magnifications=1)
PIXELS = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
COMMIT = "c" * 40


@pytest.fixture
def directory(tmp_path):
    return TINY_VIT.write_directory(tmp_path / "vit")


@pytest.fixture
def mock_hub(directory, tmp_path, monkeypatch):
    """Serves `directory` as any repository, into an empty cache."""

    def download_file(repository, name, revision, **_):
        if not (directory / name).exists():
            raise errors.RemoteEntryNotFoundError("404", response=mock.MagicMock())
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        for path in (root / "refs", root / "snapshots" / COMMIT):
            path.mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text(COMMIT)
        return shutil.copy(directory / name, root / "snapshots" / COMMIT)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=download_file))
    return huggingface_hub.hf_hub_download


def load_encoder(name, precision="float32"):
    return create_encoder(str(name), SPEC, precision)


def update_tensors(directory, changes):
    tensors = safetensors.numpy.load_file(directory / "model.safetensors") | changes
    tensors = {name: np.float32(value) for name, value in tensors.items() if value is not None}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")


def test_state_records_the_revision_and_restores_from_the_cache(mock_hub, directory, tmp_path):
    encoder = load_encoder("lab/model")
    state = encoder.export_state()
    assert (state.architecture["revision"], state.arrays) == (COMMIT, {})
    assert "lab/model, revision cccccccccc" in encoder.get_description()
    mock_hub.reset_mock()
    (tmp_path / "hub/models--lab--model/refs/main").write_text("d" * 40)
    (directory / "config.json").unlink()
    for name in (None, "lab/model", str(directory)):
        restored_encoder = create_encoder("vit", SPEC, "float32", state, name)
        assert restored_encoder.fingerprint == encoder.fingerprint
        np.testing.assert_array_equal(
            *(e.encode_batch([PIXELS]) for e in (encoder, restored_encoder))
        )
    with pytest.raises(InputError, match="lab/other is not the model's encoder, lab/model"):
        create_encoder("vit", SPEC, "float32", state, "lab/other")
    mock_hub.assert_not_called()
    update_tensors(directory, {"norm.bias": np.zeros(16)})
    with pytest.raises(InputError, match="other weights than the model was trained with"):
        create_encoder("vit", SPEC, "float32", state, str(directory))


def test_gated_repository_error_says_how_to_gain_access(mock_hub):
    mock_hub.side_effect = errors.GatedRepoError("401", response=mock.MagicMock())
    with pytest.raises(InputError, match=r"gated.*huggingface\.co/MahmoodLab/UNI\..*hf auth login"):
        load_encoder("MahmoodLab/UNI")
    mock_hub.side_effect = errors.LocalEntryNotFoundError("offline")
    with pytest.raises(InputError, match=r"\(offline\).*hf download lab/model --local-dir model"):
        load_encoder("lab/model")


def test_missing_weights_error_lists_the_file_names(mock_hub, directory):
    (directory / "model.safetensors").unlink()
    for name in ("lab/model", directory):
        with pytest.raises(InputError, match=r"has no model\.safetensors or .*pytorch_model\.bin"):
            load_encoder(name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_args": {}}, "width=16, where its config.json implies 1024"),
        ({"model_args": {"qk_norm": True}}, "unsupported `model_args` qk_norm"),
        ({"model_args": {"act_layer": "quick_gelu"}}, "act_layer='quick_gelu'"),
        ({"architecture": "vit_base_patch16_clip_224"}, "no plain ViT"),
        ({"global_pool": "map"}, "global_pool='map'"),
        ({"pretrained_cfg": {"input_size": [3, 224, 224]}}, "no 'mean' in its config"),
        ({"model_type": "swin"}, "model_type='swin'"),
    ],
)
def test_incomplete_or_unsupported_config_is_rejected(directory, changes, message):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=f"--tile_features: .*{message}"):
        load_encoder(directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm_pre.weight": np.ones(16)}, r"unsupported layers \(first: norm_pre.weight"),
        ({"blocks.0.norm2.bias": None}, "lacks the tensor .* blocks.0.norm2.bias"),
        ({"blocks.0.ls1.gamma": np.ones(1)}, r"shape \(1,\) for attention_scale"),
        ({"pos_embed": np.ones((1, 199, 16))}, "199 positions"),
    ],
)
def test_unsupported_tensors_are_rejected(directory, changes, message):
    update_tensors(directory, changes)
    with pytest.raises(InputError, match=message):
        load_encoder(directory)


def test_truncated_file_and_misnamed_directory_are_rejected(directory):
    directory = directory.rename(directory.with_name("MahmoodLab_uni"))
    with pytest.raises(InputError, match="width=16, where MahmoodLab/UNI has 1024"):
        load_encoder(directory)
    os.truncate(directory / "model.safetensors", 9000)
    with pytest.raises(InputError, match="corrupt"):
        load_encoder(directory)


def test_float16_tolerates_a_residual_stream_beyond_its_range(directory):
    update_tensors(directory, {"blocks.0.mlp.fc2.weight": 3e4 * np.eye(16, 64) + 2e3})
    actual = load_encoder(directory, "float16").encode_batch([PIXELS])
    assert actual.dtype == np.float16
    np.testing.assert_allclose(actual, load_encoder(directory).encode_batch([PIXELS]), atol=0.02)


def test_program_size_does_not_depend_on_depth():
    def count_equations(depth):
        network = ViT(input_px=32, width=8, depth=depth, head_count=2, mlp_dim=8)
        variables = jax.eval_shape(network.init, jax.random.key(0), PIXELS)
        return len(jax.make_jaxpr(network.apply)(variables, PIXELS).eqns)

    assert count_equations(40) == count_equations(3)


def test_gpu_without_cudnn_falls_back_with_a_warning(monkeypatch, caplog):
    gpu = types.SimpleNamespace(platform="gpu", compute_capability="9.0")
    monkeypatch.setattr(vit_encoder.jax, "local_devices", lambda: [gpu])
    assert not vit_encoder._supports_fused_attention(ViT(dtype=jnp.bfloat16))
    assert "fused attention is not used" in caplog.text


def test_two_devices_give_the_features_of_one(directory, tmp_path):
    code = f"""
import jax, numpy as np
from dcmil_jax.encoders.interface import EncoderOptions
from dcmil_jax.encoders.vit_encoder import DeviceMesh, ViTEncoder
from dcmil_jax.tiles.spec import TileSpec
encoder = ViTEncoder(EncoderOptions(name={str(directory)!r}, tile_spec={SPEC!r}))
pixels = DeviceMesh.create_local_mesh().shard_batch(np.load({str(tmp_path / "pixels.npy")!r}))
features = encoder.encode_batch([pixels])
assert [len(shard.data) for shard in features.addressable_shards] == [2, 2]
np.save({str(tmp_path / "features.npy")!r}, features)
"""
    np.save(tmp_path / "pixels.npy", PIXELS)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    expected = load_encoder(directory).encode_batch([PIXELS])
    np.testing.assert_allclose(np.load(tmp_path / "features.npy"), expected, atol=1e-5)


def test_hub_name_is_published_and_a_relative_path_is_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "alice" / "vit").mkdir(parents=True)
    names = ("lab/model", "alice/vit", "alice/resnet.pth")
    actual = [redact_flags({"tile_features": name})["tile_features"] for name in names]
    assert actual == ["lab/model", "(file)", "(file)"]
    assert redact_flags({"encoder_start": "/home/alice/a.pth"}) == {"encoder_start": "(file)"}
