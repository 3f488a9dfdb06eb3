"""Loading back ends, falling back without them, and calling their handlers directly."""

import ctypes
import dataclasses
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkernels as jk
from jaxkernels._core import backends, lowering, versions
from jaxkernels._core.description import OPS
from tests.support import assert_same_bits, normal

ROOT = Path(__file__).parents[2]
X = np.ones((3, 8), "float32")


def lower_for(platform, implementation=None):
    jax.clear_caches()
    traced = jax.jit(lambda x: jk.rms_norm(x, implementation=implementation)).trace(X)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_every_op_has_a_kernel_on_every_loaded_back_end():
    plain = {name for name, op in OPS.items() if op.lower is None}
    assert backends.BACKENDS["cpu"].loaded
    assert all(plain <= backend.ops for backend in backends.report() if backend.loaded)


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_gpu_without_its_back_end_warns_once(platform, monkeypatch):
    built = dataclasses.replace(backends.BACKENDS["cpu"], name=platform)
    monkeypatch.setitem(backends.BACKENDS, platform, built)
    assert "@jaxkernels_rms_norm" in lower_for(platform)

    monkeypatch.setattr(backends, "_import", lambda name: __import__(f"not_built{name}"))
    monkeypatch.setitem(backends.BACKENDS, platform, backends._load(platform))
    lowering._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=f"JAXKERNELS_BACKENDS=cpu,{platform}") as caught:
        assert "@jaxkernels_" not in lower_for(platform) + lower_for(platform)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="rms_norm: implementation='native' cannot run"):
        lower_for(platform, "native")


def lines_after_importing(setup, *statements):
    """What the statements print or raise in a new process, after which JAX must still work."""
    attempts = (f"try: {s}\nexcept ImportError as error: print(error)" for s in statements)
    code = "\n".join(
        ["import sys", setup, *attempts, "import jax", "print(jax.numpy.ones(3).sum())"]
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    *lines, total = output.decode().splitlines()
    assert total == "3.0"
    return lines


def test_a_missing_extra_is_one_line_with_the_remedy():
    parts = {"nnx": "flax", "linen": "flax", "models": "models"}
    imports = (f"import jaxkernels.{part}" for part in parts)
    lines = lines_after_importing("sys.modules['flax'] = None", "import jaxkernels", *imports)
    for line, (part, extra) in zip(lines, parts.items(), strict=True):
        assert line.startswith(f"jaxkernels.{part} needs flax") and f"[{extra}]'" in line


def test_a_flax_that_does_not_import_is_one_line_with_the_remedy(tmp_path):
    (tmp_path / "flax.py").write_text("from jax import removed_name")
    (line,) = lines_after_importing(
        f"sys.path.insert(0, {str(tmp_path)!r})", "import jaxkernels.nnx"
    )
    assert "a Flax and a JAX that fit" in line and "removed_name" in line and "[flax]'" in line


def test_an_old_jaxlib_is_one_line_with_the_remedy():
    setup = "import jax, jaxlib; jaxlib.__version__ = '0.9.12'"
    (line,) = lines_after_importing(setup, "import jaxkernels")
    assert "jaxlib 0.9.12" in line and "pip install -U 'jax>=0.10.2'" in line
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert f"jaxlib=={versions.OLDEST}" in project["build-system"]["requires"]
    assert any(d.startswith(f"jax>={versions.OLDEST},") for d in project["project"]["dependencies"])


def test_back_ends_that_cannot_load_are_one_line_each_and_the_ops_still_run(tmp_path):
    (tmp_path / "_rocm.so").write_bytes(b"not a library" * 10)
    setup = f"""
import importlib.util, types
class Finder:
    def find_spec(name, *_):
        if name == "jaxkernels._rocm":
            return importlib.util.spec_from_file_location(name, {str(tmp_path / "_rocm.so")!r})
sys.meta_path.insert(0, Finder)
newer = types.SimpleNamespace(ffi_version=(0, 999), best_instruction_set="baseline")
sys.modules["jaxkernels._cuda"] = sys.modules["jaxkernels._cpu_baseline"] = newer
"""
    *_, cpu, cuda, rocm, verdict, largest = lines_after_importing(
        setup,
        "import jaxkernels.cli; jaxkernels.cli.main(['info'])",
        "import numpy; print(jaxkernels.argmax(numpy.float32([1, 3, 2])))",
    )
    assert re.fullmatch(r"cpu: not loaded, .*newer jaxlib.*upgrade jaxlib.*", cpu)
    assert re.fullmatch(r"cuda: not loaded, .*newer jaxlib.*upgrade jaxlib.*", cuda)
    assert re.fullmatch(r"rocm: not loaded, .*import failed .*_rocm\.so.*reinstall.*", rocm)
    assert verdict.startswith("Ops will use plain jax.numpy")
    assert largest == "1"


@pytest.fixture
def load_cuda_13(monkeypatch, tmp_path):
    """Loads a CUDA back end with no ops, beside a driver that reports a version, or none."""
    open_library = ctypes.CDLL

    def load(version):
        if version:
            source = f'extern "C" int cuDriverGetVersion(int* v) {{ *v = {version}; return 0; }}'
            command = ["c++", "-xc++", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-"]
            subprocess.run(command, input=source, text=True, check=True)
        module = SimpleNamespace(ffi_version=(0, 0), cuda_major=13, constants={}, ops=[])
        monkeypatch.setattr(ctypes, "CDLL", lambda name: open_library(tmp_path / name))
        monkeypatch.setattr(backends, "_import", lambda name: module)
        monkeypatch.setitem(backends.BACKENDS, "cuda", backends._load("cuda"))
        return backends.BACKENDS["cuda"]

    return load


@pytest.mark.parametrize(
    ("version", "detail"),
    [(None, "CUDA 13; no NVIDIA driver was found"), (13000, "CUDA 13"), (14010, "CUDA 13")],
)
def test_cuda_loads_with_no_driver_or_a_new_one(load_cuda_13, version, detail):
    assert load_cuda_13(version) == backends.Backend("cuda", True, detail)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (12080, r"CUDA 12\.8, and this build needs CUDA 13; .* 580 or later, or .*CUDA 12 toolkit"),
        (11040, r"CUDA 11\.4, and this build needs CUDA 13; update the driver to 580 or later\)"),
    ],
)
def test_a_driver_that_is_too_old_is_named_with_the_remedy(load_cuda_13, version, message):
    assert not load_cuda_13(version).loaded
    lowering._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=f"the NVIDIA driver is too old: it has {message}"):
        assert "@jaxkernels_" not in lower_for("cuda")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"result": jnp.zeros((4, 8))}, "y has the wrong size"),
        ({"result": jnp.zeros((3, 8), jnp.bfloat16)}, "y has the wrong type"),
        ({"args": (X, X[0, :4]), "operands": "x weight"}, "weight has the wrong size"),
        ({"operands": "x weight"}, "weight is missing"),
        ({"operands": "z"}, "x is missing"),
        ({"eps": 1}, "eps is missing or of the wrong kind"),
    ],
)
def test_a_direct_call_with_inconsistent_buffers_is_an_error(change, message):
    call = {"op": "rms_norm", "operands": "x", "results": "y", "args": (X,), "result": X}
    call |= {"eps": np.float32(1), "weight_offset": np.float32(0)} | change
    kernel, args = jax.ffi.ffi_call("jaxkernels_rms_norm", call.pop("result")), call.pop("args")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(kernel(*args, **call))


def test_a_cache_that_xla_has_not_aliased_is_copied_first(rng):
    cache, k, slots = normal(rng, (1, 3, 1, 5)), normal(rng, (1, 1, 5)), np.int32([1])
    names = {"operands": "k_cache v_cache k v slots", "results": "k_cache v_cache"}
    kernel = jax.ffi.ffi_call("jaxkernels_write_kv", [jnp.asarray(cache)] * 2)
    results = kernel(cache, cache, k, k, slots, op="write_kv", layout="heads_first", **names)
    assert_same_bits(results, jk.write_kv(jk.KVCache(cache, cache), k, k, slots))
