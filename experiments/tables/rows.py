"""A table's rows: the settings that each one stands for, and its result in `rows/NAME/`."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import pandas as pd

from dcmil_jax.commands import model_flags
from dcmil_jax.commands.compare import read_study
from dcmil_jax.commands.model_flags import CURRICULUM1_FLAGS, SURVIVAL_FLAGS, TILE_FLAGS
from dcmil_jax.commands.settings import Settings, create_settings
from dcmil_jax.errors import InputError
from dcmil_jax.evaluation.calibrator import RiskCalibrator
from dcmil_jax.options import POSITIVE
from dcmil_jax.runtime import files

_DCMIL_FLAGS = CURRICULUM1_FLAGS | SURVIVAL_FLAGS | {"tile_features", "magnifications", "sweep"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowOptions:
    """The flags that all scripts have in addition to those of `dcmil run`."""

    rows: Annotated[tuple[str, ...], "Names of the rows to train."] = ()
    max_epochs: Annotated[
        int | None, "Maximum epochs of every row, in both curriculums.", POSITIVE
    ] = None
    max_rotations: Annotated[int | None, "Maximum --rotations of every row.", POSITIVE] = None
    imagenet: Annotated[
        str | None, "A ResNet's name or file, for the comparison methods and the PT rows."
    ] = None


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    label: str
    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """These override the user's flags."""


FULL_MODEL = Row("dcmil", "DC-MIL")
"""The row that the others are compared with."""
COMPARISON_ROWS = [
    Row(model, label, {"model": model})
    for model, label in {
        "wsisa": "WSISA",
        "deepgraphsurv": "DeepGraphSurv",
        "mesonet": "MesoNet",
        "deepattnmisl": "DeepAttnMISL",
        "patchgcn": "Patch-GCN",
        "abmil": "ABMIL",
        "ridge": "Ridge Cox",
    }.items()
]


def select_rows(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    """Returns the rows with these `names`, or all rows if `names` is empty."""
    known_names = [row.name for row in rows]
    if unknown_names := [name for name in names if name not in known_names]:
        raise InputError(
            f"--rows: there is no row {unknown_names[0]}. Choose from {', '.join(known_names)}."
        )
    return [row for row in rows if row.name in (names or known_names)]


def create_row_settings(row: Row, flags: Mapping[str, Any], options: RowOptions) -> Settings:
    """A comparison method takes none of the user's `flags` for DC-MIL's model and training.

    What `row` and `options` change becomes an explicit flag, which the row's config.json records.
    """
    if flags.get("model") not in (None, FULL_MODEL.name):
        raise InputError("Each row sets its own --model. Drop it, and select rows with --rows.")
    if "model" in row.flags:
        flags = {name: value for name, value in flags.items() if name not in _DCMIL_FLAGS}
        flags = {**flags, "magnifications": 1}
    flags = {**flags, **row.flags}
    settings = create_settings("run", flags)
    values = settings.get_flags()
    overrides = {
        name: limit
        for name, limit in {
            "epochs": options.max_epochs,
            "rotations": options.max_rotations,
        }.items()
        if limit and values[name] > limit
    }
    if options.max_epochs and model_flags.uses_curriculum1(values):
        encoder_epochs = [min(count, options.max_epochs) for count in values["encoder_epochs"]]
        flags["encoder_epochs"] = encoder_epochs
    overrides_components = bool(row.flags.keys() & {"model", "tile_features"})
    uses_resnet = str(settings.components.tile_features).startswith("resnet")
    if options.imagenet and overrides_components and uses_resnet:
        flags["tile_features"] = options.imagenet
    flags["sweep"] = _create_row_sweep(row, settings, options.max_epochs) or None
    return create_settings("run", flags | overrides)


def _create_row_sweep(row: Row, settings: Settings, max_epochs: int | None) -> list[str]:
    """Returns the clauses of `--sweep`, except for the flags that `row` sets or deactivates."""
    from dcmil_jax.commands.sweep import parse_sweep

    grid = parse_sweep(settings.experiment.sweep)
    if max_epochs and "epochs" in grid:
        grid["epochs"] = list(dict.fromkeys(min(count, max_epochs) for count in grid["epochs"]))
    swept_names = grid.keys() - row.flags.keys()
    active_flags = model_flags.select_model_flags(settings.get_flags() | dict.fromkeys(swept_names))
    return [
        f"{name}={'|'.join(map(str, values))}"
        for name, values in grid.items()
        if name in swept_names and name in active_flags
    ]


def get_skip_reason(row: Row, base_settings: Settings) -> str | None:
    """Returns why `row` does not apply to the kind of input in `base_settings`, if it does not."""
    base_flags = base_settings.get_flags()
    if base_flags["features"] and row.flags.keys() & (CURRICULUM1_FLAGS | TILE_FLAGS):
        return "it changes how tiles are encoded, so it needs --slides or --tiles"
    if base_flags["strata"] and row.name == "patchgcn":
        return "its loss has no strata"
    if row.flags.keys() & CURRICULUM1_FLAGS and not model_flags.uses_curriculum1(base_flags):
        return "it changes Curriculum I, which --tile_features replaces"
    return None


def get_model_flags(settings: Settings) -> dict[str, Any]:
    """Returns the flags that affect the trained model. Rows with equal ones are one model."""
    from dcmil_jax.commands.sweep import parse_sweep

    swept_flags = dict.fromkeys(parse_sweep(settings.experiment.sweep))
    return model_flags.select_model_flags(settings.get_flags() | swept_flags)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RowResult:
    """A trained row. Its directory has the three files that `dcmil compare` reads."""

    key: str
    """A hash of the patients, their input files and the row's `get_model_flags`."""
    digest: str
    """A hash of every risk in `fold_predictions`."""
    config: dict[str, Any]
    """The config.json of the row as a study, which `dcmil run --config` repeats."""
    calibrators: Mapping[int, RiskCalibrator]
    patients: pd.DataFrame
    """patient_id,time_days,event."""
    fold_predictions: pd.DataFrame
    sweep_table: pd.DataFrame | None

    @property
    def flags(self) -> dict[str, Any]:
        return self.config["settings"]

    @property
    def is_optimistic(self) -> bool:
        return self.flags["protocol"] == "paper"

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        (study, config), sweep_path = read_study(directory), directory / "sweep.csv"
        calibrators = config.pop("calibrators", {})  # Release 0.1.0 did not write them.
        return cls(
            key=config.pop("key"),
            digest=config.pop("digest"),
            config=config,
            calibrators={int(k): RiskCalibrator.from_json(v) for k, v in calibrators.items()},
            patients=study.patients,
            fold_predictions=study.fold_predictions,
            sweep_table=files.read_csv(sweep_path) if sweep_path.exists() else None,
        )

    def write_files(self, directory: Path) -> None:
        """Writes config.json last, so that an interruption cannot mix two results."""
        for name in ("config.json", "sweep.csv"):
            (directory / name).unlink(missing_ok=True)
        files.write_csv(directory / "fold_predictions.csv", self.fold_predictions)
        files.write_csv(directory / "cohort.csv", self.patients.astype({"event": int}))
        if self.sweep_table is not None:
            files.write_csv(directory / "sweep.csv", self.sweep_table)
        metadata = {"key": self.key, "digest": self.digest, "calibrators": self.calibrators}
        files.write_json(directory / "config.json", self.config | metadata)


def find_cached_rows(output_directory: Path) -> dict[str, Path]:
    """Returns a directory for each `RowResult.key` that a script has written under `--out`."""
    paths = [
        path
        for prefix in ("", "table*/", "table*/cohorts/*/")
        for path in output_directory.glob(f"{prefix}rows/*/config.json")
    ]
    return {json.loads(path.read_bytes()).get("key"): path.parent for path in sorted(paths)}
