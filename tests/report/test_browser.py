"""Reports in Chromium: on paper, and on a phone."""

import re
import shutil
import subprocess

import pytest

import ntklab
from ntklab import CurveConfig, SweepConfig
from ntklab.report.by_kind import tables_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, ["chromium", "pdftotext"])),
        reason="needs chromium and poppler-utils",
    ),
]
CONFIGS = [
    SweepConfig(widths=tuple(2**n for n in range(3, 11)), seeds=3, training={"steps": 20}),
    CurveConfig(samples=(10, 20), trials=3, widths=(16, 32, 64, 128)),
]
# The window cannot be as narrow as a phone, but a frame can.
PHONE = """<iframe src="report.html" style="width: 390px; border: 0" onload="
const page = this.contentDocument, boxes = [...page.querySelectorAll('.scroll')];
const cells = [...page.querySelectorAll('td + td')];
const label = cell => this.contentWindow.getComputedStyle(cell, '::before').content;
document.title = [boxes.every(box => box.scrollWidth <= box.clientWidth),
  page.documentElement.scrollWidth <= 390,
  cells.every(c => c.getBoundingClientRect().right <= 390 && label(c).includes(c.dataset.label))
]"></iframe>"""


def browse(folder, *arguments):
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    own = [
        "--headless",
        "--no-sandbox",
        f"--user-data-dir={folder}/profile",
        "--allow-file-access-from-files",
    ]
    return subprocess.run(
        ["chromium", *own, *offline, *arguments],
        cwd=folder,
        check=True,
        capture_output=True,
        text=True,
        timeout=120,
    ).stdout


@pytest.mark.parametrize("config", CONFIGS, ids=["sweep", "curve"])
def test_every_number_is_printed_and_a_phone_shows_it_under_its_heading(compute, tmp_path, config):
    run = compute(config, out := tmp_path / "run")
    page = ntklab.write_report(out).read_text("utf-8")
    (out / "a4.html").write_text(page.replace("</style>", "@page { size: A4 }</style>"), "utf-8")
    browse(out, "--print-to-pdf=a4.pdf", "a4.html")
    printed = re.sub(
        r"\s+",
        " ",
        subprocess.check_output(["pdftotext", "-layout", out / "a4.pdf", "-"], text=True),
    )
    for table in (part for whole in tables_of(run) for part in whole.parts()):
        for row in table.rows:
            assert " ".join(row) + " " in printed
    (out / "phone.html").write_text(PHONE)
    assert "<title>true,true,true</title>" in browse(out, "--dump-dom", "phone.html")
