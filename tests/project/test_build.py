"""What the build makes of an nvcc that cannot do the job."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

CMAKE = shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake")
pytestmark = pytest.mark.skipif(CMAKE is None, reason="cmake is not installed")
NVCC = """\
case "$*" in
  *--version*) echo "Cuda compilation tools, release {version}, V{version}.0" ;;
  *) echo '{complaint}' >&2; exit 1 ;;
esac"""


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")

    def run(version, capability, complaint="", backends=""):
        nvcc = NVCC.format(version=version, complaint=complaint)
        for name, script in {"nvcc": nvcc, "nvidia-smi": f"echo {capability}"}.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        env = {key: value for key, value in os.environ.items() if not key.startswith("CUDA")}
        env |= {"PATH": f"{folder}:{env['PATH']}", "CUDACXX": str(folder / "nvcc")}
        command = [CMAKE, "-S", Path(__file__).parents[2], "-B", folder / "out"]
        done = subprocess.run(
            [*command, f"-DPython_EXECUTABLE={sys.executable}"],
            env=env | {"JAXKERNELS_BACKENDS": backends},
            capture_output=True,
            text=True,
        )
        targets = (folder / "out/CMakeFiles/TargetDirectories.txt").read_text
        return done.returncode, " ".join(done.stderr.split()), targets

    return run


@pytest.mark.parametrize(
    ("version", "capability", "complaint", "message"),
    [
        ("11.5", "8.0", "", "is version 11.5, and the CUDA kernels need 12.0"),
        ("12.0", "8.9", "", "is version 12.0, and the CUDA kernels need 12.1"),
        ("12.4", "12.0", "nvcc fatal : Unsupported gpu architecture", "sm_120 (nvcc fatal : Uns"),
        ("12.4", "9.0", 'a.h:1: error: unsupported GNU version; "${x}" \\', "unsupported GNU"),
    ],
)
def test_the_cpu_back_end_is_still_built(configure, version, capability, complaint, message):
    status, printed, targets = configure(version, capability, complaint)
    assert status == 0, printed
    assert message in printed and "set CUDA_HOME" in printed
    assert "/_cpu_baseline.dir" in targets() and "/_cuda.dir" not in targets()


def test_it_is_an_error_if_cuda_was_asked_for(configure):
    status, printed, _ = configure("12.0", "8.9", backends="cpu,cuda")
    assert status != 0
    assert "asks for cuda, but" in printed and "need 12.1" in printed
