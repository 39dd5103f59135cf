"""A `build` that returns a PyTorch module, and tensors that are given to other functions."""

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import ntklab
from ntklab.networks.network import NetworkSpec
from ntklab.networks.registry import network_of

TASK = ntklab.load_task(ntklab.Data(dim=4, train=8, test=8))
FEW_STEPS = ntklab.Training(steps=4, learning_rate=0.01, checkpoints=1, center=False)


def mlp(width, outputs):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, outputs))


class Lazy(nn.Module):
    """The NTK parameterization, with random signs that are neither parameters nor a buffer."""

    def __init__(self, width, outputs):
        super().__init__()
        self.w, self.signs = nn.Parameter(torch.randn(8, width)), torch.randn(width, outputs).sign()

    def forward(self, x):
        return (x @ self.w).tanh() @ self.signs / len(self.signs) ** 0.5


def test_training_is_pytorchs_own_descent_and_each_seed_has_its_weights():
    state = torch.get_rng_state()
    one, again, other = (
        ntklab.train(ntklab.Model(mlp), TASK, 16, FEW_STEPS, seed=seed) for seed in (0, 0, 1)
    )
    assert torch.equal(state, torch.get_rng_state())
    weights = [each.start["params"]["0.weight"] for each in (one, again, other)]
    assert np.array_equal(weights[0], weights[1]) and not np.allclose(weights[0], weights[2])
    module = mlp(16, 1)
    module.load_state_dict({k: torch.tensor(np.array(w)) for k, w in one.start["params"].items()})
    x, y, x_test = (torch.tensor(a).float() for a in (TASK.x, TASK.y, TASK.x_test))
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    for _ in range(4):
        optimizer.zero_grad()
        (((module(x) - y) ** 2).sum() / 2).backward()
        optimizer.step()
    np.testing.assert_allclose(one.predict(x_test), module(x_test).detach(), atol=1e-5)


def test_a_lazy_module_is_swept_and_judged(compute):
    config = ntklab.SweepConfig(model=ntklab.Model(Lazy), widths=(64, 256, 1024, 4096), seeds=4)
    assert ntklab.verify(compute(config)).verdict == "lazy"


@pytest.mark.slow
def test_a_wide_module_is_predicted(compute):
    data = ntklab.Data(resample=True)
    config = ntklab.SweepConfig(model=ntklab.Model(Lazy), data=data, widths=(4096,), seeds=48)
    errors = compute(config).test_error.isel(step=-1)
    predicted = ntklab.predict(config).sel(step=errors.step, width=4096).squeeze()
    noise = np.hypot(errors.std() / 48**0.5, predicted.test_error_se)
    assert abs(predicted.test_error - errors.mean()) < 3 * noise < errors.mean() / 4


def test_a_width_that_cannot_fit_is_only_sketched():
    model = ntklab.Model(
        lambda width, outputs: nn.Sequential(mlp(width, width), nn.Linear(width, 1))
    )
    assert network_of(model, NetworkSpec(10**6, (4,), 1)).layout.count() > 10**12


def test_images_come_with_their_channels_first():
    def build(width, outputs):
        return nn.Sequential(nn.Conv2d(2, width, (3, 4)), nn.Flatten(), nn.Linear(width, outputs))

    x, y = np.random.default_rng(0).standard_normal((6, 3, 4, 2)) / 5, np.arange(6.0) / 6
    last, first = (
        ntklab.train(ntklab.Model(build), ntklab.Task(a, y, a, y, as_is=as_is), 4, FEW_STEPS)
        for a, as_is in ((x, False), (x.transpose(0, 3, 1, 2), True))
    )
    np.testing.assert_allclose(last.history.test_error, first.history.test_error, 1e-5)
    x = x.transpose(0, 3, 1, 2)
    with pytest.raises(ntklab.Refusal, match="If your arrays have them first already"):
        ntklab.train(ntklab.Model(build), ntklab.Task(x, y, x, y), 4, FEW_STEPS)


def seeded(width, outputs):
    torch.manual_seed(0)
    return mlp(width, outputs)


def by_numpy(width, outputs):
    module = mlp(width, outputs)
    module[0].bias.data = torch.tensor(np.random.default_rng().random(width, "f"))
    return module


def with_a_drawn_number(width, outputs):
    module, factor = mlp(width, outputs), torch.rand(1).item()
    module.register_forward_hook(lambda _, x, f: factor * f)
    return module


def with_a_list(width, outputs):
    module, masks = mlp(width, outputs), [torch.randn(width)]
    module[0].register_forward_hook(lambda _, x, h: masks[0] * h)
    return module


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda width, _: mlp(width, 1).insert(1, spectral_norm(nn.Linear(8, 8))), "training mode"),
        (with_a_drawn_number, "Python number that differs between seeds"),
        (with_a_list, "use register_buffer"),
        (lambda width, outputs: mlp(width, outputs).insert(1, nn.Dropout(1e-9)), "training mode"),
        (lambda width, outputs: mlp(width, outputs).insert(1, nn.BatchNorm1d(8)), "training mode"),
        (seeded, "same weights under every seed"),
        (by_numpy, "other weights each time"),
    ],
)
def test_what_cannot_be_trained_is_refused(build, cause):
    with pytest.raises(ntklab.Refusal, match=cause):
        ntklab.train(ntklab.Model(build), TASK, 8, FEW_STEPS)


def test_a_module_in_evaluation_mode_and_a_pretrained_one_train():
    def evaluated(width, outputs):
        return mlp(width, outputs).insert(1, nn.BatchNorm1d(width)).eval()

    def pretrained(width, outputs):
        return ntklab.Pretrained(*ntklab.from_torch(mlp(8, outputs), TASK.x))

    for build in evaluated, pretrained:
        losses = ntklab.train(ntklab.Model(build), TASK, 8, FEW_STEPS).history.train_loss
        assert losses[-1] < losses[0]


def test_a_module_is_rescaled_to_mup():
    def deep(width, outputs):
        return mlp(width, width).extend([nn.Tanh(), nn.Linear(width, outputs)])

    assert ntklab.coordinate_check(deep, TASK.x, 32).holds
    assert not ntklab.coordinate_check(deep, TASK.x, 32, to=None).holds


def tensor(*shape):
    values = torch.tensor(np.random.default_rng(0).standard_normal(shape)).bfloat16()
    return values.requires_grad_()


NET, GRAM = ntklab.MLP(depth=1), torch.eye(20, requires_grad=True) + 1


@pytest.mark.parametrize(
    "call",
    [
        lambda a: ntklab.analytic_ntk(NET, a(5, 3)),
        lambda a: ntklab.apply(NET, ntklab.init(NET, jax.random.key(0), 3, 4), a(5, 3)),
        lambda a: ntklab.empirical_ntk(lambda w, x: x @ w, np.ones((3, 1), "f"), list(a(5, 3))),
        lambda a: ntklab.kernel_regression(GRAM, a(20), a(2, 20)).prediction,
        lambda a: ntklab.gram_learning_curve(GRAM, a(20), [5]).error,
        lambda a: ntklab.gram_spectrum(GRAM, a(20)).eigenvalues,
        lambda a: ntklab.Task(a(6, 3, 3), a(6), a(2, 3, 3), a(2)).x,
        lambda a: ntklab.Task({"a": a(6, 3)}, a(6), {"a": a(2, 3)}, a(2), as_is=True).x["a"],
        lambda a: ntklab.ensemble(NET, a(5, 3), a(5), a(2, 3)).mean,
    ],
)
def test_tensors_are_taken_as_data(call):
    expected = call(lambda *shape: tensor(*shape).detach().float().numpy())
    np.testing.assert_array_equal(call(tensor), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda module: ntklab.empirical_ntk(module, dict(module.named_parameters()), TASK.x),
        lambda module: ntklab.empirical_ntk(lambda w, x: x, module.state_dict(), TASK.x),
        lambda module: ntklab.ntk_operator(module, None, TASK.x),
        lambda module: ntklab.linearize(module, {}),
        lambda module: ntklab.Watch(module, module.state_dict(), TASK.x),
        lambda module: ntklab.Watch(lambda w, x: x @ w, np.ones((4, 1)), TASK.x)(module),
        lambda module: ntklab.Pretrained(module, None),
        lambda module: ntklab.train(ntklab.Pretrained(lambda w, x: x, module.state_dict()), TASK),
        lambda module: ntklab.Model(module),
        lambda module: ntklab.train(module, TASK, 8),
        lambda module: ntklab.SweepConfig(model=module),
        lambda module: ntklab.analytic_ntk(module, TASK.x),
        lambda module: ntklab.rescale(module, TASK.x, 64, 32),
        lambda module: ntklab.apply(NET, [list(module[0].parameters())], TASK.x),
    ],
)
def test_a_module_or_its_weights_get_a_pointer_to_from_torch(call):
    with pytest.raises(ntklab.Refusal, match="from_torch"):
        call(mlp(4, 1))
