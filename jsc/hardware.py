"""What the machine offers. Only speed depends on these answers."""

import os
import sys

import jax
from numpy._core._multiarray_umath import __cpu_features__

_INSTRUCTIONS = {"bfloat16": ("AVX512BF16",), "int8": ("AVX512VNNI", "ASIMDDP")}


def cores() -> int:
    """How many CPU cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cores_each() -> int:
    """How many of those each device has to itself."""
    return max(cores() // jax.local_device_count(), 1)


def multiplies_fast(dtype: str) -> bool:
    """Whether the default device has instructions for products in ``"bfloat16"`` or ``"int8"``."""
    return jax.default_backend() != "cpu" or any(map(__cpu_features__.get, _INSTRUCTIONS[dtype]))
