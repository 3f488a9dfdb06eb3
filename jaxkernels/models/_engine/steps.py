"""The compiled programs of generation. All of a step, the stop test included, is on the device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec, Sharding

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels.models._decoder import Decoder
from jaxkernels.ops.sample import sample_by_bits

PAGE_SIZE = 16
NO_TOKEN = -1


class Sampling(NamedTuple):
    seed: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any


class Request(NamedTuple):
    """What stays the same while a batch of S sequences is generated."""

    block_tables: Any  # [S, pages]
    max_lengths: Any  # [S], prompt included
    stop_ids: Any  # padded with NO_TOKEN
    sampling: Sampling | None  # None is greedy


class State(NamedTuple):
    """What each step replaces. It is donated, so the caches are updated in place."""

    caches: list[jax.Array]  # the leaves of every `nnx.Cache` that the layers make, unopened
    tokens: Any  # [S]: the newest, which is not yet in the cache
    positions: Any  # [S]: of the newest
    active: Any  # [S]
    count: Any  # decode steps so far


class Chunk(NamedTuple):
    """A run of the prompts' tokens, laid end to end and padded to a bucket.

    It describes only N of the sequences, from `first` on, since each costs a row of logits.
    """

    tokens: Any
    positions: Any
    slots: Any
    query_starts: Any
    context_lens: Any
    completes: Any  # [N]: whether the prompt's last token is here
    first: Any = 0


class Steps:
    """`start`, `prefill` and `decode`, jitted for one structure of model.

    They take the weights as a flat list, since walking an NNX graph costs more than a step.
    """

    def __init__(self, graph: Any, tree: Any, replicated: Sharding):
        self._graph, self._tree = graph, tree
        self.replicated = replicated
        self.mesh: Any = replicated.mesh if isinstance(replicated, NamedSharding) else None
        device: Any = next(iter(replicated.device_set))
        self.platform: str = device.platform
        # Fixed, so that a program's results are exactly what it was compiled to take.
        state = State(self._cache_shardings(), replicated, replicated, replicated, replicated)
        self.start = jax.jit(self._start, static_argnums=(1, 2, 3), out_shardings=state)
        self.prefill = jax.jit(self._prefill, donate_argnums=1, out_shardings=(state, replicated))
        self.decode = jax.jit(
            self._decode,
            static_argnums=3,
            donate_argnums=1,
            out_shardings=(state, replicated),
        )

    def put(self, tree: Any) -> Any:
        """Host values, which every process holds, on the model's devices."""
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(
                np.shape(leaf), self.replicated, np.asarray(leaf).__getitem__
            ),
            tree,
        )

    def _model(self, weights: list[Any], pages: int = 0, dtype: Any = None) -> Decoder:
        """The model, each of whose sublayers has made its own empty state."""
        model = nnx.merge(self._graph, self._tree.unflatten(weights))
        with nnx.use_eager_sharding(False):
            model.init_cache(pages, PAGE_SIZE, dtype)
        return model

    def _cache_shardings(self) -> list[Any]:
        """For each leaf of the state, what its variable's metadata asks for."""
        blanks = [np.zeros(())] * self._tree.num_leaves
        variables = jax.eval_shape(lambda: nnx.state(self._model(blanks), nnx.Cache))
        specs = [
            PartitionSpec(*variable.get_metadata().get("out_sharding") or ())
            for variable in jax.tree.leaves(variables, lambda node: isinstance(node, nnx.Variable))
            for _ in jax.tree.leaves(variable)
        ]
        return [
            self.replicated if self.mesh is None else NamedSharding(self.mesh, s) for s in specs
        ]

    def _start(self, weights: list[jax.Array], sequences: int, pages: int, dtype: Any) -> State:
        caches = jax.tree.leaves(nnx.state(self._model(weights, pages, dtype), nnx.Cache))
        zeros = jnp.zeros(sequences, jnp.int32)
        return State(caches, zeros, zeros, jnp.zeros(sequences, bool), jnp.int32(0))

    def _prefill(
        self, weights: list[jax.Array], state: State, request: Request, chunk: Chunk
    ) -> tuple[State, jax.Array]:
        """Returns the first new token of each prompt that is complete so far, as `[1, S]`."""

        def own(values: jax.Array) -> jax.Array:
            """The chunk's share of what has a value for each sequence."""
            if values.ndim == 0:
                return values
            return jax.lax.dynamic_slice_in_dim(values, chunk.first, len(chunk.completes))

        def completed(values: jax.Array, new: jax.Array) -> jax.Array:
            new = jnp.where(chunk.completes, new, own(values))
            return jax.lax.dynamic_update_slice_in_dim(values, new, chunk.first, 0)

        tables = own(request.block_tables)
        pages = blocks.Pages(chunk.slots, tables, chunk.context_lens, chunk.query_starts)
        caches, drawn = self._draw(
            weights, state, request, chunk.tokens, chunk.positions, pages, own
        )
        tokens = completed(state.tokens, drawn)
        positions = completed(state.positions, chunk.context_lens)
        active = _continues(request, tokens, positions)
        return State(caches, tokens, positions, active, state.count), tokens[None]

    def _decode(
        self, weights: list[jax.Array], state: State, request: Request, count: int
    ) -> tuple[State, jax.Array]:
        """Returns `[count, S]` tokens, with NO_TOKEN for a sequence that has ended."""
        if self.platform != "cpu":
            # With a fixed count, XLA need not read a condition back from the device.
            return jax.lax.scan(lambda s, _: self._step(weights, s, request), state, length=count)

        def goes_on(carry: tuple[State, jax.Array]) -> jax.Array:
            return (carry[0].count < state.count + count) & carry[0].active.any()

        def step(carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            before, emitted = carry
            after, tokens = self._step(weights, before, request)
            return after, emitted.at[before.count - state.count].set(tokens)

        emitted = jnp.full((count, len(state.tokens)), NO_TOKEN, jnp.int32)
        return jax.lax.while_loop(goes_on, step, (state, emitted))

    def _step(
        self, weights: list[jax.Array], state: State, request: Request
    ) -> tuple[State, jax.Array]:
        column, offset = jnp.divmod(state.positions, PAGE_SIZE)
        page = jnp.take_along_axis(request.block_tables, column[:, None], axis=1, mode="clip")
        slots = page[:, 0] * PAGE_SIZE + offset
        pages = blocks.Pages(
            jnp.where(state.active, slots, -1),
            request.block_tables,
            jnp.where(state.active, state.positions + 1, 0),
        )
        state = state._replace(count=state.count + 1)
        draw = jk.fuse(self._draw)
        caches, tokens = draw(weights, state, request, state.tokens, state.positions, pages)
        positions = state.positions + state.active.astype(jnp.int32)
        active = state.active & _continues(request, tokens, positions)
        emitted = jnp.where(state.active, tokens, NO_TOKEN)
        return State(caches, tokens, positions, active, state.count), emitted

    def _draw(
        self,
        weights: list[jax.Array],
        state: State,
        request: Request,
        tokens: jax.Array,
        positions: jax.Array,
        pages: blocks.Pages,
        own: Callable[[jax.Array], jax.Array] = lambda values: values,
    ) -> tuple[list[jax.Array], jax.Array]:
        """`own` picks the sequences of `pages`, whose random numbers do not depend on that."""
        model = self._model(weights)
        nnx.update(
            model, jax.tree.unflatten(jax.tree.structure(nnx.state(model, nnx.Cache)), state.caches)
        )
        logits = model.step(tokens, positions, pages)
        caches = jax.tree.leaves(nnx.state(model, nnx.Cache))

        if self.mesh is not None and self.mesh.auto_axes:
            logits = jax.lax.with_sharding_constraint(logits, self.replicated)
        if request.sampling is None:
            return caches, jk.argmax(logits, implementation=model.implementation)
        options = jax.tree.map(own, request.sampling._asdict())
        key = jax.random.fold_in(jax.random.key(options.pop("seed")), state.count)
        bits = own(jax.random.bits(key, state.tokens.shape, jnp.uint32))
        return caches, sample_by_bits(bits, logits, model.implementation, **options)


def _continues(request: Request, tokens: jax.Array, positions: jax.Array) -> jax.Array:
    stopped = jnp.any(tokens[:, None] == request.stop_ids[None], axis=1)
    return ~stopped & (positions + 1 < request.max_lengths)


_cached_steps = functools.lru_cache(maxsize=16)(Steps)


def steps_for(model: Decoder) -> tuple[Steps, list[jax.Array]]:
    """The model's programs, and its weights as they take them. No weight is copied."""
    graph, variables = nnx.split(model)
    leaves, tree = jax.tree.flatten(variables)
    weights = [leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for leaf in leaves]
    meshes = (w.sharding.mesh for w in weights if isinstance(w.sharding, NamedSharding))
    mesh = next(meshes, None)
    if mesh is None:
        return _cached_steps(graph, tree, weights[0].sharding), weights
    steps = _cached_steps(graph, tree, NamedSharding(mesh, PartitionSpec()))
    # Adapters made outside the mesh would otherwise be sent to it at every step.
    return steps, [w if isinstance(w.sharding, NamedSharding) else steps.put(w) for w in weights]
