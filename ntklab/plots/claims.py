"""A claim's measurements, its fitted power law and the expected one."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ntklab.claims.verdict import Claim
from ntklab.experiments.summary import axis_of, final
from ntklab.plots import style
from ntklab.plots.sweep import against_size, size_axes


def claim_plot(run: xr.Dataset, claim: Claim) -> Figure:
    """The expected power law is drawn through the fitted one's first point."""
    figure, (axes,) = style.new_figure(size=(7, 5.6), title=run.attrs["name"])
    against_size(axes, final(run, claim.name, claim.layer), claim.name)
    if claim.layer:
        axes.set_title(f"{axes.get_title()}, layer {claim.layer}")
    sizes = run[axis_of(run)].values.astype(float)
    if claim.fit:
        fitted = claim.fit(sizes)
        axes.plot(
            sizes, fitted, color=style.BLUE, linewidth=1.5, label=f"Fit: {claim.exponent:.2f}"
        )
        expected = fitted[0] * (sizes / sizes[0]) ** claim.expected
        label = f"Expected {claim.kind}: {claim.expected:g}"
        axes.plot(sizes, expected, "--", color=style.BLACK, label=label)
    size_axes(axes, np.asarray(sizes))
    style.legend(figure, columns=2)
    return figure
