"""The public `signal_spectrum`: the kernel spectrum of neural responses, without trial noise."""

import numpy as np
from numpy.typing import ArrayLike

from ntklab._util.checks import Refusal
from ntklab.data.recordings.trials import Trials
from ntklab.theory.signal import Halves, SignalSpectrum, cross_validated


def signal_of(trials: Trials) -> SignalSpectrum:
    return cross_validated(Halves(*trials.kernels_of_halves()))


def signal_spectrum(responses: ArrayLike, stimulus: ArrayLike | None = None) -> SignalSpectrum:
    """The spectrum of a population's signal, without its trial-to-trial noise, and its exponent.

    With X₁ and X₂ the mean responses in two halves of the repeats, and u_ρ the eigenvectors of one
    half's kernel, it is the cross-validated variance

        λ_ρ = u_ρᵀ X₁ X₂ᵀ u_ρ / (stimuli × neurons).

    Args:
        responses: Of shape (repeats, stimuli, neurons), or (trials, neurons). NaN marks a response
            that is missing, so the stimuli may have unequal numbers of trials.
        stimulus: For the second shape: a name or a number for each trial's stimulus.

    >>> rng = np.random.default_rng(0)
    >>> signal = rng.standard_normal((400, 100)) * np.arange(1, 101) ** -0.5  # λ_ρ ∝ 1 / ρ
    >>> trials = signal + 0.2 * rng.standard_normal((2, 400, 100))
    >>> round(signal_spectrum(trials).exponent, 1)
    1.0
    """
    trials, _ = Trials.of(responses, stimulus, "responses")
    if np.count_nonzero(trials.counts > 1) < 2:
        raise Refusal(
            "the signal's spectrum needs repeats; give responses of shape (repeats, stimuli, "
            "neurons), or the stimulus of each row. Without repeats there is gram_spectrum"
        )
    trials.kernel_of_means()  # which refuses responses that are not finite
    return signal_of(trials)
