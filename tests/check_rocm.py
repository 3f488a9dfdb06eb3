"""Checks a built ROCm module as far as one can without an AMD GPU. `make rocm-check` runs it.

python -m tests.check_rocm BUILD_FOLDER
"""

import importlib.util
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

ARCHITECTURES = re.split("[,;]", os.environ.get("HIPARCHS") or "gfx90a,gfx942")
# Kernels that must use MFMA, by a pattern that each one's demangled name matches.
MATRIX_KERNELS = {
    "paged decode": r"::DecodeKernel<",
    "paged prefill": r"::PrefillKernel<",
    "dense attention": r"::PassKernel<",
    "sparse attention": r"::SparseAttentionKernel<",
    "small-batch linear": r"::FewTokensKernel<",
    "matrix product": r"::GemmKernel<",
    "small-batch dense linear": r"::DenseKernel<",
}
# Those that must also fit in their registers.
COMMON_HEAD_SIZES = r"Format<[^<>]*, (64|128)>"


def llvm(tool, *arguments):
    """Runs one of the tools that lie beside the HIP compiler."""
    root = os.environ.get("ROCM_PATH", "/opt/rocm")
    compiler = shutil.which(os.environ.get("HIPCXX", f"{root}/llvm/bin/clang++"))
    command = [Path(compiler).resolve().with_name(f"llvm-{tool}"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def code_objects(library):
    """Each (architecture, ELF file) in the library's clang offload bundles."""
    for bundle in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", library):
        (entries,), at = struct.unpack_from("<Q", library, bundle.end()), bundle.end() + 8
        for _ in range(entries):
            offset, size, length = struct.unpack_from("<QQQ", library, at)
            at += 24 + length
            if target := re.search(rb"gfx\w+", library[at - length : at]):
                start = bundle.start() + offset
                yield target[0].decode(), library[start : start + size]


def kernels_of(code):
    """Each kernel's numeric metadata, with its name and whether it has an MFMA instruction."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        notes, listing = llvm("readelf", "--notes", file.name), llvm("objdump", "-d", file.name)
    parts = re.split(r"^[0-9a-f]+ <(\w+)>:$", listing, flags=re.MULTILINE)
    bodies = dict(zip(parts[1::2], parts[2::2], strict=True))
    for entry in re.split(r"^  - (?=\.agpr_count|\.args)", notes, flags=re.MULTILINE)[1:]:
        symbol = re.search(r"\.symbol: +(\w+)\.kd", entry)[1]
        numbers = {key: int(n) for key, n in re.findall(r"^    \.(\w+): +(\d+)$", entry, re.M)}
        yield numbers | {
            "name": llvm("cxxfilt", symbol).strip(),
            "mfma": "v_mfma" in bodies[symbol],
        }


def kernel_problems(kernels):
    for kernel in kernels:
        if kernel["wavefront_size"] != 64:
            yield f"{kernel['name']} does not have 64 lanes"
    for family, pattern in MATRIX_KERNELS.items():
        members = [kernel for kernel in kernels if re.search(pattern, kernel["name"])]
        if not members:
            yield f"there is no {family} kernel"
        for kernel in members:
            if not kernel["mfma"]:
                yield f"{kernel['name']} has no v_mfma instruction"
            # A kernel can use scratch memory without spilling, for an array that it indexes.
            spills, scratch = kernel["vgpr_spill_count"], kernel["private_segment_fixed_size"]
            if (spills or scratch) and re.search(COMMON_HEAD_SIZES, kernel["name"]):
                yield f"{kernel['name']} spills {spills} registers and has {scratch} B of scratch"


def registration_problems(module):
    sys.modules["jaxkernels._rocm"] = module
    if importlib.util.find_spec("_cuda"):  # from `make cuda-check`
        sys.modules["jaxkernels._cuda"] = importlib.import_module("_cuda")
    from jaxkernels._core.backends import BACKENDS
    from tests.support.cases import all_cases

    if not BACKENDS["rocm"].loaded:
        yield f"the module does not register: {BACKENDS['rocm'].detail}"
        return
    for other in BACKENDS.values():
        if other.loaded and (different := other.ops ^ BACKENDS["rocm"].ops):
            yield f"it and the {other.name} back end differ in {sorted(different)}"
    called = set()
    for case in all_cases():
        native = jax.jit(partial(case.function, implementation="native"))
        traced = native.trace(*case.arguments(np.random.default_rng(0), 4))
        text = traced.lower(lowering_platforms=("rocm",)).as_text()
        called.update(re.findall(r"custom_call @jaxkernels_(\w+)", text))
    if not called or not called <= BACKENDS["rocm"].ops:
        yield f"the ops lower to {sorted(called)}, which are not all among its targets"


def main(folder):
    sys.path.insert(0, folder)
    module = importlib.import_module("_rocm")
    problems = list(registration_problems(module))
    objects = list(code_objects(Path(module.__file__).read_bytes()))
    for architecture in ARCHITECTURES:
        kernels = [
            k for target, code in objects if target == architecture for k in kernels_of(code)
        ]
        problems += [f"{architecture}: {problem}" for problem in kernel_problems(kernels)]
        print(
            f"{architecture}: {len(module.ops)} targets, {len(kernels)} kernels,"
            f" {sum(kernel['mfma'] for kernel in kernels)} with MFMA,"
            f" {sum(kernel['private_segment_fixed_size'] > 0 for kernel in kernels)} with scratch"
        )
    return "\n".join(problems) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
