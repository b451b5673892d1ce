"""What users see of asserts. A trap ends a GPU's context, so there ``test_gpu.py`` tries it in other processes.

PYTEST_DONT_REWRITE, or Dynamo would not know the assert statements.
"""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from inductor_ext.codegen.asserts import triton as triton_checks
from tests.support import sm90
from tests.support.failures import failure, target_in_each_mode  # noqa: F401 (it is a fixture)
from tests.support.harness import AWKWARD, FLOATS, INF, NAN, avg_pool, safe_softmax, sm90_builds


def ones(target, *shape):
    return torch.ones(*shape, device=target.device)


def test_each_spelling_fails_with_its_message_and_line_and_in_order(target):
    def fn(x):
        assert (x[0] > 0).all(), "first"
        assert x[1].sum() > 0
        torch._assert_async((x[2] > 0).all())
        torch.ops.aten._assert_async.default(x[3].min() > 0)
        torch._assert_async((x[4] > 0).all(), assert_msg=AWKWARD)
        torch.ops.aten._assert_async.msg((x[5] > 0).all(), "last")

    default = "Expected Tensor with single nonzero value, but got zero"
    compiled, first_line = target.compile(fn), inspect.getsourcelines(fn)[1] + 1
    assert compiled(ones(target, 6, 37)) is None
    for row, message in enumerate(["first", "assertion error", default, default, AWKWARD, "last"]):
        x = ones(target, 6, 37)
        x[row:] = -1
        assert failure(compiled, x) == f"{message} ({__file__}:{first_line + row})"
    assert compiled(ones(target, 6, 37)) is None


def test_truth_is_eagers(target):
    def fn(single, floats, counts):
        torch._assert_async(single, "single")
        torch._assert_async(floats.all(), "floats")
        torch._assert_async(~counts.any() & floats[:0].all(), "counts")

    compiled = target.compile(fn)
    single, floats, counts = target.place(
        torch.tensor([[NAN]]), torch.tensor([NAN, -INF, 1e-30]), torch.zeros(9).long()
    )
    compiled(single, floats, counts)
    assert failure(compiled, -torch.zeros_like(single), floats, counts).startswith("single")
    assert failure(compiled, single, floats.nan_to_num(0), counts).startswith("floats")
    assert failure(compiled, single, floats, counts + (1 << 40)).startswith("counts")


@pytest.mark.parametrize(("count", "message"), [(0, "no values"), (2, "more than one value")])
def test_a_condition_that_is_not_one_element_gets_eagers_error(target, count, message):
    compiled = target.compile(lambda x: torch._assert_async(x, "unseen"))
    assert failure(compiled, ones(target, count)) == f"Boolean value of Tensor with {message} is ambiguous"


@pytest.mark.slow
@pytest.mark.parametrize(
    "consumer",
    [F.gelu, lambda x: x.sum(1), lambda x: safe_softmax(x, 1), lambda x: x.mT.contiguous()],
    ids=["pointwise", "reduction", "softmax", "transpose"],
)
def test_a_fused_check_sees_every_element_and_no_masked_lane(target, consumer):
    def fn(x):
        assert (x > 0).all(), "not positive"
        return consumer(x)

    x = torch.rand(19, 45) + 0.5
    run = target.check(fn, x)
    assert run.passes_over_first_input == 1
    compiled = target.compile(fn)
    for position in (0, 44, 45, 19 * 45 - 1):
        (bad,) = target.place(x)
        bad.view(-1)[position] = 0
        assert failure(compiled, bad).startswith("not positive")


def test_checks_share_a_pass_and_a_report_yet_the_first_is_reported(target):
    def fn(x):
        assert not_nan(x), "NaN"
        y = x.exp()
        assert (x > -5).all() & (x < 5).all(), "range"
        return y + 1

    def not_nan(x):
        return ~x.isnan().any()

    run = target.check(fn, torch.randn(5000), dynamic=True)
    assert run.passes_over_first_input == 1
    assert run.code.count(".tolist()") <= 1
    compiled, x = target.compile(fn, dynamic=True), ones(target, 7001)
    x[0] = 6
    assert failure(compiled, x).startswith("range")
    x[-1] = NAN
    assert failure(compiled, x).startswith("NaN")


def test_a_check_of_a_pool_sees_only_its_outputs(target):
    def fn(x):
        y = avg_pool(x, (3, 5))
        assert (y > 0).all(), "not positive"
        return y

    run = target.check(fn, torch.rand(1, 3, 20, 27) + 0.1)
    assert target.name != "triton" or "1, tl.sum(" in sm90.tile_kernels(run.code)[0]
    assert failure(target.compile(fn), -ones(target, 1, 3, 20, 27)).startswith("not positive")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_finiteness_in_a_kernel_with_the_mapping_of_large_ones(target, monkeypatch, dtype):
    def fn(x):
        assert x.isfinite().all(), "not finite"
        assert (x != 7).all(), "seven"
        return x + 1

    monkeypatch.setattr(triton_checks, "_LARGE", 1)
    x = torch.full((5001,), torch.finfo(dtype).max, dtype=dtype)
    assert target.check(fn, x).passes_over_first_input == 1
    compiled = target.compile(fn)
    for position, value in [(0, NAN), (5000, -INF), (2049, INF), (13, 7)]:
        (bad,) = target.place(x)
        bad[position] = value
        assert failure(compiled, bad).startswith("seven" if value == 7 else "not finite")


@pytest.mark.slow
@pytest.mark.parametrize(
    "consumer", [torch.clone, torch.Tensor.double, lambda x: x.mT.contiguous()], ids=["copy", "widening", "transpose"]
)
def test_each_live_lane_of_a_cpp_vector_can_fail_and_no_other(cpp, consumer):
    def fn(*inputs):
        for x in inputs:
            assert (x > 0).all(), "not positive"
        return [consumer(x) for x in inputs]

    dtypes = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
    # Each size differs, so that each type has a loop, and a step, of its own.
    inputs = [torch.ones(17, 70 + number, dtype=dtype) for number, dtype in enumerate(dtypes)]
    compiled = cpp.compile(fn)
    torch.testing.assert_close(compiled(*inputs), fn(*inputs))
    for x in inputs:
        for position in [*range(x.shape[1]), *range(-x.shape[1], 0)]:
            x.view(-1)[position] = 0
            assert failure(compiled, *inputs).startswith("not positive"), (x.dtype, position)
            x.view(-1)[position] = 1


def test_a_half_precision_overflow_is_caught_though_fused_code_computes_in_float32(target):
    def fn(x):
        y = x * x
        assert y[0].isfinite().all(), "infinite"
        assert ~y[1].isinf().any(), "overflow"
        return y

    compiled, x = target.compile(fn), 300 * ones(target, 2, 40).half()
    assert failure(compiled, x).startswith("infinite")
    x[0] = 1
    assert failure(compiled, x).startswith("overflow")


def test_guarded_writes_are_left_undone(target):
    def fn(x, copied, scattered, first, second, index):
        y = x * 2
        assert (y @ y > 0).all(), "stop"
        copied.copy_(x + 1)
        scattered.index_put_((index,), x[0])
        torch._foreach_add_([first, second], 1)
        return y

    written = [ones(target, 8, 8) for _ in range(4)]
    index = torch.tensor([3], device=target.device)
    compiled = target.compile(fn)
    assert failure(compiled, 0 * ones(target, 8, 8), *written, index).startswith("stop")
    assert all((each == 1).all() for each in written)
    compiled(5 * ones(target, 8, 8), *written, index)
    assert [each.max().item() for each in written] == [6, 5, 2, 2]


GUARDED = {
    "index": lambda table, i: table[i],
    "scatter": lambda table, i: table.index_add(0, i, table),
    "pooled index": lambda table, i: avg_pool(table[i][None], (2, 5)),
    "library call": lambda table, i: torch.linalg.cholesky(torch.diag(3.0 - i)),
    "division": lambda table, i: 7 // (i - 1_000_000),
    "assert": lambda table, i: torch._assert_async((table[i] > 0).all(), "second"),
}


@pytest.mark.parametrize("access", GUARDED)
def test_the_message_comes_before_the_fault_that_it_guards_against(target, access):
    def fn(table, i):
        assert (i < 3).all(), "outside the table"
        return GUARDED[access](table, i)

    args = target.place(torch.ones(3, 33), torch.tensor([0, 1_000_000, 2]))
    assert failure(target.compile(fn), *args).startswith("outside the table")


def positive(x):
    assert (x > 0).all(), "not positive"
    return x * 2


UNUSED = {
    "cond": lambda go, x: torch.cond(go, positive, torch.neg, (x,)),
    "cond with no result": lambda go, x: torch.cond(go, lambda x: (positive(x), ())[1], lambda x: (), (x,)),
    "nested cond": lambda go, x: torch.cond(go, lambda x: (UNUSED["cond"](go, x), -x)[1], torch.neg, (x,)),
    "while_loop": lambda go, x: torch.while_loop(
        lambda go, x: go.clone(), lambda go, x: (torch.zeros_like(go), positive(x)), (go, x)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("flow", UNUSED)
def test_control_flow_with_an_unused_result_still_asserts(target, flow):
    def fn(go, x):
        UNUSED[flow](go, x)
        return x + 1

    compiled, x = target.compile(fn), -ones(target, 5)
    go = torch.tensor(True, device=target.device)
    assert compiled(~go, x).tolist() == [0] * 5
    assert failure(compiled, go, x).startswith("not positive")


class CheckedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        torch._assert_async((ctx.saved_tensors[0] < 5).all(), "saved value")
        torch._assert_async(grad.isfinite().all())
        return grad * 3


def test_in_training_each_assert_runs_once_in_its_own_half(target):
    def fn(x):
        return CheckedBackward.apply(checkpoint(lambda x: positive(x).sin() + x, x, use_reentrant=False))

    forward, backward = target.check(fn, torch.rand(9) + 0.1, grad=True).graphs
    assert re.search(r"(RuntimeError|unquote)\(.not positive", forward)
    assert "not positive" not in backward
    assert "saved value" not in forward
    compiled, x = target.compile(fn), ones(target, 9).requires_grad_()
    assert failure(compiled, -x).startswith("not positive")
    assert failure(compiled(9 * x).sum().backward).startswith("saved value")
    assert failure(compiled(x).backward, INF * x.detach()).startswith("Expected Tensor with single nonzero")


def test_asserts_outlive_assert_indirect_indexing(target):
    options = {"assert_indirect_indexing": False}
    assert failure(target.compile(positive, options=options), -ones(target, 5)).startswith("not positive")
    for kernel in target.run(positive, torch.ones(5), options=options).code.split("async_compile.triton(")[1:]:
        assert ("tl.device_assert(" in kernel) == ("'assert_indirect_indexing': True" in kernel)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"cpp.threads": 4}, {"cpp_wrapper": True}], ids=str)
def test_a_failure_between_threaded_loops_is_an_exception(cpp, options):
    def fn(x):
        total = x.exp().sum(1)
        assert total[0] > 0, "first row"
        torch._assert_async((x < 9).all(), AWKWARD)
        return (x / total).sum(0)

    compiled, x = cpp.compile(fn, options=options), torch.rand(512, 512)
    torch.testing.assert_close(compiled(x), fn(x))
    assert failure(compiled, x + 9).startswith(AWKWARD)
    assert failure(compiled, x - INF).startswith("first row")


def test_checks_and_traps_build_for_sm90_with_the_whole_message(triton, tmp_path):
    def fn(x):
        torch._assert_async((x > 0).all(), AWKWARD)
        assert x.sum() > 0
        return x.sum(1), safe_softmax(x, 1)

    sources = sm90.kernels(triton.run(fn, torch.ones(9, 3000)).code)
    assert sum(AWKWARD.encode() in build.cubin for build in sm90_builds(sources, tmp_path)) == 1


def test_disabling_gives_stocks_code(cpp):
    stock = cpp.run(positive, torch.ones(5), backend="inductor")
    disabled = cpp.run(positive, torch.ones(5), options={"ext.disable": "assert"})
    assert disabled.code.split("\n", 1)[1] == stock.code.split("\n", 1)[1]


def test_a_cached_graph_does_not_lend_its_line_to_the_same_code_elsewhere(cpp):
    twins = [
        lambda x: torch._assert_async(x, "twin"),
        lambda x: torch._assert_async(x, "twin"),
    ]
    with torch._inductor.config.patch(fx_graph_cache=True), torch._functorch.config.patch(enable_autograd_cache=True):
        for twin in twins:
            message = failure(cpp.compile(twin), torch.zeros(()))
            assert message == f"twin ({__file__}:{twin.__code__.co_firstlineno})"


def test_an_assert_compiles_on_meta_tensors(cpp):
    def fn(x):
        assert (x * x).isfinite().all() & (x > 0).all()
        return x + 1

    assert cpp.compile(fn)(torch.empty(3, 4, dtype=torch.float16, device="meta")).shape == (3, 4)


def test_an_assert_in_a_cond_under_vmap(target):
    def fn(x, y):
        def row(x):
            return torch.cond(x.sum() > 0, lambda x, y: x * positive(y), lambda x, y: x.cos(), (x, y))

        return torch.vmap(row)(x)

    x = torch.randn(3, 8)
    target.check(fn, x, torch.ones(8))
    assert failure(target.compile(fn), *target.place(x, -torch.ones(8))).startswith("not positive")


@pytest.mark.parametrize("options", [{"fallback_by_default": True}, torch._inductor.list_mode_options("lite")], ids=len)
def test_asserts_outlive_fallback_by_default(target, options):
    def fn(x):
        assert (x * x).isfinite().all() & ~(x > 5).any(), "out of range"
        return x + 1

    if target.device != "cpu" and not options.get("use_post_grad_passes", True):
        pytest.skip("without our passes the assert is ATen's, whose failure would end the CUDA context")
    compiled, x = target.compile(fn, options=options), ones(target, 9).half()
    torch.testing.assert_close(compiled(x), x + 1)
    for bad in (6, -300):
        assert failure(compiled, bad * x).startswith("out of range")


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [False, True], ids=["one report", "a report for each"])
def test_equal_layers_share_the_kernels_of_their_asserts(target, guarded):
    def layers(count):
        def fn(x, weight, order):
            for _ in range(count):
                x = (x @ weight).relu()
                assert (x < 1000).all(), "too large"
                x = (x @ weight)[order] if guarded else x
            return x

        return fn

    def distinct_kernels(count):
        code = target.run(layers(count), *args).code
        sources = sm90.kernels(code) or re.findall(r"'''(.*?)'''", code, re.DOTALL)
        return len({re.sub(r"\w*fused\w*|^# .*\n", "", each, flags=re.MULTILINE) for each in sources})

    args = torch.ones(8, 8), torch.eye(8), torch.arange(8)
    assert distinct_kernels(18) == distinct_kernels(4) > 0
    growing = target.place(args[0], 2 * args[1], args[2])
    assert failure(target.compile(layers(18)), *growing).startswith("too large")
