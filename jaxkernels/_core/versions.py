"""Refuses a JAX that is too old. pip does too, but not when JAX is downgraded later."""

import re

import jax
import jaxlib

OLDEST = "0.10.2"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


for _module in (jax, jaxlib):
    _version = getattr(_module, "__version__", "0")
    if _numbers(_version) < _numbers(OLDEST):
        raise ImportError(
            f"{_module.__name__} {_version} is too old for jaxkernels: "
            f"run pip install -U 'jax>={OLDEST}'"
        )
