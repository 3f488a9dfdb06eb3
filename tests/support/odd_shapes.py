"""For each op, a function that draws a valid call: odd sizes, any types and any options.

Each takes a `Draw`, and gives a function of (*arguments, implementation=) and its arguments.
"""

import math
import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxkernels as jk
from jaxkernels.arrays.block_formats import FORMATS
from jaxkernels.ops.recurrent.gated_delta_rule import gated_delta_net_step as net_step
from tests.support import TOLERANCE, normal
from tests.support.attention_oracle import random_dsv4_cache, to_layout
from tests.support.cases.linear import host_copy, host_tensor
from tests.support.quantized import random_fp8

# Around the widths of vectors, warps and tiles. Seed 0 takes the first of every choice, so that is
# the one with the most operands and options.
SIZES = (33, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 63, 64, 65, 72, 127, 128, 129, 200, 257)
WIDTHS = (*SIZES, 1023, 1025, 4097, 8200)
VOCABULARIES = (70001, *WIDTHS, 16385, 32769)
HEAD_SIZES = (34, 2, 3, 6, 9, 16, 18, 32, 40, 62, 64, 65, 80, 96, 128, 130, 192, 256, 264)


class Draw:
    def __init__(self, draw, seed):
        self.seed = seed
        self.rng = np.random.default_rng([seed, zlib.crc32(draw.__name__.encode())])
        self.dtype = self.one_of(*TOLERANCE)

    def one_of(self, *values):
        return values[self.integer(0, len(values) - 1)]

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1)) if self.seed else low

    def flag(self):
        return self.one_of(False, True)

    def maybe(self, value):
        return None if self.flag() else value

    def tokens(self):
        return self.one_of((3,), (), (1,), (2,), (7,), (17,), (33,), (2, 3), (3, 1, 5))

    def floats(self, *shape):
        return np.asarray(normal(self.rng, shape or (1,), self.dtype).reshape(shape))

    def weight(self, *shape):
        return normal(self.rng, shape, self.one_of(*TOLERANCE))

    def indices(self, count, *shape):
        return self.rng.integers(0, count, shape, np.int32)

    def slots(self, count, tokens):
        """No slot twice. Some are past the end, or -1."""
        size = math.prod(tokens)
        return (self.rng.permutation(count + size)[:size] - 1).astype(np.int32).reshape(tokens)

    def heads(self):
        kv_heads = self.one_of(3, 1, 2)
        return kv_heads * self.one_of(2, 1, 3, 4, 7, 9), kv_heads

    def table(self, head_dim, complex_too=True):
        half = self.one_of(head_dim // 2, 1, max(head_dim // 4, 1), max(head_dim // 2 - 1, 1))
        if complex_too and self.flag():
            return normal(self.rng, (11, 2 * half)).view(np.complex64), half
        return self.weight(11, 2 * half), half

    def rotation(self, tokens, head_dim):
        """Positions and a table, and the options."""
        table, half = self.table(head_dim)
        options = {name: self.flag() for name in ("interleaved", "rotary_last", "inverse")}
        if not self.flag():
            height, width = self.integer(0, half // 3), self.integer(0, half // 3)
            options["mrope_section"] = (half - height - width, height, width)
            options["mrope_interleaved"], tokens = self.flag(), (3, *tokens)
        return (self.indices(11, *tokens), table), options

    def cache(self, pages, page_size, kv_heads, head_dim, fp8_too=True):
        dtype = self.one_of("float8_e4m3fn", self.dtype, self.dtype, "float8_e4m3fnuz")
        dtype = jnp.dtype(dtype if fp8_too else self.dtype)
        can_split = head_dim * dtype.itemsize % 16 == 0
        layout = self.one_of("heads_first", "tokens_first", *["split"] * can_split)
        k, v = normal(self.rng, (2, pages, page_size, kv_heads, head_dim), dtype)
        scales = {}
        if dtype.itemsize == 1 and not self.flag():
            per_head = self.rng.uniform(0.5, 2, kv_heads).astype(np.float32)
            scales = {"k_scale": per_head, "v_scale": np.asarray(0.5, np.float32)}
        return jk.KVCache(*to_layout(k, v, layout), layout=layout, **scales)

    def latent_cache(self, *shape):
        value_dim = self.one_of(max(shape[-1] - 8, 1), shape[-1], 1, min(shape[-1], 512))
        return jk.LatentCache(self.floats(*shape), value_dim=value_dim)

    def ragged(self, pool):
        """The number of tokens, and `slots`, `context_lens` and `query_starts`."""
        sequences, tokens = self.integer(1, pool), self.maybe(self.one_of(*SIZES[:-2]))
        starts = tokens and np.sort(np.append(np.int32(0), self.indices(tokens + 1, sequences)))
        counts = np.diff(starts) if tokens else np.ones(sequences, np.int32)
        slots = self.rng.permutation(pool)[:sequences].astype(np.int32)
        return tokens or sequences, (slots, counts + self.indices(3, sequences), starts)

    def score_options(self):
        return {"window": self.one_of(70, None, 1, 5, None), "softcap": self.one_of(3.0, None)}

    def quantized(self, rows):
        qtype = self.one_of(*jk.QuantizedTensor.QTYPES)
        return host_tensor(self.rng, qtype, (rows, FORMATS[qtype].block_size * self.integer(1, 5)))


def rms_norm(d):
    x = d.floats(*d.tokens(), d.one_of(*WIDTHS))

    second = d.one_of("gate", "residual")

    def function(x, weight, other, implementation):
        return jk.rms_norm(x, weight, eps=0.01, **{second: other}, implementation=implementation)

    return function, (x, d.maybe(d.weight(x.shape[-1])), d.maybe(d.floats(*x.shape)))


def add_rms_norm(d):
    x, residual = d.floats(2, *d.tokens(), d.one_of(*WIDTHS))
    function = partial(jk.add_rms_norm, eps=0.01, weight_offset=1.0)
    return function, (x, residual, d.maybe(d.weight(x.shape[-1])))


def _gated(d, op):
    tokens, width, shards = d.tokens(), d.one_of(*WIDTHS), d.integer(1, 3)
    if d.flag():
        return op, tuple(d.floats(2, *tokens, width))
    function = partial(op, gate=d.one_of("first", "second"), shards=shards)
    return function, (d.floats(*tokens, 2 * shards * width),)


def swiglu(d):
    options = d.maybe({"limit": 1.3, "alpha": 1.702, "up_offset": 1.0}) or {}
    return _gated(d, partial(jk.swiglu, **options))


def geglu(d):
    return _gated(d, jk.geglu)


def softmax(d):
    x = d.floats(*d.tokens(), d.one_of(*VOCABULARIES))
    options = {"scale": d.one_of(0.7, -1.0, 0.0), "causal": x.ndim > 1 and d.flag()}
    return partial(jk.softmax, **options), (x,)


def argmax(d):
    return jk.argmax, (d.floats(*d.tokens(), d.one_of(*VOCABULARIES)),)


def sample(d):
    """Gives whether each draw is among the top k: at a boundary, two right draws may differ."""
    tokens, width = d.tokens(), d.one_of(*VOCABULARIES)

    def function(logits, top_k, temperature, top_p, min_p, implementation):
        options = {"top_k": top_k, "temperature": temperature, "top_p": top_p, "min_p": min_p}
        ids = jk.sample(jax.random.key(0), logits, **options, implementation=implementation)
        rank = (logits > jnp.take_along_axis(logits, ids[..., None], -1)).sum(-1)
        return (ids >= 0) & (ids < width) & ((rank < top_k) | (top_k <= 0))

    fractions = (np.asarray(d.rng.uniform(0, top, tokens), np.float32) for top in (2, 1, 0.1))
    return function, (d.floats(*tokens, width), d.indices(50, *tokens), *fractions)


def _queries_and_keys(d):
    tokens, (heads, kv_heads), size = d.tokens(), d.heads(), d.one_of(*HEAD_SIZES)
    return tokens, size, (d.floats(*tokens, heads, size), d.floats(*tokens, kv_heads, size))


def rope(d):
    tokens, size, (q, k) = _queries_and_keys(d)
    rotation, options = d.rotation(tokens, size)
    return partial(jk.rope, **options), (q, d.maybe(k), *rotation)


def apply_rotary(d):
    tokens, size, heads = _queries_and_keys(d)
    return jk.apply_rotary, (*heads, *d.weight(2, *tokens, 2 * d.table(size)[1]))


def qk_norm_rope(d):
    tokens, size, heads = _queries_and_keys(d)
    rotation, options = d.rotation(tokens, size)
    residual = d.maybe(tuple(d.floats(*x.shape) for x in heads))

    def function(residual, *args, implementation):
        more = {"residual": residual, "eps": 0.01, "implementation": implementation}
        return jk.qk_norm_rope(*args, **options, **more)

    return function, (residual, *heads, *rotation, d.weight(size), d.maybe(d.weight(size)))


def _packed(d, op):
    tokens, size, shards = d.tokens(), d.one_of(*HEAD_SIZES), d.integer(1, 2)
    heads, kv_heads = (shards * count for count in d.heads())
    rotation, options = d.rotation(tokens, size)

    def function(qk_norm, *args, **more):
        options.update(num_heads=heads, shards=shards, eps=0.01)
        return op(*args, qk_norm=qk_norm, **options, **more)

    qk_norm = d.maybe((d.weight(size), d.weight(size)))
    args = (qk_norm, d.floats(*tokens, (heads + 2 * kv_heads) * size), *rotation)
    return function, args, tokens, kv_heads, size


def rope_qkv(d):
    function, args, _, kv_heads, _ = _packed(d, jk.rope_qkv)
    return partial(function, num_kv_heads=kv_heads), args


def rope_qkv_to_cache(d):
    function, args, tokens, kv_heads, size = _packed(d, jk.rope_qkv_to_cache)
    page_size = d.one_of(5, 1, 16)
    return function, (*args, d.cache(7, page_size, kv_heads, size), d.slots(7 * page_size, tokens))


def write_kv(d):
    tokens, heads, size = d.tokens(), d.integer(1, 5), d.one_of(*SIZES)
    page_size = d.one_of(5, 1, 16)
    cache, (k, v) = d.cache(7, page_size, heads, size), d.floats(2, *tokens, heads, size)
    return jk.write_kv, (cache, k, v, d.slots(7 * page_size, tokens))


def _dense_attention(d):
    """q, k, v and a mask. The mask is integers, so that it is no float to differentiate."""
    batch, (heads, kv_heads), size = d.one_of((2,), ()), d.heads(), d.one_of(1, *HEAD_SIZES)
    queries = d.one_of(*SIZES[:-2])
    keys = d.one_of(*SIZES) if d.flag() else queries
    q, k = d.floats(*batch, queries, heads, size), d.floats(*batch, keys, kv_heads, size)
    v = d.floats(*batch, keys, kv_heads, d.one_of(*HEAD_SIZES) if d.flag() else size)
    return q, k, v, d.maybe(d.indices(4, *(d.one_of(n, 1) for n in (*batch, heads, queries, keys))))


def attention(d):
    q, k, v, mask = _dense_attention(d)
    options = d.score_options()
    options["causal"] = options["window"] is not None or d.flag()
    ids = d.maybe(np.sort(d.indices(3, *q.shape[:-2]))) if q.shape[-3] == k.shape[-3] else None

    def function(q, k, v, ids, mask, sinks, implementation):
        more = {"segment_ids": ids, "mask": mask, "sinks": sinks, "return_lse": True}
        return jk.attention(q, k, v, **options, **more, implementation=implementation)

    return function, (q, k, v, ids, mask, d.maybe(d.weight(q.shape[-2])))


def _exactly(function):
    """The references are never exact."""
    return lambda *args, implementation: function(
        *args, implementation=implementation, exact=implementation == "native"
    )


def attention_exact(d):
    q, k, v = (x[..., :256] for x in _dense_attention(d)[:3])
    ids = d.maybe(np.sort(d.indices(3, *q.shape[:-2])) % 2) if q.shape[-3] == k.shape[-3] else None
    options = d.score_options()

    def function(q, k, v, ids, sinks, **more):
        return jk.attention(q, k, v, segment_ids=ids, sinks=sinks, **options, **more)

    return _exactly(function), (q, k, v, ids, d.maybe(d.weight(q.shape[-2])))


def dot_product_attention(d):
    q, k, v, mask = _dense_attention(d)
    options = {"is_causal": d.flag(), "local_window_size": d.one_of((20, 3), None, 0, (0, 70))}

    def function(q, k, v, mask, queries, keys, implementation):
        more = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
        more["implementation"] = implementation
        return jk.dot_product_attention(q, k, v, mask=mask, **options, **more)

    lengths = (d.maybe(d.indices(x.shape[-3] + 2, *x.shape[:-3])) for x in (q, k))
    return function, (q, k, v, mask, *lengths)


def paged_attention(d, is_latent=False, is_exact=False):
    (heads, kv_heads), size = d.heads(), d.one_of(*HEAD_SIZES, 1, *[512, 576, 600] * is_latent)
    sequences, page_size = d.integer(1, 4), d.one_of(5, 1, 3, 16, 33, 64)
    max_pages, options = -(-d.one_of(70, 1, 17, 300, 1100) // page_size), d.score_options()
    tokens = d.maybe(d.one_of(*SIZES[:-4]))
    starts = tokens and np.sort(np.append(np.int32(0), d.indices(tokens + 1, sequences)))

    size = min(size, 256) if is_exact else size

    def function(q, cache, tables, lengths, starts, slopes, sinks, **more):
        more |= {"query_starts": starts, "alibi_slopes": slopes, "sinks": sinks, "return_lse": True}
        return jk.paged_attention(q, cache, tables, lengths, **options, **more)

    return function, (
        d.floats(tokens or sequences, heads, size),
        d.latent_cache(9, page_size, size)
        if is_latent
        else d.cache(9, page_size, kv_heads, size, not is_exact),
        d.indices(9, sequences, max_pages),
        d.indices(max_pages * page_size + 1, sequences),
        starts,
        d.maybe(np.abs(d.weight(heads)) / 8),
        d.maybe(d.weight(heads)),
    )


def paged_attention_exact(d):
    function, args = paged_attention(d, is_exact=True)
    return _exactly(function), args


def latent_attention(d):
    return paged_attention(d, is_latent=True)


def write_latent(d):
    tokens, page_size, size = d.tokens(), d.one_of(5, 1, 16), d.one_of(*HEAD_SIZES, 576)
    cache = d.latent_cache(3, page_size, size)
    return jk.write_latent, (cache, d.floats(*tokens, size), d.slots(3 * page_size, tokens))


def _segments(d, *tokens):
    return d.maybe(np.cumsum(d.rng.random(tokens) < d.one_of(0.1, 0.01, 0.9), -1, np.int32))


def _filter(d):
    channels, taps = d.one_of(*SIZES, 1032), d.one_of(4, 1, 2, 3, 4, 8)
    return d.weight(channels, taps), d.maybe(d.weight(channels)), d.maybe("silu")


def causal_conv1d(d):
    tokens, (weight, bias, activation) = (*d.one_of((2,), (), (1, 3)), d.one_of(*SIZES)), _filter(d)

    def function(x, weight, bias, ids, **options):
        return jk.causal_conv1d(x, weight, bias, activation=activation, segment_ids=ids, **options)

    return function, (d.floats(*tokens, len(weight)), weight, bias, _segments(d, *tokens))


def causal_conv1d_step(d):
    (tokens, batch), (weight, bias, activation) = d.ragged(5), _filter(d)

    def function(*args, **options):
        options.update(query_starts=args[5], bias=args[6], activation=activation)
        return jk.causal_conv1d_step(*args[:5], **options)

    states = d.floats(5, weight.shape[1] - 1, len(weight))
    return function, (d.floats(tokens, len(weight)), weight, states, *batch, bias)


def _delta_inputs(d, *tokens):
    """With keys short enough for the state to stay bounded. Also the shape of a state."""
    key_heads, key_dim, value_dim = d.one_of(2, 1), d.one_of(*SIZES[:-3]), d.one_of(*SIZES[:-1])
    heads = key_heads * d.one_of(2, 1, 3)
    q, k = d.floats(2, *tokens, key_heads, key_dim) * np.asarray(0.4 * key_dim**-0.5, d.dtype)
    gates = -np.abs(d.weight(*tokens, heads)) / 8, d.rng.random((*tokens, heads), np.float32)
    return (q, k, d.floats(*tokens, heads, value_dim), *gates), (heads, key_dim, value_dim)


def gated_delta_rule(d):
    batch = d.one_of((2,), (), (1, 1))
    inputs, state = _delta_inputs(d, *batch, d.one_of(*SIZES[:-1]))
    options = {"normalize_qk": not d.flag() and state[1] > 3, "return_state": not d.flag()}

    def function(*args, implementation):
        more = {"segment_ids": args[5], "initial_state": args[6], "implementation": implementation}
        return jk.gated_delta_rule(*args[:5], **options, **more)

    ids = _segments(d, *inputs[0].shape[:-2])
    return function, (*inputs, ids, d.maybe(normal(d.rng, (*batch, *state))))


def gated_delta_rule_step(d):
    tokens, batch = d.ragged(5)
    (inputs, state), normalizes = _delta_inputs(d, tokens), d.flag()

    def function(*args, **options):
        options.update(query_starts=args[-1], normalize_qk=normalizes)
        return jk.gated_delta_rule_step(*args[:-1], **options)

    return function, (*inputs, normal(d.rng, (5, *state)), *batch)


def gated_delta_net_step(d):
    tokens, batch = d.ragged(5)
    inputs, state = _delta_inputs(d, tokens)
    qkv = np.concatenate([x.reshape(tokens, -1) for x in inputs[:3]], 1)
    gates = d.floats(tokens, 2 * state[0]), d.weight(state[0]), d.weight(state[0])

    def function(*args, **options):
        return net_step(*args[:-1], query_starts=args[-1], **options)

    return function, (qkv, *gates, normal(d.rng, (5, *state)), *batch)


def dsv4_q_norm_rope(d):
    tokens, size = d.tokens(), d.one_of(*HEAD_SIZES, 512)
    q = d.floats(*tokens, d.integer(1, 9), size)
    return partial(jk.dsv4.q_norm_rope, eps=0.01), (q, d.indices(11, *tokens), d.table(size)[0])


def dsv4_indexer_q(d):
    tokens, heads = d.tokens(), d.one_of(*SIZES[:-6])
    q, weights = d.floats(*tokens, heads, 128), d.weight(*tokens, heads)
    return jk.dsv4.indexer_q, (q, weights, d.indices(11, *tokens), d.table(128)[0])


def dsv4_k_norm_rope_store(d):
    tokens, page_size = d.tokens(), d.one_of(5, 1, 2, 64, 73)

    def function(*args, implementation):
        cache = jk.dsv4.k_norm_rope_store(*args, implementation=implementation)
        rows = jk.dsv4.read_cache(cache, np.arange(3 * page_size), jnp.float32)
        return rows.astype(jnp.float8_e4m3fn)  # which says how far two right answers may differ

    cache, kv = random_dsv4_cache(d.rng, 3, page_size)[0], d.floats(*tokens, 512)
    rotation = d.indices(11, *tokens), d.weight(11, 64)
    return function, (cache, kv, d.weight(512), *rotation, d.slots(3 * page_size, tokens))


def dsv4_read_cache(d):
    page_size = d.one_of(5, 1, 2, 64, 73)
    args = random_dsv4_cache(d.rng, 3, page_size)[0], d.indices(3 * page_size, *d.tokens())
    return partial(jk.dsv4.read_cache, dtype=jnp.dtype(d.dtype)), args


def dsv4_sparse_attention(d):
    tokens, heads = d.tokens(), d.one_of(3, 1, 8, 17, 65)

    def cache_and_indices():
        page_size = d.one_of(5, 2, 64)
        indices = d.indices(3 * page_size, *tokens, d.one_of(*SIZES[:-4]))
        return random_dsv4_cache(d.rng, 3, page_size)[0], np.where(indices, indices, np.int32(-1))

    def function(q, own, extra, sinks, implementation):
        options = dict(zip(("extra_cache", "extra_indices"), extra or (), strict=False))
        options.update(sinks=sinks, return_lse=True, implementation=implementation)
        return jk.dsv4.sparse_attention(q, *own, **options)

    q, sinks = d.floats(*tokens, heads, 512), d.maybe(d.weight(heads))
    return function, (q, cache_and_indices(), d.maybe(cache_and_indices()), sinks)


def quantize(d):
    weight = d.floats(d.one_of(*SIZES), 32 * d.integer(1, 9))
    return partial(jk.quantize, qtype=d.one_of("Q8_0", "Q4_0")), (weight,)


def dequantize(d):
    return partial(jk.dequantize, dtype=jnp.dtype(d.dtype)), (d.quantized(d.one_of(*SIZES)),)


def embedding(d):
    rows = d.one_of(*SIZES)
    weight = d.weight(rows, d.one_of(*SIZES)) if d.flag() else d.quantized(rows)
    function = partial(jk.embedding, dtype=jnp.dtype(d.dtype), scale=d.one_of(2.5, 1.0))
    return function, (weight, d.indices(rows, *d.tokens()))


def _linear(d, draw_weight, **options):
    tokens, activation = (
        d.one_of((1,), *((n,) for n in SIZES), (), (2, 3)),
        d.one_of("swiglu", None, "geglu"),
    )
    weight = draw_weight(d.one_of(*SIZES) * (2 if activation else 1))
    rows, width = weight.shape
    args = d.floats(*tokens, width), weight, d.maybe(d.weight(rows))
    return partial(jk.linear, activation=activation, **options), args


def linear(d):
    return _linear(d, lambda rows: d.weight(rows, d.one_of(*WIDTHS[:-1])) / 8)


def linear_exact(d):
    function, args = d.one_of(linear_transposed, linear)(d)
    return _exactly(function), args


def linear_quantised(d):
    return _linear(d, d.quantized, allow_int8=not d.flag())


def linear_transposed(d):
    tokens, width = d.one_of(5, 1, 3, 33), d.one_of(*SIZES)
    weight = d.weight(width, d.one_of(*WIDTHS[:-1])) / 8
    return partial(jk.linear, transposed=True), (d.floats(tokens, width), weight)


def linear_fp8(d):
    block = d.one_of((128, 128), (16, 64), (1, None), None)
    shapes = (d.one_of(256, 40, 96, 448),)
    return _linear(d, lambda rows: host_copy(random_fp8(d.rng, (rows, *shapes), block)[0]))


def _loss(d, draw_options):
    tokens, (vocabulary, width) = d.tokens(), (d.one_of(*WIDTHS), d.one_of(*SIZES))
    options = {"softcap": d.one_of(3.0, None), "transposed": d.flag(), **draw_options}
    weight = d.floats(vocabulary, width) * np.asarray(width**-0.5, jnp.dtype(d.dtype))
    weight = np.ascontiguousarray(weight.T) if options["transposed"] else weight
    targets = np.asarray(d.indices(vocabulary + 1, *tokens) - 1)
    positive = d.maybe(np.asarray(d.rng.uniform(0.5, 2, tokens), np.float32))
    return options, (d.floats(*tokens, width), weight, targets, positive)


def linear_logprobs(d):
    options, args = _loss(d, {"return_lse": not d.flag(), "return_entropy": not d.flag()})

    def function(x, weight, targets, temperature, implementation):
        given = options if temperature is None else options | {"temperature": temperature}
        return jk.linear_logprobs(x, weight, targets, **given, implementation=implementation)

    return function, args


def linear_cross_entropy(d):
    options, args = _loss(d, {"z_loss": d.one_of(0.1, 0.0)})

    def function(x, weight, targets, token_weights, implementation):
        return jk.linear_cross_entropy(
            x,
            weight,
            targets,
            token_weights=token_weights,
            **options,
            implementation=implementation,
        )

    return function, args


def linear_fused(d):
    tokens, gated, offset = d.one_of(17, 1, 2, 16, 32), d.flag(), d.one_of(1.0, 0.0)
    activation = d.one_of("geglu", "swiglu", jk.SwiGLU(1.3, 1.702, 1.0)) if gated else None
    outputs, width = (
        d.one_of(*SIZES),
        d.one_of(64, 576, 3136) if tokens > 1 else 8 * d.one_of(*SIZES),
    )
    d.dtype = "bfloat16" if tokens > 1 else d.dtype
    weight = d.floats(outputs * (1 + gated), width) * np.asarray(width**-0.5, jnp.dtype(d.dtype))

    def function(x, weight, norm, residual, implementation):
        options = {"activation": activation, "implementation": implementation}
        options["norm_offset"] = 0.0 if norm is None else offset
        return jk.linear(x, weight, norm=norm, residual=residual, **options)

    norm, residual = d.floats(width), d.floats(tokens, outputs)
    return function, (d.floats(tokens, width), weight, d.maybe(norm), d.maybe(residual))


def route(d):
    groups, size = d.one_of(4, 1, 2, 33), d.one_of(*SIZES[:12])
    kept, experts = d.one_of(max(groups // 2, 1), groups), groups * size
    options = {
        "num_groups": groups,
        "top_groups": kept,
        "top_k": min(d.one_of(3, 1, 8, 40), kept * size),
    }
    options |= {"score": d.one_of("sigmoid", "softmax"), "renormalize": not d.flag(), "scale": 2.5}

    def function(logits, bias, implementation):
        return jk.route(logits, choice_bias=bias, **options, implementation=implementation)[0]

    # In float32, where no two are so near that rounding decides between them.
    return function, (normal(d.rng, (*d.tokens(), experts)), d.maybe(normal(d.rng, experts) / 64))


def experts(d):
    tokens, count, choices = d.tokens(), d.one_of(3, 1, 9, 40), d.one_of(2, 1, 9)
    shards, activation = d.one_of(1, 2), d.one_of(jk.SwiGLU(9.0, 1.702, 1.0), "swiglu", "geglu")
    width, features = d.one_of(*SIZES[:18]), shards * d.one_of(*SIZES[:18])
    small = np.asarray(0.125, jnp.dtype(d.dtype))
    stacks = d.floats(count, 2 * features, width) * small, d.floats(count, width, features) * small
    routing = d.indices(count + 1, *tokens, choices) - 1, d.weight(*tokens, choices)
    extras = d.weight(count, 2 * features), d.weight(count, width), d.floats(*tokens, width)

    def function(*args, implementation):
        options = dict(zip(("gate_up_bias", "down_bias", "residual"), args[5:], strict=True))
        return jk.experts(
            *args[:5],
            **options,
            activation=activation,
            shards=shards,
            implementation=implementation,
        )

    return function, (d.floats(*tokens, width), *stacks, *routing, *map(d.maybe, extras))


def ragged_dot(d):
    rows, inputs, outputs = (d.one_of(*SIZES) for _ in range(3))
    sizes = np.diff(np.sort(d.indices(rows + 1, d.one_of(3, 1, 70))), prepend=0).astype(np.int32)
    return jk.ragged_dot, (d.floats(rows, inputs), d.floats(len(sizes), inputs, outputs), sizes)


# Those whose gradients are checked too, and all.
SMOOTH = [rms_norm, add_rms_norm, swiglu, softmax, rope, apply_rotary, qk_norm_rope, rope_qkv]
SMOOTH += [geglu, attention, dot_product_attention, dsv4_q_norm_rope, linear, linear_quantised]
SMOOTH += [linear_transposed, linear_fp8, linear_logprobs, linear_cross_entropy]
SMOOTH += [route, experts, ragged_dot]
QUANTISED = [linear_quantised, linear_fp8]
SMOOTH += [causal_conv1d, gated_delta_rule, attention_exact, linear_exact]
DRAWS = [*SMOOTH, argmax, sample, rope_qkv_to_cache, write_kv, paged_attention, dsv4_indexer_q]
DRAWS += [dsv4_k_norm_rope_store, dsv4_read_cache, dsv4_sparse_attention]
DRAWS += [paged_attention_exact, latent_attention, write_latent, causal_conv1d_step]
DRAWS += [gated_delta_rule_step, gated_delta_net_step]
DRAWS += [quantize, dequantize, embedding, linear_fused]


def _with_gradients(function, *args):
    leaves, tree = jax.tree.flatten(args)
    smooth = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)}
    results, pull_back = jax.vjp(
        lambda new: function(*tree.unflatten([new.get(i, x) for i, x in enumerate(leaves)])), smooth
    )
    rng = np.random.default_rng(0)
    cotangents = jax.tree.map(lambda y: rng.uniform(-1, 1, y.shape).astype(y.dtype), results)
    return results, pull_back(cotangents)


def jitted(draw, function, implementation):
    function = partial(function, implementation=implementation)
    return jax.jit(partial(_with_gradients, function) if draw in SMOOTH else function)
