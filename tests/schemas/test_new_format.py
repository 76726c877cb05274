"""A body format takes one module and one line, as docs/architecture.md says."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_example_format_is_split_redacted_and_sampled(tmp_path):
    [module] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    shutil.copytree(ROOT / "inferlog", tmp_path / "inferlog")
    protocols = tmp_path / "inferlog/schemas/calls/protocols"
    (protocols / "cases.py").write_text(module)
    listing = protocols / "__init__.py"
    listing.write_text(listing.read_text().replace('    "llm",\n', '    "llm",\n    "cases",\n'))

    rules = 'layout = "envelope"\ndrop_fields = ["email"]\nsample_pct = 0\nkeep_when = { age = [41] }'
    (tmp_path / "rules.toml").write_text(f"[models.m]\n{rules}")
    request = {"cases": [{"age": 30, "email": "a@b.org"}, {"age": 41}]}
    shaped = subprocess.check_output(
        [sys.executable, "-m", "inferlog", "shape", "-", "--config", "rules.toml"],
        input=json.dumps({"model": "m", "request": request, "outputs": {"y": [1, 2]}}).encode(),
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    rows = [(line["request"], line["outputs"]) for line in map(json.loads, shaped.splitlines())]
    assert rows == [({"age": 30}, {"y": 1}), ({"age": 41}, {"y": 2})]
