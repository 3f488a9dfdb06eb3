"""The manual's code blocks and links. Those that download or compile are large tests."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jaxkernels import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INDEX = ROOT / "docs" / "index.md"
WORKED_EXAMPLE = ROOT / "docs" / "adding-an-op.md"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
SOURCE_PATH = re.compile(r"`([\w/]+(?:\.(?:py|h|cc|cu)(?=`)|(?=/`)))")


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for language, code in found if language in languages]


def test_no_block_is_of_a_kind_that_these_tests_pass_by():
    for page in PAGES:
        languages = {language for language, _ in BLOCK.findall(page.read_text(encoding="utf-8"))}
        assert languages <= {"python", "cpp" if page == WORKED_EXAMPLE else "sh", "text"}, page


def programs():
    """A page's blocks are one program. The part before it downloads a model is a quick test too."""
    for page in PAGES:
        code = [] if page == WORKED_EXAMPLE else blocks(page, "python")
        offline = list(itertools.takewhile(lambda block: "models.load" not in block, code))
        if offline:
            yield pytest.param(page, offline, id=page.name)
        if offline != code:
            yield pytest.param(page, code, id=f"{page.name} with a model", marks=pytest.mark.large)


@pytest.mark.parametrize(("page", "code"), list(programs()))
def test_python_blocks_run(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in code:
        exec(compile(block, page.name, "exec"), namespace)


def make_targets():
    return set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def shell_commands():
    for page in PAGES:
        for block in blocks(page, "sh"):
            for command in re.split(r"\n|&&", block.replace("\\\n", "")):
                words = shlex.split(command, comments=True)
                while words and re.match(r"[A-Z_]+=", words[0]):
                    del words[0]
                if words:
                    large = words[:2] in (["jaxkernels", "generate"], ["jaxkernels", "demo"])
                    yield pytest.param(words, id=" ".join(words), marks=[pytest.mark.large] * large)


@pytest.mark.parametrize("words", list(shell_commands()))
def test_shell_commands(words, monkeypatch):
    """Ours are run. Those that build, install or run this suite must name things that exist."""
    program, *arguments = words
    if program == "jaxkernels":
        monkeypatch.setattr(cli, "_keep_compiled_programs", lambda: None)
        assert cli.main(arguments) == 0
    elif program == "make":
        assert set(arguments) <= make_targets()
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert set(re.findall(r"\[(\w+)\]", arguments[-1])) <= set(project["optional-dependencies"])
    else:
        assert program.endswith("python") and arguments[0] == "-m"
        assert arguments[1] == "pytest" or (ROOT / arguments[1]).is_dir()
        assert all((ROOT / word).exists() for word in arguments if word.startswith("tests/"))


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not on the PATH")
def test_the_worked_example_builds_and_passes_its_tests(tmp_path):
    def run(*command):
        environment = os.environ | {"JAXKERNELS_CPU_ISA": "baseline", "JAX_PLATFORMS": "cpu"}
        environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    for name in ("cmake", "jaxkernels", "tests", "xla_ffi"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for block in blocks(WORKED_EXAMPLE, "python", "cpp"):
        path = tmp_path / block.split()[1]
        path.parent.mkdir(exist_ok=True)
        path.write_text(block, encoding="utf-8")

    options = {"JAXKERNELS_BACKENDS": "cpu", "Python_EXECUTABLE": sys.executable}
    options["CMAKE_LIBRARY_OUTPUT_DIRECTORY"] = tmp_path / "jaxkernels"
    run("cmake", "-B", "build", *(f"-D{name}={value}" for name, value in options.items()))
    run("cmake", "--build", "build", "--target", "_cpu_baseline", "-j", "2")
    tests = "tests/ops/test_quick_gelu.py", "tests/core"
    # Without -S, an editable install would send the imports back to this checkout.
    run(sys.executable, "-S", "-m", "pytest", "-q", *tests, "-k", "quick_gelu")
    if shutil.which("nvcc"):
        flags = "-std=c++17", "-arch=sm_80", "--expt-relaxed-constexpr", "-Ixla_ffi"
        run("nvcc", *flags, "-c", "xla_ffi/ops/quick_gelu/gpu.cu")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        text = BLOCK.sub("", page.read_text(encoding="utf-8"))
        for path, anchor in re.findall(r"(?<!!)\[[^]]*\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_the_readme_and_the_index_list_every_page():
    readme, index = (page.read_text(encoding="utf-8") for page in (PAGES[0], INDEX))
    for page in PAGES[1:]:
        assert f"(docs/{page.name})" in readme
        assert page == INDEX or f"({page.name})" in index


def test_the_source_files_and_make_targets_that_pages_name_exist():
    folders = "bench", "examples", "jaxkernels", "tests", "xla_ffi"
    found = (path for name in folders for path in (ROOT / name, *(ROOT / name).rglob("*")))
    paths = [f"/{path.relative_to(ROOT)}" for path in found]
    not_in_a_clone = {"bench/quick_gelu.py", "dist"}
    for page in PAGES:
        text = BLOCK.sub("", page.read_text(encoding="utf-8"))
        for name in set(SOURCE_PATH.findall(text)) - not_in_a_clone:
            assert any(path.endswith(f"/{name}") for path in paths), (page, name)
        assert set(re.findall(r"`make ([\w-]+)`", text)) <= make_targets(), page
