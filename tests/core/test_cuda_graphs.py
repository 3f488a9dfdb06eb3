"""Every op, with its first call in the process inside a CUDA graph."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.support import assert_same_bits, compile_for
from tests.support.cases import all_cases

GRAPHS = "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"


def replay_every_op():
    rng = np.random.default_rng(0)
    for case in all_cases():
        draws = [case.arguments(rng, 4) for _ in range(4)]
        graph = compile_for(case.function, *draws[0])
        replays = [graph(*args) for args in draws]
        no_graphs = {"xla_gpu_enable_command_buffer": ""}
        plain = compile_for(case.function, *draws[0], compiler_options=no_graphs)
        assert_same_bits(replays, [plain(*args) for args in draws])


def test_graph_replays_equal_plain_launches():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    command = [sys.executable, "-m", __name__]
    root = Path(__file__).parents[2]
    subprocess.run(command, cwd=root, env={**os.environ, "XLA_FLAGS": GRAPHS}, check=True)


if __name__ == "__main__":
    replay_every_op()
