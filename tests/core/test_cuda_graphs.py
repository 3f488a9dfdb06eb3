"""Every op, forward and backward, with its first call in the process inside a CUDA graph.

XLA calls a graph a command buffer, and silently does without one where it cannot make one. Its
dumps show which calls it put in a graph, and its log shows each launch of a graph.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.support import assert_same_bits, compile_for, kernels
from tests.support.cases import all_cases

ENVIRONMENT = {
    "XLA_FLAGS": "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL"
    " --xla_gpu_graph_min_graph_size=1",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # A cached program leaves no dump.
    "TF_CPP_MIN_LOG_LEVEL": "0",
    "TF_CPP_VMODULE": "command_buffer_thunk=3",
}
LAUNCH = r"Execute command buffer.*num_executions="
REPLAYS = 4
ONLY_XLA = {"embedding", "linear"}  # On a GPU, these cases are its gather and its product.


def calls_in_graphs(dump):
    """A dump lists one thunk a line, as in `000: kCustomCall`, indented below its container."""
    containers, count = [], 0
    for indent, kind in re.findall(r"^([ \t]*)(?:\d+: )?(k[A-Z]\w*)", dump, re.M):
        containers = [(depth, outer) for depth, outer in containers if depth < len(indent)]
        count += kind == "kCustomCall" and any(outer == "kCommandBuffer" for _, outer in containers)
        containers.append((len(indent), kind))
    return count


def compile_and_dump(function, args, **options):
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_for(function, *args, compiler_options={"xla_dump_to": folder, **options})
        dumps = Path(folder).glob("*thunk_sequence_after_thunk_passes*")
        return compiled, "\n".join(path.read_text() for path in dumps)


def with_gradients(case):
    # A table's gradient is a scatter, whose sums have no fixed order.
    moved = [i for i in case.differentiable if case.token_axes[i] is not None]
    if case.inference_only or not moved:
        return case.function

    def function(*args):
        results, pull_back = jax.vjp(case.function, *args)
        gradients = pull_back(results)
        return results, [gradients[i] for i in moved]

    return function


def replay_every_op():
    rng = np.random.default_rng(0)
    for case in all_cases():
        function, draws = with_gradients(case), [case.arguments(rng, 4) for _ in range(REPLAYS)]
        graph, dump = compile_and_dump(function, draws[0])
        assert calls_in_graphs(dump) >= kernels(graph).total(), f"{case.name}:\n{dump}"
        print(f"\nreplaying {case.name} {kernels(graph).total()}", file=sys.stderr, flush=True)
        replays = jax.block_until_ready([graph(*args) for args in draws])
        print("\nreplayed", file=sys.stderr, flush=True)
        plain, dump = compile_and_dump(function, draws[0], xla_gpu_enable_command_buffer="")
        assert not calls_in_graphs(dump), f"{case.name}:\n{dump}"
        assert_same_bits(replays, [plain(*args) for args in draws])


def test_graphs_hold_every_kernel_and_equal_plain_launches():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    run = subprocess.run(
        command, cwd=root, env=os.environ | ENVIRONMENT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-5000:]
    logs = re.findall(r"^replaying (\w+) (\d+)$(.*?)^replayed$", run.stderr, re.M | re.S)
    assert len(logs) == len(all_cases())
    assert {name for name, count, _ in logs if count == "0"} <= ONLY_XLA
    for name, _, log in logs:
        # XLA may run a program once without its graph, to warm it up.
        assert len(re.findall(LAUNCH, log)) >= REPLAYS - 1 or name in ONLY_XLA, f"{name}: {log}"


if __name__ == "__main__":
    replay_every_op()
