"""The data-parallel device mesh."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# Transfers to a GPU of up to this size go through pinned memory, and are several times faster.
_MAX_TRANSFER_BYTES = 32 * 2**20


@dataclasses.dataclass(frozen=True)
class DeviceMesh:
    """Devices that each hold a shard of a batch and a replica of the weights."""

    mesh: Mesh

    @classmethod
    def create_global_mesh(cls) -> Self:
        return cls(Mesh(np.array(jax.devices()), "batch"))

    @classmethod
    def create_local_mesh(cls) -> Self:
        return cls(Mesh(np.array(jax.local_devices()), "batch"))

    @property
    def batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec("batch"))

    @property
    def replicated_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def get_local_indices(self, batch_size: int) -> np.ndarray:
        """Returns the indices within a batch that belong to this process's devices."""
        is_local = [device.process_index == jax.process_index() for device in self.mesh.devices]
        return np.arange(batch_size).reshape(self.mesh.size, -1)[is_local].ravel()

    def replicate_tree(self, tree: Any) -> Any:
        """Copies `tree`, which must be equal in all processes, to every device."""

        def replicate_array(array: Any) -> jax.Array:
            sharding = self.replicated_sharding
            return jax.make_array_from_process_local_data(sharding, np.asarray(array))

        return jax.tree.map(replicate_array, tree)

    def shard_batch(self, tree: Any) -> Any:
        """Builds global arrays from each process's `get_local_indices` of a batch."""
        return jax.tree.map(self._shard_array, tree)

    def _shard_array(self, array: np.ndarray) -> jax.Array:
        devices = self.mesh.local_devices
        shards = []
        for device, host_shard in zip(devices, np.split(array, len(devices)), strict=True):
            chunk_count = max(1, -(-host_shard.nbytes // _MAX_TRANSFER_BYTES))
            chunks = jax.device_put(np.array_split(host_shard, chunk_count), device)
            shards.append(jnp.concatenate(chunks) if chunk_count > 1 else chunks[0])
        shape = (len(shards[0]) * self.mesh.size, *array.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self.batch_sharding, shards)
