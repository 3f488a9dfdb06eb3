"""Installs a wheel, the sdist and the last commit, each into a clean environment outside the
checkout, and runs `jaxkernels demo` there. It needs only the standard library, git and an index.
With ccache on the PATH, the kernels compile once instead of three times.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command):
    print("+", *command, flush=True)
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def environment(name, requirement):
    run(sys.executable, "-m", "venv", name)
    run(f"{name}/bin/pip", "install", "--no-compile", requirement)
    return Path(name, "bin")


def demo(name, requirement):
    output = run(environment(name, requirement) / "jaxkernels", "demo")
    print(output, flush=True)
    assert "cpu: loaded" in output and "plain jax.numpy" not in output
    assert all(f"\n{kernel} " in output for kernel in ("rms_norm", "paged_attention", "sample"))
    shutil.rmtree(name)
    return output


def check_installs():
    run(environment("builder", "build") / "python", "-m", "build", "--outdir", "dist", ROOT)
    (sdist,), (wheel,) = (Path("dist").glob(kind) for kind in ("*.tar.gz", "*.whl"))
    assert "-cp311-abi3-" in wheel.name
    files = zipfile.ZipFile(wheel).namelist()
    assert "jaxkernels/py.typed" in files and all(name.startswith("jaxkernels") for name in files)

    assert "tokens/s" in demo("wheel", f"{wheel}[models]")
    assert "jaxkernels[models]" in demo("sdist", sdist)
    assert "jaxkernels[models]" in demo("git", f"git+{ROOT.as_uri()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.pop("PYTHONPATH", None)
        os.environ["TMPDIR"] = folder
        if shutil.which("ccache"):
            os.environ |= {f"CMAKE_{kind}_COMPILER_LAUNCHER": "ccache" for kind in ("CXX", "CUDA")}
            os.environ["CCACHE_BASEDIR"] = folder
        check_installs()
