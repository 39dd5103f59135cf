"""Every key of a run, with its default and its check. Python, TOML files and flags all end here.

Nothing here imports JAX, so a stored run can be read without it.
"""

from ntklab.config.data import Data
from ntklab.config.placement import Placement, Slurm
from ntklab.config.runs import CurveConfig, RunConfig, SweepConfig
from ntklab.config.training import Training

__all__ = ["CurveConfig", "Data", "Placement", "RunConfig", "Slurm", "SweepConfig", "Training"]
