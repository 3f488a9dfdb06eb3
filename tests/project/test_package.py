"""The import order, and the public names."""

import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

from tests import api_page

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "jaxkernels"
# A part may import from the layers before its own.
LAYERS = [
    {"_core", "_extras"},
    {"arrays"},
    {"reference"},
    {"ops"},
    {"dsv4", "__init__"},
    {"blocks", "_flax"},
    {"nnx", "linen"},
    {"models"},
    {"_demo", "cli", "__main__"},
]
NEIGHBOURS = {"__init__": {"dsv4"}, "cli": {"_demo"}, "__main__": {"cli"}}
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
        allowed = {own}.union(*LAYERS[: LAYER[own]], NEIGHBOURS.get(own, ()))
        assert set(imported_parts(path)) <= allowed, path


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imported_modules(path, modules):
    """Those imported inside functions or only for type checking count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)


def test_no_modules_import_each_other_in_a_cycle():
    modules = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    graph = {name: set(imported_modules(path, modules)) for name, path in modules.items()}
    assert "jaxkernels._core.op" in graph["jaxkernels._core"]
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the cycle.


def test_only_one_module_uses_jaxs_internals():
    users = [path.name for path in PACKAGE.rglob("*.py") if "jax._src" in path.read_text()]
    assert users == ["jax_internals.py"]


def test_the_core_needs_no_extras():
    code = "import sys, jaxkernels.blocks; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"flax", "gguf", "safetensors", "tokenizers", "huggingface_hub"} & set(loaded)


def test_the_public_api_is_the_one_in_the_manual():
    """A released name may only gain keywords. After that, run `python -m tests.api_page`."""
    assert api_page.render().splitlines() == api_page.PAGE.read_text(encoding="utf-8").splitlines()


def test_nothing_else_looks_public():
    for module in api_page.MODULES:
        if module.__name__ != "jaxkernels.blocks":  # which holds its own code, and so its imports
            names = (name for name, x in vars(module).items() if not inspect.ismodule(x))
            assert {name for name in names if name[0] != "_"} <= set(module.__all__)
