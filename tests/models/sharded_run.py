"""A training step and generation, on any mesh. As a script, it is one of two processes."""

import json
import sys

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxkernels import models
from tests.models.model_files import DATA, recorded


@nnx.jit
def train_step(model, optimizer, tokens):
    def loss(model):
        log_odds = jax.nn.log_softmax(model(tokens[:, :-1]))
        return -(log_odds * (tokens[:, 1:, None] == np.arange(320))).sum(-1).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def batch(name, mesh):
    tokens = recorded(name)["tokens"].astype(np.int32)
    if mesh is None:
        return tokens
    sharding = NamedSharding(mesh, PartitionSpec("data" if "data" in mesh.axis_names else None))
    return jax.make_array_from_callback(tokens.shape, sharding, tokens.__getitem__)


def train_then_generate(name, mesh):
    """The loss before each of two steps, then greedy and sampled ids from the trained model."""
    model = models.load(DATA / name, dtype="float32", mesh=mesh)
    optimizer = nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param)
    with jax.set_mesh(mesh):
        losses = [float(train_step(model, optimizer, batch(name, mesh))) for _ in range(2)]
    prompts = recorded(name)["prompts"]
    ids = models.generate(model, prompts, max_new_tokens=6, temperature=[0, 0, 0.8], stop_ids=())
    return losses, ids


if __name__ == "__main__":
    address, process = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    print(json.dumps(train_then_generate("qwen3", jax.make_mesh((4,), ("model",)))))
