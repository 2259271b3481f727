"""NumPy archives, as `numpy.savez` and Keras write them."""

import math
import tokenize
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from jsc.datasets.parts import Parts, check_size, checked, reading

_SUFFIXES = {"train": "_train", "test": "_test", "all": ""}


def read(path: Path) -> Parts:
    """The parts in an archive, with their values as stored. Names may be in either case."""
    with reading(path), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy").lower(): info for info in archive.infolist()}
        if len(members) < len(archive.infolist()):
            raise ValueError(f"it holds two arrays of one name among {archive.namelist()}")
        found = {part: s for part, s in _SUFFIXES.items() if {f"x{s}", f"y{s}"} & members.keys()}
        paired = all({f"x{s}", f"y{s}"} <= members.keys() for s in found.values())
        if not found or not paired or ("all" in found and len(found) > 1):
            raise ValueError(
                "it must hold either x and y, or x_train, y_train, x_test and y_test; it holds "
                f"{list(members)}. Save it with numpy.savez(path, x=x, y=y)"
            )
        parts = {
            part: checked(
                _array(archive, members[f"x{suffix}"]),
                _array(archive, members[f"y{suffix}"]),
                suffix,
            )
            for part, suffix in found.items()
        }
    return parts


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    name = member.filename.removesuffix(".npy")
    known = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if not known or member.flag_bits & 1 or member.header_offset < 0:
        raise ValueError(f"{name} is damaged, encrypted or not compressed as NumPy does it")
    with archive.open(member) as file:
        short = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
        try:
            shape, _, dtype = read_header(file)
        except (SyntaxError, TypeError, tokenize.TokenError) as error:
            raise ValueError(f"the header of {name} is damaged") from error
        if dtype.hasobject:
            raise ValueError(
                f"{name} holds Python objects, and jsc never unpickles. Save it as "
                f"{name}.astype({'str' if name[0] in 'yY' else 'float'})"
            )
        check_size(shape, dtype)
        if file.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise EOFError(f"the size of {name} does not match its shape {shape}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
