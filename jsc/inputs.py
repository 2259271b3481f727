"""Turn what users pass into working arrays, or say what is wrong with it.

Shapes are always checked. Values are checked where they are concrete; compiled code turns
invalid traced values into NaN codes, ``ABSTAIN`` and radius 0.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

ArrayLike = Any
"""A JAX or NumPy array, a number or nested lists of numbers."""


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is under a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def numbers(value: ArrayLike, name: str) -> Any:
    """``value`` as a JAX or NumPy array of real numbers, with no change of type."""
    if not isinstance(value, jax.Array):
        value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, not {value.dtype}.")
    return value


def working_dtype(*arrays: Any) -> np.dtype:
    """float64 if an array has that type and JAX allows it, otherwise float32."""
    wide = any(array.dtype == np.float64 for array in arrays)
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def cast(array: Any, dtype: np.dtype) -> Any:
    """Change the type only if needed. NumPy arrays stay on the host until a compiled call."""
    return array if array.dtype == dtype else array.astype(dtype)


def floats(value: ArrayLike, name: str) -> Float[Array, "..."]:
    """``value`` as a JAX array of the working type."""
    array = numbers(value, name)
    return jnp.asarray(array, working_dtype(array))


def check_dictionary(dictionary: Any) -> None:
    """Refuse anything but a non-empty matrix."""
    if dictionary.ndim != 2 or 0 in dictionary.shape:
        raise ValueError(
            "The dictionary must be a non-empty (d, p) matrix with atoms as columns; "
            f"got shape {dictionary.shape}."
        )


def check_signals(dictionary: Any, x: Any) -> None:
    """Refuse signals that the dictionary cannot encode, with the likely remedy."""
    d, p = dictionary.shape
    if x.shape[-1:] == (d,):
        return
    if any(np.prod(x.shape[axis:]) == d for axis in range(x.ndim - 1)):
        remedy = f"Flatten the images with jsc.normalize(x) or x.reshape(-1, {d})."
    elif x.shape[-1:] == (p,):
        remedy = "Atoms are columns here: transpose the dictionary (pass dictionary.T)."
    elif x.shape[:1] == (d,):
        remedy = "Signals are rows here: pass x.T."
    else:
        remedy = f"Signals must have shape (..., {d})."
    raise ValueError(
        f"x of shape {x.shape} does not fit a dictionary of shape {dictionary.shape}. {remedy}"
    )


def check_finite(value: Any, name: str) -> None:
    """Refuse a concrete array that holds NaN or infinity."""
    if not is_traced(value) and not np.isfinite(value).all():
        raise ValueError(f"{name} must be finite; it holds NaN or infinity.")


def check_positive(value: Any, name: str, *, or_zero: bool = False) -> None:
    """Refuse a concrete value that is not finite and positive."""
    if is_traced(value):
        return
    value = np.asarray(value)
    good = np.isfinite(value) & (value >= 0 if or_zero else value > 0)
    if not good.all():
        wanted = "zero or positive" if or_zero else "positive"
        raise ValueError(f"{name} must be finite and {wanted}; got {value[~good].flat[0]}.")


def check_count(value: Any, name: str, least: int = 1) -> None:
    """Refuse anything but a whole number of at least ``least``."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}.")


def check_rows(x: Any, name: str = "x") -> None:
    """Refuse concrete signals that are not finite, or whose norm is not, naming the rows."""
    if is_traced(x):
        return
    x = np.asarray(x)
    with np.errstate(over="ignore", invalid="ignore"):
        bad = ~np.isfinite(np.einsum("...d,...d->...", x, x))
    if bad.any():
        if np.isfinite(x[bad]).all():
            raise ValueError(f"{name} overflows {x.dtype} in {name_rows(bad)}. Scale it down.")
        raise ValueError(f"{name} holds NaN or infinity in {name_rows(bad)}.")


def name_rows(mask: Any) -> str:
    """'row 3', or 'rows 3, 5, 8 and 2 more', for an error message."""
    found = np.argwhere(np.atleast_1d(mask))
    names = [str(i[0] if len(i) == 1 else tuple(i)) for i in found[:5].tolist()]
    more = f" and {len(found) - 5} more" if len(found) > 5 else ""
    return f"row{'s' * (len(found) > 1)} {', '.join(names)}{more}"
