"""Writes a ViT with seeded weights, as timm saves one. It needs neither timm nor a network."""

import dataclasses
from pathlib import Path

import numpy as np
import safetensors.numpy

from dcmil_jax.runtime import files

INPUT_PX, PATCH_PX = 224, 16
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class SeededViT:
    """A ViT with layer scale and patches of 16 px. At ViT-L's sizes, it is UNI's architecture."""

    width: int
    depth: int
    head_count: int

    def write_directory(self, directory: Path, seed: int = 0) -> Path:
        width, rng = self.width, np.random.default_rng(seed)
        sizes = {"embed_dim": width, "depth": self.depth, "num_heads": self.head_count}
        config = {
            "architecture": f"vit_large_patch{PATCH_PX}_{INPUT_PX}",
            "model_args": sizes | {"init_values": 1.0, "num_classes": 0},
            "pretrained_cfg": {
                "input_size": [3, INPUT_PX, INPUT_PX],
                "interpolation": "bilinear",
                "mean": MEAN,
                "std": STD,
            },
        }
        files.write_json(directory / "config.json", config)
        layer_shapes = {"patch_embed.proj": (width, 3, PATCH_PX, PATCH_PX), "norm": (width,)}
        shapes: dict[str, tuple[int, ...]] = {
            "cls_token": (1, 1, width),
            "pos_embed": (1, 1 + (INPUT_PX // PATCH_PX) ** 2, width),
        }
        for prefix in (f"blocks.{index}" for index in range(self.depth)):
            shapes |= {f"{prefix}.ls1.gamma": (width,), f"{prefix}.ls2.gamma": (width,)}
            layer_shapes |= {
                f"{prefix}.norm1": (width,),
                f"{prefix}.attn.qkv": (3 * width, width),
                f"{prefix}.attn.proj": (width, width),
                f"{prefix}.norm2": (width,),
                f"{prefix}.mlp.fc1": (4 * width, width),
                f"{prefix}.mlp.fc2": (width, 4 * width),
            }
        for name, shape in layer_shapes.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        tensors = {
            name: rng.standard_normal(shape, np.float32) / float(np.prod(shape[1:])) ** 0.5
            for name, shape in shapes.items()
        }
        safetensors.numpy.save_file(tensors, directory / "model.safetensors")
        return directory
