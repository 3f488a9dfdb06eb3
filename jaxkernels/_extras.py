"""The check that an optional part's dependencies are installed."""

from importlib import import_module
from importlib.util import find_spec


def require(part: str, extra: str, flax_api: str, *modules: str) -> None:
    remedy = f"install with pip install 'jaxkernels[{extra}]'"
    if missing := [module for module in ("flax", *modules) if find_spec(module) is None]:
        raise ImportError(f"{part} needs {', '.join(missing)}: {remedy}")
    try:
        import_module(flax_api)
    except (ImportError, AttributeError) as error:  # Flax uses JAX's private names.
        raise ImportError(f"{part} needs a Flax and a JAX that fit ({error}): {remedy}") from error
