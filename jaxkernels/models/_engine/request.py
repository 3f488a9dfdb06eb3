"""The arguments of `rollout`, `generate` and `stream`, checked and copied."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._core import Checker
from jaxkernels._core.exactness import refuse
from jaxkernels.arrays.kv_cache import FP8_DTYPES
from jaxkernels.models._config import Config
from jaxkernels.models._decoder import Decoder
from jaxkernels.models._engine.pages import name_pages
from jaxkernels.models._engine.scheduler import NO_TOKEN, Sequence
from jaxkernels.ops.sample import checked_option


class Sampling(NamedTuple):
    """Each has a row for each sequence."""

    keys: Any  # [S, 2]: the words of a Threefry key
    counters: Any  # [S, 2]: its place among those that share the key
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any


@dataclasses.dataclass(frozen=True)
class Request:
    caller: str
    sequences: list[Sequence]  # the samples of the first prompt, then those of the next
    samples: int
    max_new_tokens: int  # the largest
    sampling: Sampling | None  # None is greedy
    stop_ids: set[int]
    cache_dtype: np.dtype
    cache_tokens: int | None
    progress: bool


def checked_request(
    caller: str,
    model: Decoder,
    prompts: Iterable[Any],
    *,
    max_new_tokens: Any,
    samples: int,
    seed: Any,
    stop_ids: Iterable[int] | None,
    cache_dtype: Any,
    cache_tokens: int | None,
    progress: bool,
    **options: Any,
) -> Request:
    check, config = Checker(caller), model.config
    rows = [_checked_prompt(caller, prompt, index, config) for index, prompt in enumerate(prompts)]
    samples = check.integer("samples", samples)
    given = _for_each_prompt(check, "max_new_tokens", max_new_tokens, len(rows))
    limits = [check.integer("max_new_tokens", limit, minimum=0) for limit in given]
    sampling = _checked_sampling(check, len(rows), samples, seed, options)
    stops = _checked_stops(check, config.stop_ids if stop_ids is None else stop_ids)
    cache_dtype = model.dtype if cache_dtype is None else check.dtype("cache_dtype", cache_dtype)
    if cache_dtype not in (model.dtype, *FP8_DTYPES):
        check.fail("cache_dtype", f"be FP8 or the model's {model.dtype}", cache_dtype, TypeError)
    if model.exact and cache_dtype in FP8_DTYPES:
        refuse(check, "FP8 caches")

    sequences: list[Sequence] = []
    for index, (row, names) in enumerate(zip(rows, name_pages(rows), strict=True)):
        end = min(len(row) + limits[index % len(limits)], config.max_positions)
        sequences += [Sequence(index * samples + i, row, names, end) for i in range(samples)]
    return Request(
        caller,
        sequences,
        samples,
        max(limits, default=0),
        sampling,
        {token for token in stops if 0 <= token < config.vocab_size},
        cache_dtype,
        None if cache_tokens is None else check.integer("cache_tokens", cache_tokens),
        check.flag("progress", progress),
    )


def _checked_prompt(caller: str, prompt: Any, index: int, config: Config) -> np.ndarray:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"{caller}: prompts must be a list of lists of token ids; prompt {index} is "
            f"{prompt!r:.40}"
        )
    if ids.size == 0:
        raise ValueError(f"{caller}: prompt {index} is empty; it needs at least one token")
    if ids.size >= config.max_positions:
        raise ValueError(
            f"{caller}: prompt {index} has {ids.size} tokens, which leaves no room in the model's "
            f"context of {config.max_positions}"
        )
    if (bad := ids[(ids < 0) | (ids >= config.vocab_size)]).size:
        raise ValueError(
            f"{caller}: prompt {index} holds id {bad[0]}, outside the model's vocabulary of "
            f"{config.vocab_size}"
        )
    return ids.astype(np.int32)  # a copy, since the caller may reuse its buffer


def _checked_stops(check: Checker, stop_ids: Iterable[int]) -> list[int]:
    if not isinstance(stop_ids, Iterable):
        check.fail("stop_ids", "be a list of token ids", repr(stop_ids), TypeError)
    ids = stop_ids.tolist() if isinstance(stop_ids, jax.Array) else stop_ids
    return [check.integer("stop_ids", token, minimum=NO_TOKEN) for token in ids]


def _check_count(check: Checker, name: str, shape: tuple[int, ...], prompts: int) -> None:
    expected = f"be one value, or one for each of the {prompts} prompts"
    check.that(shape in ((), (prompts,)), name, expected, f"shape {shape}")


def _for_each_prompt(check: Checker, name: str, value: Any, prompts: int) -> list[Any]:
    """One Python value, or one for each."""
    given = np.asarray(value, object if isinstance(value, list | tuple) else None)
    _check_count(check, name, given.shape, prompts)
    return [item.item() if hasattr(item, "item") else item for item in given.ravel()]


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and (
        jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        or (value.dtype == jnp.uint32 and value.shape[-1:] == (2,))
    )


def _key_words(check: Checker, seed: Any) -> np.ndarray:
    """`[..., 2]`. An integer gives those of `jax.random.key`."""
    if _is_key(seed):
        return np.asarray(jax.random.key_data(seed))[..., :2]
    if isinstance(seed, np.ndarray | jax.Array):
        seed = seed.tolist()
    if isinstance(seed, list | tuple | range):
        return np.array([_key_words(check, item) for item in seed] or np.zeros((0, 2)), np.uint32)
    return np.array([0, check.integer("seed", seed, minimum=-(2**63)) % 2**32], np.uint32)


def _checked_sampling(
    check: Checker, prompts: int, samples: int, seed: Any, options: dict[str, Any]
) -> Sampling | None:
    """The options are traced later, where `sample` would clamp a bad one."""
    keys = _key_words(check, seed)
    _check_count(check, "seed", keys.shape[:-1], prompts)
    arrays = {"keys": np.broadcast_to(keys, (prompts, 2))}
    for name, value in options.items():
        given = _for_each_prompt(check, name, value, prompts)
        values = [checked_option(check, name, item) for item in given]
        dtype = np.int32 if name == "top_k" else np.float32
        arrays[name] = np.broadcast_to(np.array(values, dtype), prompts)
    if not arrays["temperature"].any():
        return None
    prompt, sample = np.divmod(np.arange(prompts * samples, dtype=np.uint32), samples)
    counters = np.stack([sample, prompt * (keys.ndim == 1)], -1)
    return Sampling(counters=counters, **{name: array[prompt] for name, array in arrays.items()})
