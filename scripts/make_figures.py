"""Rebuild figures/. Arguments go to `ntklab figures`: names, --quick, --redraw, --format pdf."""

import sys
from pathlib import Path

from ntklab.cli.main import run

FOLDER = Path(__file__).resolve().parents[1] / "figures"

sys.exit(run(["figures", *sys.argv[1:], "--out", str(FOLDER)]))
