"""``python -m jsc``: the same as the ``jsc`` command."""

from jsc.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
