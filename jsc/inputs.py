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
    wide = any(array.dtype.kind == "f" and array.dtype.itemsize >= 8 for array in arrays)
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


def pose_function(function: Any, x: ArrayLike) -> tuple[Float[Array, "... d"], int]:
    """Signals for a function from ``(n, d)`` to ``(n, K)`` scores, and ``K``."""
    if not callable(function):
        raise TypeError(f"model must be a jsc.Model or a function; got {type(function).__name__}.")
    x = floats(x, "x")
    if x.shape[-1:] in ((), (0,)):
        raise ValueError(f"x must hold signals, (..., d); got shape {x.shape}.")
    check_rows(x)
    trial = jax.ShapeDtypeStruct((3, x.shape[-1]), x.dtype)
    shape: tuple[int, ...] = getattr(jax.eval_shape(lambda a: function(a), trial), "shape", ())
    if len(shape) != 2 or shape[0] != 3 or shape[1] < 2:
        raise ValueError(
            "model must map (n, d) signals to (n, K) scores with K ≥ 2; "
            f"for {trial.shape} it gave shape {shape}."
        )
    return x, shape[1]


def per_signal(value: ArrayLike, name: str, x: Any) -> Float[Array, "*batch"]:
    """A length that is one scalar or one per signal, as one per signal."""
    value, batch = numbers(value, name), x.shape[:-1]
    if value.shape not in ((), batch):
        raise ValueError(f"{name} must be a scalar or one per signal, {batch}; got {value.shape}.")
    check_positive(value, name, or_zero=True)
    return jnp.broadcast_to(jnp.asarray(value, working_dtype(x)), batch)


def labels(y: ArrayLike, batch: tuple[int, ...], classes: int | None = None) -> Any:
    """One label per signal as integers, each from 0 to ``classes − 1`` where concrete."""
    y = numbers(y, "The labels y")
    if y.shape != batch:
        raise ValueError(f"y must hold one label per signal, shape {batch}; got {y.shape}.")
    if not is_traced(y):
        with jax.ensure_compile_time_eval():
            bad = (y < 0) | (y >= (classes or np.inf)) | (y % 1 != 0)
            wrong = bool(bad.any())
        if wrong:
            top = "K − 1" if classes is None else classes - 1
            raise ValueError(
                f"The labels y must be integers from 0 to {top}; got {y[bad].ravel()[0]} in "
                f"{name_rows(bad)}."
            )
    return y.astype(np.int32)


def check_rows(x: Any, name: str = "x", first: int = 0) -> None:
    """Refuse concrete signals that are not finite, or whose norm is not, naming the rows."""
    if is_traced(x):
        return
    x = np.asarray(x)
    with np.errstate(over="ignore", invalid="ignore"):
        bad = ~np.isfinite(np.einsum("...d,...d->...", x, x))
    if bad.any():
        where = name_rows(bad, first)
        if np.isfinite(x[bad]).all():
            raise ValueError(f"{name} overflows {x.dtype} in {where}. Scale it down.")
        raise ValueError(f"{name} holds NaN or infinity in {where}.")


def name_rows(mask: Any, first: int = 0) -> str:
    """'row 3', or 'rows 3, 5, 8 and 2 more', for an error message."""
    found = np.argwhere(np.atleast_1d(mask)) + first
    names = [str(i[0] if len(i) == 1 else tuple(i)) for i in found[:5].tolist()]
    more = f" and {len(found) - 5} more" if len(found) > 5 else ""
    return f"row{'s' * (len(found) > 1)} {', '.join(names)}{more}"
