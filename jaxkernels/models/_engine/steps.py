"""The compiled programs of generation. All of a step, the stop test included, is on the device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.random import threefry2x32_p

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels.models._decoder import Decoder
from jaxkernels.models._engine.pages import PAGE_SIZE
from jaxkernels.models._engine.replicas import Replicas, per_leaf, replicas_of
from jaxkernels.models._engine.request import Sampling
from jaxkernels.models._engine.scheduler import NO_TOKEN, Chunk
from jaxkernels.models._engine.structure import Structure, split
from jaxkernels.nnx import PagedCache, RecurrentState
from jaxkernels.nnx._variables import copy_pages, copy_states
from jaxkernels.ops.attention.pieces import SHARES_PAGES
from jaxkernels.ops.logprobs import logprobs_of
from jaxkernels.ops.sample import sample_by_bits


class State(NamedTuple):
    """What each call replaces. It is donated, so the caches are updated in place."""

    caches: list[Any]  # the leaves of every `nnx.Cache` that the layers make, unopened
    tokens: Any  # by seat: the newest, which is not yet in the cache, or NO_TOKEN after the end
    positions: Any  # by seat: of the newest


class Batch(NamedTuple):
    """All but `stop_ids` have a row for each of a call's sequences."""

    seats: Any
    block_tables: Any
    starts: Any  # the prompt's length
    ends: Any  # the length at which it ends
    sampling: Sampling | None  # None is greedy
    stop_ids: Any  # padded with NO_TOKEN


class Drawn(NamedTuple):
    ids: Any
    logprobs: Any  # None unless they are wanted


class Steps:
    """`start`, `prefill`, `copy` and `decode`, jitted for one structure of model.

    They take the weights as a flat list, since walking an NNX graph costs more than a step.
    """

    def __init__(self, structure: Structure, replicas: Replicas):
        self._structure, self.replicas = structure, replicas
        self.cache_bytes: dict[Any, int] = {}  # what `sizes` has worked out
        self.warmed_up: set[Any] = set()  # the sizes for which `rollout` has compiled everything
        blanks = [np.zeros(())] * structure.tree.num_leaves
        caches = jax.eval_shape(lambda: nnx.state(self._model(blanks), nnx.Cache))
        self.can_copy_pages = all(
            per_leaf(caches, lambda v: isinstance(v, PagedCache | RecurrentState))
        )
        self.is_recurrent = any(per_leaf(caches, lambda v: isinstance(v, RecurrentState)))
        specs = per_leaf(caches, lambda variable: variable.get_metadata().get("out_sharding"))
        shardings = [replicas.sharding(spec or ()) for spec in specs]
        # Fixed, so that a program's results are exactly what it was compiled to take.
        state = State(shardings, replicas.sharding(), replicas.sharding())
        self.start = jax.jit(self._start, static_argnums=(1, 2, 3), out_shardings=state)
        self.prefill, self.decode = (
            jax.jit(
                replicas.on_each(program),
                static_argnames=options,
                donate_argnums=1,
                out_shardings=(state, replicas.everywhere),
            )
            for program, options in (
                (self._prefill, "scores"),
                (self._decode, ("scores", "count", "shares")),
            )
        )
        # Apart from `prefill`, where XLA would copy whole caches to keep this after their reads.
        self.copy = jax.jit(replicas.on_each(self._copy), donate_argnums=1, out_shardings=state)

    def _model(
        self, weights: list[Any], pages: int = 0, dtype: Any = None, seats: int = 0
    ) -> Decoder:
        """The model, each of whose sublayers has made its own empty state."""
        model = self._structure.merge(weights)
        has_states = any(hasattr(module, "init_states") for _, module in nnx.iter_modules(model))
        with nnx.use_eager_sharding(False):
            model.init_cache(pages, PAGE_SIZE, dtype, **{"sequences": seats} if has_states else {})
        return model

    def _start(self, weights: list[jax.Array], seats: int, pages: int, dtype: Any) -> State:
        caches = jax.tree.leaves(
            nnx.state(self._model(weights, pages, dtype, seats + 1), nnx.Cache)
        )
        nobody = jnp.full(seats + 1, NO_TOKEN, jnp.int32)
        state = State(caches, nobody, jnp.zeros_like(nobody))
        return jax.tree.map(lambda leaf: jnp.concatenate([leaf] * self.replicas.count), state)

    def _restored(self, weights: list[jax.Array], caches: list[jax.Array]) -> Decoder:
        model = self._model(weights)
        nnx.update(
            model, jax.tree.unflatten(jax.tree.structure(nnx.state(model, nnx.Cache)), caches)
        )
        return model

    def _logits(self, model: Decoder, seats: jax.Array, *inputs: Any) -> jax.Array:
        """Those of an exact model still lack their soft cap, which the loss's kernel must apply."""
        # No option for other models, whose `step` a subclass may have replaced.
        options: Any = {"state_slots": seats} if self.is_recurrent else {}
        return (model._step if _caps_late(model) else model.step)(*inputs, **options)

    def _prefill(
        self,
        weights: list[jax.Array],
        state: State,
        batch: Batch,
        chunk: Chunk,
        *,
        scores: bool,
    ) -> tuple[State, Drawn]:
        """Draws `[1, rows]`, of which those count whose last token is in the chunk."""
        model = self._restored(weights, state.caches)
        pages = blocks.Pages(
            chunk.slots, batch.block_tables, chunk.context_lens, chunk.query_starts
        )
        logits = self._logits(model, chunk.seats, chunk.tokens, chunk.positions, pages)
        positions = chunk.context_lens
        if chunk.sources is not None:
            logits, positions = logits[chunk.sources], positions[chunk.sources]
        drawn = self._choose(model, logits, _random_bits(batch, positions), batch, scores)
        caches = jax.tree.leaves(nnx.state(model, nnx.Cache))
        own = State(caches, _unless_ended(batch, drawn.ids, positions), positions)
        return _seated(state, batch, own), jax.tree.map(lambda values: values[None], drawn)

    def _copy(self, weights: list[jax.Array], state: State, chunk: Chunk) -> State:
        model = self._restored(weights, state.caches)
        for _, node in nnx.iter_graph(model):
            if isinstance(node, PagedCache):
                copy_pages(node, chunk.copies, model.dtype, model.implementation)
            elif isinstance(node, RecurrentState):
                copy_states(node, chunk.seats[chunk.sources], chunk.seats)
        return state._replace(caches=jax.tree.leaves(nnx.state(model, nnx.Cache)))

    def _decode(
        self,
        weights: list[jax.Array],
        state: State,
        batch: Batch,
        *,
        scores: bool,
        count: int,
        shares: bool = False,
    ) -> tuple[State, Drawn]:
        """Draws `[count, rows]`, with NO_TOKEN for a sequence that has ended."""
        own = State(state.caches, state.tokens[batch.seats], state.positions[batch.seats])
        step = functools.partial(self._step, weights, batch, scores, shares)
        if self.replicas.platform != "cpu" or self.replicas.count > 1:
            # With a fixed count, XLA need not read a condition back from the device.
            own, drawn = jax.lax.scan(lambda before, _: step(before), own, length=count)
            return _seated(state, batch, own), drawn

        def goes_on(carry: tuple[Any, State, Drawn]) -> jax.Array:
            return (carry[0] < count) & (carry[1].tokens != NO_TOKEN).any()

        def body(carry: tuple[Any, State, Drawn]) -> tuple[Any, State, Drawn]:
            done, before, drawn = carry
            after, new = step(before)
            return done + 1, after, jax.tree.map(lambda a, b: a.at[done].set(b), drawn, new)

        ids = jnp.full((count, len(batch.seats)), NO_TOKEN, jnp.int32)
        blank = Drawn(ids, jnp.zeros(ids.shape, jnp.float32) if scores else None)
        _, own, drawn = jax.lax.while_loop(goes_on, body, (0, own, blank))
        return _seated(state, batch, own), drawn

    def _step(
        self, weights: list[jax.Array], batch: Batch, scores: bool, shares: bool, state: State
    ) -> tuple[State, Drawn]:
        is_active = state.tokens != NO_TOKEN
        column, offset = jnp.divmod(state.positions, PAGE_SIZE)
        page = jnp.take_along_axis(batch.block_tables, column[:, None], axis=1, mode="clip")
        slots = jnp.where(is_active, page[:, 0] * PAGE_SIZE + offset, -1)
        positions = state.positions + is_active.astype(jnp.int32)
        pages = blocks.Pages(slots, batch.block_tables, jnp.where(is_active, positions, 0))
        tokens, bits = jnp.maximum(state.tokens, 0), _random_bits(batch, positions)
        model = self._restored(weights, state.caches)

        @jk.fuse
        def draw() -> Drawn:
            logits = self._logits(model, batch.seats, tokens, state.positions, pages)
            return self._choose(model, logits, bits, batch, scores)

        with SHARES_PAGES(shares):
            drawn = draw()
        ids = jnp.where(is_active, drawn.ids, NO_TOKEN)
        caches = jax.tree.leaves(nnx.state(model, nnx.Cache))
        return State(caches, _unless_ended(batch, ids, positions), positions), drawn._replace(
            ids=ids
        )

    def _choose(
        self, model: Decoder, logits: jax.Array, bits: Any, batch: Batch, scores: bool
    ) -> Drawn:
        implementation, mesh = model.implementation, self.replicas.mesh
        if mesh is not None and mesh.auto_axes:
            logits = jax.lax.with_sharding_constraint(logits, self.replicas.everywhere)
        capped = model._capped(logits) if _caps_late(model) else logits
        if batch.sampling is None:
            ids, temperature = jk.argmax(capped, implementation=implementation), None
        else:
            options = batch.sampling._asdict()
            del options["keys"], options["counters"]
            ids = sample_by_bits(bits, capped, implementation, **options)
            temperature = jnp.where(options["temperature"] > 0, options["temperature"], 1)
        if not scores:
            return Drawn(ids, None)
        softcap = model.logit_softcap if _caps_late(model) else None
        return Drawn(ids, logprobs_of(logits, ids, temperature, softcap, implementation))


def _caps_late(model: Decoder) -> bool:
    return model.exact and model.logit_softcap is not None


def _random_bits(batch: Batch, positions: jax.Array) -> jax.Array | None:
    """For new token n, the element of `bits(fold_in(key, n))` that the row's counter names."""
    if batch.sampling is None:
        return None
    number = (positions - batch.starts).astype(jnp.uint32)
    key = threefry2x32_p.bind(*batch.sampling.keys.T, jnp.zeros_like(number), number)
    return jnp.bitwise_xor(*threefry2x32_p.bind(*key, *batch.sampling.counters.T))


def _unless_ended(batch: Batch, ids: jax.Array, positions: jax.Array) -> jax.Array:
    stopped = jnp.any(ids[:, None] == batch.stop_ids[None], axis=1)
    return jnp.where(stopped | (positions + 1 >= batch.ends), NO_TOKEN, ids)


def _seated(state: State, batch: Batch, own: State) -> State:
    """`state`, with the values of the batch's rows at their seats."""
    tokens = state.tokens.at[batch.seats].set(own.tokens)
    return State(own.caches, tokens, state.positions.at[batch.seats].set(own.positions))


_cached_steps = functools.lru_cache(maxsize=16)(Steps)


def steps_for(model: Decoder) -> tuple[Steps, list[jax.Array]]:
    """The model's programs, and its weights as they take them. No weight is copied."""
    structure, leaves = split(model)
    replicas, weights = replicas_of(structure.tree, leaves, model.shard_axis, model.fsdp_axis)
    return _cached_steps(structure, replicas), weights
