"""Beyond the lazy regime. Each figure trains over a grid of settings, from a config in grids/.

A network's twins are trained beside it: the linear twin is its linearization, and the limit twin
uses the infinite-width NTK. The drift is ‖K - K₀‖ / ‖K₀‖ for the empirical NTK K. The gap is the
distance between the outputs of the network and its linear twin, over how far the outputs moved. A
network is lazy if these are at most MOST_DRIFT and MOST_GAP. The output scale is α in the model
α (f(w) - f(w₀)), and a relative rate is η λ_max, for the kernel's top eigenvalue at the start.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ntklab._util.checks import Refusal
from ntklab.analysis.claims.rates import best_rates, comparable_finals, contenders
from ntklab.analysis.claims.regimes import regimes, typical_final, typical_gap
from ntklab.analysis.datasets import median_interval
from ntklab.config import SweepConfig
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    number,
    seeds_setting,
    setting,
    several,
    steps_setting,
    whole,
    width_setting,
    widths_setting,
)
from ntklab.lecture.tools import (
    run_once,
)
from ntklab.plots import style
from ntklab.plots.grid import with_intervals
from ntklab.theory.rules import MOST_DRIFT, MOST_GAP, is_lazy

GRIDS = Path(__file__).with_name("grids")
LAZY_TO_RICH, CATAPULT, EDGE, TRANSFER = (
    SweepConfig.from_toml(GRIDS / f"{name}.toml")
    for name in ("lazy_to_rich", "catapult", "edge_of_stability", "rate_transfer")
)
SCALE, RELATIVE_RATE = "training.output_scale", "training.relative_rate"
# Pre-activations that have grown by this factor are all where erf is flat. The first layer then has
# no gradient, and the kernel that is left is the readout's, which is small again.
SATURATED = 10.0


def _run(config: SweepConfig, steps: int, **values: Any) -> xr.Dataset:
    """The results of a config, with other `steps` and other `values` of its keys."""
    return run_once(config.with_values({"training": {"steps": steps}, **values}))


def _rates_setting(config: SweepConfig) -> Any:
    default = tuple(map(float, config.grid[RELATIVE_RATE]))
    return setting(default, several(number(1e-3, 100), most=7), "The steps η λ_max.")


@dataclass(frozen=True, kw_only=True)
class LazyToRich(LectureFigure):
    """Where laziness ends, over the output scale and the width."""

    seconds = 40
    scales: tuple[float, ...] = setting(
        tuple(LAZY_TO_RICH.grid[SCALE]), several(number(1e-4, 1e3), 2, 20), "The output scales α."
    )
    steps: int = steps_setting(LAZY_TO_RICH.training.steps)
    widths: tuple[int, ...] = widths_setting(LAZY_TO_RICH.widths)
    seeds: int = seeds_setting(LAZY_TO_RICH.seeds, rough=1)

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, 2, (15, 6))

    def compute(self) -> pd.DataFrame:
        """The drift and the gap by output scale α and width, and the α from which it is lazy."""
        sizes: dict[str, Any] = {"widths": self.widths, "seeds": self.seeds}
        run = _run(LAZY_TO_RICH, self.steps, grid={SCALE: self.scales}, **sizes)
        columns = {name: typical_final(run, name) for name in ("kernel_drift", "feature_change")}
        columns["relative_gap"] = typical_gap(run)
        table, crossovers = xr.Dataset(columns).to_dataframe().reset_index().dropna(), {}
        for width, part in table.groupby("width"):
            # Between the scales, the drift and the gap are taken to follow power laws.
            measured = part[["output_scale", "kernel_drift", "relative_gap"]].to_numpy().T
            log_scale, log_drift, log_gap = np.log(measured + 1e-30)
            fine_log_scale = np.linspace(log_scale[0], log_scale[-1], 1000)
            drift = np.exp(np.interp(fine_log_scale, log_scale, log_drift))
            gap = np.exp(np.interp(fine_log_scale, log_scale, log_gap))
            is_rich = ~is_lazy(drift, gap)
            turns_lazy = is_rich.any() and not is_rich[-1]
            crossovers[width] = np.exp(fine_log_scale[is_rich][-1]) if turns_lazy else np.nan
        return table.assign(crossover=table.width.map(crossovers))

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        if "relative_gap" not in table:
            raise Refusal("its table is an earlier release's; delete lazy_to_rich.csv, and repeat")
        (left, right), groups, slope = panels, table.groupby("width"), np.nan
        for colour, (width, part) in zip(style.ordered_colours(len(groups)), groups, strict=True):
            is_saturated, label = part.feature_change >= SATURATED, f"m = {width}"
            points = part[["output_scale", "kernel_drift"]].to_numpy()
            left.plot(*points[~is_saturated].T, "o:", color=colour, fillstyle="none")
            lazy = points[is_lazy(part.kernel_drift, part.relative_gap)]
            style.points(left, *lazy.T, color=colour, label=label)
            style.points(left, *points[is_saturated].T, color=colour, marker="X", size=1.5)
        left.axhline(MOST_DRIFT, color=style.GREY, linewidth=1.5)
        right.set(title="The crossover", xlabel="Width m", ylabel="α from which it is lazy")
        if len(crossover := groups.crossover.first().dropna()) > 1:
            slope = np.polyfit(np.log(crossover.index), np.log(crossover), 1)[0]
            right.set_title(f"The crossover has the slope {slope:.2f}".replace("-", "−"))
            law = crossover.iloc[0] * (crossover.index / crossover.index[0]) ** -0.5
            right.plot(crossover.index, law, "--", color=style.text_colour(), label="Slope −0.5")
        style.points(right, crossover.index, crossover, color=style.RED)
        title = "Filled points are lazy"
        style.log_log(left, title=title, xlabel="Output scale α", ylabel="Kernel drift")
        style.log_scale(right, "x", list(crossover.index))
        style.log_scale(right, "y")
        if crossover.empty:
            style.say_why_empty(right, "At these scales it does not pass from rich to lazy.")
        note = f"Points: median over {self.seeds} seeds." if self.seeds > 1 else "One seed."
        note += (
            f" {self.steps:,} steps. Lazy: the kernel moves by at most {MOST_DRIFT:.0%}, and the "
        )
        note += f"linear twin misses at most {MOST_GAP:.0%} of the function's change."
        if (table.feature_change >= SATURATED).any():
            note += (
                " Cross: rich too, but its units have saturated, which shrinks the kernel again."
            )
        title = "The drift by output scale and width"
        if abs(slope + 0.5) < 0.1:  # the crossover goes as 1 / √m
            title = "Laziness ends at a fixed α √m"
        return Caption(title, note)


@dataclass(frozen=True, kw_only=True)
class Catapult(LectureFigure):
    """A network that converges where its twins diverge."""

    seconds = 15
    relative_rates: tuple[float, ...] = _rates_setting(CATAPULT)
    steps: int = steps_setting(CATAPULT.training.steps, check=whole(2, 10_000))
    width: int = width_setting(CATAPULT.widths[0])

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, 2, (16, 6.5))

    def compute(self) -> pd.DataFrame:
        """The loss at every step, and the kernel's top eigenvalue, last over first.

        The column `every_step` counts the steps from 0. `regime` is a word, such as "diverged", or
        "catapult" for a network that converges where its linear twin diverges.
        """
        grid = {RELATIVE_RATE: self.relative_rates}
        run = _run(CATAPULT, self.steps, widths=[self.width], grid=grid)
        regime, run = regimes(run).isel(width=0), run.isel(width=0, seed=0)
        top = run.kernel_eigenvalue.sel(rank=1)
        columns = {"loss": run.step_loss, "regime": regime}
        columns["top_over_first"] = top.isel(step=-1) / top.isel(step=0)
        columns["twins_diverged"] = run.linear_diverged & run.limit_diverged
        dataset = xr.Dataset({name: v.reset_coords(drop=True) for name, v in columns.items()})
        return dataset.to_dataframe().reset_index().assign(width=self.width)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (left, right), groups = panels, table.groupby("relative_rate")
        for index, (rate, part) in enumerate(groups):
            series, regime = style.series(index), part.regime.iloc[0]
            line = {"catapult": "-", "diverged": ":"}.get(regime, "--")
            label = f"{rate:g}: {regime}"
            left.plot(part.every_step + 1, part.loss, line, color=series["color"], label=label)
            style.points(right, rate, part.top_over_first.iloc[0], size=1.5, **series)
        right.axvline(2, color=style.GREY, linewidth=1.5)  # the stability limit of a fixed kernel
        right.set(xlabel="η λ_max, at the start", ylabel="λ_max, last over first")
        style.log_log(left, xlabel="Step", ylabel="Training loss", ylim=(1e-5, 1e5))
        rates, network = groups.first(), f"network of width {table.width.iloc[0]}"
        outlives = (rates.twins_diverged & (rates.regime == "catapult")).any()
        title = f"The catapult: a {network} outlives its twins" if outlives else f"A {network}"
        beyond, note = rates.twins_diverged[rates.index > 2], "One seed."
        if len(beyond) and beyond.all():
            note += " Right of the grey line, both twins diverge."
        return Caption(title, note, "η λ_max")


@dataclass(frozen=True, kw_only=True)
class EdgeOfStability(LectureFigure):
    """Sharpness settles at 2 / η."""

    seconds = 15
    relative_rates: tuple[float, ...] = _rates_setting(EDGE)
    steps: int = steps_setting(EDGE.training.steps)
    width: int = width_setting(EDGE.widths[0])

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, 2, (15, 6))

    def compute(self) -> pd.DataFrame:
        """The sharpness and the loss by step, at several rates."""
        grid = {RELATIVE_RATE: self.relative_rates}
        run = _run(EDGE, self.steps, widths=[self.width], grid=grid)
        run = run.isel(width=0, seed=0, drop=True)
        return run[["sharpness", "train_loss", "learning_rate"]].to_dataframe().reset_index()

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        left, right = panels
        for index, (rate, part) in enumerate(table[table.step > 0].groupby("learning_rate")):
            series = style.series(index) | {"joined": ":"}
            label = f"η = {rate:.2g}" + (", diverges" if part.train_loss.hasnans else "")
            style.points(left, part.step, part.sharpness, label=label, **series)
            style.points(right, part.step, part.train_loss, **series)
            left.axhline(2 / rate, color=series["color"], linewidth=1.5)
        style.log_log(left, xlabel="Step", ylabel="Sharpness")
        style.log_log(right, xlabel="Step", ylabel="Training loss")
        # The sharpness, which is the Hessian's top eigenvalue, in units of its limit 2 / η.
        of_limit = (table.sharpness * table.learning_rate / 2).groupby(table.learning_rate)
        overshoots = ((of_limit.first() < 1) & (of_limit.max() > 1.05)).all()
        title = "Sharpness beside 2 / η"
        if overshoots and np.allclose(of_limit.nth(-1), 1, rtol=0.05):
            title = "Sharpness overshoots 2 / η, and settles there"
        return Caption(title, f"One seed of width {self.width}, under muP. Lines: 2 / η.")


@dataclass(frozen=True, kw_only=True)
class RateTransfer(LectureFigure):
    """Adam's best rate by width, under muP and standard."""

    seconds = 80
    steps: int = steps_setting(TRANSFER.training.steps)
    widths: tuple[int, ...] = widths_setting(TRANSFER.widths, rough=(32, 512))
    seeds: int = seeds_setting(TRANSFER.seeds, rough=1)

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, 2, (15, 6), sharey=True)

    def compute(self) -> pd.DataFrame:
        """The median final loss by learning rate and width, with its confidence interval.

        `may_be_best` marks the rates whose interval overlaps the lowest median's. `transfers` says
        whether the best rate carries over from width to width.
        """
        run = _run(TRANSFER, self.steps, widths=self.widths, seeds=self.seeds)
        losses = comparable_finals(run, "train_loss").transpose(..., "learning_rate", "seed")
        template = losses.isel(seed=0, drop=True)  # it has the coordinates of each column
        may_be_best = np.vectorize(contenders, signature="(r,s)->(r)")(losses.values)
        parts = (*median_interval(losses.values), may_be_best)
        names = "train_loss", "train_loss_low", "train_loss_high", "may_be_best"
        columns = {name: template.copy(data=part) for name, part in zip(names, parts, strict=True)}
        table = xr.Dataset(columns).to_dataframe().reset_index()
        words = {True: "yes", False: "no", None: "unknown"}
        transfers = {each.at["parameterization"]: words[each.transfers] for each in best_rates(run)}
        return table.assign(seeds=self.seeds, transfers=table.parameterization.map(transfers))

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        by_name, has_seeds = table.groupby("parameterization"), table.seeds.iloc[0] > 1
        for axes, (name, part) in zip(panels, by_name, strict=True):
            groups = part.dropna(subset="train_loss").groupby("width")
            for colour, (m, rows) in zip(style.ordered_colours(len(groups)), groups, strict=True):
                medians = rows[["train_loss", "train_loss_low", "train_loss_high"]].to_numpy().T
                rates, ringed = rows.learning_rate.values, rows.may_be_best.to_numpy() & has_seeds
                with_intervals(axes, rates, list(medians), ringed, colour, f"m = {m}")
            axes.set(title={"mup": "muP"}.get(name, "Standard"), xlabel="Learning rate η")
        for axes in panels:
            style.log_log(axes)
        panels[0].set_ylabel(f"Training loss after {self.steps:,} steps")
        title = "Adam's rate across widths"
        if by_name.transfers.first().tolist() == ["yes", "no"]:  # for mup, and for standard
            title = "Adam's best rate transfers across widths only under muP"
        note = "Medians over seeds, unless one diverged. Rings: rates whose bars reach the best's."
        return Caption(title, note if has_seeds else "One seed.")
