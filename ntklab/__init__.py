"""A laboratory for the neural tangent kernel.

The names in `__all__` are the public interface. Each is imported when it is first used, so that
importing ntklab is quick and leaves JAX alone.
"""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "checks": ("NTKLabWarning",),
    "model.mlp": ("MLP",),
    "model.network": ("init", "apply"),
    "sphere": ("log_degeneracy", "gegenbauer", "spherical_harmonics"),
    "data.options": ("Data",),
    "data.task": ("Task",),
    "data.sources": ("load_task",),
    "theory.spectrum": ("Spectrum",),
    "theory.curves": ("learning_curve",),
    "theory.gram": ("gram_learning_curve",),
    "theory.large_d": ("large_d_curve",),
    "theory.sample_size": ("samples_needed",),
    "kernels.analytic": ("analytic_ntk", "analytic_nngp"),
    "kernels.empirical": ("empirical_ntk",),
    "kernels.regression": ("kernel_regression",),
    "kernels.spectrum": ("sphere_spectrum",),
    "training.options": ("Training",),
    "training.train": ("train",),
    "runs.options": ("Slurm",),
    "runs.folder": ("open_run",),
    "experiments.config": ("SweepConfig", "CurveConfig"),
    "studies": ("sweep", "curve"),
    "experiments.summary": ("summarize",),
    "claims.verdict": ("verify",),
    "claims.width": ("width_needed",),
    "plots.save": ("plot_run",),
    "report.page": ("write_report",),
    "lecture.make": ("make_figures",),
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'ntklab' has no attribute {name!r}")
    return getattr(import_module(f"ntklab.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
