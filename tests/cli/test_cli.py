import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import NTKLAB, TESTS, config_from

import ntklab
from ntklab.config.command import to_command


def test_sweep_and_verify(cli, tmp_path):
    code, output, progress = cli(
        "sweep", "--widths", 32, 128, 512, "--model.depth", 1, "--dpi", 40, "--out", tmp_path
    )
    assert code == 0 and "Device: " in output and "kernel_drift" in output
    assert "remaining" in progress and "24/24 cells" in progress
    for name in "loss.png", "weight_movement.png", "scaling.png", "summary.csv", "results.nc":
        assert (tmp_path / name).stat().st_size > 500
    code, output, _ = cli("verify", tmp_path, "--json", "--tolerance", 0.01)
    answer = json.loads(output)
    assert (code, answer["verdict"], answer["width_needed"]["extrapolated"]) == (0, "lazy", True)
    for claim in answer["claims"]:
        assert claim["name"] in ntklab.open_run(tmp_path) and claim["status"] == "supported"
        assert (
            claim["interval"][0] < claim["exponent"] < claim["interval"][1] < 0 > claim["expected"]
        )


@pytest.mark.slow
def test_a_verdict_is_printed_where_the_output_cannot_hold_its_symbols(tmp_path):
    run = shutil.copytree(TESTS / "reference" / "run-v1", tmp_path / "run")
    windows = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*NTKLAB, "verify", run], env=windows, capture_output=True)
    assert done.returncode == 1 and b"Verdict: inconclusive" in done.stdout


@pytest.mark.slow
def test_verify_without_a_folder_shows_the_control(cli, tmp_path):
    code, output, _ = cli("verify", "--out", tmp_path)
    assert code == 0 and "Verdict for ntk: lazy" in output and "Verdict for mup: not lazy" in output
    assert cli("verify", tmp_path / "mup")[0] == 1
    assert cli("verify", tmp_path)[0] == 2


@pytest.mark.slow
def test_a_curve_on_a_users_file(cli, tmp_path):
    rows = [f"{i % 7};{i % 11};{i % 13};{'ab'[i % 7 > 3]}" for i in range(90)]
    (tmp_path / "data.csv").write_text("\n".join(["p;q;r;label", *rows]))
    sizes = "--samples 10 20 --trials 2 --widths 64 --target-error 0.2".split()  # noqa: SIM905
    code, output, _ = cli(
        "curve", "--data.source", tmp_path / "data.csv", *sizes, "--out", tmp_path / "run"
    )
    assert (
        code == 0
        and "90 rows, 3 input dimensions (p, q, r), target 'label', task classif" in output
    )
    assert "an error of 0.2" in output and (tmp_path / "run" / "report.html").exists()
    assert cli("verify", tmp_path / "run")[0] == 2


def test_flags_override_the_file(tmp_path):
    file = tmp_path / "curve.toml"
    file.write_text("\ufefftrials = 3\n[training]\nmomentum = 0\nsteps = 7\n", encoding="utf-8")
    words = ["--config", str(file), "--training.steps", "9", "--training.optimizer", "adam"]
    training = ntklab.Training(steps=9, optimizer="adam", schedule="warmup")
    assert config_from("curve", words) == ntklab.CurveConfig(trials=3, training=training)


BAD_CONFIGS = {
    "widths = [0]": "each of widths must be a whole number",
    "widths = []": "at least 1 value",
    "widths = 64": "must be a list",
    "seeds = -1": "seeds must be",
    "seeds = true": "seeds must be",
    "base_seed = 4294967296": "below 2**32",
    "sedes = 3": "did you mean seeds?",
    "steps = 3": "did you mean training.steps?",
    "model = 3": "must be a table",
    "[trainig]": "unknown config key trainig",
    "[model]\ndepth = 2.5": "model.depth must be",
    "[model]\noutputs = 2": "unknown config key model.outputs",
    "[model]\nactivation = 'swish'": "one of relu, erf, gelu, tanh",
    "[training]\nlearning_rate = nan": "finite number above 0",
    "[training]\nsteps = '300'": "training.steps must be",
    "[training]\ncenter = 1": "true or false",
    "[training]\nmomentum = 1.0": "below 1",
    "[training]\nbatch_size = 17": "only 16 training examples",
    "[data]\ndim = 1": "at least 2",
    "[data]\nsource = 'mnist'": "sphere, digits, or the path",
    "[data]\nsource = 'gone.csv'": "no file",
    "[data]\nsource = 'digits'\ntrain = 5000": "the data has 1797",
    "[data]\nsource = 'digits'\npowers = [1]": "does not apply",
    "scales = [1, 2]": "single width",
    "widths = [10000000]": "largest width",
    "widths = [1,": "not valid TOML",
}


@pytest.mark.parametrize("text", BAD_CONFIGS)
def test_a_bad_config_gets_one_message_and_the_same_from_python(cli, tmp_path, text):
    file, out = tmp_path / "bad.toml", tmp_path / "run"
    file.write_text(text)
    with pytest.raises(ValueError) as refusal:
        ntklab.sweep(ntklab.SweepConfig.from_toml(file), out)
    assert BAD_CONFIGS[text] in str(refusal.value)
    assert cli("sweep", "--config", file, "--out", out) == (2, "", f"Error: {refusal.value}\n")
    assert not out.exists()


BAD_FLAGS = {
    "--model.w-std nan": "model.w_std must be a finite number",
    "--seeds x": "--seeds",
    "--nope": "--nope",
    "--style neon": "style must be one of",
    "--grid model.depth": "KEY=VALUE",
    "--grid depth=1,2": "did you mean model.depth?",
    "--grid model.dept=1,2": "unknown config key model.dept",
    "--grid training.batch_size=4,17": "at batch_size = 17",
    "--grid model.depth=1,2,3 --widths 1 2 3 4 --seeds 10000": "120,000 cells",
    "--model.options.heads 2": "no option heads",
    "--model.source gone.py:build": "there is no file",
    "--training.loss cross_entropy": "regression target",
    "--slurm.options.array 3": "cannot set array",
    "--seeds 10000000": "limit is 10,000",
    "--model.depth 100000 --widths 4": "model.depth is 100,000",
    "--training.steps 1000000000000": "training.steps is",
    "--training.steps 1000000000": "largest training.steps",
    "--data.train 100000000": "data.train is",
    "--data.dim 100000000": "data.dim is",
    "--widths 10000000000": "each of widths is",
}


@pytest.mark.parametrize("line", BAD_FLAGS)
def test_a_bad_flag_is_refused_with_its_cause(cli, line, tmp_path):
    code, _, errors = cli("sweep", *line.split(), "--out", tmp_path / "run")
    assert code == 2 and BAD_FLAGS[line] in errors and not (tmp_path / "run").exists()


def test_a_missing_folder_and_an_unknown_command_are_named(cli):
    assert "--out FOLDER" in cli("sweep")[2] and "no command 'swep'" in cli("swep")[2]


def test_a_stored_command_gives_its_config_back():
    config = ntklab.SweepConfig(
        model=ntklab.Model("own.py:build", {"kind": "1", "sizes": [1, 2], "on": True, "f": "-x y"}),
        training={
            "checkpoints": (10,),
            "trainable": ["a/*"],
            "probes": ["sharpness"],
            "center": False,
        },
        grid={
            "data.powers": [[0, 1], [1]],
            "training.batch_size": [None, 2],
            "model.options.s": ["a,b", "c"],
        },
        executor="slurm",
        slurm={"qos": "long", "options": {"exclusive": True}},
        keep_state=True,
    )
    for each in config, ntklab.SweepConfig(model=ntklab.Model("convnet", {"bias": False})):
        assert config_from("sweep", shlex.split(to_command(each, "run"))[2:]) == each


def test_a_dry_run_lists_the_cells_and_writes_nothing(cli, tmp_path):
    code, output, _ = cli(
        "sweep", "--dry-run", "--widths", 8192, "--seeds", 3, "--out", tmp_path / "run"
    )
    assert code == 0 and output.count("1.4 GB") == 3 and not (tmp_path / "run").exists()


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ntklab", "sweep", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--training.batch-size" in done.stdout and not {"jax", "matplotlib", "pandas"} & imported
