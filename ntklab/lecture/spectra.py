"""The NTK's eigenfunctions on the sphere, and its eigenvalues at growing depth."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from ntklab.kernels.spectrum import sphere_spectrum
from ntklab.lecture.tools import FigureOptions
from ntklab.model.mlp import MLP
from ntklab.plots import style
from ntklab.sphere import spherical_harmonics

DIM = 10


def harmonics(options: FigureOptions) -> pd.DataFrame:
    """The spherical harmonics of degrees 0 to 3, on the visible half of a sphere in d = 3.

    (u, v) is the position on the screen. The sphere is seen from a little above.
    """
    side = np.linspace(-1, 1, 31 if options.quick else 51)
    u, v = (grid.ravel() for grid in np.meshgrid(side, side))
    toward = np.sqrt(np.maximum(1 - u**2 - v**2, 0))
    tilt, turn = 0.45, 0.4
    forward, up = toward * np.cos(tilt) - v * np.sin(tilt), toward * np.sin(tilt) + v * np.cos(tilt)
    cosine, sine = np.cos(turn), np.sin(turn)
    x = np.c_[forward * cosine - u * sine, forward * sine + u * cosine, up]
    return pd.concat(
        pd.DataFrame({"degree": degree, "order": order - degree, "u": u, "v": v, "value": values})
        for degree in range(4)
        for order, values in enumerate(spherical_harmonics(degree, x).T)
    )


def draw_harmonics(table: pd.DataFrame) -> Figure:
    """The harmonics of degrees 0 to 3."""
    title = "Spherical harmonics for d = 3: there are 2k + 1 of degree k"
    figure, (axes,) = style.new_figure(size=(12, 7), title=title)
    top, radius = table.value.abs().max(), 0.46
    for (degree, order), part in table.groupby(["degree", "order"]):
        image = axes.imshow(
            part.pivot(index="v", columns="u", values="value"),
            extent=(order - radius, order + radius, degree + radius, degree - radius),
            origin="lower",
            cmap="RdBu_r",
            vmin=-top,
            vmax=top,
            interpolation="bilinear",
        )
        image.set_clip_path(axes.add_patch(Circle((order, degree), radius, fill=False)))
    axes.set(xlim=(-3.5, 3.5), ylim=(3.5, -0.5), yticks=range(4))
    axes.set(xlabel="Order m", ylabel="Degree k")
    axes.spines[:].set_visible(False)
    figure.colorbar(image, shrink=0.8, label="Y(x)")
    return figure


def depths(options: FigureOptions) -> pd.DataFrame:
    """Each degree's share λₖ N(d, k) of the NTK's trace, at several depths.

    λₖ is the eigenvalue of degree k, and N(d, k) the number of its harmonics in d = DIM dimensions.
    At radius sqrt(d / 2) each layer has unit variance, so that K(x, x) = depth + 1.
    """
    parts = []
    for depth in (5, 25, 50) if options.quick else (5, 10, 25, 50, 100, 250):
        mass = sphere_spectrum(MLP(depth, b_std=0.0), DIM, 100, radius=(DIM / 2) ** 0.5).mass
        parts.append(pd.DataFrame({"depth": depth, "degree": range(len(mass)), "mass": mass}))
    return pd.concat(parts)


def draw_depths(table: pd.DataFrame) -> Figure:
    """The spectrum flattens with depth."""
    figure, (axes,) = style.new_figure(title=f"Depth flattens the NTK's spectrum (ReLU, d = {DIM})")
    groups = table[table.degree > 0].groupby("depth")
    for colour, (depth, part) in zip(style.ordered_colours(len(groups)), groups, strict=True):
        axes.plot(part.degree, part.mass, color=colour, label=f"Depth {depth}")
    style.log_log(axes, xlabel="Degree k", ylabel="λₖ N(d, k)")
    style.legend(figure)
    return figure
