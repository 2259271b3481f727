"""Import the packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say how to install the ``extra`` that provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name or module}, which the '{extra}' extra provides. "
            f"In your clone of jsc, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
