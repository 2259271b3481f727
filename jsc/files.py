"""Atomic writes, and the safetensors container that model files and checkpoints share."""

import contextlib
import dataclasses
import glob
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` in one step once the block has written it.

    ``path`` always holds either its old or its new content. Scratch files that a killed process
    left beside it are removed.
    """
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        for stale in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
            stale.unlink(missing_ok=True)


def fingerprint(arrays: dict[str, np.ndarray], text: str = "") -> str:
    """The SHA-256 of ``text`` and of the arrays' names, types, shapes and values."""
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def to_device(array: np.ndarray) -> Any:
    """A JAX array, or the NumPy array itself where JAX would narrow its type."""
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jnp.asarray(array) if fits else array


def to_json(value: Any) -> str:
    """JSON in which arrays are numbers or lists."""

    def plain(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray | jax.Array):
            return item.tolist()
        raise TypeError(f"Metadata is stored as JSON, which cannot hold a {type(item).__name__}.")

    return json.dumps(value, default=plain)


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of file: named arrays and a JSON object, under a version and a checksum."""

    name: str
    version: int

    def write(self, path: PathLike, arrays: dict[str, Any], details: dict[str, Any]) -> None:
        """Write the file atomically."""
        # safetensors copies raw memory, whatever the strides.
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = to_json(details)
        header = {
            "format": self.name,
            "format_version": str(self.version),
            "details": text,
            "sha256": fingerprint(arrays, text),
        }
        content = safetensors.numpy.save(arrays, header)
        with replacing(path) as scratch:
            scratch.write_bytes(content)

    def read(self, path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The arrays and details, or a `ValueError` that says what is wrong with the file."""
        with open(path, "rb") as plain:  # for Python's own errors about folders and missing files
            size = plain.seek(0, os.SEEK_END)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                header = file.metadata() or {}
                self._check(path, header)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a {self.name} file ({error}). The limit is "
                f"100 MB for the header and the file's own {size:,} bytes for its arrays."
            ) from error
        if header.get("sha256") != fingerprint(arrays, header.get("details", "")):
            raise ValueError(f"{path} is damaged: its content does not match its checksum.")
        return arrays, json.loads(header["details"])

    def _check(self, path: PathLike, header: dict[str, str]) -> None:
        if (found := header.get("format")) != self.name:
            raise ValueError(f"{path} is not a {self.name} file: its format is {found!r}.")
        version = header.get("format_version", "")
        if not version.isdecimal() or int(version) < 1:
            raise ValueError(f"{path} is damaged: its format version is {version!r}.")
        if int(version) > self.version:
            raise ValueError(
                f"{path} has format version {version}, newer than the version {self.version} that "
                "this jsc reads. Upgrade jsc."
            )
