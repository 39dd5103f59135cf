"""From what was recorded while one seed trained, to the variables of a sweep."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from ntklab.data.task import Task, squared_error
from ntklab.training.descent import has_diverged


@dataclass(frozen=True)
class Trace:
    """The raw record of one seed."""

    steps: Int[np.ndarray, " step"]
    learning_rate: float
    allowed_growth: float
    functions: dict[str, Float[np.ndarray, "step N C"]]
    """Of the "network", and of its "linear" and "limit" twins if it has them, at every point."""
    step_loss: Float[np.ndarray, " every_step"]
    moved: Float[np.ndarray, "step layer"]
    """|w - w₀|²"""
    size: Float[np.ndarray, " layer"]
    """|w₀|²"""
    feature_change: Float[np.ndarray, " step"]
    kernels: Float[np.ndarray, "step rows rows"]
    analytic: Float[np.ndarray, "rows rows"]


def _relative_distance(a: np.ndarray, b: Float[np.ndarray, "rows rows"]) -> Any:
    return np.linalg.norm(a - b, axis=(-2, -1)) / np.linalg.norm(b)


def _scores(f: Float[np.ndarray, "step N C"], task: Task) -> dict[str, Float[np.ndarray, " step"]]:
    train, test = np.split(f, [len(task.x)], axis=1)
    scores = {
        "train_loss": squared_error(train, task.y),
        "test_error": squared_error(test, task.y_test),
    }
    if task.classes:
        for part, values, y in ("train", train, task.y), ("test", test, task.y_test):
            scores[f"{part}_accuracy"] = np.mean(values.argmax(-1) == y.argmax(-1), axis=-1)
    return scores


@np.errstate(all="ignore")
def history(trace: Trace, task: Task) -> xr.Dataset:
    """One seed's variables. All that belongs to a diverged network or twin is NaN."""
    f, examples = trace.functions["network"], len(task.x)
    scores = _scores(f, task)
    first_loss, last_loss = scores["train_loss"][[0, -1]]
    diverged = has_diverged(first_loss, last_loss, trace.allowed_growth, trace.step_loss.max())
    measured: dict[str, tuple[Any, Any]] = {
        **{name: ("step", value) for name, value in scores.items()},
        "step_loss": ("every_step", trace.step_loss),
        "weight_change": ("step", np.sqrt(trace.moved.sum(axis=1) / trace.size.sum())),
        "layer_weight_change": (("step", "layer"), np.sqrt(trace.moved / trace.size)),
        "feature_change": ("step", trace.feature_change),
        "kernel_error": ((), _relative_distance(trace.kernels[0], trace.analytic)),
        "kernel_drift": ("step", _relative_distance(trace.kernels, trace.kernels[0])),
    }
    flags = {"diverged": diverged}
    for twin in [name for name in trace.functions if name != "network"]:
        g = trace.functions[twin]
        scores = {f"{twin}_{name}": value for name, value in _scores(g, task).items()}
        scores[f"{twin}_gap"] = np.sqrt(squared_error(g[:, examples:], f[:, examples:]))
        lost = has_diverged(first_loss, scores[f"{twin}_train_loss"][-1], trace.allowed_growth)
        measured |= {name: ("step", np.where(lost, np.nan, v)) for name, v in scores.items()}
        flags[f"{twin}_diverged"] = lost
    return xr.Dataset(
        {name: (dims, np.where(diverged, np.nan, v)) for name, (dims, v) in measured.items()}
        | flags
        | {"learning_rate": trace.learning_rate},
        coords={
            "step": trace.steps,
            "every_step": np.arange(len(trace.step_loss)),
            "layer": np.arange(1, len(trace.size) + 1),
        },
    )
