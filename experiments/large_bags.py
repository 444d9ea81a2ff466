"""Measures Curriculum II on large bags, against an earlier version and against plain PyTorch.

    git worktree add ../reference edee284  # Release 0.1.0.
    python -m experiments.large_bags --reference=../reference --out=large_bags

- `speed`: the default study of 400 patients with 5,000 to 15,000 rows of 1,536 features (12 GB),
  at `--cache_gb=2`. The reference is stopped after a few epochs, and its time is extrapolated.
- `accuracy`: the C-index of both versions and of ridge, on a smaller cohort with a rare lesion.
- `abmil`: one fold of that cohort, against a PyTorch loop over whole bags.

It needs Linux, no GPU, and about an hour of one core. `--parts` selects among the three.
"""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from absl import app, flags

from experiments.planted_cohorts import PlantedCohort

SPEED_COHORT = PlantedCohort(400, (5000, 15_000), 1536)
ACCURACY_COHORT = PlantedCohort(120, (2500, 4500), 128)
_REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
_TIMED_EPOCH_COUNT = 2
_EPOCH_PATTERN = re.compile(rb"Curriculum II: [^\r\n]*?(\d+)/(\d+)")


@dataclasses.dataclass(frozen=True)
class StudyCost:
    cpu_seconds: float
    wall_seconds: float
    read_bytes: int
    """Of all files, Python's modules among them. HDF5 files are read, never mapped."""
    peak_bytes: int


def start_study(checkout: Path, cohort: Path, *extra_flags: str) -> psutil.Popen:
    """Starts `dcmil run` of `checkout`, in a new output directory `cohort/study`."""
    shutil.rmtree(cohort / "study", ignore_errors=True)
    inputs = ("--clinical=clinical.csv", "--features=features", "--out=study")
    return psutil.Popen(
        [sys.executable, "-m", "dcmil_jax", "run", *inputs, *extra_flags],
        cwd=cohort,
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def measure_study(checkout: Path, cohort: Path, *extra_flags: str) -> StudyCost:
    """Runs a study to its end."""
    start_time = time.perf_counter()
    with start_study(checkout, cohort, *extra_flags) as process:
        log = process.stdout.read()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # Keeps its counters readable.
        read_bytes = process.io_counters().read_chars
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"The study of {checkout} failed:\n{log.decode()[-3000:]}")
    return StudyCost(
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        wall_seconds=time.perf_counter() - start_time,
        read_bytes=read_bytes,
        peak_bytes=1024 * usage.ru_maxrss,
    )


def extrapolate_study(checkout: Path, cohort: Path, *extra_flags: str) -> StudyCost:
    """Scales the epochs after the first to all, which omits the final scoring and the report."""
    start_time, log = time.perf_counter(), b""
    counters_by_epoch: dict[int, np.ndarray] = {}
    with start_study(checkout, cohort, *extra_flags) as process:
        while output := process.stdout.read1():
            log += output
            for match in _EPOCH_PATTERN.finditer(output):
                epoch_count, total_count = map(int, match.groups())
                if epoch_count and epoch_count not in counters_by_epoch:
                    cpu_seconds = sum(process.cpu_times()[:2])
                    read_bytes = process.io_counters().read_chars
                    counters = (cpu_seconds, time.perf_counter() - start_time, read_bytes)
                    counters_by_epoch[epoch_count] = np.array(counters)
            first, last = min(counters_by_epoch, default=0), max(counters_by_epoch, default=0)
            if last - first >= _TIMED_EPOCH_COUNT:
                process.kill()
                *_, usage = os.wait4(process.pid, 0)
                rates = (counters_by_epoch[last] - counters_by_epoch[first]) / (last - first)
                cpu, wall, byte_count = counters_by_epoch[last] + (total_count - last) * rates
                return StudyCost(cpu, wall, int(byte_count), 1024 * usage.ru_maxrss)
    raise RuntimeError(f"The study of {checkout} reported too few epochs:\n{log.decode()[-3000:]}")


def _get_cohort(directory: Path, cohort: PlantedCohort, *seeds: int) -> Path:
    """Generates the cohort unless `directory` has it. Its table is written last."""
    if not (directory / "clinical.csv").exists():
        cohort.write(directory, *seeds)
    return directory


def compare_speed(reference: Path, directory: Path, seed: int) -> pd.DataFrame:
    cohort = _get_cohort(directory / f"speed_{seed}", SPEED_COHORT, seed)
    costs = {
        "reference": extrapolate_study(reference, cohort, "--cache_gb=2"),
        "current": measure_study(_REPOSITORY_ROOT, cohort, "--cache_gb=2"),
    }
    file_bytes = sum(path.stat().st_size for path in (cohort / "features").iterdir())
    table = pd.DataFrame(map(dataclasses.asdict, costs.values()), index=list(costs))
    return table[["cpu_seconds", "wall_seconds"]].assign(
        cpu_speedup=costs["reference"].cpu_seconds / table["cpu_seconds"],
        read_bytes_per_file_byte=table["read_bytes"] / file_bytes,
        peak_gb=table["peak_bytes"] / 1e9,
    )


def compare_accuracy(reference: Path, directory: Path, seed: int) -> pd.DataFrame:
    cohort = _get_cohort(directory / f"accuracy_{seed}", ACCURACY_COHORT, seed)
    rows = {}
    for name, checkout, model in (
        ("reference ridge", reference, "ridge"),
        ("reference", reference, "dcmil"),
        ("current", _REPOSITORY_ROOT, "dcmil"),
    ):
        cost = measure_study(checkout, cohort, f"--model={model}")
        metrics = json.loads((cohort / "study" / "metrics.json").read_bytes())
        rows[name] = {"c_index": metrics["c_index"]["mean"], "cpu_seconds": cost.cpu_seconds}
    return pd.DataFrame(rows).T


def _read_cohort(directory: Path) -> tuple[Any, Any]:
    """Returns a `BagDataset` of the feature files, and `LabeledBags` of all patients."""
    from dcmil_jax.bags.dataset import BagDataset
    from dcmil_jax.bags.feature_files import open_feature_file
    from dcmil_jax.models import Outcomes
    from dcmil_jax.survival.interface import LabeledBags

    table = pd.read_csv(directory / "clinical.csv")
    paths = [directory / "features" / f"{patient_id}.h5" for patient_id in table["patient_id"]]
    outcomes = Outcomes(
        table["time_days"].to_numpy(np.float32),
        table["event"].to_numpy(bool),
        np.full(len(table), -1, np.int32),  # ABMIL takes no risk labels.
    )
    bags = BagDataset.from_slides([[open_feature_file(path)] for path in paths])
    return bags, LabeledBags(np.arange(len(table)), outcomes)


def _fit_abmil(bags: Any, train: Any, validation: Any, rotation_count: int) -> Callable[..., Any]:
    """Trains with the defaults of `--model=abmil`, and returns a function from bags to risks."""
    from dcmil_jax.config import SurvivalTrainingConfig
    from dcmil_jax.survival.ensemble import Ensemble
    from dcmil_jax.survival.interface import TrainingRun
    from dcmil_jax.survival.network_model import ABMILModel
    from dcmil_jax.survival.rotations import rotate_splits

    model, names = ABMILModel(), vars(SurvivalTrainingConfig())
    defaults = {k: v for k, v in model.default_hyperparameters.items() if k in names}
    config = SurvivalTrainingConfig(**defaults)
    runs = [
        TrainingRun(train=s[0], validation=s[1], seed=index, hyperparameters=config, group_key="0")
        for index, s in enumerate(rotate_splits(train, validation, rotation_count))
    ]
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        ensemble = Ensemble.from_results(model.fit_runs(bags, runs, Path(checkpoint_directory)))
    return lambda test_bags: ensemble.predict_risks(model, test_bags)


def compare_abmil(_: Path, directory: Path, seed: int) -> pd.DataFrame:
    """Times reading, compiling, training and scoring the fold's test patients.

    Those are too few to compare C-indices, so the C-index is that of a second cohort.
    """
    from dcmil_jax.survival.rotations import select_patients
    from experiments.pytorch_baseline.abmil import evaluate_risks, fit_abmil

    bags, patients = _read_cohort(
        _get_cohort(directory / f"accuracy_{seed}", ACCURACY_COHORT, seed)
    )
    external_cohort = _get_cohort(directory / f"external_{seed}", ACCURACY_COHORT, seed, 1)
    external_bags, (_, outcomes) = _read_cohort(external_cohort)
    boundaries = [3 * len(bags) // 5, 4 * len(bags) // 5]
    train, validation, test = (
        select_patients(patients, indices) for indices in np.split(patients.bag_indices, boundaries)
    )
    fit_functions = {
        "PyTorch, whole bags": lambda: fit_abmil(bags, train, validation),
        "current, --rotations=1": lambda: _fit_abmil(bags, train, validation, 1),
        "current, 4 rotations": lambda: _fit_abmil(bags, train, validation, 4),
    }
    rows = {}
    for name, fit_model in fit_functions.items():
        start_seconds = time.process_time()
        predict_risks = fit_model()
        predict_risks(bags.select(test.bag_indices))
        cpu_seconds = time.process_time() - start_seconds
        c_index = evaluate_risks(predict_risks(external_bags), outcomes)
        rows[name] = {"c_index": c_index, "cpu_seconds": cpu_seconds}
    table = pd.DataFrame(rows).T
    return table.assign(cpu_speedup=table["cpu_seconds"].iloc[0] / table["cpu_seconds"])


PARTS = {"speed": compare_speed, "accuracy": compare_accuracy, "abmil": compare_abmil}


def main(_: Sequence[str]) -> None:
    options = flags.FLAGS
    reference = Path(options.reference)
    if not (reference / "dcmil_jax").is_dir():
        raise app.UsageError(f"--reference: {reference} is not a checkout of dcmil-jax.")
    if unknown_parts := set(options.parts) - PARTS.keys():
        raise app.UsageError(f"--parts takes {', '.join(PARTS)}, not {unknown_parts.pop()}.")
    for part in options.parts:
        table = PARTS[part](reference, Path(options.out), options.seed)
        print(f"{part}\n{table.round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    flags.DEFINE_string("reference", None, "A checkout of the earlier version.", required=True)
    flags.DEFINE_string("out", "large_bags", "Directory of the generated cohorts.")
    flags.DEFINE_list("parts", list(PARTS), "The comparisons to run.")
    flags.DEFINE_integer("seed", 0, "Seed of the cohorts.")
    app.run(main)
