"""One script for each figure: ``python -m experiments.NAME``."""
