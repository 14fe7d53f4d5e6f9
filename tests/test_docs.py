"""The examples in the manual run. Those of one page share their variables.

An example that needs what a test does not have, such as a GPU, goes under the line `<!-- not run -->`.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"(?<!<!-- not run -->\n)```python\n(.*?)```", re.DOTALL)
TESTED_ELSEWHERE = {"folders.md"}  # Beside the tests that can make the files it reads.
PAGES = {
    page.relative_to(ROOT).as_posix(): examples
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name not in TESTED_ELSEWHERE and (examples := EXAMPLE.findall(page.read_text(encoding="utf-8")))
}


def test_examples_are_found():
    assert {"README.md", "docs/loader.md"} <= PAGES.keys()


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOW_DATA", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(PAGES[page]), page, "exec"), {"__name__": "example"})
