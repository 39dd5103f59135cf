"""Rebuild figures/, and the copy of its numbers that is installed with ntklab.

Arguments go to `ntklab figures`: names, --redraw, --format pdf.
"""

import shutil
import sys
from pathlib import Path

from ntklab.cli.main import run
from ntklab.lecture.catalogue import FIGURES, STANDARD
from ntklab.lecture.record import FigureRecord

FOLDER = Path(__file__).resolve().parents[1] / "figures"

code = run(["figures", *sys.argv[1:], "--out", str(FOLDER)])
record = FigureRecord(FOLDER, False)
for name in FIGURES:
    if record.holds(name, {"quick": False, "settings": {}}):
        shutil.copy(FOLDER / f"{name}.csv", STANDARD)
sys.exit(code)
