# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What a population code learns from few examples
#
# An animal often learns from a handful of trials. [Bordelon and Pehlevan
# (2022)](https://doi.org/10.7554/eLife.78606) showed how the code of a sensory population decides
# which tasks allow that. A linear readout of $N$ neurons with the responses $r_i$ does kernel
# regression, with
#
# $$K(\theta, \theta') = \frac{1}{N} \sum_i r_i(\theta) \, r_i(\theta')$$
#
# So the theory of wide networks applies to it unchanged.

# %%
import matplotlib.pyplot as plt
import numpy as np

import ntklab

plt.rcParams["figure.constrained_layout.use"] = True

# %% [markdown]
# ## A recording
#
# Here are the spike counts of 180 neurons that are tuned to an angle, in four trials at each of 180
# angles. For a recording of your own, put it in place of `spikes`, or run `ntklab kernel`.

# %%
angle = np.linspace(0, 2 * np.pi, 180, endpoint=False)


def code(width_in_degrees):
    rates = np.exp((np.cos(angle[:, None] - angle) - 1) / np.radians(width_in_degrees) ** 2)
    return rates / np.sqrt(np.mean(rates**2))  # of shape (stimuli, neurons)


def kernel(responses):
    return responses @ responses.T / responses.shape[1]


spikes = np.random.default_rng(1).poisson(code(10), (4, 180, 180))  # (repeats, stimuli, neurons)
recorded, signal = ntklab.gram_spectrum(kernel(spikes.mean(axis=0))), ntklab.signal_spectrum(spikes)
print(signal.statement)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4))
left.plot(np.degrees(angle), spikes[:, :, 90].T, ".", markersize=3)
left.set(title="One neuron's four trials", xlabel="Stimulus (degrees)", ylabel="Spikes")
ntklab.plots.spectrum(recorded, ax=right, signal=signal)
plt.show()

true = ntklab.gram_spectrum(kernel(code(10))).eigenvalues
assert np.allclose(signal.eigenvalues[: signal.trusted], true[: signal.trusted], rtol=0.3)
assert recorded.eigenvalues[60] > 1000 * true[60]

# %% [markdown]
# The noise puts a floor under the plain spectrum. The signal's spectrum, which compares two halves
# of the trials, falls through that floor. It bends, so no power law describes it well.
#
# ## Trials of one stimulus are one example
#
# Give each angle a random label, which nothing could generalize. If the trials are split at random,
# the readout seems to learn it, because it is tested on angles that it was trained on. With the
# stimuli named, it does no better than answering 0.

# %%
rows, stimulus = spikes[:, ::9].reshape(-1, 180), np.tile(np.arange(20), 4)
random = np.random.default_rng(0).choice([-0.1, 0.1], (20, 100))[stimulus]  # 100 sets at once
leaky = ntklab.gram_learning_curve(kernel(rows), random, [60], ridge=0.1).measured[0]
honest = ntklab.gram_learning_curve(kernel(rows), random, [15], 0.1, stimulus=stimulus).measured[0]
print(f"Random labels: an error of {leaky:.2f} by trials, and of {honest:.2f} by stimuli.")
assert leaky < 0.5 and honest > 0.8

# %% [markdown]
# ## Two codes for an angle
#
# Now leave the noise out, and compare that narrow code with a broad one.
# Each has 180 neurons, whose preferred angles are evenly spaced. They differ only in the width of
# their tuning. We scale both to the same mean square, so that the same ridge means the same in
# both.

# %%
codes = {"narrow": code(10), "broad": code(40)}

figure, axes = plt.subplots(1, 2, figsize=(10, 3), sharey=True)
for ax, (name, responses) in zip(axes, codes.items(), strict=True):
    ax.plot(np.degrees(angle), responses[:, ::30])
    ax.set(title=f"Six neurons of the {name} code", xlabel="Stimulus (degrees)", ylabel="Response")
plt.show()

# %% [markdown]
# ## Their modes are waves
#
# The kernel depends only on the difference of two angles. So its eigenfunctions are sines and
# cosines, and its eigenvalues are the Fourier powers of the tuning curve. The broad code puts
# nearly everything into the slowest waves.

# %%
modes = {name: ntklab.gram_spectrum(kernel(responses)) for name, responses in codes.items()}

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4))
left.plot(np.degrees(angle), modes["narrow"].eigenfunctions[:, [0, 1, 3]])
left.set(title="Modes 1, 2 and 4", xlabel="Stimulus (degrees)")
for name in codes:
    ntklab.plots.spectrum(modes[name], ax=right, label=name)
plt.show()

fourier = abs(np.fft.fft(codes["narrow"][:, 0]) / len(angle)) ** 2
assert np.allclose(modes["narrow"].eigenvalues, np.sort(fourier)[::-1], rtol=0, atol=1e-10)

# %% [markdown]
# ## Which code is better depends on the task
#
# Ask each code for a slow target and a fast one. How many examples bring the error down to a
# tenth of the target's mean square?

# %%
targets = {"slow": 2**0.5 * np.cos(angle), "fast": 2**0.5 * np.cos(6 * angle)}
needed = {}
for task, y in targets.items():
    for name in codes:
        answer = ntklab.gram_samples_needed(modes[name], y, error=0.1, ridge=0.01)
        needed[task, name] = answer.samples
        print(f"{task} target, {name} code: {answer.statement}")

assert needed["slow", "broad"] < needed["slow", "narrow"] / 2
assert needed["fast", "broad"] is None and needed["fast", "narrow"] < 50

# %% [markdown]
# The broad code learns the slow target from under half as many examples, and never learns the
# fast one. The narrow code learns both. Note that the formula alone is too hopeful here: a ring
# has too few modes for its assumptions, so the answers come from a simulation.
#
# ## Single neurons do not matter
#
# Mix the neurons by a random rotation. The new ones have no tuning that one would recognize. But
# the kernel is the same, and so is everything that a readout can learn.

# %%
rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((180, 180)))[0]
mixed = codes["narrow"] @ rotation

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5))
left.plot(np.degrees(angle), mixed[:, :3])
left.set(title="Three mixed neurons", xlabel="Stimulus (degrees)", ylabel="Response")
right.imshow(kernel(mixed), extent=(0, 360, 360, 0))
right.set(title="Their population's kernel", xlabel="θ′", ylabel="θ")
plt.show()
assert np.allclose(kernel(mixed), kernel(codes["narrow"]))
