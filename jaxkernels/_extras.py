"""The check that an optional part's dependencies are installed."""

from importlib.util import find_spec


def require(part: str, extra: str, *modules: str) -> None:
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ImportError(
            f"{part} needs {', '.join(missing)}: install with pip install 'jaxkernels[{extra}]'"
        )
