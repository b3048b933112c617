"""Joins several hosts into a cluster, and keeps their decisions the same."""

import ipaddress
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from transformer_jax.errors import UserError

VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")


def join() -> None:
    """Joins the cluster that the three VARIABLES describe, or else one that JAX detects."""
    if jax.distributed.is_initialized():
        return None
    address, count, index = (os.environ.get(name) for name in VARIABLES)
    # JAX's own handler would swallow SIGTERM, even before there is a step to save.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        if count is None and index is None:
            return jax.distributed.initialize()
        if not (address and count and index):
            raise ValueError("one of the variables is missing")
        return jax.distributed.initialize(
            address,
            int(count),
            int(index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if _is_loopback(address) else None,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not join a cluster: {str(error).rstrip('.')}. Outside Cloud TPU and Slurm, set "
            f"{', '.join(VARIABLES)} on each host. In Python, join before any other use of JAX."
        ) from error


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_first_host() -> bool:
    return jax.process_index() == 0


def on_first_host(action: Callable[[], Any]) -> None:
    """Runs `action` on host 0 while the others wait. If it fails, all hosts raise."""
    if jax.process_count() == 1:
        action()
        return
    multihost_utils.sync_global_devices("before the first host acts")
    done = False
    try:
        if is_first_host():
            action()
        done = True
    finally:
        done = bool(multihost_utils.broadcast_one_to_all(np.int32(done)))
    if not done:
        raise UserError("The first host has stopped. Its log has the reason.")


def on_any_host(condition: bool) -> bool:
    """Whether `condition` is true on any host. Every host must call it."""
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(np.int32(condition)).any())


def from_first_host(values: Sequence[int]) -> list[int]:
    """Host 0's integers. Every host must call it."""
    if jax.process_count() == 1:
        return list(values)
    return list(multihost_utils.broadcast_one_to_all(np.array(values, np.int32)).tolist())


class Vote:
    """Takes the maximum of some integers over all hosts, without stalling the devices.

    On several hosts a call returns the result of the previous call, which is ready by then.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        everywhere = NamedSharding(mesh, PartitionSpec())
        self._largest = jax.jit(lambda votes: jnp.max(votes, axis=0), out_shardings=everywhere)
        self._pending: jax.Array | None = None

    def __call__(self, values: Sequence[int]) -> list[int]:
        if jax.process_count() == 1:
            return list(values)
        votes = np.tile(np.array(values, np.int32), (jax.local_device_count(), 1))
        previous = self._pending
        self._pending = self._largest(jax.make_array_from_process_local_data(self._each, votes))
        return [0] * len(values) if previous is None else list(np.asarray(previous).tolist())
