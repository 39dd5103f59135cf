"""Run the notebooks, and store what they print and draw in notebooks/outputs, for the site.

    python scripts/run_notebooks.py [notebooks/lecture.py ...]

Without arguments it runs those whose code has changed since their outputs were stored.
"""

import base64
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import jupytext

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"
OUTPUTS = NOTEBOOKS / "outputs"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def code_hash(notebook):
    code = json.dumps([cell.source for cell in code_cells(notebook)])
    return hashlib.sha256(code.encode()).hexdigest()


def stored_outputs(path, notebook):
    """For each cell of code, its outputs as Markdown. None if they are not those of this code."""
    file = OUTPUTS / f"{path.stem}.json"
    stored = json.loads(file.read_text("utf-8")) if file.exists() else {}
    return stored["outputs"] if stored.get("code") == code_hash(notebook) else None


def as_markdown(output, picture):
    """One output of a cell; or None for a progress message. A plot is saved as `picture`."""
    data = output.get("data", {})
    if "image/png" in data:
        picture.write_bytes(base64.b64decode(data["image/png"]))
        return f"![What the code above draws](outputs/{picture.name})"
    text = output.text if output.get("name") == "stdout" else data.get("text/plain", "")
    return f"```text\n{text.rstrip()}\n```" if text.strip() else None


def store(path):
    from nbclient import NotebookClient  # building the site does not need it

    notebook = jupytext.read(path)
    with tempfile.TemporaryDirectory() as folder:
        resources = {"metadata": {"path": folder}}
        NotebookClient(notebook, timeout=600, resources=resources, coalesce_streams=True).execute()
    OUTPUTS.mkdir(exist_ok=True)
    for picture in OUTPUTS.glob(f"{path.stem}-*.png"):
        picture.unlink()
    outputs = []
    for number, cell in enumerate(code_cells(notebook)):
        pictures = (OUTPUTS / f"{path.stem}-{number}-{n}.png" for n in range(len(cell.outputs)))
        outputs.append(list(filter(None, map(as_markdown, cell.outputs, pictures))))
    stored = json.dumps(
        {"code": code_hash(notebook), "outputs": outputs}, indent=1, ensure_ascii=False
    )
    (OUTPUTS / f"{path.stem}.json").write_text(stored + "\n", "utf-8")


if __name__ == "__main__":
    stale = [p for p in sorted(NOTEBOOKS.glob("*.py")) if not stored_outputs(p, jupytext.read(p))]
    for path in list(map(Path, sys.argv[1:])) or stale:
        print(f"Running {path.name}", flush=True)
        store(path)
