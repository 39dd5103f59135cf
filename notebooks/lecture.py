# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Why doesn't the brain overfit?
#
# This notebook follows Cengiz Pehlevan's lecture of that name. A brain has far more synapses than
# it sees examples, and so has a deep network. Classical statistics says that both should overfit.
# We will see why a wide network does not.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import ntklab

plt.rcParams["figure.constrained_layout.use"] = True

# %% [markdown]
# ## 1. The classical picture
#
# Fit 16 noisy points with polynomials. One of degree 15 has as many parameters as there are
# points. It passes through all of them, and swings wildly in between.

# %%
figure, axes = plt.subplots(1, 3, figsize=(11, 4), sharey=True)
ntklab.draw_figure("polynomial_fits", ax=axes)
plt.show()

# %% [markdown]
# ## 2. Beyond the peak
#
# So far, more parameters are worse. But go on, and the error falls again. With more parameters
# than examples there are many exact fits, and it matters which one training picks. Gradient
# descent picks the one nearest its start.

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.5))
ntklab.draw_figure("double_descent", ax=left)
ntklab.draw_figure("solution_manifold", ax=right)
right.get_legend().set(loc="center left", bbox_to_anchor=(1, 0.5))
plt.show()

# %% [markdown]
# ## 3. Wide networks hardly move
#
# Train networks of three widths on six points of a sine. Beside each, ntklab trains its
# linearization about the initial weights:
#
# $$f(x; w_0) + \nabla_w f(x; w_0) \cdot (w - w_0)$$

# %%
x, grid = np.linspace(-1.7, 1.7, 6)[:, None], np.linspace(-2, 2, 100)[:, None]
task = ntklab.Task(x, np.sin(2 * x), grid, np.sin(2 * grid))
net = ntklab.MLP(depth=2, activation="erf", b_std=0.5)

figure, axes = plt.subplots(1, 3, figsize=(11, 3.5), sharey=True)
drifts = []
for ax, width in zip(axes, (8, 64, 1024), strict=True):
    trained = ntklab.train(net, task, width, ntklab.Training(steps=3000))
    end = trained.predictions.isel(step=-1, output=0)
    drifts.append(trained.history.kernel_drift[-1].item())
    ax.plot(grid, end.network, linewidth=4, label="Network")
    ax.plot(grid, end.linear, "--", label="Its linearization")
    ax.plot(x, task.y, "ko")
    ax.set(title=f"Width {width}: the kernel moves by {drifts[-1]:.0%}", xlabel="x")
axes[0].legend()
plt.show()
assert drifts[0] > drifts[1] > drifts[2]

# %% [markdown]
# ## 4. The neural tangent kernel
#
# A model that is linear in its weights is decided by its kernel, $K(x, x') = \nabla_w f(x) \cdot
# \nabla_w f(x')$. As the width grows, this kernel stops depending on the random weights. Its
# distance from the limit falls about as $1 / \sqrt{m}$.

# %%
limit = ntklab.analytic_ntk(net, x)
distances = {}
for width in 16, 256, 4096:
    kernels = [
        ntklab.empirical_ntk(net, ntklab.init(net, jax.random.key(seed), 1, width), x)
        for seed in range(8)
    ]
    distances[width] = np.mean([np.linalg.norm(k - limit) / np.linalg.norm(limit) for k in kernels])
    print(f"width {width:4}: {distances[width]:.1%} from the limit")
assert 8 < distances[16] / distances[4096] < 32

# %% [markdown]
# So the end of training is known in advance. It is kernel regression, $f(x) = k(x)^\top K^{-1}
# y$, with no network in it.

# %%
fit = ntklab.kernel_regression(limit, task.y[:, 0], ntklab.analytic_ntk(net, grid, x))
gap = abs(fit.prediction - end.network).max().item()
print(f"At width 1024 the network is at most {gap:.3f} from kernel regression.")
assert gap < 0.1

# %% [markdown]
# ## 5. The kernel prefers simple functions
#
# For inputs on a sphere, the kernel's eigenfunctions are the spherical harmonics. A higher degree
# is a finer pattern, and has a smaller eigenvalue.

# %%
net, dim = ntklab.MLP(depth=2), 10
spectrum = ntklab.sphere_spectrum(net, dim)

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4), width_ratios=(3, 2))
ntklab.draw_figure("spherical_harmonics", ax=left)
ntklab.plots.spectrum(spectrum, ax=right)
plt.show()
assert (np.diff(spectrum.eigenvalues[:10]) < 0).all()

# %% [markdown]
# ## 6. Simple functions are learned first
#
# From $P$ examples, kernel regression learns the share $P \lambda_k / (P \lambda_k + \kappa)$ of
# degree $k$, where $\kappa$ falls as $P$ grows. Take a target with equal power in degrees 1, 2
# and 3. They are learned one after another.

# %%
powers, sizes = [0, 1 / 3, 1 / 3, 1 / 3], np.geomspace(1, 10_000, 100)
theory = ntklab.learning_curve(spectrum, powers, sizes)

figure, ax = plt.subplots(figsize=(6, 4))
ntklab.plots.error_by_degree(theory, ax=ax)
ax.set_ylim(1e-4, 1)
plt.show()

half_learned = [sizes[theory.error_in_degree[:, k] < 1 / 6][0] for k in (1, 2, 3)]
print("Degrees 1, 2 and 3 are half learned at P =", np.round(half_learned))
assert half_learned[2] > 3 * half_learned[1] > 9 * half_learned[0]

# %% [markdown]
# ## 7. Real networks follow the theory
#
# Nothing was fitted to get that curve. Now train networks of width 512, which have 270,000
# weights, on 10 to 160 examples.

# %%
config = ntklab.CurveConfig(
    model=net, data={"dim": dim, "powers": powers}, widths=(512,), samples=(10, 40, 160), trials=6
)
run = ntklab.curve(config, "runs/lecture")

figure, ax = plt.subplots(figsize=(6, 4))
ntklab.plots.learning_curve(run, ax=ax)
plt.show()
assert np.allclose(run.test_error.sel(width=512).mean("trial"), run.theory_error, rtol=0.2)

# %% [markdown]
# ## The answer
#
# A wide network could fit its examples in countless ways. Gradient descent takes the fit that
# leans on the kernel's largest modes, and those are the simple functions. More weights do not
# change that preference; they only make the kernel less random.
#
# A population of neurons has a kernel too. The notebook `population_code.py` goes on from there.
