import ast
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jsc.extras import require

ROOT = Path(__file__).parents[1]
OPTIONAL = {
    *("chex", "flax", "foolbox", "jaxopt", "matplotlib", "mlxtend", "pandas", "PIL"),
    *("sklearn", "spams", "tensorflow", "tensorflow_datasets"),
}
IMPORT = """
import json, os, sys
import jax, optax
def settings():
    return {name: repr(value) for name, value in {**os.environ, **jax.config.values}.items()}
before, modules = settings(), set(sys.modules)
import jsc, jsc.cli
after = settings()
changed = [name for name in before | after if before.get(name) != after.get(name)]
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
print(json.dumps([changed, sorted(set(sys.modules) - modules)]))
"""


def test_import_loads_no_optional_package_and_leaves_jax_alone():
    result = subprocess.run([sys.executable, "-c", IMPORT], cwd=ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    changed, modules = json.loads(result.stdout)
    assert changed == []
    assert "jsc.cli" in modules
    assert not {module.split(".")[0] for module in modules} & {*OPTIONAL, "pooch"}


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    assert require("json", "plots") is json
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"needs matplotlib.*pip install '\.\[plots\]'"):
        require("matplotlib", "plots")


def test_every_extra_that_an_error_names_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    named = {
        node.args[1].value
        for path in (ROOT / "jsc").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("require", "extras.require")
    }
    assert {"plots", "tfds"} <= named <= set(extras)
