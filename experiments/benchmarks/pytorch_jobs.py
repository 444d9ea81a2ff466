"""Jobs that time the PyTorch baseline. It saves no checkpoint and computes no metric."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from experiments.benchmarks import workloads
from experiments.benchmarks.timing import Measurements, measure_repeated_rate
from experiments.pytorch_baseline import modes, networks

type _Workload = tuple[Callable[[], Any], int]
"""A call to repeat, and the number of tiles or bags in one call."""

_CAM_STRIDE = 16
_COMPILED_WARMUP_COUNT = 3
"""A CUDA graph is recorded in the second call, and replayed from the third."""


def measure_baseline(
    workload_name: str,
    mode: str,
    sizes: workloads.Sizes,
    is_cpu: bool,
    should_compile: bool,
    *arguments: Any,
) -> Measurements:
    """Returns the steady-state rate of `training`, `encoding` or `survival` in one mode."""
    if not (is_cpu or torch.cuda.is_available()):
        return {"skipped": "PyTorch finds no GPU"}
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    factory = _WorkloadFactory(sizes, torch.device("cpu" if is_cpu else "cuda"), should_compile)
    call, item_count = getattr(factory, f"create_{mode}_{workload_name}")(*arguments)
    rate = measure_repeated_rate(
        call,
        item_count,
        sizes.duration_seconds,
        lambda _: None if is_cpu else torch.cuda.synchronize(),
        _COMPILED_WARMUP_COUNT if should_compile else 1,
    )
    return {"rate": rate, "device_gb": None if is_cpu else torch.cuda.max_memory_allocated() / 1e9}


@dataclasses.dataclass(frozen=True)
class _WorkloadFactory:
    sizes: workloads.Sizes
    device: torch.device
    should_compile: bool

    def create_published_training(self, jpeg_directory: Path, branch_index: int) -> _Workload:
        trainer = modes.PublishedBranchTrainer(networks.Encoder().to(self.device), branch_index)
        instances = self._stream_instances(jpeg_directory, branch_index + 1)
        labels = self._create_labels(branch_index)
        tile_count = self.sizes.count_batch_tiles(branch_index)
        return (
            lambda: trainer.train_batch(itertools.islice(instances, len(labels)), labels),
            tile_count,
        )

    def create_tuned_training(self, jpeg_directory: Path, branch_index: int) -> _Workload:
        branch = networks.Branch(branch_index).to(self.device)
        trainer = modes.TunedBranchTrainer(branch, self.sizes.instance_size, self.should_compile)
        tile_count = self.sizes.count_batch_tiles(branch_index)
        pixels = self._load_tiles(jpeg_directory, branch_index, 2 * tile_count)
        labels, cached_outputs = self._create_labels(branch_index), None
        if branch_index:
            cam_side = self.sizes.tile_spec.sizes_px[branch_index - 1] // _CAM_STRIDE
            shapes = (branch_index, networks.CHANNEL_COUNT), (branch_index,), (cam_side, cam_side)
            cached_outputs = networks.BranchOutputs(
                *(torch.rand(len(pixels), *shape, device=self.device) for shape in shapes)
            )
        batches = itertools.cycle(
            [torch.randperm(len(pixels))[:tile_count].to(self.device) for _ in range(8)]
        )
        return (
            lambda: trainer.train_batch(pixels, cached_outputs, next(batches), labels),
            tile_count,
        )

    def create_published_encoding(self, jpeg_directory: Path) -> _Workload:
        encoder = networks.Encoder().to(self.device).eval()
        instances = self._stream_instances(jpeg_directory, magnification_count=3)
        return lambda: modes.encode_instance(encoder, next(instances)), self.sizes.instance_size

    def create_tuned_encoding(self, jpeg_directory: Path) -> _Workload:
        encoder, tile_count = networks.Encoder().to(self.device), self.sizes.device_batch_size
        encode_batch = modes.create_tuned_encoder(encoder, self.should_compile)
        pixels = [self._load_tiles(jpeg_directory, index, tile_count) for index in range(3)]
        return lambda: encode_batch(*pixels), tile_count

    def create_published_survival(self, bag_size: int) -> _Workload:
        network = networks.SurvivalNetwork(workloads.FEATURE_DIM).to(self.device)
        return self._create_survival_epoch(modes.PublishedSurvivalTrainer(network), bag_size)

    def create_tuned_survival(self, bag_size: int) -> _Workload:
        network = networks.SurvivalNetwork(workloads.FEATURE_DIM).to(self.device)
        trainer = modes.TunedSurvivalTrainer(network, self.should_compile)
        return self._create_survival_epoch(trainer, bag_size)

    def _create_survival_epoch(self, trainer: Any, bag_size: int) -> _Workload:
        """An epoch is shuffled steps over the training bags, and then the validation risks."""
        train_count, patient_count = self.sizes.patient_counts[0], sum(self.sizes.patient_counts)
        arrays = (
            workloads.generate_bags(patient_count, bag_size),
            *workloads.generate_outcomes(patient_count),
        )
        bags, *outcomes = (torch.from_numpy(array).to(self.device) for array in arrays)
        rng = np.random.default_rng(0)

        def run_epoch() -> torch.Tensor:
            batches = rng.permutation(train_count).reshape(-1, workloads.PATIENT_BATCH_SIZE)
            device_batches = torch.from_numpy(batches).to(self.device)
            epoch_outcomes = (values[device_batches] for values in outcomes)
            trainer.network.train()
            for bag_indices, *batch_outcomes in zip(batches, *epoch_outcomes, strict=True):
                trainer.train_batch(bags, bag_indices, networks.Outcomes(*batch_outcomes))
            trainer.network.eval()
            validation_batches = bags[train_count:].split(workloads.PATIENT_BATCH_SIZE)
            return torch.cat([trainer.predict_risks(batch) for batch in validation_batches])

        return run_epoch, train_count

    def _stream_instances(
        self, jpeg_directory: Path, magnification_count: int
    ) -> Iterator[modes.Instance]:
        """Yields an infinite sequence of random instances."""
        names = self.sizes.tile_spec.names[:magnification_count]
        directories = [jpeg_directory / name for name in names]
        file_count, rng = len(list(directories[0].iterdir())), np.random.default_rng(0)
        tile_groups = (
            rng.integers(file_count, size=self.sizes.instance_size).tolist()
            for _ in itertools.count()
        )
        return modes.read_instances(directories, tile_groups, self.device)

    def _load_tiles(
        self, jpeg_directory: Path, magnification_index: int, tile_count: int
    ) -> torch.Tensor:
        """Returns uint8 (tile, size, size, 3) on the device."""
        directory = jpeg_directory / self.sizes.tile_spec.names[magnification_index]
        tile_indices = np.arange(tile_count) % len(list(directory.iterdir()))
        ((pixels,),) = modes.read_instances([directory], [tile_indices.tolist()], self.device)
        return pixels.permute(0, 2, 3, 1).contiguous()

    def _create_labels(self, branch_index: int) -> torch.Tensor:
        return torch.arange(self.sizes.instances_per_batch[branch_index], device=self.device) % 2
