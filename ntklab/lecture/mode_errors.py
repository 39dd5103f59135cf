"""Simple functions are learned first: at d = 30, and in stages as d grows."""

from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ntklab.config import CurveConfig, Data
from ntklab.kernels.spectrum import sphere_spectrum
from ntklab.lecture.tools import FigureOptions, Parts, run_once
from ntklab.model.mlp import MLP
from ntklab.plots import style
from ntklab.plots.curve import ERROR_BARS, SAMPLES
from ntklab.results.summary import summarize
from ntklab.theory.curves import learning_curve
from ntklab.theory.large_d import large_d_curve

NET, DIM, WIDTH = MLP(depth=1, w_std=1.5, b_std=0.0), 30, 10_000
# Numbers of examples, and the network's trials at each. Large sets are slower, and scatter less.
PLAN = {(5, 10, 20, 50, 100): 12, (200, 500): 3, (1000,): 2}
QUICK_PLAN = {(20, 100): 3}
RATIO = "Eₖ(P) / Eₖ(0)"


def mode_errors(options: FigureOptions) -> Parts:
    """Learning curves for three targets, each of power 1 in a single harmonic degree.

    Width ∞ is kernel regression. The rows without a width hold the theory's line.
    """
    spectrum, fine, degrees = sphere_spectrum(NET, DIM), np.geomspace(5, 1000, 100), (1, 2, 4)
    for degree in degrees:
        powers = tuple(np.eye(degree + 1)[degree])
        config = CurveConfig(model=NET, data=Data(dim=DIM, powers=powers))
        everywhere = sum(PLAN, ())
        kernel = replace(config, samples=everywhere, widths=(), trials=options.seeds_or(20, 4))
        widths = options.widths_or((WIDTH,))[-1:]
        networks = [
            replace(config, samples=samples, widths=widths, trials=options.seeds or trials)
            for samples, trials in (QUICK_PLAN if options.quick else PLAN).items()
        ]
        for each in (kernel, *networks):
            summary = summarize(run_once(each))
            rows = summary[np.isfinite(summary.width) == bool(each.widths)].assign(degree=degree)
            yield rows, len(each.widths) / len(networks) / len(degrees)
        theory = learning_curve(spectrum, powers, fine).error
        yield pd.DataFrame({"degree": degree, "samples": fine, "theory_error": theory}), 0.0


def draw_mode_errors(table: pd.DataFrame) -> Figure:
    """Theory, kernel regression and networks, by degree."""
    title = f"Low degrees are learned first (d = {DIM})"
    figure, (axes,) = style.new_figure(size=(13, 6.5), title=title)
    widest = table.width[np.isfinite(table.width)].max()
    learners = {
        "Kernel regression": (np.inf, {"markerfacecolor": "none", "size": 1.9}),
        f"Network, m = {widest:,.0f}": (widest, {"marker": "s", "size": 0.9}),
    }
    for index, (degree, part) in enumerate(table.groupby("degree")):
        colour, theory = style.COLOURS[index], part[part.width.isna()]
        axes.plot(theory.samples, theory.theory_error, color=colour, label=f"Theory, k = {degree}")
        for width, marker in learners.values():
            rows = part[part.width == width]
            errors = rows.test_error, rows.test_error_sem
            style.points(axes, rows.samples, *errors, color=colour, **marker)
    for label, (_, marker) in learners.items():
        style.points(axes, [], [], color=style.text_colour(), label=label, **marker)
    style.log_log(axes, xlabel=SAMPLES, ylabel=RATIO)
    style.legend(figure)
    style.footnote(figure, f"{ERROR_BARS} Nothing is rescaled to fit.")
    return figure


def stages(options: FigureOptions) -> pd.DataFrame:
    """The predicted share of the error that is left in degrees 1 to 3, at several dimensions d.

    `alpha` is P / N(d, 2), where N(d, 2) is the number of harmonics of degree 2; it is not the
    output scale. Dimension ∞ is the limit d → ∞ at fixed `alpha`.
    """
    parts, alpha = [], np.geomspace(1e-4, 1e5, 361)
    for dim in (10, 30, 100, 1000, np.inf):
        spectrum = sphere_spectrum(MLP(depth=3, b_std=0.0), int(min(dim, 10**7)), 30)
        samples = alpha * spectrum.degeneracies[2]
        if np.isinf(dim):
            ratio = large_d_curve(spectrum, 2, samples)
        else:
            ratio = learning_curve(spectrum, [0, 1, 1, 1], samples).error_from_degree
        place = {"dim": dim, "alpha": alpha, "samples": np.nan if np.isinf(dim) else samples}
        parts += [pd.DataFrame(place | {"degree": k, "ratio": ratio[:, k]}) for k in (1, 2, 3)]
    return pd.concat(parts)


def draw_stages(table: pd.DataFrame) -> Figure:
    """At large dimension, degrees are learned in turn."""
    figure, (left, right) = style.new_figure(1, 2, (15, 6), sharey=True)
    colours, by_degree = style.ordered_colours(4), table[table.dim == 1000].groupby("degree")
    for (degree, part), line in zip(by_degree, (":", "-", "--"), strict=True):
        left.plot(part.samples, part.ratio, line, color=colours[-1])
        middle = part.samples[part.ratio < 0.5].min()
        left.text(2.5 * middle, 0.5, f"k = {degree}")
    second = table[(table.degree == 2) & table.alpha.between(1e-2, 1e3)]
    for colour, (dim, part) in zip([*colours, None], second.groupby("dim"), strict=True):
        if np.isinf(dim):
            label = "Limit, f(α)"
            style.line(right, part.alpha, part.ratio, ":", c=style.RED, thickness=1.6, label=label)
        else:
            right.plot(part.alpha, part.ratio, color=colour, label=f"d = {dim:.0f}")
    left.set(title="At d = 1000, the degrees are learned in turn", xlabel=SAMPLES, ylabel=RATIO)
    right.set(title="Degree 2 approaches its limit as d grows", xlabel="α = P / N(d, 2)")
    style.log_scale(left, "x")
    style.log_scale(right, "x")
    style.legend(figure)
    return figure
