"""from_torch on modules as people write them."""

import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_models import bert, by_autograd, kernel_of, lora, outputs

import ntklab
from ntklab.autodiff.factors import Lookup
from ntklab.autodiff.pytorch.operations import OPERATIONS
from ntklab.networks.as_function import function_of, tree_inputs

X = torch.tensor(np.random.default_rng(0).standard_normal((5, 3), "f"))
FIXED = torch.tensor([1.0, 0.0, 2.0, -1.0])


class Net(nn.Module):
    """Two layers, with `between(self, h)` between them."""

    def __init__(self, between=lambda self, h: h.tanh()):
        super().__init__()
        torch.manual_seed(0)
        self.between, self.first, self.last = between, nn.Linear(3, 4), nn.Linear(4, 2)
        self.mask = torch.tensor([1.0, 1.0, 0.0, 1.0])
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.last(self.between(self, self.first(x)))


def assert_has_its_kernel(module, x, reference=None):
    f, params = ntklab.from_torch(module, x)
    expected = kernel_of(by_autograd(reference or module, x)[2])
    np.testing.assert_allclose(
        ntklab.empirical_ntk(f, params, x), expected, atol=1e-5 * expected.max()
    )
    return f, params


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, h, slope):
        context.save_for_backward(slope * h)
        return h * h

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def filled_in(self, h):
    result = torch.zeros(len(h), 4)
    for column in range(4):
        result[:, column] = h[:, : column + 1].sum(dim=1).sin()
    return result


def partly_without_gradients(self, h):
    with torch.no_grad():
        gate = h.sigmoid()
    return h * gate


WAYS = {
    "a plain tensor": lambda self, h: h * self.mask,
    "a global tensor": lambda self, h: (h * FIXED).sin(),
    "a new tensor": lambda self, h: h.sin() * torch.arange(4).to(h.device).cpu(),
    "assignments": filled_in,
    "no_grad": partly_without_gradients,
    "detach": lambda self, h: h + (h.round() - h).detach(),
    "a Function with the true gradient": lambda self, h: Square.apply(h, 2),
    "in place": lambda self, h: functional.relu(h.mul_(2), inplace=True),
    "a layer that is used twice": lambda self, h: self.first(h.tanh()[:, :3]),
    "a checkpoint": lambda self, h: checkpoint(self.first, h[:, :3].sin(), use_reentrant=False),
    "type_as": lambda self, h: h * (h > 0).type_as(h),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_module_may_use(way):
    assert_has_its_kernel(Net(WAYS[way]), X)


def through_a_view(self, h):
    h.view(-1, 2, 2).mul_(2)
    return h


REFUSED = {
    "reads a tensor's values": lambda self, h: h if h.sum() > 0 else -h,
    "torchax lacks: .*bessel": lambda self, h: torch.special.spherical_bessel_j0(h.detach()) * h,
    "gradients of Net in JAX differ .* first.weight": lambda self, h: Square.apply(h, 1),
    "outputs of Net in JAX differ": through_a_view,
    "may draw random numbers": lambda self, h: h + torch.randn_like(h),
    "rewrites its own weights": lambda self, h: h + self.last.weight.data.clamp_(0, 1).sum(),
    "not finite": lambda self, h: h / 0,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_differ_from_pytorch_is_refused(cause):
    module, state = Net(REFUSED[cause]), torch.get_rng_state()
    with pytest.raises(ntklab.Refusal, match=cause):
        ntklab.from_torch(module, X)
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, module.parameters(), Net().parameters()))


def test_a_readout_of_zeros_does_not_hide_a_wrong_gradient():
    module = Net(lambda self, h: Square.apply(h, 1))
    nn.init.zeros_(module.last.weight)
    with pytest.raises(ntklab.Refusal, match="gradients of Net"):
        ntklab.from_torch(module, X)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (nn.GRU(3, 2), "one tensor, or something with logits, not a tuple"),
        (nn.LazyLinear(2), "call the module once"),
        (nn.Linear(3, 2, device="meta"), "load its weights"),
        (nn.Linear(3, 2).requires_grad_(False), "has requires_grad"),
        (np.tanh, "must be a torch.nn.Module"),
    ],
)
def test_a_module_that_cannot_serve_is_refused(module, cause):
    with pytest.raises(ntklab.Refusal, match=cause):
        ntklab.from_torch(module, X)


def test_the_module_is_not_changed_and_params_are_a_copy():
    def counting(self, h):
        self.calls += 1
        return self.dropout(h)

    module = Net(counting)
    module.dropout, module.last.training = nn.Dropout(), False
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        f, params = ntklab.from_torch(module, X)
    assert [part.training for part in module.modules()] == [True, True, False, True]
    assert all(torch.equal(before[name], now) for name, now in module.state_dict().items())
    assert all(weight.grad is None for weight in module.parameters())
    assert torch.equal(random_state, torch.get_rng_state())
    expected = module.eval()(X).detach()
    nn.init.zeros_(module.first.weight)
    np.testing.assert_allclose(f(params, X), expected, atol=1e-6)


class Scaled(Net):
    scale = 3.0

    def train(self, mode=True):
        self.scale = 3.0 if mode else 1.0
        return super().train(mode)


def test_a_modules_own_evaluation_mode_is_used_unless_it_changes_the_weights():
    class Merging(Net):
        def eval(self):
            self.first.weight.data += 1

    assert_has_its_kernel(Scaled(lambda self, h: (self.scale * h).tanh()), X)
    with pytest.raises(ntklab.Refusal, match="merge_weights=False"):
        ntklab.from_torch(Merging(), X)


def test_a_lambda_over_a_layer_is_refused_before_it_changes_that():
    module = Net()
    module.norm, module.between = nn.BatchNorm1d(4), lambda _, h: module.norm(h)
    with pytest.raises(ntklab.Refusal, match="If a lambda"):
        ntklab.from_torch(module, X)
    assert module.norm.num_batches_tracked == 0 and not module.norm.running_mean.any()


def test_a_hook_that_records_fires_once_and_one_that_returns_counts():
    module, seen = Net(), []
    module.first.register_forward_hook(lambda _, x, h: seen.append(h.detach().numpy()))
    module.first.register_forward_hook(lambda _, x, h: 2 * h)
    module.kept = [module.last(torch.ones(4))]
    assert_has_its_kernel(module, X)
    assert list(map(len, seen)) == [4, 5]  # the conversion's check, and then the test's autograd


def test_a_bare_squeeze_works():
    class Squeezing(Net):
        def forward(self, x):
            return super().forward(x.squeeze())

    assert_has_its_kernel(Squeezing(), X[:, None])


def test_requires_grad_says_which_arrays_train():
    torch.manual_seed(0)
    module, x = lora()
    f, params = assert_has_its_kernel(module, x)
    assert all("lora_" in name or "classifier" in name for name in params["params"])
    with pytest.raises(ntklab.Refusal, match="whole params"):
        f(params["params"], x)


def test_wrt_takes_the_names_of_submodules_even_frozen_ones():
    f, params = ntklab.from_torch(module := Net(), X)
    module.last.requires_grad_(False)
    expected = kernel_of(by_autograd(module, X)[2])
    np.testing.assert_allclose(ntklab.empirical_ntk(f, params, X, wrt="first"), expected, 1e-4)
    f, params = ntklab.from_torch(module, X)
    assert np.all(np.diag(ntklab.empirical_ntk(f, params, X, wrt="frozen/last") - 1) > 0)


def test_an_embedding_with_padding_stays_a_lookup_and_other_batches_are_taken():
    torch.manual_seed(0)
    module, x = bert()
    f, params = ntklab.from_torch(module, x)
    function, _ = function_of("f", f, params, tree_inputs(x)[0], "*word_embeddings*", False)
    assert [cut.kind for cut in function.backward.cuts(False)] == [Lookup]
    shorter = {name: tensor[:2, :3] for name, tensor in x.items()}
    as_lists = {name: tensor.tolist() for name, tensor in shorter.items()}
    expected = outputs(module.eval(), shorter).detach()
    np.testing.assert_allclose(jax.jit(lambda p: f(p, as_lists))(params), expected, atol=1e-5)


def test_bfloat16_is_computed_in_float32_and_float64_stays():
    half = Net().bfloat16()
    f, params = ntklab.from_torch(half, X.bfloat16())
    expected = kernel_of(by_autograd(copy.deepcopy(half).float(), X.bfloat16().float())[2])
    np.testing.assert_allclose(ntklab.empirical_ntk(f, params, X.bfloat16()), expected, atol=1e-5)
    assert half.first.weight.dtype == torch.bfloat16
    f, params = ntklab.from_torch(double := Net().double(), X.double())
    expected = kernel_of(by_autograd(double, X.double())[2])
    np.testing.assert_allclose(ntklab.empirical_ntk(f, params, X.double()), expected, 1e-12)


class Pair(nn.Bilinear):
    def forward(self, batch):
        return {"logits": super().forward(batch["a"], batch["b"])}


def test_a_tuple_is_spread_and_a_mapping_may_be_taken_whole():
    f, params = ntklab.from_torch(module := nn.Bilinear(3, 3, 2), (X, X + 1))
    np.testing.assert_allclose(f(params, (X, 2 * X)), module(X, 2 * X).detach(), atol=1e-5)
    f, params = ntklab.from_torch(module := Pair(3, 3, 2), batch := {"a": X, "b": X + 1})
    np.testing.assert_allclose(f(params, batch), module(batch)["logits"].detach(), atol=1e-5)


def test_wrappers_are_seen_through_and_the_function_pickles():
    module = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)), nn.Tanh())
    assert_has_its_kernel(nn.DataParallel(torch.compile(module, backend="eager")), X, module)
    f, params = ntklab.from_torch(nn.Linear(3, 2), X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(f))(params, X), f(params, X))


def test_pytorchs_own_transformer_layer_with_a_mask():
    class Encoder(nn.TransformerEncoderLayer):
        def forward(self, x):
            return super().forward(x, src_key_padding_mask=x[..., 0] > 1)[:, 0]

    torch.manual_seed(0)
    assert_has_its_kernel(Encoder(4, 2, 8, batch_first=True), torch.randn(5, 3, 4))


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from(["none", "causal", "bool", "float"]), st.booleans())
def test_attention_is_pytorchs_even_where_a_query_sees_nothing(seed, mask, is_grouped):
    torch.manual_seed(seed)
    query, (key, value) = torch.randn(2, 4, 3, 5), torch.randn(2, 2, 2 if is_grouped else 4, 4, 5)
    sees = torch.rand(2, 1, 3, 4) < 0.3
    masks = {"bool": sees, "float": torch.randn(sees.shape).masked_fill(~sees, -torch.inf)}
    arguments = query, key, value, masks.get(mask)
    options = {"is_causal": mask == "causal", "enable_gqa": is_grouped}
    ours = OPERATIONS[attention := functional.scaled_dot_product_attention]
    with jax.numpy_rank_promotion("allow"):
        found = ours(*jax.tree.map(jax.numpy.asarray, arguments), **options)
    np.testing.assert_allclose(found, attention(*arguments, **options), atol=1e-5)


UNTOUCHED = """
import os, sys
import ntklab
for name in ntklab.__all__:
    getattr(ntklab, name)
import jax
jax.config.update("jax_num_cpu_devices", 2)  # it would be refused if JAX had started
assert not {"torch", "torchax", "transformers"} & set(sys.modules)
import torch
ntklab.from_torch(torch.nn.Linear(2, 1), torch.ones(3, 2))
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
assert str(torch.accelerator.current_accelerator()) != "jax"
assert torch.backends.mha.get_fastpath_enabled()
with torch.random.fork_rng():
    list(torch.utils.data.DataLoader(torch.ones(3, 2), pin_memory=True))
"""
WITHOUT_TORCHAX = """
import sys, torch, ntklab
class Missing:
    def find_spec(self, name, *_):
        if name == "torchax":
            raise ModuleNotFoundError("No module named 'torchax'")
sys.meta_path.insert(0, Missing())
build = lambda width, outputs: (lambda key, x: jax.numpy.ones((8, outputs)), lambda w, x: x @ w)
import jax
ntklab.train(ntklab.Model(build), ntklab.load_task(ntklab.Data()), 8, ntklab.Training(1))
ntklab.from_torch(torch.nn.Linear(2, 1), torch.ones(3, 2))
"""


def test_pytorch_is_imported_only_for_its_models_and_stays_as_it_was():
    subprocess.run([sys.executable, "-c", UNTOUCHED], check=True)


def test_without_the_extra_jax_models_work_and_the_remedy_is_named():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCHAX], capture_output=True, text=True)
    assert 'Refusal: a PyTorch model needs ntklab\'s extra "torch"' in done.stderr.splitlines()[-1]
