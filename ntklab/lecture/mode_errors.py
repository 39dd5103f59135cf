"""Simple functions are learned first: in trained networks, and in stages as d grows.

Simple means of low degree k in the spherical harmonics. Eₖ(P) is the test error in degree k after
training on P examples in d dimensions.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ntklab.analysis.summary import summarize
from ntklab.config import CurveConfig, Data
from ntklab.config.descriptions.mlp import MLP
from ntklab.kernels.spectrum import sphere_spectrum
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    Parts,
    depth_setting,
    dim_setting,
    seeds_setting,
    setting,
    several,
    whole,
    width_setting,
)
from ntklab.lecture.tools import (
    range_note,
    run_once,
)
from ntklab.plots import style
from ntklab.plots.curve import ERROR_BARS
from ntklab.plots.theory import SAMPLES
from ntklab.theory.curves import learning_curve
from ntklab.theory.large_d import large_d_curve

NET = MLP(depth=1, w_std=1.5, b_std=0.0)
# Numbers of examples, and the network's trials at each. Large sets are slower, and scatter less.
PLAN = {(5, 10, 20, 50, 100): 12, (200, 500): 3, (1000,): 2}
QUICK_PLAN = {(20, 100): 3}
RATIO = "Eₖ(P) / Eₖ(0)"


@dataclass(frozen=True, kw_only=True)
class ModeErrors(LectureFigure):
    """Theory, kernel regression and networks, by degree."""

    seconds = 400
    dim: int = dim_setting(30)
    degrees: tuple[int, ...] = setting(
        (1, 2, 4), several(whole(0, 12), most=5), "Each is the degree k of one target."
    )
    width: int = width_setting(10_000)
    seeds: int | None = seeds_setting(
        None, meaning="The trials at each size. Omitted: 20 of the kernel, and 12 to 2 networks."
    )

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(size=(13, 6.5))

    def compute(self) -> Parts:
        """Learning curves for targets that each have the power 1 in a single harmonic degree.

        Width ∞ is kernel regression. The rows without a width hold the theory's line.
        """
        spectrum, fine = sphere_spectrum(NET, self.dim), np.geomspace(5, 1000, 100)
        for degree in self.degrees:
            powers = tuple(np.eye(degree + 1)[degree])
            config = CurveConfig(model=NET, data=Data(dim=self.dim, powers=powers))
            trials = self.seeds or (4 if self.quick else 20)
            kernel = replace(config, samples=sum(PLAN, ()), widths=(), trials=trials)
            networks = [
                replace(config, samples=samples, widths=(self.width,), trials=self.seeds or trials)
                for samples, trials in (QUICK_PLAN if self.quick else PLAN).items()
            ]
            for each in (kernel, *networks):
                summary = summarize(run_once(each))
                rows = summary[np.isfinite(summary.width) == bool(each.widths)]
                share = len(each.widths) / len(networks) / len(self.degrees)
                yield rows.assign(degree=degree), share
            theory = learning_curve(spectrum, powers, fine).error
            yield pd.DataFrame({"degree": degree, "samples": fine, "theory_error": theory}), 0.0

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,), widest = panels, table.width[np.isfinite(table.width)].max()
        learners = {
            "Kernel regression": (np.inf, {"markerfacecolor": "none", "size": 1.9}),
            f"Network, m = {widest:,.0f}": (widest, {"marker": "s", "size": 0.9}),
        }
        for colour, (degree, part) in zip(style.COLOURS, table.groupby("degree"), strict=False):
            theory, label = part[part.width.isna()], f"Theory, k = {degree}"
            axes.plot(theory.samples, theory.theory_error, color=colour, label=label)
            for width, marker in learners.values():
                rows = part[part.width == width]
                errors = rows.test_error, rows.test_error_sem
                style.points(axes, rows.samples, *errors, color=colour, **marker)
        for label, (_, marker) in learners.items():
            style.points(axes, [], [], color=style.text_colour(), label=label, **marker)
        style.log_log(axes, xlabel=SAMPLES, ylabel=RATIO)
        last = table[np.isinf(table.width)].groupby("degree").test_error.last().to_numpy()
        is_ordered = len(last) > 1 and (last[1:] > 1.2 * last[:-1]).all()
        title = (
            "Low degrees are learned first" if is_ordered else "The error by the target's degree"
        )
        note = f"{'One trial.' if self.seeds == 1 else ERROR_BARS} Nothing is rescaled to fit."
        return Caption(f"{title} (d = {self.dim})", note + range_note(self.dim))


@dataclass(frozen=True, kw_only=True)
class LargeDStages(LectureFigure):
    """At large dimension, degrees are learned in turn."""

    dims: tuple[int, ...] = setting(
        (10, 30, 100, 1000), several(whole(3, 10**5)), "The dimensions d. The left has the largest."
    )
    depth: int = depth_setting(3, check=whole(2, 20))

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, 2, (15, 6), sharey=True)

    def compute(self) -> pd.DataFrame:
        """The predicted share of the error that is left in degrees 1 to 3, at each dimension d.

        `alpha` is P / N(d, 2), where N(d, 2) is the number of harmonics of degree 2; it is not the
        output scale. Dimension ∞ is the limit d → ∞ at fixed `alpha`.
        """
        parts, alpha = [], np.geomspace(1e-4, 1e5, 361)
        for dim in (*self.dims, np.inf):
            spectrum = sphere_spectrum(MLP(self.depth, b_std=0.0), int(min(dim, 10**7)), 30)
            samples = alpha * spectrum.degeneracies[2]
            if np.isinf(dim):
                ratio = large_d_curve(spectrum, 2, samples)
            else:
                ratio = learning_curve(spectrum, [0, 1, 1, 1], samples).error_from_degree
            place = {"dim": dim, "alpha": alpha, "samples": np.nan if np.isinf(dim) else samples}
            parts += [pd.DataFrame(place | {"degree": k, "ratio": ratio[:, k]}) for k in (1, 2, 3)]
        return pd.concat(parts)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (left, right), largest = panels, self.dims[-1]
        colours, at_largest = style.ordered_colours(len(self.dims)), table[table.dim == largest]
        at_largest = at_largest[at_largest.samples >= 1]
        for (degree, part), line in zip(
            at_largest.groupby("degree"), (":", "-", "--"), strict=True
        ):
            left.plot(part.samples, part.ratio, line, color=style.GREY, label=f"k = {degree}")
        second = table[(table.degree == 2) & table.alpha.between(1e-2, 1e3)]
        for colour, (dim, part) in zip([*colours, None], second.groupby("dim"), strict=True):
            if np.isinf(dim):
                limit: dict[str, Any] = {"c": style.RED, "thickness": 1.6, "label": "Limit, f(α)"}
                style.line(right, part.alpha, part.ratio, ":", **limit)
            else:
                right.plot(part.alpha, part.ratio, color=colour, label=f"d = {dim:.0f}")
        # In turn: each degree is nine tenths learned while the next has nine tenths left.
        by_degree = at_largest.pivot(index="alpha", columns="degree", values="ratio")
        in_turn = all(((by_degree[k] < 0.1) & (by_degree[k + 1] > 0.9)).any() for k in (1, 2))
        finding = "the degrees are learned in turn" if in_turn else "the error by degree"
        left.set(title=f"At d = {largest}, {finding}", xlabel=SAMPLES, ylabel=RATIO)
        by_dim = second.pivot(index="alpha", columns="dim", values="ratio")
        distance = by_dim.sub(by_dim.pop(np.inf), axis=0).abs().max()
        nears = len(distance) > 1 and (np.diff(distance) < 0).all()
        finding = "approaches its limit as d grows" if nears else "beside its limit"
        right.set(title=f"Degree 2 {finding}", xlabel="α = P / N(d, 2)")
        style.log_scale(left, "x")
        style.log_scale(right, "x")
        return Caption(note=f"Theory, for ReLU at depth {self.depth}.{range_note(self.dims[0])}")
