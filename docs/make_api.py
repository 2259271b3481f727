"""Write docs/api.md from the docstrings: ``python docs/make_api.py``. Needs the flax extra."""

import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = ("jsc", "jsc.training", "jsc.datasets", "jsc.synthetic", "jsc.plots")
ADAPTERS = ("jsc.sklearn", "jsc.flax")
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Raises|Example):\n((?:    .*\n|\n(?=    ))+)", re.M
)


def render() -> str:
    """The whole page."""
    parts = ["# API reference", "Built from the docstrings by `python docs/make_api.py`."]
    for module in map(importlib.import_module, MODULES + ADAPTERS):
        parts += [f"## `{module.__name__}`", _markdown(module)]
        for name, value in _public(module):
            parts += _entry(f"{module.__name__}.{name}", value)
    return "\n\n".join(parts) + "\n"


def _public(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """What a package exports, or what a plain module defines."""
    for name, value in sorted(vars(module).items(), key=lambda item: item[0].lower()):
        own = hasattr(module, "__path__") or getattr(value, "__module__", "") == module.__name__
        if own and not name.startswith("_") and not inspect.ismodule(value):
            yield name, value


def _entry(name: str, value: Any) -> list[str]:
    if not callable(value):
        return [f"### `{name}`", f"The constant `{value!r}`."]
    parts = [f"### `{name}`"]
    if not (inspect.isclass(value) and issubclass(value, Exception | tuple)):
        parts.append(f"```text\n{_call(name, value)}\n```")
    parts.append(_markdown(value))
    # A solver's methods are for writing new solvers, not for calling.
    if inspect.isclass(value) and not hasattr(value, "max_steps"):
        for member, method in vars(value).items():
            function = method.fget if isinstance(method, property) else method
            if inspect.isfunction(function) and member[0] != "_" and function.__doc__:
                usage = _call(member, functools.partial(method, 0)) if callable(method) else member
                parts.append(f"**`.{usage}`**: {_markdown(function)}")
    return parts


def _call(name: str, function: Any) -> str:
    """The signature with defaults but no annotations, which print differently across versions."""
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = name + str(inspect.Signature(plain))
    return textwrap.fill(
        re.sub(r"<function (\w+) at \w+>", r"\1", text), 96, subsequent_indent="    "
    )


def _markdown(value: Any) -> str:
    text = re.sub(r"``([^`]+)``", r"`\1`", inspect.cleandoc(value.__doc__))
    return _SECTION.sub(_section, text + "\n").strip()


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2])
    if title == "Example":
        return f"```pycon\n{body}```\n"
    if title != "Returns":
        body = re.sub(
            r"^    ", "  ", re.sub(r"^([\w*][\w, *]*):", r"- `\1`:", body, flags=re.M), flags=re.M
        )
    return f"{title}:\n\n{body}"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
