"""The examples in the manual run. Those of one page share their variables."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/engine.md", "docs/vision.md"])
def test_examples_run(page, mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOW_DATA", str(tmp_path))
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {"__name__": "example"})
