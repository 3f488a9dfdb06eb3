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
    value, gradients = nnx.value_and_grad(lambda model: model.loss(tokens))(model)
    optimizer.update(model, gradients)
    return value


def batch(name, mesh):
    tokens = np.concatenate(
        [recorded(name)["tokens"], recorded(name)["tokens"][:, ::-1]], dtype="i"
    )
    if mesh is None:
        return tokens
    sharding = NamedSharding(mesh, PartitionSpec("data" if "data" in mesh.axis_names else None))
    return jax.make_array_from_callback(tokens.shape, sharding, tokens.__getitem__)


def sample(name, model):
    """Greedy and sampled ids, and their log-probs."""
    options = dict(max_new_tokens=6, samples=2, temperature=[0, 0, 0.8], stop_ids=())
    groups = models.rollout(model, recorded(name)["prompts"], **options)
    return [[c.ids for c in g] for g in groups], [[c.logprobs.tolist() for c in g] for g in groups]


def train_then_generate(name, mesh, fsdp_axis=None, folder=None):
    """The loss before each of two steps, then what `sample` gives for the trained model."""
    model = models.load(DATA / name, dtype="float32", mesh=mesh, fsdp_axis=fsdp_axis)
    optimizer = nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param)
    with jax.set_mesh(mesh):
        losses = [float(train_step(model, optimizer, batch(name, mesh))) for _ in range(2)]
    if folder:
        models.save(model, folder)
    return losses, *sample(name, model)


if __name__ == "__main__":
    address, process = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    print(json.dumps(train_then_generate("qwen3", jax.make_mesh((4,), ("model",)))))
    mesh, folder = jax.make_mesh((4,), ("data",)), f"{sys.argv[3]}/trained"
    print(json.dumps(train_then_generate("qwen3", mesh, "data", folder)))
