"""Cross entropy, against eager."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from inductor_ext._core.decisions import Choice, collecting_decisions
from tests.ops.test_softmax import special_rows
from tests.support.harness import FLOATS, INF, channels_last, deterministic_mode, evaluate

OUR_KERNELS = ["cross entropy", "cross entropy gradient"]


@pytest.fixture(autouse=True)
def interpreter_stores_what_a_gpu_stores(request, monkeypatch):
    """On a CPU, Inductor stores the result of a function such as ``tanh`` if two ops read it."""
    if "triton" in request.fixturenames:
        monkeypatch.setattr("torch._inductor.ir.is_cpu", lambda x: False)


def labels_for(logits, ignored=-100):
    labels = torch.randint(logits.shape[1], logits[:, 0].shape)
    labels.view(-1)[1::4] = ignored
    return labels


def buffers(code, elements):
    """The type of each buffer with at least this many elements that the generated code allocates."""
    found = re.findall(r"= empty_strided_\w+\(\(([\d, ]*)\), \([\d, ]*\), torch\.(\w+)\)", code)
    return [dtype for size, dtype in found if torch.Size(map(int, re.findall(r"\d+", size))).numel() >= elements]


def saved_bytes(target, fn, *args):
    """How many bytes the forward saves for the backward, beyond its inputs."""
    args, saved = target.place(*args), []
    args[0].requires_grad_()
    torch.compiler.reset()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        target.compile(fn)(*args)
    return sum(x.nbytes for x in saved if not any(torch._C._is_alias_of(x, each) for each in args))


OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum", "ignore_index": 3},
    "none": {"reduction": "none"},
    "weighted": {"weight": True, "ignore_index": 0},
    "smoothed": {"label_smoothing": 0.1},
    "everything": {"weight": True, "label_smoothing": 0.3, "reduction": "none", "ignore_index": 2},
}


@pytest.mark.parametrize("shape", [(9, 37), (2, 11, 5, 6), (3, 7, 10)], ids=["rows", "pixels", "sequence"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled(cpp="plain-rows|everything-pixels", sycl="smoothed-rows", interpreter="rows|everything")
def test_class_indices(any_target, name, shape):
    logits, options = torch.randn(shape) * 3, dict(OPTIONS[name])
    is_weighted = options.pop("weight", False)

    def fn(logits, labels):
        weights = torch.arange(shape[1], device=logits.device).to(logits.dtype) % 4 / 2 if is_weighted else None
        return F.cross_entropy(logits, labels, weights, **options)

    run = any_target.check(fn, logits, labels_for(logits, options.get("ignore_index", -100)), grad=True)
    assert run.fallbacks == []
    assert run.tile_kernels == (OUR_KERNELS if any_target.name == "triton" else [])
    assert [len(buffers(graph, logits.numel())) for graph in run.graphs] == [0, 1]


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "reduction": "none"}], ids=["plain", "smoothed"])
@pytest.mark.sampled(cpp="smoothed", sycl="plain")
def test_probabilities_and_their_gradient(any_target, options):
    def fn(logits, probabilities, weights):
        return F.cross_entropy(logits, probabilities, weights.detach(), **options), weights * 2

    run = any_target.check(fn, torch.randn(2, 19, 5), torch.rand(2, 19, 5), torch.rand(19), grad=True)
    assert buffers(run.graphs[0], 2 * 19 * 5) == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dtypes(any_target, dtype):
    logits = torch.randn(6, 300, dtype=dtype)
    any_target.check(lambda x, t: F.cross_entropy(x, t, reduction="none"), logits, labels_for(logits), grad=True)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("length", [37, 5001])
@pytest.mark.sampled(cpp="37-0.0")
def test_rows_that_are_dead_masked_or_not_finite(target, length, smoothing):
    """Row 5 holds the lowest finite value throughout, next to which the logarithm of the total would be lost."""
    labels = torch.tensor([0, length - 1, 1, 1, 1, 1, 0, -100])
    target.check(
        lambda x, t: F.cross_entropy(x, t, reduction="none", label_smoothing=smoothing),
        special_rows(length),
        labels,
        grad=True,
    )


def test_logits_far_from_zero_keep_their_digits(triton):
    logits = torch.randn(5, 6000) - 3e4
    fn = functools.partial(F.cross_entropy, reduction="none", label_smoothing=0.5)
    triton.check(lambda x, t: fn(x, t), logits, labels_for(logits), grad=True)


def test_the_maximum_cancels_exactly_after_a_huge_scale(target):
    logits = torch.randn(9, 40)
    fn = lambda x, t, scale: F.cross_entropy(x * scale.detach(), t, reduction="none") + 0 * scale  # noqa: E731
    loss, gradient, _ = target.run(fn, logits, logits.argmax(1), torch.tensor(1.7e12), grad=True).outputs
    assert loss.count_nonzero() == gradient.count_nonzero() == 0


def test_every_label_ignored_gives_nan_and_no_gradient(target):
    run = target.check(lambda x, t: F.cross_entropy(x, t), torch.randn(4, 9), torch.full((4,), -100), grad=True)
    assert run.outputs[0].isnan() and run.outputs[1].count_nonzero() == 0


def test_masked_classes_with_weights(target):
    def fn(x, labels):
        x = x.masked_fill(torch.arange(5, device=x.device).view(5, 1, 1) > 2, -INF)
        return F.cross_entropy(x, labels, torch.arange(1, 6, device=x.device).to(x.dtype), ignore_index=2)

    target.check(fn, torch.randn(2, 5, 6, 7), torch.arange(84).view(2, 6, 7) % 3, grad=True)


@pytest.mark.slow
def test_shapes_with_no_rows_to_walk(target):
    def fn(one, one_label, single, empty, no_labels):
        zeros = torch.zeros(len(single), dtype=torch.long, device=single.device)
        return F.cross_entropy(one, one_label), F.cross_entropy(single, zeros), F.cross_entropy(empty, no_labels)

    args = torch.randn(7), torch.tensor(3), torch.randn(4, 1), torch.randn(0, 5), torch.zeros(0, dtype=torch.long)
    target.check(fn, *args, grad=True)


SPELLINGS = {
    "nll_loss": lambda x, t: F.nll_loss(x.log_softmax(-1).view(-1, 50), t.view(-1)),
    "transposed": lambda x, t: F.nll_loss(x.log_softmax(-1).transpose(1, 2), t),
    "classes in the middle": lambda x, t: F.cross_entropy(x.transpose(1, 2), t),
    "gather": lambda x, t: x.log_softmax(-1).gather(-1, t[..., None]).sum(1),
    "smoothed by hand": lambda x, t: (lambda p: p.gather(-1, t[..., None])[..., 0] + p.mean(-1))(x.log_softmax(-1)),
    "shifted": lambda x, t: F.cross_entropy(x[:, :-1].reshape(-1, 50), t[:, 1:].reshape(-1)),
    "capped": lambda x, t: F.cross_entropy(((x / 3).tanh() * 3).view(-1, 50), t.view(-1)),
    "checkpointed": lambda x, t: checkpoint(
        lambda x: F.cross_entropy(x.flatten(0, 1) * 2, t.view(-1)), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_spelling_stores_more_than_the_gradient(triton, name):
    run = triton.check(SPELLINGS[name], torch.randn(3, 8, 50), torch.randint(50, (3, 8)), grad=True)
    assert [*dict.fromkeys(run.tile_kernels)] == OUR_KERNELS
    assert [len(buffers(graph, 3 * 7 * 50)) for graph in run.graphs] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.sampled(cpp="shifted|gather")
def test_spellings_with_symbolic_sizes(target, name):
    target.check(SPELLINGS[name], torch.randn(3, 8, 50), torch.randint(50, (3, 8)), grad=True, dynamic=True)


def test_a_sum_that_the_forward_cannot_take_in_leaves_the_loss_to_stock(triton):
    def entropy(x):
        log_p = x.log_softmax(-1)
        return (log_p * log_p.exp()).sum(-1)

    assert "cross entropy" not in triton.check(entropy, torch.randn(5, 40), grad=True).tile_kernels


def test_log_probabilities_that_are_returned_belong_to_the_softmax_family(triton):
    def fn(x, t):
        log_p = x.log_softmax(-1)
        return log_p, F.nll_loss(log_p, t)

    run = triton.check(fn, torch.randn(5, 40), torch.randint(40, (5,)), grad=True)
    assert run.tile_kernels == ["log_softmax", "log_softmax gradient"]


def test_a_gradient_in_the_same_graph_stores_no_log_probabilities(triton):
    fn = torch.func.grad_and_value(F.cross_entropy)
    run = triton.check(lambda x, t: fn(x, t), torch.randn(5, 40), torch.randint(40, (5,)))
    assert len(buffers(run.code, 5 * 40)) == 1


@pytest.mark.parametrize("kept", [3, 0])
def test_rows_that_a_mask_selects(triton, kept):
    def fn(x, t, mask):
        return F.cross_entropy(x[mask], t[mask], reduction="sum"), x[mask].softmax(-1)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = triton.check(fn, torch.randn(5, 40), torch.randint(40, (5,)), torch.arange(5) < kept, grad=True)
    assert "cross entropy" in run.tile_kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *({"ext.check": "nan"}, {"ext.disable": "index,softmax"}, {"ext.disable": "resize"}),
        *({"pattern_matcher": False}, {"emulate_precision_casts": True}, {"use_joint_graph_passes": False}),
    ],
    ids=str,
)
def test_other_settings(triton, options):
    def fn(x, t, y):
        return F.cross_entropy(F.interpolate(x, scale_factor=2, mode="linear"), t, label_smoothing=0.1), y.softmax(0)

    triton.check(fn, torch.randn(2, 9, 8), torch.randint(9, (2, 16)), torch.randn(9, 4), grad=True, options=options)


def test_training_only_a_temperature_stores_no_gradient_of_the_logits(triton):
    logits, labels = triton.place(torch.randn(6, 40), torch.randint(40, (6,)))

    def fn(temperature):
        return F.cross_entropy(logits.to(temperature) / temperature, labels.to(temperature.device), reduction="none")

    assert buffers(triton.check(fn, torch.tensor([0.7]), grad=True).code, 6 * 40) == []


def test_two_losses_of_the_same_logits(triton):
    def fn(x, first, second):
        log_p = x.log_softmax(1)
        return 0.3 * F.nll_loss(log_p, first) + F.cross_entropy(x, second) + F.nll_loss(log_p, second), x.argmax(1)

    triton.check(fn, torch.randn(6, 40), torch.randint(40, (6,)), torch.randint(40, (6,)), grad=True)


def test_the_forward_saves_two_numbers_for_each_row(any_target):
    logits = torch.randn(16, 500).bfloat16()
    assert saved_bytes(any_target, lambda x, t: F.cross_entropy(x.float(), t), logits, labels_for(logits)) == 16 * 8 + 4


@pytest.mark.parametrize("classes", [40, 1096], ids=["dense", "padded by stock"])
@pytest.mark.parametrize("is_returned", [False, True])
def test_the_gradient_overwrites_logits_that_nothing_else_needs(triton, classes, is_returned):
    def fn(hidden, weight, labels):
        logits = hidden @ weight
        loss = F.cross_entropy(((logits / 4).tanh() * 4).view(-1, classes), labels)
        return (loss, logits.detach()) if is_returned else loss

    args = torch.randint(-4, 4, (2, 6, 3)) / 4, torch.randint(-4, 4, (3, classes)) / 4, torch.randint(classes, (12,))
    run = triton.check(fn, *args, grad=True)
    assert len(buffers(run.graphs[1], 12 * classes)) == is_returned


def test_a_soft_cap_of_half_precision_logits_keeps_the_accuracy_of_float32(triton):
    logits = (torch.randn(8, 3000) * torch.logspace(-3, 2, 8)[:, None]).bfloat16()

    def fn(x, t):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return F.cross_entropy((wide / 5).tanh() * 5, t, reduction="none")

    assert "fast_dividef" in triton.check(fn, logits, labels_for(logits), grad=True).code


RESIZES = {
    "bilinear": ((2, 7, 5, 6), {"size": (20, 23), "mode": "bilinear"}),
    "corners": ((2, 7, 5, 5), {"size": (17, 17), "mode": "bilinear", "align_corners": True}),
    "nearest": ((2, 7, 5, 6), {"scale_factor": 3}),
    "trilinear": ((1, 4, 3, 4, 3), {"scale_factor": 2, "mode": "trilinear"}),
}


@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "channels last"])
@pytest.mark.parametrize("name", RESIZES)
@pytest.mark.sampled(cpp="bilinear-planar", interpreter="bilinear|corners-planar|nearest-planar")
def test_the_forward_never_stores_resized_logits(target, name, layout):
    shape, options = RESIZES[name]
    logits = layout(torch.randn(shape))
    resized = F.interpolate(logits, **options)

    def fn(x, labels):
        return F.cross_entropy(F.interpolate(x, **options) * 2, labels, label_smoothing=0.1)

    run = target.check(fn, logits, labels_for(resized), grad=True)
    if target.name == "triton":
        assert [len(buffers(graph, resized.numel())) for graph in run.graphs] == [0, 1]


def test_resized_logits_that_another_op_reads_are_stored_once(triton):
    def fn(x, labels):
        resized = F.interpolate(x, scale_factor=2, mode="bilinear")
        return F.cross_entropy(resized, labels), resized.detach()

    run = triton.check(fn, torch.randn(2, 5, 4, 8), torch.randint(5, (2, 8, 16)), grad=True)
    assert run.tile_kernels == ["linear resize", *OUR_KERNELS, "linear resize gradient"]


def test_deterministic_mode_gives_the_same_bits_each_time(triton):
    def fn(x, labels):
        return F.cross_entropy(F.interpolate(x, scale_factor=4, mode="bilinear"), labels, label_smoothing=0.1)

    args = torch.randn(2, 21, 8, 8), torch.randint(21, (2, 32, 32))
    with deterministic_mode():
        run = triton.run(fn, *args, grad=True)
        again = evaluate(triton.compile(fn), triton.place(*args), grad=True)
    assert "tl.atomic" not in run.code and run.fallbacks == []
    assert all(map(torch.equal, run.outputs, again))
    triton.compare(again, fn, args, grad=True)


@pytest.mark.parametrize("label", [9, -3])
@pytest.mark.sampled(cpp="9", sycl="9")
def test_a_bad_label_gets_the_index_error(raising, label):
    labels = torch.tensor([1, -100, label, 0])
    with pytest.raises(RuntimeError, match=rf"nll_loss: index {label} is out of range \[0, 9\)"):
        raising.run(lambda x, t: F.cross_entropy(x, t), torch.randn(4, 9), labels, grad=True)


def test_disabling_the_family_leaves_the_log_softmax_to_stock(triton):
    with collecting_decisions() as decisions:
        run = triton.check(
            lambda x, t: F.cross_entropy(x, t), torch.randn(4, 9), torch.arange(4), options={"ext.disable": "loss"}
        )
    assert run.tile_kernels == []
    assert [each.choice for each in decisions if each.family == "loss"] == [Choice.STOCK]
