"""Patients' bags of instance features, read on demand."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from dcmil_jax.bags.feature_files import MAX_READER_THREADS, FeatureFile
from dcmil_jax.config import RuntimeConfig
from dcmil_jax.runtime.progress import create_progress_bar
from dcmil_jax.runtime.threads import get_thread_count, map_in_threads

_DEFAULT_RUNTIME = RuntimeConfig()
_PARTITION_BYTES = 2**28


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BagDataset:
    """An indexed collection of bags, each an (instance, feature) array.

    >>> bags = BagDataset.from_arrays([np.ones((5, 3)), np.zeros((2, 3))])
    >>> len(bags), bags.feature_dim, bags.select([1]).read_bag(0).shape
    (2, 3, (2, 3))
    """

    lengths: np.ndarray
    """(bag,): the instance count of each bag."""
    feature_dim: int
    dtype: np.dtype
    read_bag: Callable[[int], np.ndarray]
    """Returns the features of the bag at an index."""
    read_coordinates: Callable[[int], Mapping[str, np.ndarray | None]] | None = None
    """Returns the (instance, 2) coordinates of each slide of the bag at an index, by the name of
    its source and in instance order. The value is None for a slide that records none."""
    auxiliary_inputs: Mapping[str, Sequence[np.ndarray]] = dataclasses.field(default_factory=dict)
    """For each name, one (instance, ...) array a bag. A network gets them as keyword arguments."""
    is_finite: bool = False
    """Whether `read_bag` is known to return no NaN, so that scoring need not search for any."""
    runtime: RuntimeConfig = _DEFAULT_RUNTIME
    _view: tuple["BagDataset", np.ndarray] | None = None
    _cache: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def from_arrays(
        cls,
        arrays: Sequence[ArrayLike],
        runtime: RuntimeConfig = _DEFAULT_RUNTIME,
        coordinates: Sequence[ArrayLike] | None = None,
    ) -> Self:
        """Wraps one (instance, feature) array a bag, and optionally its (instance, 2) coordinates.

        Features are converted to float32, unless all are float16.
        """
        bags = [np.asarray(array) for array in arrays]
        if not bags:
            raise ValueError("`arrays` must contain at least one bag.")
        for index, bag in enumerate(bags):
            if bag.ndim != 2 or not len(bag) or bag.shape[1:] != bags[0].shape[1:]:
                raise ValueError(
                    f"arrays[{index}] has shape {bag.shape}. Expected (instance, feature), with "
                    "at least one instance and the same feature count in every bag."
                )
        xy = [np.asarray(array) for array in (() if coordinates is None else coordinates)]
        if coordinates is not None and [a.shape for a in xy] != [(len(bag), 2) for bag in bags]:
            raise ValueError("`coordinates` must contain one (instance, 2) array for each bag.")
        dtype = np.dtype("float16" if all(bag.dtype == np.float16 for bag in bags) else "float32")
        return cls(
            lengths=np.array([len(bag) for bag in bags]),
            feature_dim=bags[0].shape[1],
            dtype=dtype,
            read_bag=lambda index: bags[index].astype(dtype, copy=False),
            read_coordinates=(lambda index: {f"arrays[{index}]": xy[index]}) if xy else None,
            runtime=runtime,
        )

    @classmethod
    def from_slides(
        cls, patients: Sequence[Sequence[FeatureFile]], runtime: RuntimeConfig = _DEFAULT_RUNTIME
    ) -> Self:
        """Creates one bag a patient, with the instances of all of that patient's slides."""

        def read_bag(index: int) -> np.ndarray:
            arrays = [slide.read() for slide in patients[index]]
            return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)

        def read_coordinates(index: int) -> dict[str, np.ndarray | None]:
            by_path = {str(slide.path): slide.read_coordinates() for slide in patients[index]}
            return {path: None if value is None else value.xy for path, value in by_path.items()}

        return cls(
            lengths=np.array([sum(s.instance_count for s in slides) for slides in patients]),
            feature_dim=patients[0][0].feature_dim,
            dtype=np.result_type(*{slide.dtype for slides in patients for slide in slides}),
            read_bag=read_bag,
            read_coordinates=read_coordinates,
            is_finite=True,
            runtime=runtime,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        """The size of all features."""
        return int(self.lengths.sum()) * self.feature_dim * self.dtype.itemsize

    @property
    def root(self) -> "BagDataset":
        """The dataset of which this one is a view, or else this dataset."""
        return self if self._view is None else self._view[0]

    @property
    def root_indices(self) -> np.ndarray:
        """(bag,): the index of each bag in `root`."""
        return np.arange(len(self)) if self._view is None else self._view[1]

    @property
    def reader_thread_count(self) -> int:
        return min(get_thread_count(self.runtime.threads), MAX_READER_THREADS)

    def select(self, indices: ArrayLike) -> "BagDataset":
        """Returns a view of the bags at `indices`, which shares the device cache of `root`."""
        root, root_indices = self.root, self.root_indices[np.asarray(indices, int)]
        read_xy = root.read_coordinates
        return dataclasses.replace(
            root,
            lengths=root.lengths[root_indices],
            read_bag=lambda index: root.read_bag(root_indices[index]),
            read_coordinates=(lambda index: read_xy(root_indices[index])) if read_xy else None,
            auxiliary_inputs={
                name: [arrays[index] for index in root_indices]
                for name, arrays in root.auxiliary_inputs.items()
            },
            _view=(root, root_indices),
        )

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yields each bag's features, while other threads read the following bags."""
        return map_in_threads(self.read_bag, range(len(self)), self.reader_thread_count)

    def read_partitions(self, description: str) -> Iterator[tuple[np.ndarray, "BagDataset"]]:
        """Yields consecutive indices and a dataset of those bags, which reads no file again.

        Several models can thus share one pass over the files, in bounded memory. A dataset that
        fits in one partition is yielded as it is, and any other has a bar with `description`.
        """
        if self.nbytes <= _PARTITION_BYTES:
            yield np.arange(len(self)), self
            return
        starts = (np.cumsum(self.lengths) - self.lengths) * self.feature_dim * self.dtype.itemsize
        boundaries = 1 + np.flatnonzero(np.diff(starts // _PARTITION_BYTES))
        # A resident buffer would have another shape in each partition, and so compile again.
        runtime = dataclasses.replace(self.runtime, cache_gb=0)
        with create_progress_bar(description, len(self), "bag") as progress:
            for indices in np.split(np.arange(len(self)), boundaries):
                view = self.select(indices)
                read_bag = list(view).__getitem__
                view = dataclasses.replace(view, read_bag=read_bag, runtime=runtime, _view=None)
                yield indices, view
                progress.update(len(indices))

    def add_auxiliary_inputs(self, **inputs: Sequence[np.ndarray]) -> "BagDataset":
        """Returns a new dataset of the same bags, with `inputs` among its `auxiliary_inputs`."""
        auxiliary_inputs = {**self.auxiliary_inputs, **inputs}
        return dataclasses.replace(self, auxiliary_inputs=auxiliary_inputs, _view=None)

    def memoize_on_root[Result](self, function: Callable[["BagDataset"], Result]) -> Result:
        """Returns `function(self.root)`, which is computed once for all views of that dataset."""
        return self.root.memoize(function, lambda: function(self.root))

    def memoize[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Returns `compute()`, which is called once for this dataset and `key`."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]


def concatenate_datasets(datasets: Sequence[BagDataset]) -> BagDataset:
    """Returns one dataset with the bags of all `datasets` in order, without their coordinates."""
    sources = [(dataset, index) for dataset in datasets for index in range(len(dataset))]

    def read_bag(index: int) -> np.ndarray:
        dataset, source_index = sources[index]
        return dataset.read_bag(source_index)

    return BagDataset(
        lengths=np.concatenate([dataset.lengths for dataset in datasets]),
        feature_dim=datasets[0].feature_dim,
        dtype=np.result_type(*{dataset.dtype for dataset in datasets}),
        read_bag=read_bag,
        auxiliary_inputs={
            name: [array for dataset in datasets for array in dataset.auxiliary_inputs[name]]
            for name in datasets[0].auxiliary_inputs
        },
        runtime=datasets[0].runtime,
    )


def create_fold_bags(
    features: Mapping[int, Mapping[str, FeatureFile]],
    slides_by_patient: Mapping[str, Sequence[str]],
    runtime: RuntimeConfig,
) -> tuple[BagDataset, dict[int, np.ndarray]]:
    """Returns all folds' bags, and each fold's bag indices in the order of `slides_by_patient`.

    `features` maps each fold to its file of each slide id. Folds with equal paths share a bag.
    """
    patients: list[list[FeatureFile]] = []
    index_by_paths: dict[tuple[Path, ...], int] = {}
    bag_indices = {fold: np.zeros(len(slides_by_patient), int) for fold in features}
    for fold, file_by_slide in features.items():
        for patient_index, slide_ids in enumerate(slides_by_patient.values()):
            slides = [file_by_slide[slide_id] for slide_id in slide_ids]
            paths = tuple(slide.path for slide in slides)
            if paths not in index_by_paths:
                index_by_paths[paths] = len(patients)
                patients.append(slides)
            bag_indices[fold][patient_index] = index_by_paths[paths]
    return BagDataset.from_slides(patients, runtime), bag_indices
