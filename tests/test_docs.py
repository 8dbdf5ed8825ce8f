"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md"))}


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, path in PAGES.items() if "```python" in path.read_text()])
def test_python_examples(name, tmp_path, plain_environment):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[name].read_text(), re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, env=plain_environment, check=True)


@pytest.mark.parametrize(
    ("script", "data", "rows"),
    [("tumours", None, 569), ("birds", "CUB_200_2011", 1000), ("cebab", "CEBaB/CEBaB-v1.1", 15_090)],
)
def test_example_tables(request, tmp_path, script, data, rows):
    folder = [request.getfixturevalue("data_folder") / data] if data else []
    if data and not folder[0].is_dir():
        pytest.skip(f"needs {data} in EXCAVATE_DATA")
    subprocess.run([sys.executable, ROOT / "examples" / f"{script}.py", *folder, tmp_path / "table.csv"], check=True)
    assert (tmp_path / "table.csv").read_text().count("\n") > rows
