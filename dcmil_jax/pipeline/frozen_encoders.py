"""Selects the tiles of a frozen encoder, from the flags, the store and the encoder's own needs."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from dcmil_jax.config import RuntimeConfig, SlideConfig, TileConfig
from dcmil_jax.encoders.interface import Encoder, EncoderProfile
from dcmil_jax.errors import InputError
from dcmil_jax.pipeline import components
from dcmil_jax.pipeline.tile_sources import StoreSource, TileRequirement
from dcmil_jax.runtime.hardware import get_precision
from dcmil_jax.tiles.spec import TileSpec


class EncoderCost(NamedTuple):
    tile_config: TileConfig
    """The tiles that the encoder reads."""
    feature_dim: int
    flops_per_tile: float
    parameter_count: int


@dataclasses.dataclass(frozen=True)
class FrozenEncoderRequest:
    """An encoder that is not trained, in place of Curriculum I."""

    component: Any
    """The value of `--tile_features`."""
    max_magnifications: int | None = None

    def estimate_cost(
        self, tile_config: TileConfig, explicit_flags: Collection[str], is_store: bool = False
    ) -> EncoderCost | None:
        """Loads no weights. Returns None for an encoder without a profile."""
        if (profile := components.get_encoder_profile(self.component)) is None:
            return None
        config = self._apply_profile(profile, tile_config, explicit_flags, is_store)
        config = self._limit_magnifications(config)
        sizes_px = [config.tile_px >> exponent for exponent in range(config.magnifications)]
        feature_dim, flops = profile.feature_dim * len(sizes_px), map(profile.count_flops, sizes_px)
        return EncoderCost(config, feature_dim, sum(flops), profile.parameter_count)

    def create_for_store(
        self, tiles: StoreSource, explicit_flags: Collection[str], runtime: RuntimeConfig
    ) -> Encoder:
        """Creates the encoder for `tiles`, which `select_encoder_tiles` then validates."""
        profile = components.get_encoder_profile(self.component)
        spec = self._apply_profile(profile, tiles.spec, explicit_flags, is_store=True)
        return self._create_encoder(spec, runtime)

    def create_for_slides(
        self,
        tile_config: TileConfig,
        slide_config: SlideConfig,
        explicit_flags: Collection[str],
        runtime: RuntimeConfig,
    ) -> tuple[Encoder, TileSpec]:
        """Also returns the spec of a store, which may have more magnifications than it takes."""
        from dcmil_jax.slides.tiling import create_tile_spec

        profile = components.get_encoder_profile(self.component)
        tile_config = self._apply_profile(profile, tile_config, explicit_flags, is_store=False)
        spec = create_tile_spec(tile_config, slide_config)
        encoder = self._create_encoder(spec, runtime)
        count = min(encoder.tile_spec.magnifications, spec.magnifications)
        if encoder.tile_spec == dataclasses.replace(spec, magnifications=count):
            return encoder, spec
        spec = dataclasses.replace(encoder.tile_spec, uses_regions=spec.uses_regions)
        conflicts = [
            name
            for name, value in vars(tile_config).items()
            if name in explicit_flags and getattr(spec, name) != value
        ]
        if conflicts := conflicts + (["reference_image"] if slide_config.reference_image else []):
            raise InputError(f"--tile_features takes {spec}. Drop --{conflicts[0]}.")
        return encoder, spec

    def _create_encoder(self, spec: TileSpec, runtime: RuntimeConfig) -> Encoder:
        spec = self._limit_magnifications(spec)
        return components.create_encoder(self.component, spec, get_precision(runtime))

    def _limit_magnifications[Config: TileConfig](self, config: Config) -> Config:
        count = min(config.magnifications, self.max_magnifications or config.magnifications)
        return dataclasses.replace(config, magnifications=count)

    def _apply_profile[Config: TileConfig](
        self,
        profile: EncoderProfile | None,
        config: Config,
        explicit_flags: Collection[str],
        is_store: bool,
    ) -> Config:
        """Applies the profile's defaults, and validates the scale. A store's scale is fixed."""
        if profile is None:
            return config
        defaults, fixed_names = profile.tile_defaults, ("tile_px", "mpp") if is_store else ()
        names = defaults.keys() - {*explicit_flags, *fixed_names}
        config = dataclasses.replace(config, **{name: defaults[name] for name in names})
        if profile.mpp_range is None:
            return config
        min_mpp, max_mpp = profile.mpp_range if "mpp" in explicit_flags else [defaults["mpp"]] * 2
        if config.tile_px == defaults["tile_px"] and min_mpp <= config.mpp <= max_mpp:
            return config
        expected_flags = f"--tile_px={defaults['tile_px']} --mpp={defaults['mpp']:g}"
        if len(set(profile.mpp_range)) > 1:
            expected_flags += " (or an explicit --mpp from {:g} to {:g})".format(*profile.mpp_range)
        origin, advice = "the flags give", "Drop --tile_px and --mpp."
        if is_store:
            origin, advice = "--tiles was tiled with", "Use --slides instead."
        raise InputError(
            f"--tile_features={self.component} takes {expected_flags}, and {origin} "
            f"--tile_px={config.tile_px} --mpp={config.mpp:g}. {advice}"
        )


def select_encoder_tiles(tiles: StoreSource, encoder: Encoder) -> StoreSource:
    """Returns the magnifications that a frozen `encoder` takes, or raises an `InputError`."""
    # The encoder was not trained on this study's tiles, so any selection of tiles is valid.
    optional_fields = ("min_tissue", "jpeg_quality", "uses_regions")
    return tiles.select_tiles(TileRequirement.from_encoder_spec(encoder.tile_spec, optional_fields))
