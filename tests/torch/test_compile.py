"""`torch.compile(..., backend="anydnn")` against eager PyTorch."""

import copy
import logging
import warnings

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import anydnn  # noqa: E402
from anydnn.torch import placement, tensors  # noqa: E402

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("error:anydnn leaves")]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    placement._warned.clear()


def compiled(function, device, fullgraph=True, dynamic=None, **options):
    options |= {"device": device}
    return torch.compile(
        function, backend="anydnn", fullgraph=fullgraph, dynamic=dynamic, options=options
    )


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def gradients(outputs, sources):
    generator = torch.Generator().manual_seed(1)
    outputs = [y for y in outputs if y.requires_grad]
    seeds = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]
    return torch.autograd.grad(outputs, sources, seeds, allow_unused=True, materialize_grads=True)


def assert_like_eager(function, device, *inputs):
    got, wanted = compiled(function, device)(*inputs), function(*inputs)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)
    sources = [x for x in inputs if x.requires_grad]
    torch.testing.assert_close(
        gradients(got, sources), gradients(wanted, sources), rtol=1e-4, atol=1e-4
    )


def sampled(x, grid):
    return [
        F.grid_sample(x, grid, mode, padding, align_corners=mode == "nearest")
        for mode in ("bilinear", "nearest", "bicubic")
        for padding in ("zeros", "border", "reflection")
    ]


def test_grid_sampling_and_its_gradients(device):
    assert_like_eager(sampled, device, *leaves((2, 3, 5, 7), (2, 4, 6, 2)))


def test_what_is_not_finite_reaches_the_same_outputs(device):
    def spread(x, grid):
        return [
            F.grid_sample(x, grid, align_corners=False),
            F.interpolate(x, (8, 11), mode="nearest"),
            F.interpolate(x, (3, 4), mode="bilinear").isfinite(),  # NaN may stand for infinity
            F.adaptive_avg_pool2d(x, (2, 3)),
            F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 2, 2, 1, ceil_mode=True),
            F.fold(x.reshape(1, 6, 35), (10, 14), 1, stride=2),
            x.triu(1),
            x.cumsum(3),
            x.clamp(0, 1),
            x[0, 0, :, :5].diagonal(1).diag_embed(),
            F.nll_loss(x[0, 0], torch.tensor([-100, 1, 0, 6, 2]), reduction="none"),
        ]

    function, grid = compiled(spread, device), 2 * torch.randn(2, 4, 6, 2)
    for number in (torch.nan, torch.inf, -torch.inf):
        x = torch.randn(2, 3, 5, 7)
        x[0, 0, 0, 0] = number
        torch.testing.assert_close(function(x, grid), spread(x, grid), equal_nan=True)


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1.5, 3])
def test_powers_at_zeros_and_infinities(exponent, device):
    x = torch.tensor([-torch.inf, -2, -0.0, 0, 2, torch.inf, torch.nan])
    got = compiled(lambda x: x**exponent, device)(x)
    torch.testing.assert_close(got, x**exponent, equal_nan=True)


def test_an_integer_divided_by_zero_is_an_error(device):
    a = torch.tensor([7, -7, 5])
    for divide in (lambda a, b: a // b, lambda a, b: a % b):
        function = compiled(divide, device)
        assert torch.equal(function(a, a.flip(0)), divide(a, a.flip(0)))
        with pytest.raises(anydnn.InputError, match="divided by zero"):
            function(a, a - 5)


def pointwise(a, b, n):
    activations = [F.gelu, F.silu, F.elu, F.softplus, F.hardswish, F.leaky_relu, F.relu6, F.mish]
    return [
        *(function(a) for function in (*activations, torch.erf, torch.tanh, torch.sign)),
        torch.add(a, b, alpha=3) / (b.abs() + 1) ** 1.5,
        torch.where(a > b, a, n).clamp(-1, 2) % 0.7,
        torch.div(n - 2, 2, rounding_mode="floor") + torch.div(n - 2, 2, rounding_mode="trunc"),
        n / 2 + (n & 1) + (n.bool() ^ (a > 0)) + (n * 0.5 >= 1),
        a.masked_fill(n == 1, torch.finfo(a.dtype).min).softmax(0),
        a.half().double() * 0.1,
    ]


def shapes(a, b, n):
    changed = a.clone()
    changed[1:, ::2] = b[::2]
    changed[0] += 1
    changed[a > 1] = 0
    return [
        changed,
        torch.cat([a, b[None], n[None]]).T.flip(0)[1:].repeat(2, 1),
        a[:, n] + a[n % 3, n] + a.gather(1, n[None]) + a.index_select(1, n),
        a.scatter_add(1, n.expand(3, 4), a * a).index_add(1, n, a),
        F.pad(a, (2, -1, 1, 0), value=3) + F.pad(a[None], (0, 1, 0, 1), "reflect"),
        a.unfold(1, 2, 1).sum(2) + a.tril()[:, 1:] + a.diagonal(1) + a.split(3, 1)[0],
        a.var(1) + a.max(1).values + a.cumsum(1).prod(1) + a.logsumexp(1) + a.norm(dim=1),
        *a.topk(2),
        *a.sort(0, descending=True),
        F.embedding(n, a.T, padding_idx=1),
        F.cross_entropy(a, n[:3], label_smoothing=0.1),
    ]


@pytest.mark.parametrize("function", [pointwise, shapes])
def test_operators_give_eagers_values_and_gradients(function, device):
    assert_like_eager(function, device, *leaves((3, 4), (4,)), torch.tensor([1, 3, 1, 0]))


def test_layers_give_eagers_values_and_gradients(device):
    def layers(x, w, b):
        mask = torch.arange(7)[:, None] > torch.arange(7)  # The first query sees no key.
        return [
            F.conv2d(x, w, b, stride=2, padding=(1, 2), dilation=(1, 2), groups=2),
            F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1),
            F.conv1d(x[:, :2, 0], w[:, :, 0]),
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x[0], 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.group_norm(x, 2, b, b) + F.layer_norm(x, x.shape[2:]) + F.instance_norm(x),
            F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], mask, enable_gqa=True),
            F.scaled_dot_product_attention(x, x, x, is_causal=True),
        ]

    assert_like_eager(layers, device, *leaves((2, 4, 7, 6), (4, 2, 3, 3), (4,)))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    module = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    return module, {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.arange(4) % 2}


def bert(batch=3, tokens=9, dropout=0.0):
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    inputs = {
        "input_ids": torch.randint(50, (batch, tokens)),
        "attention_mask": (torch.arange(tokens) < tokens - torch.arange(batch)[:, None]).long(),
        "labels": torch.arange(batch) % 2,
    }
    return transformers.BertForSequenceClassification(config), inputs


def step(module, inputs):
    module.zero_grad()
    result = module(**inputs)
    result.loss.backward()
    return [result.logits, *(p.grad for p in module.parameters()), *module.buffers()]


@pytest.mark.parametrize("make", [resnet, bert])
def test_a_model_trains_and_runs_with_no_operator_left_in_pytorch(make, device):
    eager, inputs = make()
    module = compiled(copy.deepcopy(eager), device)
    torch.testing.assert_close(step(module, inputs), step(eager, inputs), rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        got = module.eval()(**inputs).logits
        torch.testing.assert_close(got, eager.eval()(**inputs).logits, rtol=1e-4, atol=1e-5)
        with torch.profiler.profile() as profile:
            module(**inputs)
    computing = {"aten::addmm", "aten::convolution", "aten::add", "aten::mul", "aten::mean"}
    assert not computing & {event.name for event in profile.events()}


def test_new_sizes_compile_nothing_once_they_are_symbolic(device, caplog):
    eager = nn.Sequential(nn.Conv1d(2, 4, 3, stride=2), nn.ReLU())

    def function(x):
        return eager(x).transpose(1, 2).reshape(-1, 4)[1:] / x.shape[2]

    module = compiled(function, device, dynamic=True)
    caplog.set_level(logging.DEBUG, "anydnn")
    for number, shape in enumerate([(3, 2, 11), (4, 2, 15), (5, 2, 21), (6, 2, 19)]):
        caplog.clear()
        (x,) = leaves(shape)
        got, wanted = module(x), function(x)
        torch.testing.assert_close(got, wanted)
        sources = [x, *eager.parameters()]
        torch.testing.assert_close(gradients([got], sources), gradients([wanted], sources))
        assert ("compiling for" in caplog.text) == (number < 2)


def test_python_numbers_may_change_between_calls(device):
    def function(x, n, factor):
        return x[:, 1:] * n + factor

    module, x = compiled(function, device), torch.randn(2, 3)
    for n, factor in [(2, 0.5), (5, 0.25), (-3, 2.0), (0, 1.0)]:
        torch.testing.assert_close(module(x, n, factor), function(x, n, factor))


@pytest.fixture
def uploads(monkeypatch):
    shapes, upload = [], tensors.upload
    monkeypatch.setattr(tensors, "upload", lambda x, to: shapes.append(x.shape) or upload(x, to))
    return shapes


@pytest.mark.parametrize("trust_versions", [False, True])
def test_only_changed_parameters_are_uploaded(uploads, trust_versions, device):
    eager = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 7, bias=False))
    module, x = compiled(eager, device, trust_versions=trust_versions), torch.randn(2, 5)
    module(x).sum().backward()
    assert uploads.count((7, 6)) == 1
    uploads.clear()
    module(x).sum().backward()
    assert set(uploads) == {(2, 5), (2, 7)}, "neither parameters nor saved results may travel"
    uploads.clear()
    torch.optim.SGD([eager[2].weight], 0.1).step()
    torch.testing.assert_close(module(x), eager(x))
    assert uploads == [(7, 6), (2, 5)] or uploads == [(2, 5), (7, 6)]


def test_a_write_that_pytorch_does_not_count_is_seen(device):
    eager, x = nn.Linear(5, 6), torch.randn(2, 5)
    module, shared = compiled(eager, device), eager.bias.detach().numpy()
    module(x)
    eager.weight.data[3, 2] += 1
    shared[1] = 7
    torch.testing.assert_close(module(x), eager(x))


def test_an_unsupported_operator_stays_in_pytorch_with_one_warning(device):
    def function(x):
        return [torch.lgamma(torch.lgamma(x.exp() + 3).T + 2).sin() * x.T]

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_like_eager(function, device, *leaves((2, 3)))
    messages = sorted(str(w.message) for w in caught if "anydnn" in str(w.message))
    assert messages == [
        "anydnn leaves aten.digamma.default to PyTorch: it is not supported",
        "anydnn leaves aten.lgamma.default to PyTorch: it is not supported",
    ]


def test_sizes_from_data_and_complex_numbers_go_through_pytorch(device):
    def function(x):
        return (x[x > 0] * 2).sum() + torch.fft.fft(x + 1).abs()

    warnings.filterwarnings("ignore", "anydnn leaves")
    module = compiled(function, device)
    for x in torch.randn(3, 8):
        torch.testing.assert_close(module(x), function(x))


def test_results_have_eagers_strides_and_aliases(device):
    def function(x, image):
        x.mul_(2)
        y = x + 1
        return x.T, y, y[1:, ::2], image.relu()

    x, image = torch.randn(3, 4), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    ours, theirs = x.clone(), x.clone()
    got, wanted = compiled(function, device)(ours, image), function(theirs, image)
    for results in (got, wanted):
        results[0].add_(1)
        results[2].zero_()
    torch.testing.assert_close([ours, *got], [theirs, *wanted], check_stride=True)


def test_hooks_on_saved_tensors_see_their_contents(device):
    (x,) = leaves((3, 3))
    function = lambda x: ((x @ x).tanh() @ x).sum()  # noqa: E731
    module = compiled(function, device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.double(), lambda t: t.float()):
        y = module(x)
    torch.testing.assert_close(gradients([y], [x]), gradients([function(x)], [x]))


def test_dropout_follows_the_seed_and_its_gradient_the_mask(device):
    module, x = compiled(lambda x: F.dropout(x, 0.25), device), torch.ones(4000, requires_grad=True)
    torch.manual_seed(3)
    first, second = module(x), module(x)
    torch.manual_seed(3)
    assert torch.equal(module(x), first)
    assert not torch.equal(first, second)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_bert_with_dropout_leaves_nothing_to_pytorch(device):
    module, inputs = bert(dropout=0.1)
    assert all(x.isfinite().all() for x in step(compiled(module, device), inputs))


def test_an_index_out_of_range_is_an_error(device):
    module = compiled(nn.Embedding(4, 2), device)
    for index in (4, -1):
        with pytest.raises(anydnn.InputError, match="embedding"):
            module(torch.tensor([index]))


def test_attention_with_a_query_that_sees_no_key(device):
    def attention(q, k, v):
        mask = torch.arange(9)[:, None] > torch.arange(11)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    assert_like_eager(attention, device, *leaves((2, 4, 9, 8), (2, 2, 11, 8), (2, 2, 11, 8)))
