"""ResNet layers with PyTorch's padding, and ResNet-18, 34 and 50 built from them.

Two optimizations leave the result unchanged: batch norm is folded into the convolution outside
training, and the stem pools before it normalizes.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from dcmil_jax.models.convolution import Images, convolve_images, max_pool_images

BLOCK_COUNTS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}
STEM_WIDTH = 64
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_NORM_MOMENTUM = 0.9
_NORM_EPSILON = 1e-5
_KERNEL_INITIALIZER = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


class _BatchNormCoefficients(nn.Module):
    """The variables of `nn.BatchNorm`, as the scale and bias of an affine map."""

    features: int

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.features,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,))
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, self.features)
        self.var = self.variable("batch_stats", "var", jnp.ones, self.features)

    def __call__(self, moments: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
        """Uses the running statistics, or else `moments`, a batch's mean and variance."""
        mean, variance = moments or (self.mean.value, self.var.value)
        if moments and not self.is_initializing():
            for variable, value in zip((self.mean, self.var), moments, strict=True):
                variable.value = _NORM_MOMENTUM * variable.value + (1 - _NORM_MOMENTUM) * value
        scale = self.scale * jax.lax.rsqrt(variance + _NORM_EPSILON)
        return scale, self.bias - scale * mean


class ConvNorm(nn.Module):
    """A convolution without bias, then batch norm, then with `pool` a 3x3 max pool of stride 2."""

    features: int
    kernel_size: int
    stride: int = 1
    pool: bool = False

    @nn.compact
    def __call__(self, x: Images, train: bool) -> Images:
        kernel_shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        kernel = self.param("kernel", _KERNEL_INITIALIZER, kernel_shape)
        norm = _BatchNormCoefficients(self.features, name="norm")
        if not train:
            scale, bias = norm()
            y = convolve_images(x, kernel * scale, self.stride)
            return (max_pool_images(y) if self.pool else y) + bias.astype(x.dtype)
        # The max pool commutes with a positive scale, so the scale's sign moves into the kernel.
        sign = jnp.where(norm.scale < 0, -1.0, 1.0) if self.pool else 1.0
        y = convolve_images(x, kernel * sign, self.stride)
        values = y.astype(jnp.float32)
        mean = values.mean((0, 1, 2))
        variance = jnp.maximum(jnp.square(values).mean((0, 1, 2)) - jnp.square(mean), 0)
        scale, bias = norm((sign * mean, variance))
        values = max_pool_images(y) if self.pool else values
        return (values * (sign * scale) + bias).astype(x.dtype)


class Stem(nn.Module):
    """A 7x7 convolution and a 3x3 max pool, each with stride 2."""

    features: int

    @nn.compact
    def __call__(self, x: Images, train: bool) -> Images:
        # ReLU commutes with the max pool, after which it processes a quarter of the values.
        return nn.relu(ConvNorm(self.features, 7, stride=2, pool=True, name="conv1")(x, train))


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions or, with `bottleneck_features`, a 1x1, a 3x3 and a 1x1 convolution."""

    features: int
    stride: int = 1
    bottleneck_features: int | None = None

    @nn.compact
    def __call__(self, x: Images, train: bool) -> Images:
        if self.bottleneck_features is None:
            y = ConvNorm(self.features, 3, self.stride, name="conv1")(x, train)
            y = ConvNorm(self.features, 3, name="conv2")(nn.relu(y), train)
        else:
            y = ConvNorm(self.bottleneck_features, 1, name="conv1")(x, train)
            y = ConvNorm(self.bottleneck_features, 3, self.stride, name="conv2")(nn.relu(y), train)
            y = ConvNorm(self.features, 1, name="conv3")(nn.relu(y), train)
        if y.shape != x.shape:
            x = ConvNorm(self.features, 1, self.stride, name="shortcut")(x, train)
        return nn.relu(x + y)


class Stage(nn.Module):
    """A sequence of residual blocks. Only the first applies `stride`."""

    features: int
    stride: int = 1
    bottleneck_features: int | None = None
    block_count: int = 2

    @nn.compact
    def __call__(self, x: Images, train: bool) -> Images:
        for index in range(self.block_count):
            stride = self.stride if index == 0 else 1
            name = f"block{index}"
            x = ResidualBlock(self.features, stride, self.bottleneck_features, name=name)(x, train)
        return x


class ResNet(nn.Module):
    """A ResNet as timm and torchvision define it, without the classifier, for inference only.

    Attributes:
        variant: "resnet18" or "resnet34" (512 features), or "resnet50" (2048 features).
        dtype: The dtype of the convolutions. Parameters and outputs are float32.
    """

    variant: str
    dtype: DTypeLike = jnp.float32

    @property
    def uses_bottlenecks(self) -> bool:
        return self.variant == "resnet50"

    @nn.compact
    def __call__(
        self, pixels: UInt8[Array | np.ndarray, "tile height width 3"]
    ) -> Float[Array, "tile feature"]:
        """Normalizes RGB tiles of any size as for ImageNet; returns the last feature map's mean."""
        if self.variant not in BLOCK_COUNTS:
            raise ValueError(
                f"`variant` is {self.variant!r}; expected one of {list(BLOCK_COUNTS)}."
            )
        mean, std = 255 * np.array([IMAGENET_MEAN, IMAGENET_STD], np.float32)
        x = ((jnp.asarray(pixels) - mean) / std).astype(self.dtype)
        x = Stem(STEM_WIDTH, name="stem")(x, train=False)
        for index, block_count in enumerate(BLOCK_COUNTS[self.variant]):
            width = STEM_WIDTH * 2**index
            x = Stage(
                features=4 * width if self.uses_bottlenecks else width,
                stride=1 if index == 0 else 2,
                bottleneck_features=width if self.uses_bottlenecks else None,
                block_count=block_count,
                name=f"stage{index + 1}",
            )(x, train=False)
        return x.astype(jnp.float32).mean((1, 2))
