import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere nothing is forked")

# In a process of its own, since this one has imported JAX.
PROGRAM = """
import os, sys
from functools import partial
from ntklab.cli.finisher import finisher

command, fault = os.getpid(), sys.argv[1]

def step(name):
    if name == fault and (name == "always" or os.getpid() != command):
        raise OSError(name)
    os.write(1, f"{name}:{os.getpid() == command} ".encode())

def finish():
    for name in "a", "b", "always":
        step(name)
    print(f"end:{os.getpid() == command}")

with finisher(partial(step, "warm"), finish) as run:
    if fault != "refused":
        run()
"""


def finish(fault):
    command = [sys.executable, "-c", PROGRAM, fault]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return done.stdout.split(), done.stderr


def test_each_step_is_taken_once_and_elsewhere():
    (first, *steps, last), errors = finish("none")
    assert (first, last, errors) == ("warm:False", "end:False", "")
    assert sorted(steps) == ["a:False", "always:False", "b:False"]


@pytest.mark.parametrize("fault", ["warm", "a", "b"])
def test_the_command_finishes_by_itself_if_its_helper_fails(fault):
    said, errors = finish(fault)
    assert said[-4:] == ["a:True", "b:True", "always:True", "end:True"]
    assert "end:False" not in said and not errors


def test_an_error_that_recurs_is_reported_once():
    said, errors = finish("always")
    assert errors.count("OSError: always") == 1 and not any("end" in word for word in said)


def test_nothing_is_finished_unless_the_command_asks():
    said, errors = finish("refused")
    assert set(said) <= {"warm:False"} and not errors
