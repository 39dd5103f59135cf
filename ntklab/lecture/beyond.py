"""Beyond the lazy regime. Each figure is a grid, whose config is in grids/."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from ntklab.claims.rates import best_rates, comparable_finals, contenders
from ntklab.claims.regimes import regimes, typical_final
from ntklab.config import SweepConfig
from ntklab.lecture.tools import FigureOptions, run_once
from ntklab.plots import style
from ntklab.plots.grid import with_intervals
from ntklab.results.datasets import median_interval

GRIDS = Path(__file__).with_name("grids")
CROSSOVER = 1.0  # the kernel drift that divides lazy from rich
# Pre-activations that have grown by this factor are all where erf is flat. The first layer then has
# no gradient, and the kernel that is left is the readout's, which is small again.
SATURATED = 10.0


def _config(name: str, options: FigureOptions, rough_widths: tuple[int, ...] = ()) -> SweepConfig:
    return options.sized(SweepConfig.from_toml(GRIDS / f"{name}.toml"), rough_widths)


def _at_one_width(config: SweepConfig) -> xr.Dataset:
    """The results of a config at its largest width alone."""
    return run_once(replace(config, widths=config.widths[-1:]))


def lazy_to_rich(options: FigureOptions) -> pd.DataFrame:
    """The kernel drift by output scale α and width, and the α at which it passes CROSSOVER."""
    run = run_once(_config("lazy_to_rich", options))
    columns = {name: typical_final(run, name) for name in ("kernel_drift", "feature_change")}
    table, crossovers = xr.Dataset(columns).to_dataframe().reset_index().dropna(), {}
    for width, part in table[table.feature_change < SATURATED].groupby("width"):
        log_drift, log_scale = np.log(part[["kernel_drift", "output_scale"]].to_numpy()[::-1].T)
        rising = np.maximum.accumulate(log_drift)
        crossovers[width] = np.exp(np.interp(np.log(CROSSOVER), rising, log_scale, np.nan, np.nan))
    return table.assign(crossover=table.width.map(crossovers))


def draw_lazy_to_rich(table: pd.DataFrame) -> Figure:
    """Where laziness ends, over the output scale and the width."""
    figure, (left, right) = style.new_figure(1, 2, (15, 6), "Laziness ends at a fixed α √m")
    groups, crossover = table.groupby("width"), table.groupby("width").crossover.first().dropna()
    for colour, (width, part) in zip(style.ordered_colours(len(groups)), groups, strict=True):
        alive, flat = part[part.feature_change < SATURATED], part[part.feature_change >= SATURATED]
        left.plot(alive.output_scale, alive.kernel_drift, "o:", color=colour, label=f"m = {width}")
        style.points(left, flat.output_scale, flat.kernel_drift, color=colour, marker="X", size=1.5)
    left.axhline(CROSSOVER, color=style.GREY, linewidth=1.5)
    right.set(title="The crossover", xlabel="Width m", ylabel="α at which the drift is 1")
    if len(crossover) > 1:
        slope = np.polyfit(np.log(crossover.index), np.log(crossover), 1)[0]
        right.set_title(f"The crossover has the slope {slope:.2f}".replace("-", "−"))
        law = crossover.iloc[0] * (crossover.index / crossover.index[0]) ** -0.5
        right.plot(crossover.index, law, "--", color=style.text_colour(), label="Slope −0.5")
    style.points(right, crossover.index, crossover, color=style.RED)
    title = "Rich above the line, lazy below"
    style.log_log(left, title=title, xlabel="Output scale α", ylabel="Kernel drift")
    style.log_scale(right, "x", list(crossover.index))
    style.log_scale(right, "y")
    style.legend(figure)
    cross = " Cross: rich too, but all its units have saturated, which shrinks the kernel again."
    has_cross = (table.feature_change >= SATURATED).any()
    style.footnote(figure, f"Points: median over seeds.{cross if has_cross else ''}")
    return figure


def catapult(options: FigureOptions) -> pd.DataFrame:
    """Seed 0's loss at every step, and the kernel's top eigenvalue, last over first."""
    run = _at_one_width(_config("catapult", options))
    regime, run = regimes(run).isel(width=0), run.isel(width=0, seed=0)
    top = run.kernel_eigenvalue.sel(rank=1)
    columns = {"loss": run.step_loss, "regime": regime}
    columns["top_over_first"] = top.isel(step=-1) / top.isel(step=0)
    columns["twins_diverged"] = run.linear_diverged & run.limit_diverged
    dataset = xr.Dataset({name: v.reset_coords(drop=True) for name, v in columns.items()})
    return dataset.to_dataframe().reset_index().assign(width=run.width.item())


def draw_catapult(table: pd.DataFrame) -> Figure:
    """A network that converges where its twins diverge."""
    title = f"The catapult: a network of width {table.width.iloc[0]} outlives its twins"
    figure, (left, right) = style.new_figure(1, 2, (16, 6.5), title)
    for index, (rate, part) in enumerate(table.groupby("relative_rate")):
        series, regime = style.series(index), part.regime.iloc[0]
        line = {"catapult": "-", "diverged": ":"}.get(regime, "--")
        label = f"{rate:g}: {regime}"
        left.plot(part.every_step + 1, part.loss, line, color=series["color"], label=label)
        style.points(right, rate, part.top_over_first.iloc[0], size=1.5, **series)
    right.axvline(2, color=style.GREY, linewidth=1.5)
    right.set(xlabel="η λ_max, at the start", ylabel="λ_max, last over first")
    style.log_log(left, xlabel="Step", ylabel="Training loss", ylim=(1e-5, 1e5))
    style.legend(figure, title="η λ_max")
    style.footnote(figure, "One seed. Right of the grey line, both twins diverge.")
    return figure


def edge_of_stability(options: FigureOptions) -> pd.DataFrame:
    """Seed 0's sharpness and loss by step, at several rates."""
    run = _at_one_width(_config("edge_of_stability", options)).isel(width=0, seed=0, drop=True)
    return run[["sharpness", "train_loss", "learning_rate"]].to_dataframe().reset_index()


def draw_edge_of_stability(table: pd.DataFrame) -> Figure:
    """Sharpness settles at 2 / η."""
    last = table[table.step == table.step.max()]
    settles = np.allclose(last.sharpness * last.learning_rate, 2, rtol=0.05)
    title = "Sharpness overshoots 2 / η, and settles there" if settles else "Sharpness beside 2 / η"
    figure, (left, right) = style.new_figure(1, 2, (15, 6), title)
    for index, (rate, part) in enumerate(table[table.step > 0].groupby("learning_rate")):
        series = style.series(index) | {"joined": ":"}
        style.points(left, part.step, part.sharpness, label=f"η = {rate:.2g}", **series)
        style.points(right, part.step, part.train_loss, **series)
        left.axhline(2 / rate, color=series["color"], linewidth=1.5)
    style.log_log(left, xlabel="Step", ylabel="Sharpness")
    style.log_log(right, xlabel="Step", ylabel="Training loss")
    style.legend(figure)
    style.footnote(figure, "One seed, under muP. Lines: 2 / η.")
    return figure


def rate_transfer(options: FigureOptions) -> pd.DataFrame:
    """The median final loss by learning rate and width, with its confidence interval.

    `may_be_best` marks the rates whose interval overlaps the lowest median's. `transfers` says
    whether the best rate carries over from width to width.
    """
    run = run_once(_config("rate_transfer", options, (32, 512)))
    losses = comparable_finals(run, "train_loss").transpose(..., "learning_rate", "seed")
    place = losses.isel(seed=0, drop=True)
    may_be_best = np.vectorize(contenders, signature="(r,s)->(r)")(losses.values)
    parts = (*median_interval(losses.values), may_be_best)
    names = "train_loss", "train_loss_low", "train_loss_high", "may_be_best"
    columns = {name: place.copy(data=part) for name, part in zip(names, parts, strict=True)}
    table = xr.Dataset(columns).to_dataframe().reset_index()
    words = {True: "yes", False: "no", None: "unknown"}
    transfers = {each.at["parameterization"]: words[each.transfers] for each in best_rates(run)}
    return table.assign(seeds=run.sizes["seed"], transfers=table.parameterization.map(transfers))


def draw_rate_transfer(table: pd.DataFrame) -> Figure:
    """Adam's best rate by width, under muP and standard."""
    is_shown = table.groupby("parameterization").transfers.first().tolist() == ["yes", "no"]
    title = "Adam's best rate transfers across widths only under muP"
    title = title if is_shown else "Adam's rate across widths"
    figure, grid = style.new_figure(1, 2, (15, 6), title, sharey=True)
    for axes, (name, part) in zip(grid, table.dropna().groupby("parameterization"), strict=True):
        groups = part.groupby("width")
        for colour, (width, rows) in zip(style.ordered_colours(len(groups)), groups, strict=True):
            medians = list(rows[["train_loss", "train_loss_low", "train_loss_high"]].to_numpy().T)
            ringed = rows.may_be_best.to_numpy() & (rows.seeds.iloc[0] > 1)
            with_intervals(axes, rows.learning_rate.values, medians, ringed, colour, f"m = {width}")
        axes.set(title={"mup": "muP"}.get(name, "Standard"), xlabel="Learning rate η")
    for axes in grid:
        style.log_log(axes)
    grid[0].set_ylabel("Final training loss")
    style.legend(figure)
    text = "Medians over seeds, unless one diverged. Rings: the rates whose bars reach the best's."
    style.footnote(figure, text if table.seeds.iloc[0] > 1 else "One seed.")
    return figure
