"""The import order, and the code in the manual."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "jaxkernels"
# A module may import from its own layer and from those before it.
LAYERS = [
    {"_core", "reference"},
    {"ops"},
    {"dsv4", "__init__"},
    {"blocks"},
    {"nnx", "linen"},
    {"models"},
    {"_demo", "cli", "__main__"},
]
LAYER = {name: i for i, names in enumerate(LAYERS) for name in names}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "jaxkernels":
                    yield part if part in LAYER else "__init__"


def test_imports_run_one_way():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert all(LAYER[part] <= LAYER[own] for part in imported_parts(path)), path


def test_the_core_needs_no_extras():
    code = "import sys, jaxkernels.blocks; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"flax", "gguf", "safetensors", "tokenizers", "huggingface_hub"} & set(loaded)


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


# The pages on models download one, so they are among the large tests.
PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.large] * ("models.load" in "".join(blocks)))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := python_blocks(page))
]


@pytest.mark.parametrize("page", PAGES)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in python_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
