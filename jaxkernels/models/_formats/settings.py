"""Typed reading of the settings in a model's files."""

import math
from collections.abc import Mapping
from typing import Any

_REQUIRED: Any = object()


class Settings:
    """Values from a user's file. A null is the same as a missing key; errors name file and key.

    It remembers which keys were read, so that none is passed over in silence.
    """

    def __init__(self, values: Mapping[str, Any], origin: object):
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.origin = origin
        self.warnings: list[str] = []  # for `load` to give, as its caller's
        self._prefix = ""
        self._read: set[str] = set()

    def path(self, key: str) -> str:
        return self._prefix + key

    def name(self, key: str) -> str:
        return f"{self.origin}: {self.path(key)}"

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        if key not in self.values:
            if default is _REQUIRED:
                raise ValueError(f"{self.name(key)} is missing")
            return default
        value = self.values[key]
        if kind is float and type(value) is int and abs(value) < 2**1023:
            return float(value)
        if type(value) is not kind:
            raise ValueError(f"{self.name(key)} must be of type {kind.__name__}, got {value!r:.60}")
        return value

    def positive(
        self, key: str, kind: type, default: Any = _REQUIRED, *, limit: float = math.inf
    ) -> Any:
        value = self.get(key, kind, default)
        if key in self.values and not 0 < value < math.inf:
            raise ValueError(f"{self.name(key)} must be positive, got {value}")
        if value is not None and value > limit:
            raise ValueError(f"{self.name(key)} = {value!r:.60} is over the limit of {limit}")
        return value

    def ids(self, key: str) -> tuple[int, ...]:
        """One token id or a list of them."""
        self._read.add(key)
        value = self.values.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise ValueError(f"{self.name(key)} must hold token ids, got {value!r:.60}")
        return tuple(ids)

    def factors(self, key: str) -> tuple[float, ...]:
        values = self.get(key, list)
        if not all(type(value) in (int, float) and 0 < value < 2**1023 for value in values):
            raise ValueError(f"{self.name(key)} must hold positive numbers, got {values!r:.60}")
        return tuple(values)

    def only(self, key: str, *supported: Any) -> None:
        """Refuse a setting that is present with any other value."""
        self._read.add(key)
        if key in self.values and self.values[key] not in supported:
            choices = f" (only {', '.join(map(repr, supported))})" if supported else ""
            raise ValueError(
                f"{self.name(key)} = {self.values[key]!r:.60} is not supported{choices}"
            )

    def set_defaults(self, **defaults: Any) -> None:
        """For the keys that the file leaves out. One that it gives as null stays so."""
        self.values = {k: v for k, v in defaults.items() if k not in self.nulls} | self.values

    def ignore(self, *keys: str) -> None:
        """These say nothing about the computation."""
        self._read.update(keys)

    def unread(self) -> list[str]:
        return sorted(self.values.keys() - self._read)

    def section(self, key: str) -> "Settings":
        """The settings in the dictionary under `key`, if there is one."""
        return self._part(key, self.get(key, dict, {}))

    def under(self, key: str) -> "Settings":
        """The settings whose keys begin with `key` and a dot."""
        start = f"{key}."
        values = {k.removeprefix(start): v for k, v in self.values.items() if k.startswith(start)}
        return self._part(key, values)

    def _part(self, key: str, values: Mapping[str, Any]) -> "Settings":
        part = Settings(values, self.origin)
        part.warnings, part._prefix = self.warnings, f"{self.path(key)}."
        return part
