"""`ViTEncoder` against timm and transformers, each called as the model's authors call it."""

import json

import numpy as np
import pytest
from PIL import Image

from dcmil_jax.encoders.vit_presets import PRESETS
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline.components import create_encoder, get_encoder_profile
from dcmil_jax.tiles.spec import TileSpec

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
transforms = pytest.importorskip("torchvision.transforms.functional")
safetensors_torch = pytest.importorskip("safetensors.torch")

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
H_OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
# The presets have their full width. One block with a narrow MLP keeps these tests fast.
TIMM_REDUCTION = {"depth": 1, "mlp_ratio": 0.25}
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
UNI2 = {"embed_dim": 1536, "num_heads": 24, "reg_tokens": 8, "no_embed_class": True, **SWIGLU}
TIMM_PRESETS = {
    "MahmoodLab/UNI": ("vit_large_patch16_224", {}, 256, IMAGENET),
    "MahmoodLab/UNI2-h": ("vit_giant_patch14_224", UNI2, 256, IMAGENET),
    "paige-ai/Virchow": ("vit_huge_patch14_224", SWIGLU, 224, IMAGENET),
    "paige-ai/Virchow2": ("vit_huge_patch14_224", {"reg_tokens": 4, **SWIGLU}, 224, IMAGENET),
    "bioptimus/H-optimus-0": ("vit_giant_patch14_reg4_dinov2", {}, 224, H_OPTIMUS),
    "bioptimus/H-optimus-1": ("vit_giant_patch14_reg4_dinov2", {}, 224, H_OPTIMUS),
    "prov-gigapath/prov-gigapath": ("vit_giant_patch14_dinov2", {"patch_size": 16}, 256, IMAGENET),
}
TRANSFORMERS_REDUCTION = {"num_hidden_layers": 1, "mlp_ratio": 1, "intermediate_size": 192}
MIDNIGHT = {"hidden_size": 1536, "num_attention_heads": 24, "use_swiglu_ffn": True}
TRANSFORMERS_PRESETS = {
    "owkin/phikon": ("vit", {}, IMAGENET),
    "owkin/phikon-v2": (
        "dinov2",
        {"hidden_size": 1024, "num_attention_heads": 16, "patch_size": 16},
        IMAGENET,
    ),
    "kaiko-ai/midnight": ("dinov2", MIDNIGHT | {"image_size": 518}, ((0.5,) * 3,) * 2),
}


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def create_model(constructor, *arguments, **options):
    """Every parameter is random, and large enough to affect the features."""
    with torch.device("meta"):
        model = constructor(*arguments, **options)
    torch.manual_seed(0)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.uniform_(-1, 1).mul_(2 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 1)
    return model.eval()


def create_transformers_model(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **options)
    return create_model(transformers.AutoModel.from_config, config)


def generate_tile(size_px):
    return np.random.default_rng(0).integers(256, size=(1, size_px, size_px, 3), dtype=np.uint8)


def convert_to_tensor(pixels, normalization):
    return transforms.normalize(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, *normalization)


def encode_tiles(name, pixels):
    spec = TileSpec(tile_px=pixels.shape[1], magnifications=1)
    return create_encoder(str(name), spec, "float32").encode_batch([pixels])


def pool_tokens(tokens, repository, prefix_count=1):
    if "Virchow" in repository or "midnight" in repository:
        return torch.cat([tokens[:, 0], tokens[:, prefix_count:].mean(1)], 1)
    return tokens[:, 0]


def save_timm_model(model, directory, architecture, normalization=IMAGENET, **model_args):
    directory.mkdir()
    safetensors_torch.save_file(model.state_dict(), directory / "model.safetensors")
    size_px, (mean, std) = model.patch_embed.img_size[0], normalization
    preprocessing = {"input_size": [3, size_px, size_px], "mean": mean, "std": std}
    config = {"architecture": architecture, "model_args": model_args}
    (directory / "config.json").write_text(json.dumps(config | {"pretrained_cfg": preprocessing}))
    return directory


def test_every_preset_has_a_reference():
    assert [preset.repository for preset in PRESETS] == [*TIMM_PRESETS, *TRANSFORMERS_PRESETS]


@pytest.mark.parametrize("repository", TIMM_PRESETS)
def test_preset_matches_timm_from_a_pytorch_file_without_a_config(repository, tmp_path):
    architecture, options, tile_px, normalization = TIMM_PRESETS[repository]
    options = {"img_size": 224, "init_values": 1e-5, **options, **TIMM_REDUCTION}
    model = create_model(timm.create_model, architecture, **options)
    (directory := tmp_path / repository.partition("/")[2]).mkdir()
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    images = convert_to_tensor(pixels := generate_tile(tile_px), normalization)
    resize = transforms.center_crop if "gigapath" in repository else transforms.resize
    tokens = model.forward_features(resize(images, [224, 224]))
    expected = pool_tokens(tokens, repository, model.num_prefix_tokens)
    np.testing.assert_allclose(encode_tiles(directory, pixels), expected, atol=1e-4)
    assert get_encoder_profile(repository).tile_defaults["tile_px"] == tile_px


@pytest.mark.parametrize("repository", TRANSFORMERS_PRESETS)
def test_preset_matches_transformers_from_a_cache_snapshot(repository, tmp_path):
    model_type, options, normalization = TRANSFORMERS_PRESETS[repository]
    model = create_transformers_model(model_type, **options, **TRANSFORMERS_REDUCTION)
    directory = tmp_path / f"models--{repository.replace('/', '--')}" / "snapshots" / ("a" * 40)
    model.save_pretrained(directory)
    tokens = model(convert_to_tensor(pixels := generate_tile(224), normalization))[0]
    expected = pool_tokens(tokens, repository)
    np.testing.assert_allclose(encode_tiles(directory, pixels), expected, atol=1e-4)


def test_preset_is_recognized_in_any_directory_by_its_shapes_and_normalization(tmp_path, caplog):
    options = {"init_values": 1e-5, "reg_tokens": 4, **SWIGLU, **TIMM_REDUCTION}
    model = create_model(timm.create_model, "vit_huge_patch14_224", **options)
    directory = save_timm_model(model, tmp_path / "a", "vit_huge_patch14_224")
    assert get_encoder_profile(str(directory)).feature_dim == 2560
    directory = save_timm_model(model, tmp_path / "b", "vit_huge_patch14_224", H_OPTIMUS)
    with pytest.raises(InputError, match=r"has_swiglu=True, where its config\.json implies False"):
        encode_tiles(directory, generate_tile(224))
    assert "paige-ai/Virchow2 and another mean or std" in caplog.text


@pytest.mark.parametrize("global_pool", ["token", "avg"])
def test_timm_config_with_registers_and_another_input_size(global_pool, tmp_path):
    architecture = "vit_giant_patch14_reg4_dinov2"
    options = {"embed_dim": 24, "depth": 3, "num_heads": 2, "global_pool": global_pool}
    model = create_model(
        timm.create_model, architecture, img_size=98, dynamic_img_size=True, **options
    )
    directory = save_timm_model(model, tmp_path / "vit", architecture, img_size=56, **options)
    images = convert_to_tensor(pixels := generate_tile(56), IMAGENET)
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    np.testing.assert_allclose(encode_tiles(directory, pixels), expected, atol=1e-4)


def test_sharded_bfloat16_transformers_model_with_registers(tmp_path):
    options = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = create_transformers_model("dinov2_with_registers", image_size=112, **options)
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    preprocessing = {"size": {"height": 48}, "image_mean": H_OPTIMUS[0], "image_std": H_OPTIMUS[1]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    tokens = model.float()(convert_to_tensor(pixels := generate_tile(48), H_OPTIMUS))[0]
    patch_start = 1 + model.config.num_register_tokens
    expected = np.hstack([tokens[:, 0], tokens[:, patch_start:].mean(1)])
    np.testing.assert_allclose(encode_tiles(tmp_path, pixels), expected, atol=1e-4)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"has no preprocessor_config\.json"):
        encode_tiles(tmp_path, pixels)


@pytest.mark.parametrize("repository", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_real_weights_match_transformers_on_real_tiles(repository, shared):
    paths = sorted((shared / "data" / "patients").glob("*.jpg"))[:1]
    pixels = np.stack([Image.open(path) for path in paths])
    try:
        actual = encode_tiles(repository, pixels)
    except InputError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip("the Hugging Face hub is unreachable")
    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    inputs = processor(list(pixels), do_resize=False, do_center_crop=False, return_tensors="pt")
    tokens = transformers.AutoModel.from_pretrained(repository)(**inputs).last_hidden_state
    patch_means = [tokens[:, 1:].mean(1)] if "dinov2" in repository else []
    expected = np.hstack([tokens[:, 0], *patch_means])
    np.testing.assert_allclose(actual, expected, atol=1e-4)
