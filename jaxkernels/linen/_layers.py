"""The Linen counterparts of the NNX layers."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from flax.typing import Dtype, Initializer

import jaxkernels as jk
from jaxkernels import blocks
from jaxkernels._core import Implementation
from jaxkernels._flax import as_labels, check_heads, default_positions, rms_norm_kernel_applies


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm`, with its arguments and parameters, on the `rms_norm` kernel.

    A mask, an `axis_name` or axes other than the last are left to Flax's own code.

    >>> import jaxkernels.linen as jkl
    >>> y, variables = jkl.RMSNorm().init_with_output(jax.random.key(0), jnp.full((1, 4), 3.0))
    >>> print(y, variables["params"]["scale"].shape)
    [[1. 1. 1. 1.]] (4,)
    """

    implementation: Implementation = None

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalises `x`, `[..., features]`, over its last axis. The result has the same shape."""
        if not rms_norm_kernel_applies(self, x, mask):
            return super().__call__(x, mask=mask)
        scale = None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, x.shape[-1:], self.param_dtype)
        dtype = canonicalize_dtype(x, scale, dtype=self.dtype)
        # Flax narrows the result, never the input.
        wide = jnp.asarray(x, jnp.promote_types(x.dtype, dtype))
        y = jk.rms_norm(wide, scale, eps=self.epsilon, implementation=self.implementation)
        return y.astype(dtype)


class RotaryEmbedding(nn.Module):
    """A `rope_table`, in the "rope" collection. Make one, and pass it to every attention layer.

    It rotates `rotary_dim` elements of each head, at positions below `max_positions`. `base`,
    `scaling` and `frequencies` are as in `rope_table`, and the last five options as in `rope`.

    >>> import jaxkernels.linen as jkl
    >>> rope, q = jkl.RotaryEmbedding(8, max_positions=64), jnp.ones((5, 2, 8))
    >>> variables = rope.init(jax.random.key(0), q, None, jnp.arange(5))
    >>> variables["rope"]["table"].shape
    (64, 8)
    """

    rotary_dim: int
    max_positions: int
    base: float = 10000.0
    scaling: Mapping[str, Any] | None = None
    frequencies: Any = None
    param_dtype: Dtype = jnp.float32
    implementation: Implementation = None
    interleaved: bool = False
    rotary_last: bool = False
    inverse: bool = False
    mrope_section: tuple[int, int, int] | None = None
    mrope_interleaved: bool = False

    def setup(self) -> None:
        make = functools.partial(
            jk.rope_table,
            self.rotary_dim,
            self.max_positions,
            base=self.base,
            scaling=None if self.scaling is None else dict(self.scaling),
            frequencies=self.frequencies,
            dtype=self.param_dtype,
        )
        self.table = self.variable("rope", "table", make)

    @property
    def options(self) -> dict[str, Any]:
        names = ("interleaved", "rotary_last", "inverse", "mrope_section", "mrope_interleaved")
        return {name: getattr(self, name) for name in names}

    def __call__(
        self, q: jax.Array, k: jax.Array | None, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns `q`, `[..., H, D]`, and `k`, `[..., G, D]` or `None`, rotated as by `rope`."""
        return jk.rope(
            q, k, positions, self.table.value, implementation=self.implementation, **self.options
        )


class Attention(nn.Module):
    """Causal self-attention with RoPE, over two `nn.Dense` layers named "qkv" and "out".

    Its arguments are those of `jaxkernels.nnx.Attention`. For inference, it keeps `num_pages` pages
    of `page_size` tokens in the "cache" collection: pass `pages`, and apply with `mutable="cache"`.

    >>> import flax.linen as nn
    >>> import jaxkernels.linen as jkl
    >>> class Layer(nn.Module):
    ...     @nn.compact
    ...     def __call__(self, x):
    ...         rope = jkl.RotaryEmbedding(8, max_positions=64)
    ...         return jkl.Attention(num_heads=2, num_kv_heads=1)(x, rope)
    >>> y, variables = Layer().init_with_output(jax.random.key(0), jnp.ones((5, 16)))
    >>> y.shape, sorted(variables)
    ((5, 16), ['params', 'rope'])
    """

    num_heads: int
    num_kv_heads: int | None = None
    head_dim: int | None = None
    qk_norm: bool = False
    epsilon: float = 1e-6
    qkv_bias: bool = False
    out_bias: bool = False
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    num_pages: int = 0
    page_size: int = 16
    cache_dtype: Dtype | None = None
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros
    shards: int = 1
    shard_axis: str | None = None
    implementation: Implementation = None

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        rope: RotaryEmbedding,
        positions: jax.Array | None = None,
        *,
        segment_ids: jax.Array | None = None,
        pages: blocks.Pages | None = None,
    ) -> jax.Array:
        """From `[..., T, features]` to the same shape, as `jaxkernels.nnx.Attention` is called."""
        features, heads, axis = x.shape[-1], self.num_heads, self.shard_axis
        kv_heads = heads if self.num_kv_heads is None else self.num_kv_heads
        check_heads(heads, kv_heads, self.shards)
        head_dim = features // heads if self.head_dim is None else self.head_dim
        x = jnp.asarray(
            x, jnp.result_type(x, self.param_dtype) if self.dtype is None else self.dtype
        )

        qk_norm: Any = None
        if self.qk_norm:
            qk_norm = tuple(
                self.param(name, nn.initializers.ones, (head_dim,), self.param_dtype)
                for name in ("q_scale", "k_scale")
            )
        weights = blocks.AttentionWeights(
            self._dense("qkv", (heads + 2 * kv_heads) * head_dim, self.qkv_bias, (None, axis)),
            self._dense("out", features, self.out_bias, (axis, None)),
            qk_norm,
        )

        cache: Any = None
        if pages is not None:
            if self.num_pages < 1 or positions is None:
                raise ValueError("Attention: with pages, set num_pages, and pass positions")
            shape = (self.num_pages, self.page_size, kv_heads, head_dim)
            dtype = x.dtype if self.cache_dtype is None else self.cache_dtype
            cache = self.variable("cache", "kv", jk.KVCache.zeros, *shape, dtype)
        table, segment_ids = rope.table.value, as_labels(segment_ids)
        if positions is None:
            positions = default_positions(x.shape[-2], segment_ids, table)
        y, filled = blocks.self_attention(
            x,
            weights,
            positions,
            table,
            num_heads=heads,
            num_kv_heads=kv_heads,
            eps=self.epsilon,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            shards=self.shards,
            segment_ids=segment_ids,
            cache=None if cache is None else cache.value,
            pages=pages,
            implementation=self.implementation,
            **rope.options,
        )
        if cache is not None and not self.is_initializing():
            cache.value = filled
        return y

    @nn.nowrap
    def _dense(
        self, name: str, features: int, use_bias: bool, axes: tuple[str | None, str | None]
    ) -> nn.Dense:
        kernel_init, bias_init = self.kernel_init, self.bias_init
        if any(axes):
            kernel_init = _partitioned(kernel_init, axes)
            bias_init = _partitioned(bias_init, axes[1:])
        return nn.Dense(
            features,
            use_bias=use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=jax.lax.Precision.HIGHEST,
            dot_general=_dot_general,
            kernel_init=kernel_init,
            bias_init=bias_init,
            name=name,
        )


def _partitioned(init: Initializer, axes: tuple[str | None, ...]) -> Any:
    """On an Explicit mesh, Flax only checks that a variable is split as its metadata says."""

    def split(*args: Any) -> jax.Array:
        is_explicit = not set(axes).isdisjoint(jax.sharding.get_abstract_mesh().explicit_axes)
        return jax.sharding.reshard(init(*args), jax.P(*axes)) if is_explicit else init(*args)

    return nn.with_partitioning(split, axes)


def _dot_general(x: jax.Array, kernel: jax.Array, axes: Any, **options: Any) -> jax.Array:
    """On an Explicit mesh, a sum over a split axis must say that its result is whole."""
    sharding = jax.typeof(x).sharding
    *token_axes, summed = sharding.spec
    if summed is not None:
        options["out_sharding"] = sharding.update(spec=jax.P(*token_axes, None))
    return jax.lax.dot_general(x, kernel, axes, **options)
