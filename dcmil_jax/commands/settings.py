"""The flags of each command, and their conversion to `Settings`. Importing this loads no JAX."""

import dataclasses
import difflib
import functools
import inspect
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcmil_jax import config, registry
from dcmil_jax.commands.recorded_config import RecordedConfig, read_recorded_config
from dcmil_jax.errors import InputError
from dcmil_jax.options import Option, get_options

if TYPE_CHECKING:
    from dcmil_jax.pipeline.source_model import SourceModel

logger = logging.getLogger(__name__)

_UNRECORDED_FLAGS = ("dry_run", "fold", "config")
"""They select how a study is executed, and do not affect its results."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """One command's validated flags. Lower layers receive only the groups that they need."""

    paths: config.PathConfig
    components: config.ComponentConfig
    cohort: config.CohortConfig
    split: config.SplitConfig
    experiment: config.ExperimentConfig
    tile: config.TileConfig
    slide: config.SlideConfig
    encoder: config.EncoderConfig
    encoder_training: config.EncoderTrainingConfig
    survival: config.SurvivalConfig
    survival_training: config.SurvivalTrainingConfig
    report: config.ReportConfig
    prediction: config.PredictionConfig
    runtime: config.RuntimeConfig
    command: str
    explicit_flags: frozenset[str]
    """The names of the flags that the user set."""
    survival_model: Any = None
    """For a study, the `SurvivalModel` that `components.model` stands for."""
    max_frozen_magnifications: int | None = None
    """How many magnifications that model takes from a frozen encoder; None for all."""
    expected_checksums: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """By flag: the checksums of the inputs that `--config` records."""
    start_time: float = dataclasses.field(default_factory=time.time, compare=False)

    @property
    def weight_seed(self) -> int:
        seed = self.experiment.weight_seed
        return self.split.seed if seed is None else seed

    @functools.cached_property
    def source_model(self) -> "SourceModel | None":
        """The model of `--start_from`, which is loaded on first use."""
        from dcmil_jax.pipeline.source_model import SourceModel

        path = self.experiment.start_from
        return SourceModel.from_directory(path, self.prediction.new_patients) if path else None

    def get_required_tile_settings(self) -> dict[str, Any]:
        """Returns the tile flags that the user set, which a tile store must have."""
        return {k: value for k, value in vars(self.tile).items() if k in self.explicit_flags}

    def get_flags(self) -> dict[str, Any]:
        """Returns each of the command's flags for config.json, with objects replaced by names."""
        values = {
            name: value
            for group in CONFIG_CLASSES
            for name, value in vars(getattr(self, group)).items()
        }
        known_names = {"model": registry.SURVIVAL_MODELS, "tile_features": registry.ENCODERS}
        for name in (*known_names, "clinical"):
            if not isinstance(values[name], str | os.PathLike | None):
                values[name] = registry.get_component_name(values[name], known_names.get(name, {}))
        names = (option.name for option in COMMANDS[self.command].get_options())
        return {name: values[name] for name in names if name not in _UNRECORDED_FLAGS}


CONFIG_CLASSES: dict[str, Any] = {
    field.name: field.type
    for field in dataclasses.fields(Settings)
    if dataclasses.is_dataclass(field.type)
}
OPTIONS: dict[str, Option] = {
    option.name: option for group in CONFIG_CLASSES.values() for option in get_options(group)
}


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    required_flags: tuple[tuple[str, ...], ...] = ()
    """Sets of alternatives. Exactly one flag of each set must be given."""
    groups: tuple[str, ...] = ()
    """Fields of `Settings` whose flags all apply."""
    extra_flags: tuple[str, ...] = ()
    secondary_flags: tuple[str, ...] = ()
    """Flags that `--help` lists first for other commands, but not for this one."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def get_options(self) -> list[Option]:
        names = [name for alternatives in self.required_flags for name in alternatives]
        names += ["out", *self.extra_flags]
        names += [item.name for group in self.groups for item in get_options(CONFIG_CLASSES[group])]
        return [
            dataclasses.replace(option, default=self.defaults.get(option.name, option.default))
            for option in map(OPTIONS.__getitem__, names)
        ]


_STUDY_GROUPS = tuple(
    group for group in CONFIG_CLASSES if group not in ("paths", "prediction", "experiment")
)
_COMPONENT_FLAGS = ("model", "tile_features")
COMMANDS = {
    "demo": Command(
        "Generate a small cohort of slides and run the whole study.",
        groups=_STUDY_GROUPS,
        extra_flags=("dry_run", "sweep", "weight_seed"),
        defaults={
            "tile_px": 64,
            "width": 8,
            "instance_size": 4,
            "folds": 3,
            "covariates": ("age", "stage"),
            "site_column": "site",
        },
    ),
    "cohort": Command(
        "Read a table of outcomes and show how it was interpreted.",
        required_flags=(("clinical",),),
        groups=("cohort", "split"),
    ),
    "tile": Command(
        "Extract the tiles of slides into a tile store.",
        required_flags=(("slides",),),
        groups=("tile", "slide"),
        extra_flags=("threads", "distributed", "coordinator", "processes", "process_index"),
    ),
    "run": Command(
        "Run the cross-validated study and write its report.",
        required_flags=(("clinical",), ("slides", "tiles", "features")),
        groups=(*_STUDY_GROUPS, "experiment"),
        extra_flags=("dry_run", "new_patients"),
    ),
    "encode": Command(
        "Write the features of slides or tiles, by a model or a frozen encoder.",
        required_flags=(("slides", "tiles"),),
        groups=("tile", "slide", "runtime"),
        extra_flags=("model_dir", "tile_features"),
    ),
    "predict": Command(
        "Score new patients. With --clinical, an external validation.",
        required_flags=(("model_dir",), ("slides", "tiles", "features")),
        groups=("components", "cohort", "slide", "report", "prediction", "runtime"),
        extra_flags=("clinical",),
        secondary_flags=_COMPONENT_FLAGS,
    ),
    "explain": Command(
        "Draw heatmaps and write files for QuPath.",
        required_flags=(("model_dir",),),
        groups=("components", "slide", "runtime"),
        extra_flags=("slides", "features", "all_slide_types", "new_patients"),
        secondary_flags=_COMPONENT_FLAGS,
    ),
    "compare": Command("Compute paired differences between studies.", required_flags=(("runs",),)),
    "import_reference": Command(
        "Convert the authors' PyTorch checkpoints to a model directory.",
        extra_flags=("encoder", "survival", "splits"),
    ),
}


def define_command[Result](function: Callable[[Settings], Result]) -> Callable[..., Result]:
    """Converts a function of `Settings` into one with a typed keyword argument for each flag."""
    options = COMMANDS[function.__name__].get_options()

    @functools.wraps(function)
    def call_command(**flags: Any) -> Result:
        return function(create_settings(function.__name__, flags))

    parameters = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=option.format_annotation(),
        )
        for option in options
    ]
    signature = inspect.signature(function).replace(parameters=parameters)
    descriptions = "".join(f"\n    {option.name}: {option.help}" for option in options)
    vars(call_command)["__signature__"] = signature
    call_command.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:{descriptions}"
    return call_command


def create_settings(command_name: str, flags: Mapping[str, Any]) -> Settings:
    """Validates a command's flags, and that the paths exist, before any slow work.

    A flag of another command is ignored with a warning, so that one flag file serves all commands.
    """
    command = COMMANDS[command_name]
    values = _parse_flags(command_name, flags)
    recorded = RecordedConfig({}, {}, {})
    if "config" in values:
        options = {option.name: option for option in command.get_options()}
        recorded = read_recorded_config(values["config"], command_name, options, values)
        values = recorded.explicit_values | values
    _validate_inputs(command_name, values)
    explicit_flags = frozenset(values)
    derived_fields: dict[str, Any] = {}
    values = {**command.defaults, **values}
    if "survival" in command.groups:
        values, derived_fields = _apply_model_defaults(values, recorded.default_values)
    groups = {name: _create_config(group, values) for name, group in CONFIG_CLASSES.items()}
    return Settings(
        **groups,
        **derived_fields,
        command=command_name,
        explicit_flags=explicit_flags,
        expected_checksums=recorded.checksums,
    )


def _create_config(config_class: Any, values: Mapping[str, Any]) -> Any:
    names = (field.name for field in dataclasses.fields(config_class))
    return config_class(**{name: values[name] for name in names if name in values})


def _parse_flags(command_name: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    for name in flags.keys() - OPTIONS.keys():
        suggestions = difflib.get_close_matches(name, OPTIONS, n=1)
        hint = "".join(f" Did you mean {suggestion}?" for suggestion in suggestions)
        raise InputError(f"There is no setting {name}.{hint}")
    values = {
        name: OPTIONS[name].parse_value(value) for name, value in flags.items() if value is not None
    }
    accepted_names = {option.name for option in COMMANDS[command_name].get_options()}
    if unused_names := sorted(values.keys() - accepted_names):
        logger.warning("`%s` does not use %s.", command_name, format_flags(unused_names))
    return {name: value for name, value in values.items() if name in accepted_names}


def _validate_inputs(command_name: str, values: Mapping[str, Any]) -> None:
    for alternatives in COMMANDS[command_name].required_flags:
        if sum(name in values for name in alternatives) != 1:
            quantifier = "exactly one of " if len(alternatives) > 1 else ""
            raise InputError(f"`{command_name}` needs {quantifier}{format_flags(alternatives)}.")
    if values.keys() & {"tiles", "features"} and "slides" not in values:
        for name in sorted(values.keys() & {"regions", "reference_image"}):
            raise InputError(f"--{name} applies when slides are tiled. Pass --slides, or drop it.")
    for name, value in values.items():
        for path in value if isinstance(value, tuple) else [value]:
            if name != "out" and isinstance(path, Path) and not path.exists():
                raise InputError(f"--{name}: {path} does not exist.")


def _apply_model_defaults(
    values: dict[str, Any], recorded_defaults: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns `values` with the survival model's defaults, and the derived fields of `Settings`."""
    from dcmil_jax.pipeline import components

    has_magnifications = "magnifications" in values
    values = {**recorded_defaults, **values}
    architecture = vars(_create_config(config.SurvivalConfig, values))
    model = components.create_survival_model(values.get("model", "dcmil"), architecture)
    defaults = dict(model.default_hyperparameters)
    if unknown_names := sorted(defaults.keys() - OPTIONS.keys()):
        raise InputError(f"--model: `default_hyperparameters` has unknown flags {unknown_names}.")
    # The store keeps all magnifications, so that other models can share it.
    max_magnifications = defaults.pop("magnifications", None)
    if has_magnifications:
        max_magnifications = None
    elif max_magnifications:  # `--config` records those that were encoded, and not the store's.
        values.pop("magnifications", None)
    if "features" in values:
        if values.get("tile_features", registry.CURRICULUM_ENCODER) != registry.CURRICULUM_ENCODER:
            raise InputError("--tile_features needs --slides or --tiles. Drop it, or --features.")
        defaults.pop("tile_features", None)
    actual_architecture = components.get_architecture(model)
    values = defaults | values
    values |= {
        name: actual_architecture[name] for name in architecture.keys() & actual_architecture
    }
    if values.get("tile_features") == registry.CURRICULUM_ENCODER:
        del values["tile_features"]
    return values, {"survival_model": model, "max_frozen_magnifications": max_magnifications}


def format_flags(names: Iterable[str]) -> str:
    return ", ".join(f"--{name}" for name in names)
