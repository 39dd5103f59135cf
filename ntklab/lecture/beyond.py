"""Beyond the lazy regime. Each figure is a grid, whose config is in grids/."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from ntklab.claims.rates import best_rates, contenders, resolved
from ntklab.claims.regimes import regimes, typical_final
from ntklab.experiments.config import SweepConfig
from ntklab.experiments.summary import median_interval
from ntklab.lecture.tools import Options, run_once
from ntklab.plots import style
from ntklab.plots.grid import with_intervals

GRIDS = Path(__file__).with_name("grids")
CROSSOVER = 1.0  # the kernel drift that divides lazy from rich
# Pre-activations that have grown by this factor are all where erf is flat. The first layer then has
# no gradient, and the kernel that is left is the readout's, which is small again.
SATURATED = 10.0


def _run(
    name: str, options: Options, rough: tuple[int, ...] = (), is_single: bool = False
) -> xr.Dataset:
    config = options.sized(SweepConfig.from_toml(GRIDS / f"{name}.toml"), rough)
    return run_once(replace(config, widths=config.widths[-1:]) if is_single else config)


def lazy_to_rich(options: Options) -> pd.DataFrame:
    """The drift by α and width, and the α at which it passes CROSSOVER."""
    run = _run("lazy_to_rich", options)
    columns = {name: typical_final(run, name) for name in ("kernel_drift", "feature_change")}
    table, crossovers = xr.Dataset(columns).to_dataframe().reset_index().dropna(), {}
    for width, part in table[table.feature_change < SATURATED].groupby("width"):
        logs = np.log(part[["kernel_drift", "output_scale"]].to_numpy()[::-1])
        found = np.interp(
            np.log(CROSSOVER), np.maximum.accumulate(logs[:, 0]), logs[:, 1], np.nan, np.nan
        )
        crossovers[width] = np.exp(found)
    return table.assign(crossover=table.width.map(crossovers))


def draw_lazy_to_rich(table: pd.DataFrame) -> Figure:
    figure, (left, right) = style.new_figure(1, 2, (15, 6), "Laziness ends at a fixed α √m")
    groups, crossover = table.groupby("width"), table.groupby("width").crossover.first().dropna()
    for colour, (width, part) in zip(style.ordered_colours(len(groups)), groups, strict=True):
        alive, flat = part[part.feature_change < SATURATED], part[part.feature_change >= SATURATED]
        left.plot(alive.output_scale, alive.kernel_drift, "o:", color=colour, label=f"m = {width}")
        style.points(
            left,
            flat.output_scale,
            flat.kernel_drift,
            color=colour,
            marker="X",
            markersize=style.big(1.5),
        )
    left.axhline(CROSSOVER, color=style.GREY, linewidth=style.thick(0.5))
    left.set(
        title="Rich above the line, lazy below", xlabel="Output scale α", ylabel="Kernel drift"
    )
    right.set(title="The crossover", xlabel="Width m", ylabel="α at which the drift is 1")
    if len(crossover) > 1:
        slope = np.polyfit(np.log(crossover.index), np.log(crossover), 1)[0]
        right.set_title(f"The crossover has the slope {slope:.2f}".replace("-", "−"))
        law = crossover.iloc[0] * (crossover.index / crossover.index[0]) ** -0.5
        right.plot(crossover.index, law, "--", color=style.ink(), label="Slope −0.5")
    style.points(right, crossover.index, crossover, color=style.RED)
    style.log_scale(left, "x")
    style.log_scale(right, "x", list(crossover.index))
    for axes in left, right:
        style.log_scale(axes, "y")
    style.legend(figure)
    cross = " Cross: rich too, but all its units have saturated, which shrinks the kernel again."
    style.footnote(
        figure,
        "Points: median over seeds." + cross * bool((table.feature_change >= SATURATED).any()),
    )
    return figure


def catapult(options: Options) -> pd.DataFrame:
    """Seed 0's loss at every step, and how the top eigenvalue changed."""
    run = _run("catapult", options, is_single=True)
    found, run = regimes(run).isel(width=0), run.isel(width=0, seed=0)
    top = run.kernel_eigenvalue.sel(rank=1)
    columns = {
        "loss": run.step_loss,
        "regime": found,
        "top_over_first": top.isel(step=-1) / top.isel(step=0),
    }
    columns["twins_diverged"] = run.linear_diverged & run.limit_diverged
    return (
        xr.Dataset({k: v.reset_coords(drop=True) for k, v in columns.items()})
        .to_dataframe()
        .reset_index()
        .assign(width=run.width.item())
    )


def draw_catapult(table: pd.DataFrame) -> Figure:
    title = f"The catapult: a network of width {table.width.iloc[0]} outlives its twins"
    figure, (left, right) = style.new_figure(1, 2, (16, 6.5), title)
    for index, (rate, part) in enumerate(table.groupby("relative_rate")):
        look, regime = style.series(index), part.regime.iloc[0]
        line = {"catapult": "-", "diverged": ":"}.get(regime, "--")
        left.plot(
            part.every_step + 1, part.loss, line, color=look["color"], label=f"{rate:g}: {regime}"
        )
        style.points(right, rate, part.top_over_first.iloc[0], markersize=style.big(1.5), **look)
    right.axvline(2, color=style.GREY, linewidth=style.thick(0.5))
    left.set(xlabel="Step", ylabel="Training loss", ylim=(1e-5, 1e5))
    right.set(xlabel="η λ_max, at the start", ylabel="λ_max, last over first")
    style.log_scale(left, "x")
    style.log_scale(left, "y")
    style.legend(figure, title="η λ_max")
    style.footnote(figure, "One seed. Right of the grey line, both twins diverge.")
    return figure


def edge_of_stability(options: Options) -> pd.DataFrame:
    run = _run("edge_of_stability", options, is_single=True).isel(width=0, seed=0, drop=True)
    return run[["sharpness", "train_loss", "learning_rate"]].to_dataframe().reset_index()


def draw_edge_of_stability(table: pd.DataFrame) -> Figure:
    last = table[table.step == table.step.max()]
    settles = np.allclose(last.sharpness * last.learning_rate, 2, rtol=0.05)
    title = "Sharpness overshoots 2 / η, and settles there" if settles else "Sharpness beside 2 / η"
    figure, (left, right) = style.new_figure(1, 2, (15, 6), title)
    for index, (rate, part) in enumerate(table[table.step > 0].groupby("learning_rate")):
        look = style.series(index) | {"linestyle": ":", "linewidth": style.thick(0.4)}
        style.points(left, part.step, part.sharpness, label=f"η = {rate:.2g}", **look)
        style.points(right, part.step, part.train_loss, **look)
        left.axhline(2 / rate, color=look["color"], linewidth=style.thick(0.6))
    left.set(xlabel="Step", ylabel="Sharpness")
    right.set(xlabel="Step", ylabel="Training loss")
    for axes in left, right:
        style.log_scale(axes, "x")
        style.log_scale(axes, "y")
    style.legend(figure)
    style.footnote(figure, "One seed, under muP. Lines: 2 / η.")
    return figure


def rate_transfer(options: Options) -> pd.DataFrame:
    """The median loss with its interval, the rates that may be best, and whether they transfer."""
    run = _run("rate_transfer", options, (32, 512))
    losses = resolved(run, "train_loss").transpose(..., "learning_rate", "seed")
    place = losses.isel(seed=0, drop=True)
    parts = (
        *median_interval(losses.values),
        np.vectorize(contenders, signature="(r,s)->(r)")(losses.values),
    )
    names = "train_loss", "train_loss_low", "train_loss_high", "may_be_best"
    columns = {name: place.copy(data=part) for name, part in zip(names, parts, strict=True)}
    table = xr.Dataset(columns).to_dataframe().reset_index()
    words = {True: "yes", False: "no", None: "unknown"}
    transfers = {each.at["parameterization"]: words[each.transfers] for each in best_rates(run)}
    return table.assign(seeds=run.sizes["seed"], transfers=table.parameterization.map(transfers))


def draw_rate_transfer(table: pd.DataFrame) -> Figure:
    is_shown = table.groupby("parameterization").transfers.first().tolist() == ["yes", "no"]
    title = "Adam's best rate transfers across widths only under muP"
    figure, grid = style.new_figure(
        1, 2, (15, 6), title if is_shown else "Adam's rate across widths", sharey=True
    )
    for axes, (name, part) in zip(grid, table.dropna().groupby("parameterization"), strict=True):
        groups = part.groupby("width")
        for colour, (width, rows) in zip(style.ordered_colours(len(groups)), groups, strict=True):
            medians = list(rows[["train_loss", "train_loss_low", "train_loss_high"]].to_numpy().T)
            ringed = rows.may_be_best.to_numpy() & (rows.seeds.iloc[0] > 1)
            with_intervals(
                axes,
                rows.learning_rate.to_numpy(),
                medians,
                ringed,
                color=colour,
                label=f"m = {width}",
            )
        axes.set(title={"mup": "muP"}.get(name, "Standard"), xlabel="Learning rate η")
    for axes in grid:
        style.log_scale(axes, "x")
        style.log_scale(axes, "y")
    grid[0].set_ylabel("Final training loss")
    style.legend(figure)
    said = "Medians over seeds, unless one diverged. Rings: the rates whose bars reach the best's."
    style.footnote(figure, said if table.seeds.iloc[0] > 1 else "One seed.")
    return figure
