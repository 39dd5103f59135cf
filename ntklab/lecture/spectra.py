"""The NTK's eigenfunctions on the sphere, and its eigenvalues at growing depth."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from ntklab.config.descriptions.mlp import MLP
from ntklab.kernels.spectrum import sphere_spectrum
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    dim_setting,
    setting,
    several,
    whole,
)
from ntklab.lecture.tools import (
    colour_bar,
)
from ntklab.plots import style
from ntklab.theory.sphere import spherical_harmonics


@dataclass(frozen=True, kw_only=True)
class SphericalHarmonics(LectureFigure):
    """The harmonics of the lowest degrees."""

    max_degree: int = setting(3, whole(1, 8), "The last degree that is shown.")

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(size=(13, 7))

    def compute(self) -> pd.DataFrame:
        """The spherical harmonics on the visible half of a sphere in d = 3.

        (u, v) is the position on the screen. The sphere is seen from a little above.
        """
        side = np.linspace(-1, 1, 31 if self.quick else 51)
        u, v = (grid.ravel() for grid in np.meshgrid(side, side))
        toward, tilt, turn = np.sqrt(np.maximum(1 - u**2 - v**2, 0)), 0.45, 0.4
        forward = toward * np.cos(tilt) - v * np.sin(tilt)
        up = toward * np.sin(tilt) + v * np.cos(tilt)
        cosine, sine = np.cos(turn), np.sin(turn)
        x = np.c_[forward * cosine - u * sine, forward * sine + u * cosine, up]
        return pd.concat(
            pd.DataFrame({"degree": k, "order": order - k, "u": u, "v": v, "value": values})
            for k in range(self.max_degree + 1)
            for order, values in enumerate(spherical_harmonics(k, x).T)
        )

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,), top, radius, last = panels, table.value.abs().max(), 0.46, self.max_degree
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
        axes.set(xlim=(-last - 0.5, last + 0.5), ylim=(last + 0.5, -0.5))
        axes.set(xticks=range(-last, last + 1), yticks=range(last + 1))
        axes.set(xlabel="Order m", ylabel="Degree k")
        axes.spines[:].set_visible(False)
        colour_bar(axes, image, label="Y(x)")
        return Caption("Spherical harmonics for d = 3: there are 2k + 1 of degree k")


@dataclass(frozen=True, kw_only=True)
class SpectrumByDepth(LectureFigure):
    """The spectrum flattens with depth."""

    seconds = 20
    dim: int = dim_setting(10)
    depths: tuple[int, ...] = setting(
        (5, 10, 25, 50, 100, 250),
        several(whole(1, 500)),
        "The numbers of hidden layers.",
        rough=(5, 25, 50),
    )
    max_degree: int = setting(100, whole(4, 200), "The last degree that is shown.")

    def compute(self) -> pd.DataFrame:
        """Each degree's share λₖ N(d, k) of the NTK's trace, at several depths.

        λₖ is the eigenvalue of degree k, and N(d, k) the number of its harmonics in d dimensions.
        At radius sqrt(d / 2) each layer has unit variance, so that K(x, x) = depth + 1.
        """
        parts, radius = [], (self.dim / 2) ** 0.5
        for depth in self.depths:
            mass = sphere_spectrum(MLP(depth, b_std=0.0), self.dim, self.max_degree, radius).mass
            parts.append(pd.DataFrame({"depth": depth, "degree": range(len(mass)), "mass": mass}))
        return pd.concat(parts)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,), groups = panels, table[table.degree > 0].groupby("depth")
        for colour, (depth, part) in zip(style.ordered_colours(len(groups)), groups, strict=True):
            part = part[part.mass > 0]
            axes.plot(part.degree, part.mass, color=colour, label=f"Depth {depth}")
        style.log_log(axes, xlabel="Degree k", ylabel="λₖ N(d, k)")
        mass = table.pivot(index="degree", columns="depth", values="mass")
        flatness = mass.loc[self.max_degree // 2 * 2] / mass.loc[1]
        flattens = len(flatness) > 1 and (np.diff(flatness) > 0).all()
        title = "Depth flattens the NTK's spectrum" if flattens else "The NTK's spectrum"
        zeros = "At depth 1 the odd degrees from 3 on are 0, and are not shown."
        return Caption(f"{title} (ReLU, d = {self.dim})", zeros if 1 in self.depths else "")
