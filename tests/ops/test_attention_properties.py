"""Dense attention's results and gradients against float64, on problems drawn from seeds.

`make test-deep` takes five times as many. A failure prints its problem.
"""

import jax
import numpy as np
import pytest

from tests import support
from tests.support import assert_same_bits, normal
from tests.support.dense_attention import Problem, only_on_a_gpu

# Seeds take these in turn, so that any 24 in a row have each pair of head sizes in each type. Those
# that are None are drawn.
DTYPES = ("bfloat16", "float16", "float32")
DIMS = ((64, 64), (128, 128), (192, 128), (256, 256), (192, 192), None, None, (264, 272))
OTHER_DIMS = (20, 32, 33, 40, 64, 65, 80, 96, 128, 130, 200, 256)
LENGTHS = (1, 2, 17, 47, 63, 64, 65, 100, 127, 128, 129, 191, 193, 255, 256, 257, 300, 385, 400)
HEADS = ((1, 1), (2, 2), (2, 1), (3, 1), (4, 1), (4, 2), (6, 2), (7, 1), (8, 1))
SEEDS = range(8 * support.SEEDS.start, 8 * support.SEEDS.stop)
# Of pairs times head sizes in a problem, which the emulator's time follows.
MOST_WORK = 6e7

ISAS = ["best", "portable"] if jax.default_backend() == "gpu" else ["best"]


@pytest.fixture(params=ISAS)
def every_gpu_kernel(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("JAXKERNELS_GPU_ISA", "portable")


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def segments(rng, length):
    positions = np.arange(length)
    packed = np.searchsorted(np.sort(rng.integers(0, length, pick(rng, 1, 3, 20))), positions)
    layouts = {
        "packed": packed,
        "on the edges of tiles": positions // pick(rng, 64, 128),
        "unsorted": rng.permutation(21)[packed] - 10,
        "coming back": packed % 2,
        "padded at both ends": np.where(packed % max(packed[-1], 1) == 0, -1, packed),
        "scattered": rng.integers(0, 3, length),
        "far apart": np.array([-(2**31), 2**31 - 1, 0])[packed % 3],
    }
    return pick(rng, *layouts.values()).astype(np.int32)


def mask(rng, *whole):
    """Each axis is whole or broadcast. Blocks hide whole tiles, whole rows and parts of both."""
    shape = [pick(rng, n, n, 1) if n > 8 else pick(rng, n, 1) for n in whole]
    block, density = pick(rng, 1, 1, 50, 64, 128), pick(rng, 0.5, 0.7, 0.97)
    coarse = rng.random((*shape[:-2], *(-(-n // block) for n in shape[-2:]))) < density
    coarse[..., -1, -1] = True
    rows, columns = (np.arange(n) // block for n in shape[-2:])
    return coarse[..., rows[:, None], columns].astype(pick(rng, bool, bool, np.int32, np.float32))


def draw(rng, dtype, dims, queries, keys, batch, heads):
    def sometimes(share):
        return rng.random() < share

    options = {"causal": sometimes(0.6)}
    if options["causal"] and sometimes(0.4):
        options["window"] = pick(rng, 1, 5, 64, 65, 128, 200, keys // 3 + 1)
    if sometimes(0.3):
        options["softcap"] = pick(rng, 2.0, 30.0)
    if sometimes(0.3):
        options["scale"] = pick(rng, -1.0, 0.0, 0.5, 1.5) * dims[0] ** -0.5
    if queries == keys and sometimes(0.7):
        options["segment_ids"] = np.stack([segments(rng, keys) for _ in range(batch)])
    if sometimes(0.4):
        options["mask"] = mask(rng, batch, heads[0], queries, keys)
    if sometimes(0.4):
        options["sinks"] = 2 * normal(rng, heads[0], pick(rng, "float32", dtype))
    sizes = {"batch": (batch,), "heads": heads, "dims": dims}
    problem = Problem.draw(rng, dtype, queries, keys, **sizes, **options)
    if sometimes(0.5):
        problem.lse_grad = None
    print(problem)
    return problem


def small_problem(seed):
    rng = np.random.default_rng(seed)
    dims = DIMS[seed % len(DIMS)] or (pick(rng, *OTHER_DIMS), pick(rng, *OTHER_DIMS))
    queries = pick(rng, *LENGTHS, *LENGTHS[6:])
    keys = pick(rng, queries, queries, pick(rng, *LENGTHS))
    room = max(MOST_WORK / (queries * keys * sum(dims)), 2)
    heads = pick(rng, *(pair for pair in HEADS if pair[0] <= room))
    batch = pick(rng, *(n for n in (1, 2, 3) if n * heads[0] <= room))
    return draw(rng, DTYPES[seed % len(DTYPES)], dims, queries, keys, batch, heads)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_kernels_match_float64(seed, every_gpu_kernel):
    small_problem(seed).check()


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_the_reference_matches_float64(seed):
    small_problem(seed).check("reference")


@only_on_a_gpu
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_more_tiles_than_multiprocessors_match_float64_and_repeat(seed, every_gpu_kernel):
    rng = np.random.default_rng([seed, 1])
    queries = pick(rng, 2048, 2200, 2561)
    keys = pick(rng, queries, queries, queries, 1000, 3001)
    heads = pick(rng, (8, 2), (5, 5), (6, 1))
    problem = draw(rng, pick(rng, *DTYPES[:2]), DIMS[seed % 4], queries, keys, 2, heads)
    assert_same_bits(problem.check(), problem.run())
