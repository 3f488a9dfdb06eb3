"""A layer of experts, its router, and `ragged_dot`."""

import dataclasses
import importlib.util
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxkernels as jk
from bench.harness import Row, Target, faster_than, micros, normal, of_copy, on_h100
from bench.linear import random_weight, weight_bytes
from bench.timing import on_gpu


class Layer(NamedTuple):
    experts: int
    choices: int
    width: int
    features: int


QWEN3_30B, GRANITE_1B = Layer(128, 8, 2048, 768), Layer(32, 8, 1024, 512)


def stack(qtype: str, *shape: int) -> Any:
    if qtype == "bfloat16":
        return normal(*shape) * shape[2] ** -0.5
    flat = random_weight(qtype, shape[0] * shape[1], shape[2])
    return jax.tree.map(lambda plane: plane.reshape(*shape[:2], *plane.shape[1:]), flat)


def routing(layer: Layer, tokens: int, skewed: bool = False) -> tuple[jax.Array, jax.Array]:
    """If `skewed`, half of all tokens choose expert 0."""
    logits = jax.random.normal(jax.random.key(0), (tokens, layer.experts))
    if skewed:
        logits = logits.at[:, 0].set(jnp.where(jnp.arange(tokens) % 2, 5, -5))
    return jk.route(logits, layer.choices)[::-1]


def sorted_layer(ragged_dot: Callable[..., jax.Array], dtype: str, *arguments: Any) -> jax.Array:
    """Its matrices are `[E, in, out]`, as `ragged_dot` takes them."""
    x, _, weights, matrices, ids = arguments
    gate_up, down = (matrix.astype(dtype) for matrix in matrices)
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(down))
    gate, up = jnp.split(ragged_dot(x.astype(dtype)[order // ids.shape[1]], gate_up, sizes), 2, 1)
    rows = ragged_dot(jax.nn.silu(gate) * up, down, sizes)[jnp.argsort(order)]
    return (rows.reshape(*ids.shape, -1) * weights[..., None]).sum(1).astype(x.dtype)


def ragged_dots() -> dict[str, Callable[..., jax.Array]]:
    found: dict[str, Any] = {"XLA": jax.lax.ragged_dot}
    if on_gpu() and importlib.util.find_spec("jla"):
        found["JLA"] = importlib.import_module("jla.ops.mosaic_gpu.ragged_dot").ragged_dot
    return found


def ours(x: Any, stacks: Any, weights: Any, _: Any, ids: Any, **options: Any) -> jax.Array:
    return jk.experts(x, *stacks, ids, weights, **options)


def with_gradients(layer: Callable[..., jax.Array], matrices: int) -> Callable[..., Any]:
    """Only the sizes of the matrices' gradients would compare, so a row of each stands for it."""

    def run(*arguments: Any) -> Any:
        y, pull_back = jax.vjp(lambda *floats: layer(*floats, arguments[4]), *arguments[:4])
        grads = pull_back(arguments[0])
        whole = jax.lax.optimization_barrier(grads[matrices])
        return y, grads[0], grads[2], [g[:, 0] if matrices == 1 else g[..., 0] for g in whole]

    return run


def row(layer: Layer, qtype: str, tokens: int, target: Target | None, trains: bool = False) -> Row:
    experts, choices, width, features = layer

    def make() -> list[Any]:
        stacks = [
            stack(qtype, experts, 2 * features, width),
            stack(qtype, experts, width, features),
        ]
        values = stacks if qtype == "bfloat16" else [jk.dequantize(s, jnp.bfloat16) for s in stacks]
        ids, weights = routing(layer, tokens)
        return [normal(tokens, width), stacks, weights, [matrix.mT for matrix in values], ids]

    peers = {name: partial(sorted_layer, dot, "bfloat16") for name, dot in ragged_dots().items()}
    if not on_gpu():
        peers["XLA, in float32"] = partial(sorted_layer, jax.lax.ragged_dot, "float32")
    elif tokens > 256:
        del peers["XLA"]  # It multiplies every row by every expert, in more memory than there is.
    function = with_gradients(ours, 1) if trains else ours
    peers = {name: with_gradients(peer, 3) if trains else peer for name, peer in peers.items()}
    if not on_gpu():  # The reference pads each expert's rows to blocks, which is far less work.
        padded = partial(ours, implementation="reference")
        peers["XLA, in padded blocks"] = with_gradients(padded, 1) if trains else padded
    used = round(experts * (1 - (1 - choices / experts) ** tokens))
    size = (used * weight_bytes(qtype, 3 * width * features) + 4 * tokens * width) * (
        1 + 2 * trains
    )
    name = f"experts {tokens}×{width}, {choices} of {experts} of {features}, {qtype}"
    return Row(name + " and backward" * trains, make, function, peers, target, size, tolerance=4e-2)


def skewed(tokens: int) -> Row:
    even = row(QWEN3_30B, "bfloat16", tokens, faster_than("even routing", 1 / 1.1))

    def uneven(layer: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
        return layer(*arguments[:4], arguments[5])

    return dataclasses.replace(
        even,
        name=f"{even.name}, half of the tokens on one",
        arguments=lambda: [*even.arguments(), routing(QWEN3_30B, tokens, True)[0]],
        ours=partial(uneven, ours),
        peers={name: partial(uneven, peer) for name, peer in even.peers.items()},
        baselines={"even routing": lambda *arguments: ours(*arguments[:5])},
    )


def beside_linear(qtype: str) -> Row:
    """One token, and as many weights through `linear`."""
    base = row(GRANITE_1B, qtype, 1, faster_than("linear", 1 / 1.2))
    _, choices, width, features = GRANITE_1B

    def make() -> list[Any]:
        shapes = (1, 2 * choices * features, width), (1, choices * width, features)
        return [*base.arguments(), [jax.tree.map(lambda a: a[0], stack(qtype, *s)) for s in shapes]]

    def linear(x: jax.Array, *rest: Any) -> jax.Array:
        gate_up, down = rest[-1]
        rows = jk.linear(jk.linear(x, gate_up, activation="swiglu")[:, :features], down)
        return rows[:, :width]

    peers = {name: lambda *a, peer=peer: peer(*a[:5]) for name, peer in base.peers.items()}
    changes: Any = {"ours": lambda *a: ours(*a[:5]), "baselines": {"linear": linear}}
    return dataclasses.replace(base, arguments=make, peers=peers, **changes)


def ragged_row(part: str) -> Row:
    experts, choices, width, features = QWEN3_30B
    shape = (16384 * choices, width, 2 * features)

    def make() -> list[jax.Array]:
        sizes = jnp.bincount(routing(QWEN3_30B, 16384)[0].ravel(), length=experts)
        return [normal(*shape[:2]), normal(experts, *shape[1:]), sizes, normal(*shape[::2])]

    def run(
        ragged_dot: Callable[..., jax.Array], lhs: Any, rhs: Any, sizes: Any, y_grad: Any
    ) -> Any:
        if part == "lhs":
            return jax.vjp(lambda lhs: ragged_dot(lhs, rhs, sizes), lhs)[1](y_grad)
        if part == "rhs":
            return jax.vjp(lambda rhs: ragged_dot(lhs, rhs, sizes), rhs)[1](y_grad)
        return ragged_dot(lhs, rhs, sizes)

    peers = {name: partial(run, dot) for name, dot in ragged_dots().items() if name != "XLA"}
    name = "ragged_dot {}×{}→{}".format(*shape) + f", the gradient of {part}" * bool(part)
    size = 2 * (shape[0] * sum(shape[1:]) + experts * math.prod(shape[1:]))
    return Row(name, make, partial(run, jk.ragged_dot), peers, faster_than("JLA", 1), size)


def route_row(tokens: int) -> Row:
    def plain(logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(jax.lax.top_k(logits, 8)[0])

    def make() -> list[jax.Array]:
        return [normal(tokens, 128, dtype=jnp.float32)]

    return Row(f"route {tokens}, 8 of 128", make, lambda z: jk.route(z, 8)[0], {"XLA": plain})


def rows() -> Iterator[Row]:
    yield from map(route_row, (1, 16384))
    if not on_gpu():
        yield from map(beside_linear, ("bfloat16", "Q8_0", "Q4_0"))
        yield row(
            GRANITE_1B._replace(experts=16, choices=2),
            "bfloat16",
            1024,
            faster_than("XLA", 3),
            True,
        )
        return
    for tokens, limit in ((1, 34), (16, 262), (256, 425)):
        yield row(QWEN3_30B, "bfloat16", tokens, on_h100(limit))
    yield row(QWEN3_30B, "bfloat16", 16384, micros(2450, memory_bound=False))
    yield row(QWEN3_30B, "bfloat16", 16384, micros(7800, memory_bound=False), trains=True)
    yield from map(skewed, (256, 16384))
    for qtype in ("Q4_K", "MXFP4"):
        for tokens in (1, 16, 256, 4096):
            yield row(QWEN3_30B, qtype, tokens, of_copy(1 / 1.5) if tokens in (16, 256) else None)
    yield from map(ragged_row, ("", "lhs", "rhs"))
