"""Labelled data sets, by name or from files. Nothing is ever unpickled."""

from jsc.datasets.api import Dataset, load
from jsc.datasets.named import DownloadError

__all__ = ["Dataset", "DownloadError", "load"]
