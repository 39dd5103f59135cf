"""The output that the manual shows is true, and its notebooks run."""

import ast
import re

import jupytext
import pytest
from manual import PAGES, ROOT, first_untrue, run_python_blocks, transcript
from nbclient import NotebookClient

import ntklab

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.py"))
# The code of development.md extends ntklab, and test_recipes.py runs it.
PAGES_WITH_CODE = [
    page
    for page in PAGES
    if re.search("```(console|python)", page.read_text("utf-8")) and page.stem != "development"
]


@pytest.mark.parametrize(
    ("shown", "is_true"),
    [
        ("drift 0.212 ...\nVerdict:\n lazy", True),
        ("drift 0.22 1,020", True),
        ("drift 0.25", False),
        ("Verdict: not lazy", False),
        ("Verdict: lazy ... drift", False),
        ("width^0.50", False),
    ],
)
def test_shown_output_is_compared_with_the_real_one(shown, is_true):
    real = " drift   0.2123  1024\n ───\nwidth^-0.50\nVerdict: lazy"
    assert (first_untrue(shown, real) is None) == is_true


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.stem)
def test_a_page_shows_what_its_commands_print_and_its_python_runs(page, tmp_path):
    for command, shown, real in transcript(page, tmp_path):
        assert first_untrue(shown, real) is None, f"{command} now prints:\n{real}"
    run_python_blocks(page, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    notebook = jupytext.read(path)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 2
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_listed_and_uses_only_public_names(path):
    code = ast.unparse(ast.parse(path.read_text("utf-8")))
    assert set(re.findall(r"\bntklab\.(\w+)", code)) <= set(ntklab.__all__)
    assert "from ntklab" not in code and not re.search(r"\._[a-z]", code)
    assert f"({path.name})" in (path.parent / "README.md").read_text("utf-8")
