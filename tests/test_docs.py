"""The Python blocks of each page run in order, in one namespace and an empty folder."""

import os
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
NAMED_DATA = re.compile(r"""load\(\s*["'](mnist|fashion_mnist|cifar10)["']""")


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(read(p))], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    text, namespace = read(page), {"__name__": "__main__"}
    if "from flax import" in text:
        pytest.importorskip("flax")
    if folder := os.environ.get("JSC_DATA_DIR"):
        monkeypatch.setenv("JSC_DATA_DIR", folder := os.path.abspath(folder))
    monkeypatch.chdir(tmp_path)
    for block in BLOCK.finditer(text):
        for name in NAMED_DATA.findall(block[1]):
            if not (folder and Path(folder, name).is_dir()):
                pytest.skip(f"The rest of {page.name} needs {name}/ in JSC_DATA_DIR.")
        # Blank lines in front make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_relative_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", read(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_reference_is_current():
    pytest.importorskip("flax")
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert read(script["PAGE"]) == script["render"](), "Run: python docs/make_api.py"
