"""Names the explicit flags that have no effect, given the other flags."""

import logging
from collections.abc import Iterable, Iterator

from dcmil_jax.commands.settings import Settings, format_flags

logger = logging.getLogger(__name__)

_MATCHING_FLAGS = ("horizon_years", "all_slide_types")
"""The flags of `CohortConfig` that apply without a table."""


def warn_of_inactive_flags(settings: Settings) -> None:
    """Logs one line for each reason why some explicit flags have no effect."""
    remaining_flags = set(settings.explicit_flags)
    for flags, reason in _list_inactive_flags(settings):
        if inactive_flags := sorted(remaining_flags.intersection(flags)):
            logger.warning("No effect %s: %s.", reason, format_flags(inactive_flags))
            remaining_flags.difference_update(inactive_flags)


def _list_inactive_flags(settings: Settings) -> Iterator[tuple[Iterable[str], str]]:
    paths = settings.paths
    if paths.features:
        encoding_flags = ("precision", "feed", "encode_batch_size")
        yield [*vars(settings.tile), *encoding_flags], "with --features"
    if paths.model_dir:
        yield vars(settings.tile), "with --model_dir"
    if not paths.slides and settings.command != "demo":
        yield vars(settings.slide), "without --slides"
    if settings.command == "predict" and paths.clinical is None:
        table_flags = vars(settings.cohort).keys() - set(_MATCHING_FLAGS)
        yield [*table_flags, *vars(settings.report)], "without --clinical"
    if settings.command == "run" and not settings.experiment.start_from:
        yield ("new_patients",), "without --start_from"
    if settings.split.splits:
        yield ("folds", "repeats"), "with --splits"
    if settings.survival_model is not None:
        yield from _list_inactive_encoder_flags(settings)
        yield from _list_inactive_survival_flags(settings)


def _list_inactive_encoder_flags(settings: Settings) -> Iterator[tuple[Iterable[str], str]]:
    curriculum_flags = [*vars(settings.encoder), *vars(settings.encoder_training)]
    transfer_flags = ("anchor_weight", "freeze_layers", "train_whole_module")
    if settings.paths.features:
        yield curriculum_flags, "with --features"
    if settings.components.tile_features is not None:
        yield curriculum_flags, "with a frozen encoder (--tile_features=none trains one)"
    if settings.tile.magnifications == 1:
        multiscale_flags = (
            "saliency_guidance",
            "mask_pixels",
            "hierarchical_transfer",
            *transfer_flags,
        )
        yield multiscale_flags, "with --magnifications=1"
    if not settings.encoder.hierarchical_transfer:
        yield transfer_flags, "with --nohierarchical_transfer"
    if not settings.encoder.saliency_guidance:
        yield ("mask_pixels",), "with --nosaliency_guidance"
    if not settings.encoder_training.freeze_layers:
        yield ("train_whole_module",), "without --freeze_layers"


def _list_inactive_survival_flags(settings: Settings) -> Iterator[tuple[Iterable[str], str]]:
    model, config = settings.survival_model, settings.survival
    architecture = getattr(model, "architecture", {})
    yield vars(config).keys() - architecture.keys(), "with this --model"
    yield getattr(model, "ignored_flags", ()), "with this --model"
    if not config.soft_bag:
        yield ("soft_bag_size", "self_attention", "sparsity_weight"), "with --nosoft_bag"
    if not config.self_attention:
        yield ("sparsity_weight",), "with --noself_attention"
    if not config.contrast:
        yield ("contrast_weight",), "with --nocontrast"
    if not settings.survival_training.sub_bag_size:
        yield ("sub_bag_share", "max_bag_size"), "with --sub_bag_size=0"
    if settings.split.protocol != "nested" and settings.survival_training.rotations > 1:
        yield ("rotations",), f"with --protocol={settings.split.protocol}"
    if settings.split.protocol == "fixed_epochs":
        yield ("encoder_selection",), "with --protocol=fixed_epochs"
    yield (clause.partition("=")[0].strip() for clause in settings.experiment.sweep), "with --sweep"
