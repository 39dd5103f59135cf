"""Run the commands that a page of the manual shows, and compare their output with the page's."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?(?<!,)"


def transcript(page, folder):
    """Yield each command of a page, the output shown and the real one. It runs in `folder`."""
    (folder / "examples").symlink_to(ROOT / "examples")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.S):
        if name := re.match(r"# (\w+\.(?:py|toml))\n", block):
            (folder / name[1]).write_text(block, "utf-8")
        for entry in re.split(r"^\$ ", block, flags=re.M)[1:] if language == "console" else ():
            command, _, shown = entry.replace("\\\n", " ").partition("\n")
            yield command, shown, output_of(command, folder)


def run_python_blocks(page, folder):
    """Run a page's Python blocks in order, in one process, after its files have been saved.

    A block that begins with a file's name is left out if one of the page's commands runs it.
    """
    text = page.read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.S)
    run = [f"# {name}\n" for name in re.findall(r"^\$ python (\w+\.py)", text, re.M)]
    if blocks := [block for block in blocks if not block.startswith(tuple(run))]:
        (folder / "page.py").write_text("\n".join(blocks), "utf-8")
        output_of("python page.py", folder)


def output_of(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "encoding": "utf-8"}
    done = subprocess.run(command, shell=True, capture_output=True, **options)
    assert done.returncode in ((0, 1) if re.search(" (verify|coordinates)", command) else (0,)), (
        done.stderr
    )
    return done.stdout


def words(text):
    return re.findall(rf"{NUMBER}|[^\W\d]\w*|[^\w\s─]", text)


def is_same(shown, real):
    """Whether two words are equal. Numbers may differ by 5%, or by 1 in the last decimal shown."""
    if not (re.fullmatch(NUMBER, shown) and re.fullmatch(NUMBER, real)):
        return shown == real
    a, b = (float(each.replace(",", "")) for each in (shown, real))
    decimals = re.fullmatch(r".*\.(\d+)", shown)
    return abs(a - b) <= max(0.05 * abs(a), 1.01 * 10.0 ** -len(decimals[1]) if decimals else 0)


def first_untrue(shown, real):
    """The first passage between two `...` that the real output lacks in its place; or None."""
    rest = words(real)
    for passage in shown.split("..."):
        wanted = words(passage)
        for start in range(len(rest) - len(wanted) + 1):
            if all(map(is_same, wanted, rest[start:])):
                rest = rest[start + len(wanted) :]
                break
        else:
            return passage
    return None
