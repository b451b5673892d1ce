"""PyTorch's own samples and error inputs for our ops."""

import functools
import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.support.harness import evaluate

NAMES = [f"nn.functional.adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)]
NAMES.append("torch.ops.aten._safe_softmax.default")
FIXED_POOLS = [f"nn.functional.{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)]
ROWWISE = [
    *(f"{name}{variant}" for name in ("softmax", "log_softmax") for variant in ("", ".with_dtype")),
    *("_softmax_backward_data", "nn.functional.cross_entropy", "nn.functional.nll_loss"),
]
RESIZES = [
    *(f"nn.functional.interpolate.{mode}" for mode in ("nearest", "nearest-exact", "linear", "bilinear", "bicubic")),
    "nn.functional.interpolate.trilinear",
    "_upsample_bilinear2d_aa",
]


@functools.cache
def opinfo(name):
    # Importing it would otherwise forbid setting backend flags, for the whole process.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    named = [info for info in op_db if name in (info.name, info.full_name)]
    return next((info for info in named if info.full_name == name), named[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(cpp="avg_pool2d|max_pool1d|softmax", interpreter="avg_pool[23]d|max_pool[12]d|softmax")
def test_samples(target, name):
    info = opinfo(name)
    op, samples = info.op, list(info.sample_inputs("cpu", torch.float32))
    assert samples
    calls = [(sample.args, sample.kwargs) for sample in samples]

    def all_samples(*inputs):  # All samples share one graph, since a compile costs far more than a sample.
        return [op(x, *args, **kwargs) for x, (args, kwargs) in zip(inputs, calls)]

    target.check(all_samples, *(sample.input for sample in samples), grad=True)


@pytest.mark.slow
def test_conv1d_samples(any_target):
    info = opinfo("nn.functional.conv1d")
    samples = list(info.sample_inputs("cpu", torch.float64))
    options = [sample.kwargs for sample in samples]
    assert samples

    def all_samples(*operands):
        return [info.op(*args, **kwargs) for args, kwargs in zip(operands, options)]

    any_target.check(all_samples, *([sample.input, *sample.args] for sample in samples), grad=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", FIXED_POOLS + RESIZES)
@pytest.mark.sampled(cpp="avg_pool2d|max_pool3d|bilinear$|exact", sycl="avg_pool1d|bicubic$", interpreter="2d|bi|near")
def test_window_samples(any_target, name, request):
    """A max pool has thousands of samples, so an even selection of them runs. With --thorough it is larger."""
    info = opinfo(name)
    op, samples = info.op, list(info.sample_inputs("cpu", torch.float32))
    most = 240 if request.config.getoption("thorough") else 24
    samples = random.Random(0).sample(samples, min(len(samples), most))
    assert samples
    for start in range(0, len(samples), 24):
        calls = [(sample.args, sample.kwargs) for sample in samples[start : start + 24]]

        def all_samples(*inputs, calls=calls):
            return [op(x, *args, **kwargs) for x, (args, kwargs) in zip(inputs, calls)]

        inputs = [sample.input for sample in samples[start : start + 24]]
        if name in FIXED_POOLS:
            any_target.check(all_samples, *inputs, grad=True)
            continue
        # The samples have factors that keep a size, for which each device's own forward is the reference.
        outputs = any_target.run(all_samples, *inputs, grad=True).outputs
        expected = evaluate(all_samples, any_target.place(*inputs), grad=True)
        torch.testing.assert_close(outputs, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWWISE)
def test_softmax_and_loss_samples(any_target, name):
    """The samples of ``nll_loss`` get a ``log_softmax``, which makes them cross entropy."""
    info = opinfo(name)
    samples = list(info.sample_inputs("cpu", torch.float32))
    assert samples

    def call(x, args, kwargs):
        like_x = tree_map_only(
            torch.Tensor, lambda each: each.to(x.device, x.dtype if each.is_floating_point() else None), (args, kwargs)
        )
        args, kwargs = like_x
        if name == "_softmax_backward_data":
            args = (*args[:-1], x.dtype)
        return info.op(x.log_softmax(min(x.dim() - 1, 1)) if name.endswith("nll_loss") else x, *args, **kwargs)

    for start in range(0, len(samples), 24):
        some = samples[start : start + 24]

        def all_samples(*inputs, some=some):
            return [call(x, sample.args, sample.kwargs) for x, sample in zip(inputs, some)]

        any_target.check(all_samples, *(sample.input for sample in some), grad=True)


@pytest.mark.parametrize("name", NAMES[:-1] + FIXED_POOLS)
def test_error_inputs(target, name):
    info = opinfo(name)
    errors = list(info.error_inputs(target.device))
    assert errors
    for error in errors:
        sample = error.sample_input
        torch.compiler.reset()
        compiled = torch.compile(info.op, backend="inductor_ext", options=target.options)
        with pytest.raises(Exception, match=error.error_regex):
            compiled(sample.input, *sample.args, **sample.kwargs)
