"""Learning in stages: the limit of the learning curve at large dimension."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.theory.spectrum import Spectrum, non_negative_vector


def large_d_curve(
    spectrum: Spectrum, stage: int, samples: ArrayLike, ridge: float = 0.0
) -> Float[np.ndarray, "P degree"]:
    """The share of each degree's error that is left, as d → ∞ with P of the order of N_l.

    It is E_k(P) / E_k(0), where E_k is the error that the target's degree k causes, as in
    `LearningCurve.error_from_degree`. P is `samples`, and l is `stage`. The spectrum gives N_k, the
    number of harmonics of degree k, and λ_k, their eigenvalue. With

        a = P / N_l,    r = (ridge + Σ_{k>l} λ_k N_k) / (λ_l N_l),
        κ̃ = ( 1 + r - a + sqrt((1 + r - a)² + 4 r a) ) / 2,    g = a / (a + κ̃)²,

    the share is

        0                       for k < l: the degree is learned;
        κ̃² / ((a + κ̃)² - a)     for k = l;
        1 / (1 - g)             for k > l, or λ_k = 0: it is not learned, and adds variance.

    The last is infinite at a = 1 and r = 0. See Bordelon, Canatar and Pehlevan (2020).
    """
    checks.instance("spectrum", spectrum, Spectrum)
    stage, mass = checks.whole("stage", stage, 0), spectrum.mass  # mass[k] = λ_k N_k
    if stage > spectrum.max_degree or mass[stage] == 0:
        raise Refusal(f"the spectrum has no eigenvalue above 0 at degree {stage}")
    a = non_negative_vector("samples", samples) * np.exp(-spectrum.log_degeneracies[stage])
    above = checks.non_negative("ridge", ridge) + mass[stage + 1 :].sum() + spectrum.tail
    r = above / mass[stage]
    b, root = 1 + r - a, np.sqrt((1 + r - a) ** 2 + 4 * r * a)
    # Two equal forms of κ̃, chosen by the sign of b so that no digits cancel.
    with np.errstate(divide="ignore", invalid="ignore"):
        kappa = np.where(b >= 0, (b + root) / 2, 2 * r * a / (root - b))
        amplification = 1 / (1 - a / (a + kappa) ** 2)
        at_stage = np.where(kappa > 0, (kappa / (a + kappa)) ** 2 * amplification, 0.0)
    learned = (np.arange(len(mass)) < stage) & (mass > 0)
    ratio = np.where(learned, 0.0, amplification[:, None])
    ratio[:, stage] = at_stage
    return ratio
