"""What dense attention's GPU kernels need from Python."""

from typing import Any


def scratch(**_: Any) -> int:
    """The bytes of scratch for a call. A backward call's arguments have `out_grad`."""
    return 16
