"""The data sets that have a name: where they are kept, and where they come from."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jsc.datasets import cifar, idx
from jsc.datasets.parts import Parts


class DownloadError(OSError):
    """A data set is not on disk and could not be downloaded intact."""


class Source(NamedTuple):
    """The address of a set's files, their SHA-256 sums, and the reader of their folder."""

    url: str
    checksums: dict[str, str]
    read: Callable[[Path], Parts]


def _idx_files(*checksums: str) -> dict[str, str]:
    kinds = ("images-idx3", "labels-idx1")
    names = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in kinds]
    return dict(zip(names, checksums, strict=True))


_CIFAR10 = "cifar-10-binary.tar.gz"

SOURCES = {
    "mnist": Source(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        _idx_files(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        idx.read_folder,
    ),
    "fashion_mnist": Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        idx.read_folder,
    ),
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {_CIFAR10: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        lambda folder: cifar.read(folder / _CIFAR10),
    ),
}


def read(name: str, data_dir: Path | None) -> Parts:
    """Read a named set, first downloading the files that its folder lacks.

    Only downloads are held to the checksums: local copies are often recompressed.
    """
    import pooch  # slow to import, and few programs need it

    source, folder = SOURCES[name], _folder(name, data_dir or pooch.os_cache("jsc"))
    for file, checksum in source.checksums.items():
        plain = file.replace("ubyte.gz", "ubyte")
        if any((folder / copy).is_file() for copy in (file, plain, plain.replace("-idx", ".idx"))):
            continue
        try:
            pooch.retrieve(source.url + file, f"sha256:{checksum}", file, folder, progressbar=True)
        except (OSError, ValueError) as error:
            raise DownloadError(
                f"{folder} lacks {file}, and downloading {source.url}{file} failed: {error} "
                f"Try again, or set JSC_DATA_DIR to a folder that holds {name}/."
            ) from error
    return source.read(folder)


def _folder(name: str, data_dir: Path) -> Path:
    """``data_dir/name``, or ``data_dir`` if that is the set's own folder."""
    for folder in (data_dir / name, data_dir / name.replace("_", "-"), data_dir):
        if folder.is_dir() and folder.resolve().name.replace("-", "_") == name:
            return folder
    return data_dir / name
