"""Parses `--sweep` into the candidates among which each fold chooses."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dcmil_jax import config
from dcmil_jax.commands.settings import Settings
from dcmil_jax.errors import InputError
from dcmil_jax.options import Option, get_options
from dcmil_jax.pipeline import components
from dcmil_jax.pipeline.fold_training import Candidate, validate_sweep_protocol

MAX_GRID_SIZE = 500
_OPTIONS = {
    option.name: option
    for group in (config.SurvivalConfig, config.SurvivalTrainingConfig)
    for option in get_options(group)
    if option.name != "rotations"  # It does not affect the risks of the validation patients.
}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def parse_sweep(clauses: Sequence[str]) -> dict[str, list[Any]]:
    """Returns the distinct values of each setting, from clauses such as `epochs=10|20`."""
    grid: dict[str, list[Any]] = {}
    for clause in clauses:
        name, _, choices = (part.strip() for part in clause.partition("="))
        if not choices:
            raise InputError(
                f"--sweep: {clause!r} is not of the form name=a|b. Separate values with |, and "
                "put the flag in quotes."
            )
        if name not in _OPTIONS:
            names = difflib.get_close_matches(name, _OPTIONS, n=1, cutoff=0.8) or _OPTIONS
            raise InputError(f"--sweep cannot vary {name!r}. It takes {', '.join(names)}.")
        if name in grid:
            raise InputError(f"--sweep names {name} twice. Write {name}=a|b.")
        values = (_parse_value(_OPTIONS[name], text.strip()) for text in choices.split("|"))
        grid[name] = list(dict.fromkeys(values))
    if (size := count_grid_points(grid)) > MAX_GRID_SIZE:
        raise InputError(f"--sweep has {size:,} settings, and the limit is {MAX_GRID_SIZE}.")
    return grid


def count_grid_points(grid: Mapping[str, Sequence[Any]]) -> int:
    return math.prod(map(len, grid.values()))


def create_candidates(settings: Settings) -> list[Candidate]:
    """Returns one candidate for each point of the grid. Without `--sweep`, there is one."""
    grid = parse_sweep(settings.experiment.sweep)
    if grid:
        validate_sweep_protocol(settings.split.protocol)
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    candidates = [_create_candidate(settings, point) for point in points]
    for name in grid:
        if all(name in getattr(item.model, "ignored_flags", ()) for item in candidates):
            raise InputError(f"--sweep: {name} has no effect on this --model.")
    for candidate in candidates:
        _validate_candidate(settings, candidate)
    return candidates


def _validate_candidate(settings: Settings, candidate: Candidate) -> None:
    flags = {"start_from": settings.experiment.start_from, "strata": settings.cohort.strata}
    for name in filter(flags.get, flags):
        if name not in getattr(candidate.model, "supported_flags", ()):
            raise InputError(f"--model={candidate.model_name} does not support --{name}.")
    if source := candidate.source:
        if not settings.paths.features and settings.components.tile_features is None:
            raise InputError(
                "--start_from needs that model's features, and Curriculum I would learn others. "
                "Pass --features, or its --tile_features."
            )
        architecture = components.get_architecture(candidate.model)
        source.validate_architecture(candidate.model_name, architecture)


def _parse_value(option: Option, text: str) -> Any:
    try:
        is_boolean = option.value_type is bool
        return option.parse_value(_BOOLEANS.get(text.lower(), text) if is_boolean else text)
    except InputError as error:
        raise InputError(f"--sweep: {str(error).removeprefix('--')}") from None


def _create_candidate(settings: Settings, point: Mapping[str, Any]) -> Candidate:
    model = settings.survival_model
    architecture = {name: point[name] for name in point if name in vars(settings.survival)}
    if architecture:
        model = components.create_survival_model(
            settings.components.model, vars(settings.survival) | architecture
        )
    for name, value in architecture.items():
        if components.get_architecture(model).get(name) != value:
            raise InputError(f"--sweep: {name} has no effect on this --model.")
    training_values = {name: point[name] for name in point if name not in architecture}
    return Candidate(
        model=model,
        hyperparameters=dataclasses.replace(settings.survival_training, **training_values),
        seed=settings.weight_seed,
        swept_values=point,
        source=settings.source_model,
    )
