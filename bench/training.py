"""One AdamW step of a whole model in bfloat16, by the wall clock, and the memory that it takes."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from bench import attention, plain_decoder, timing
from bench.harness import Peers, Result, SelfTimedRow, faster_than, micros, size_of, unprepared
from bench.model import QWEN3_06B, QWEN3_8B, SMOLLM2_135M, filled, random_model, stand_in
from jaxkernels import models

OPTIMIZER = optax.adamw(1e-5)
TURNS, STEPS = 3, 5


class Contender(NamedTuple):
    split: Callable[[models.Decoder], Any]  # into what is trained and what is not
    loss: Callable[..., jax.Array]  # from those two, the tokens and their segment ids


def ours(blank: models.Decoder) -> Contender:
    graph = nnx.graphdef(blank)

    def loss(params: Any, rest: Any, tokens: jax.Array, ids: jax.Array | None) -> jax.Array:
        return nnx.merge(graph, params, rest).loss(tokens, segment_ids=ids)

    return Contender(lambda model: nnx.split(model, nnx.Param, ...)[1:], loss)


def plain(config: models.Config, segments: tuple[int, ...]) -> dict[str, Contender]:
    """JAX's public attention packs rows only by a mask, and its private cuDNN call by offsets."""
    positions = np.concatenate([np.arange(length) for length in segments])

    def split(model: models.Decoder) -> Any:
        return plain_decoder.weights_of(model, jnp.bfloat16, train=True), model.rope.table[...]

    def loss(form: str, params: Any, table: Any, tokens: Any, ids: Any) -> jax.Array:
        attend = plain_decoder.attend
        if form == "XLA, with a mask":
            attend = partial(attend, mask=attention.same_segment(ids))
        elif form == "XLA, with offsets":
            attend = partial(attention.cudnn_attention, segments=segments)
        logits = plain_decoder.forward(config, params, table[positions], tokens, attention=attend)[
            0
        ]
        targets, is_predicted = jnp.roll(tokens, -1, 1), np.roll(positions, -1) > 0
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("f"), targets)
        return losses.mean(where=is_predicted[None])

    packed = [*["XLA, with offsets"] * timing.on_gpu(), "XLA, with a mask"]
    forms = packed if len(segments) > 1 else ["XLA"]
    return {form: Contender(split, partial(loss, form)) for form in forms}


class Step:
    """Compiled for a stand-in, and then started on a model."""

    def __init__(self, contender: Contender, blank: models.Decoder, batch: tuple[Any, Any]):
        self.contender, self.batch = contender, batch
        params, constants = jax.eval_shape(contender.split, blank)
        state = params, jax.eval_shape(OPTIMIZER.init, params)
        self.program = timing.compiled(self._step, [state, constants, *batch], donate=0)

    def _step(self, state: Any, constants: Any, tokens: jax.Array, ids: jax.Array | None) -> Any:
        params, moments = state
        value, gradients = jax.value_and_grad(self.contender.loss)(params, constants, tokens, ids)
        updates, moments = OPTIMIZER.update(gradients, moments, params)
        squares = [jnp.sum(jnp.square(g.astype(jnp.float32))) for g in jax.tree.leaves(gradients)]
        return value, jnp.sqrt(sum(squares)), (optax.apply_updates(params, updates), moments)

    def start(self, model: models.Decoder) -> tuple[timing.Repeated, np.ndarray]:
        """Also the first step's loss, and the norm of its gradient."""
        params, constants = self.contender.split(model)
        args = [(params, OPTIMIZER.init(params)), constants, *self.batch]
        run = timing.Repeated(self.program, args, donate=0)
        del args
        return run, np.array(run()[:2])


def seconds_a_step(run: timing.Repeated) -> float:
    """As in a training loop, the host prepares a step while the device runs the one before."""
    state, *constants = run.args
    loss, _, state = run.program(state, *constants)
    ends = []
    for _ in range(STEPS + 1):
        following, _, state = run.program(state, *constants)
        loss.block_until_ready()
        ends.append(time.perf_counter())
        loss = following
    run.args[0] = jax.block_until_ready(state)
    return (ends[-1] - ends[0]) / STEPS


def prepare(
    name: str,
    config: models.Config,
    rows: int,
    segments: tuple[int, ...],
    memory_target: float | None,
    peers: Peers,
) -> Callable[[], Result]:
    blank, shape = stand_in(config), (rows, sum(segments))
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=shape, dtype="i")
    ids = attention.segment_ids(rows, segments) if len(segments) > 1 else None
    make = partial(Step, blank=blank, batch=jax.device_put((tokens, ids)))
    with ThreadPoolExecutor() as threads:
        compiling = peers.each(partial(threads.submit, make), plain(config, segments))
        own = threads.submit(make, ours(blank))
        steps, step = peers.each(Future.result, compiling), own.result()

    def measure() -> Result:
        model, errors = filled(blank), []
        run, expected = step.start(model)

        def checked(peer: Step) -> timing.Repeated:
            run, values = peer.start(model)
            errors.append(float(np.abs(values / expected - 1).max()))
            if not errors[-1] < 0.02:
                raise AssertionError(f"the loss or the gradient's norm is off by {errors[-1]:.2g}")
            return run

        runs = peers.each(checked, steps)
        if errors and not runs:
            raise AssertionError(f"no peer agrees: {peers.failed}")
        # They take turns, since a GPU slows as it nears its power limit.
        turns = [
            {"ours": seconds_a_step(run), **peers.each(seconds_a_step, runs)} for _ in range(TURNS)
        ]
        times = {key: statistics.median(turn[key] for turn in turns) for key in turns[-1]}
        temporaries = {
            key: each.program.memory_analysis().temp_size_in_bytes
            for key, each in {"ours": run, **runs}.items()
        }
        if memory_target:
            temporaries["target"] = memory_target
        size = 2 * size_of(run.args[0])  # weights and two moments, in and out
        error = min(filter(np.isfinite, errors), default=None)
        extras = {"tokens": tokens.size, "temporaries": temporaries}
        return Result(name, times.pop("ours"), times, size, error, **extras)

    return measure


def long_lora_step(name: str, config: models.Config, length: int) -> Result:
    """One sequence, with adapters on a frozen model whose layers are recomputed."""
    model = random_model(config)
    models.add_lora(model, 16, rngs=nnx.Rngs(0))
    for layer in model.layers:
        layer.remat = True
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)

    def step(state: Any, frozen: Any, tokens: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(
            lambda own: nnx.merge(graph, own, frozen).loss(tokens)
        )(state[0])
        updates, moments = OPTIMIZER.update(gradients, state[1], state[0])
        return value, (optax.apply_updates(state[0], updates), moments)

    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(1, length), dtype="i")
    arguments = [(adapters, OPTIMIZER.init(adapters)), frozen, tokens]
    run = timing.Repeated.of(step, arguments, donate=0, tuned=False)
    if not np.isfinite(float(run()[0])):
        raise AssertionError("the loss is not finite")
    memory = run.program.memory_analysis()
    temporaries = {
        "ours": memory.temp_size_in_bytes,
        "target": 80e9 - memory.argument_size_in_bytes,
    }
    seconds = timing.wall_seconds(run, 1)
    return Result(name, seconds, {}, size_of(frozen), None, tokens=length, temporaries=temporaries)


def rows() -> Iterator[SelfTimedRow]:
    if timing.on_gpu():
        label, config, batch = "Qwen3-0.6B", QWEN3_06B, 4
        cases = [
            ((1500, 548), micros(75_000, memory_bound=False), 12.5e9),
            ((2048,), faster_than("XLA", 1.05), None),
        ]
    else:
        label, batch = "SmolLM2, 4 layers,", 1
        config = dataclasses.replace(SMOLLM2_135M, num_layers=4)
        cases = [((188, 68), None, None), ((256,), None, None)]
    for segments, target, memory in cases:
        name = f"{label} training step {batch}×{sum(segments)}"
        if len(segments) > 1:
            name += f", packed as {' + '.join(map(str, segments))}"
        row = partial(prepare, name, config, batch, segments, memory)
        yield SelfTimedRow(name, row, target, gigabytes=45)
    if timing.on_gpu():
        name, config = (
            "Qwen3-8B LoRA step 1×32768",
            dataclasses.replace(QWEN3_8B, max_positions=32768),
        )
        yield SelfTimedRow(name, unprepared(long_lora_step, name, config, 32768), gigabytes=60)
