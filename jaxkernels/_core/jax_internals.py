"""Every use of JAX's private modules, each with its reason."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax._src import xla_bridge
from jax._src.lib import xla_client

# XLA's partitioner speaks in these, and JAX has no public name for them.
HloSharding = xla_client.HloSharding


def tiled_sharding(devices: np.ndarray) -> Any:
    """`devices` has an axis for each of the array's, then one over a tile's replicas."""
    proto = xla_client.OpSharding()
    proto.type = xla_client.OpSharding.Type.OTHER
    proto.replicate_on_last_tile_dim = devices.shape[-1] > 1
    proto.tile_assignment_dimensions = devices.shape[: None if devices.shape[-1] > 1 else -1]
    proto.tile_assignment_devices = devices.ravel().tolist()
    return HloSharding.from_proto(proto)


def register_partitioner(
    target: str, partition: Callable[..., Any], infer: Callable[..., Any]
) -> None:
    """The public `custom_partitioning` puts an object's address in the program, which breaks
    `jax.export` and the compilation cache. This registers a partitioner under a name instead."""
    register = partial(
        xla_client.register_custom_call_partitioner,
        name=target,
        prop_user_sharding=lambda sharding, shape, config: sharding,
        partition=partition,
        infer_sharding_from_operands=infer,
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    # GPU plugins each have their own registry: those yet to load, and those that have.
    xla_bridge.register_plugin_callbacks(register)
