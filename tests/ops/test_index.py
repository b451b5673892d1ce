"""The checks of indices and ranges.

PYTEST_DONT_REWRITE, or Dynamo would not know the assert statements.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext._core.decisions import collecting_decisions
from tests.support import sm90
from tests.support.failures import failure, place_of, target_in_each_mode  # noqa: F401 (it is a fixture)
from tests.support.harness import AWKWARD, NAN, evaluate, python, sm90_builds

# Each function takes a table of 7 x 5 and three indices. Beside it stand the op in the message and its range.
LOOKUPS = {
    "embedding": (lambda x, i: F.embedding(i, x), "embedding", 0, 7),
    "gather": (lambda x, i: x.gather(0, i[:, None].expand(3, 5)), "gather", 0, 7),
    "subscript": (lambda x, i: x[:, i], "index", -5, 5),
    "index_select": (lambda x, i: x.index_select(1, i.int()), "index_select", 0, 5),
    "index_add": (lambda x, i: x.index_add(0, i, x[:3]), "index_add", 0, 7),
    "cross_entropy": (lambda x, i: F.cross_entropy(x[:3], i), "nll_loss", 0, 5),
    "one_hot": (lambda x, i: F.one_hot(i, num_classes=7) * x[:, 0], "one_hot", 0, 7),
    "scatter_on_zeros": (lambda x, i: torch.zeros_like(x[:3]).scatter(1, i[:, None], 1) * x[:3], "scatter", 0, 5),
    "scatter_add": (lambda x, i: x.scatter_add(1, i[None], x[:1, :3]), "scatter_add", 0, 5),
    "scatter_amax": (lambda x, i: x.scatter_reduce(1, i[None], x[:1, :3] * 2, "amax"), "scatter_reduce", 0, 5),
    "index_put": (lambda x, i: x.index_put((i,), x[:3] * 2), "index_put", -7, 7),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:3] * 2), "index_copy", 0, 7),
    "index_fill": (lambda x, i: x.index_fill(1, i, 3), "index_fill", -5, 5),
    "index_reduce": (lambda x, i: x.index_reduce(0, i, x[:3] * 2, "amin"), "index_reduce", 0, 7),
    "take": (lambda x, i: x.take(i), "take", -35, 35),
    "put": (lambda x, i: x.put(i, x[0, :3]), "put", -35, 35),
    "beside_a_mask": (lambda x, i: x[None].index_put((i[:1] < 99, i), x[0]), "index_put", -7, 7),
    "pixel_loss": (
        lambda x, i: F.nll_loss(x[None, :, :3, None], i[None, :, None], x[:, 0].detach()),
        "nll_loss2d",
        0,
        7,
    ),
    "max_unpool": (lambda x, i: F.max_unpool2d(x[None, :1, :3], i[None, None], 2), "max_unpool2d", 0, 12),
    "embedding_bag": (lambda x, i: F.embedding_bag(i[None], x), "embedding_bag", 0, 7),
    "max_norm": (lambda x, i: F.embedding(i, x.detach() * 1, max_norm=1) * x[0], "embedding_renorm", 0, 7),
    "unused_rows": (lambda x, i: F.embedding(i, x)[0], "embedding", 0, 7),
}


def table_and(*indices):
    return torch.randn(7, 5), torch.tensor(indices)


@pytest.mark.sampled(
    cpp="embedding$|select|one_hot|entropy|bag", interpreter="gather|index_add|zeros", sycl="subscript"
)
@pytest.mark.parametrize("name", LOOKUPS)
def test_both_ends_of_the_range_pass_and_their_neighbours_fail_with_the_value(raising, name):
    fn, op, start, end = LOOKUPS[name]
    raising.check(fn, *table_and(start, end - 1, 1))
    compiled = raising.compile(fn)
    for bad in (start - 1, end, 2**31 - 1):
        args = table_and(1, bad, 0)
        with pytest.raises((RuntimeError, IndexError)):
            fn(*args)
        noun = "class" if name == "one_hot" else "index"
        message = f"{op}: {noun} {bad} is out of range [{start}, {end}) ({place_of(fn)})"
        assert failure(compiled, *raising.place(*args)) == message
    args = table_and(2, 0, 1)
    raising.compare([compiled(*raising.place(*args))], fn, args)


@pytest.mark.slow
@pytest.mark.sampled(cpp="embedding$|entropy", interpreter="gather|select|pixel", sycl="subscript")
@pytest.mark.parametrize("name", [name for name in LOOKUPS if "mask" not in name])  # Torch cannot trace that gradient.
def test_gradients_are_eagers(raising, name):
    fn, _, start, end = LOOKUPS[name]
    raising.check(fn, *table_and(start, end - 1, 1), grad=True)


def test_symbolic_sizes_and_huge_indices_reach_the_message(target):
    def fn(x, i):
        return x[1:][i] + 1

    compiled = target.compile(fn, dynamic=True)
    for rows, bad in ((9, -9), (20, -(2**63)), (13, 2**63 - 1)):
        x, i = torch.randn(rows, 3), torch.arange(37) % 5 - 2
        target.compare([compiled(*target.place(x, i))], fn, (x, i))
        i[-1] = bad
        numbers = "???" if target.settings["ext.asserts"] == "trap" else (bad, 1 - rows, rows - 1)
        message = "index: index {} is out of range [{}, {}) ({})".format(*numbers, place_of(fn, "return"))
        assert failure(compiled, *target.place(x, i)) == message


def test_a_lookup_on_many_threads_raises(cpp):
    threads, ids = torch.get_num_threads(), torch.arange(20000) % 50
    ids[12345] = 50
    torch.set_num_threads(4)
    try:
        compiled = cpp.compile(lambda ids, table: F.embedding(ids, table) * 2)
        assert failure(compiled, ids, torch.randn(50, 64)).startswith("embedding: index 50 is out of range [0, 50)")
    finally:
        torch.set_num_threads(threads)


def test_an_ignored_label_passes_and_the_line_is_the_innermost_outside_torch(raising):
    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.loss = torch.nn.CrossEntropyLoss(ignore_index=9)

        def forward(self, logits, labels):
            return self.loss(logits, labels)

    def fn(logits, labels):
        return head(logits, labels) * 2

    head = Head()
    raising.check(fn, torch.randn(3, 5), torch.tensor([9, 4, 0]))
    message = failure(raising.compile(fn), *raising.place(torch.randn(3, 5), torch.tensor([9, -100, 0])))
    assert message == f"nll_loss: index -100 is out of range [0, 5) ({place_of(Head.forward, 'return')})"


RANGES = {
    "bernoulli": (lambda p: torch.bernoulli(p), "bernoulli: probability {} is out of range [0, 1]"),
    "bce_input": (lambda p: F.binary_cross_entropy(p, torch.ones_like(p)), "binary_cross_entropy: input {} is"),
    "bce_target": (lambda p: F.binary_cross_entropy(p.new_full([37], 0.5), p), "binary_cross_entropy: target {} is"),
    "normal": (lambda p: torch.normal(0.0, p), "normal: standard deviation {} is out of range [0, inf]"),
    "bernoulli_": (lambda p: torch.empty_like(p).bernoulli_(p), "bernoulli: probability {} is"),
    "multinomial": (lambda p: torch.multinomial(p, 1), "multinomial: weight {} is"),
    "poisson": (lambda p: torch.poisson(p), "poisson: rate {} is"),
}


@pytest.mark.sampled(cpp="bernoulli$|normal", interpreter="bce_input|multinomial", sycl="bce_target")
@pytest.mark.parametrize("name", RANGES)
def test_real_numbers_that_eager_rejects_are_rejected(raising, name):
    fn, message = RANGES[name]
    compiled, good = raising.compile(fn), torch.linspace(0, 1, 37)
    for bad in (-1e-30, NAN, *[1.0000001, 1.8] * name.startswith("b")):
        values = good.index_fill(0, torch.tensor(35), bad)
        with pytest.raises(RuntimeError):
            fn(values)
        assert failure(compiled, *raising.place(values)).startswith(message.format(bad))
        assert compiled(*raising.place(good)).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_probability_that_only_fused_rounding_puts_out_of_range_passes(triton, dtype):
    def fn(x, w):
        y = x * w
        lowest = y.amin(1, keepdim=True).to(dtype)
        return F.binary_cross_entropy((y - lowest) / (y.amax(1, keepdim=True) - lowest), torch.zeros_like(y))

    args = triton.place(torch.randn(64, 9, dtype=dtype), torch.randn(64, 9, dtype=dtype))
    assert triton.compile(fn, options={"ext.asserts": "raise"})(*args).isfinite()


def test_a_failed_call_overwrites_no_input_and_waits_once(raising):
    def fn(cache, steps, x, positions, ids):
        cache.index_copy_(0, positions, x[:2])
        steps.add_(1)
        return cache.sum(0) + F.embedding(ids, x)

    good = torch.zeros(4, 5), torch.zeros(1), torch.randn(7, 5), torch.tensor([3, 1]), torch.tensor([6, 0])
    run = raising.check(fn, *good)
    assert run.code.count(".tolist()") == 1
    assert not re.search(r"empty_strided\w*\(\(4, 5\)", run.code), "the cache is copied, and not written in place"
    for position, start in ((3, "index_copy: index 9"), (4, "embedding: index 9")):
        args = raising.place(*good)
        args[position][1] = 9
        assert failure(raising.compile(fn), *args).startswith(start)
        assert not args[0].any() and not args[1].any()


def test_an_index_that_follows_from_a_write_still_leaves_the_input_as_it_was(raising):
    def fn(counts, i, x):
        counts[i] += 1
        return x[counts]

    counts, i, x = raising.place(torch.tensor([6, 0]), torch.tensor([0]), torch.randn(7, 5))
    assert failure(raising.compile(fn), counts, i, x).startswith("index: index 7 ")
    assert counts.tolist() == [6, 0]


def test_the_first_failure_in_program_order_is_reported(target):
    def fn(x, i):
        assert (i[0] < 7).all(), "the user's"
        first = x[i[0]] + x[i[1]]
        assert (i[2] < 7).all(), "the last"
        return first

    compiled = target.compile(fn)
    for row, start in enumerate(["the user's", "index: index", "the last"]):
        i = torch.zeros(3, 4, dtype=torch.int64)
        i[row:] = 7
        assert failure(compiled, *target.place(torch.randn(7, 5), i)).startswith(start)


def test_a_backward_checks_its_indices_and_names_the_forwards_line(raising):
    def fn(x, i):
        return checkpoint(lambda x: x.sin().gather(1, i), x, use_reentrant=False)

    x, i = raising.place(torch.randn(7, 5), torch.tensor([[4, 0]]))
    result = raising.compile(fn)(x.requires_grad_(), i)
    i.data[0, 1] = 5
    message = f"scatter_add in the backward: index 5 is out of range [0, 5) ({place_of(fn, 'return')})"
    assert failure(result.sum().backward) == message


@pytest.mark.slow
def test_only_the_branch_that_runs_is_checked(raising):
    def fn(flag, x, i, p):
        def looked_up(x, p):
            return x[i].sum() + F.binary_cross_entropy(p, p.detach())

        return torch.cond(flag, looked_up, lambda x, p: x.sum() + p.sum(), (x, p))

    compiled, rest = raising.compile(fn), (*table_and(1, 7), torch.rand(4))
    args = torch.tensor(True), *table_and(1, 6), torch.rand(4)
    raising.compare(
        evaluate(compiled, raising.place(*args), grad=True), lambda flag, *each: fn_of_true(*each), args, True
    )
    compiled(*raising.place(torch.tensor(False), *rest))
    assert failure(compiled, *raising.place(torch.tensor(True), *rest)).startswith("index: index 7 ")


def fn_of_true(x, i, p):
    return x[i].sum() + F.binary_cross_entropy(p, p.detach())


def test_an_empty_table_raises_and_empty_indices_pass(raising):
    compiled = raising.compile(lambda x, i: F.embedding(i, x) + 1)
    assert compiled(*raising.place(torch.ones(0, 3), torch.zeros(0).long())).shape == (0, 3)
    message = failure(compiled, *raising.place(torch.ones(0, 3), torch.zeros(2).long()))
    assert message.startswith("embedding: the axis is empty")


def test_a_bias_that_attention_gathers_is_checked(triton):
    def fn(q, table, i):
        return (q @ q.mT + table[i]).softmax(-1) @ q

    options, args = {"ext.asserts": "raise"}, (torch.randn(20, 16) / 4, torch.randn(9), torch.randint(9, (20, 20)))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert triton.check(fn, *args, options=options).tile_kernels
    args[2][7, 3] = 9
    assert failure(triton.compile(fn, options=options), *triton.place(*args)).startswith("index: index 9 ")


def test_one_hot_is_checked_under_vmap(cpp):
    compiled = cpp.compile(torch.vmap(lambda i: F.one_hot(i, 4)))
    assert compiled(torch.tensor([[3], [0]])).tolist() == [[[0, 0, 0, 1]], [[1, 0, 0, 0]]]
    assert failure(compiled, torch.tensor([[3], [4]])).startswith("one_hot: class 4 ")


def reasons(fn, *args, **options):
    with collecting_decisions() as decisions:
        code = inductor_ext.generated_code(fn, *args, options=options)
    return code, [each.reason for each in decisions if "check_range" in str(each.op)]


@pytest.mark.parametrize(
    ("indices", "is_valid"),
    [
        (lambda x, i: torch.arange(7), True),
        (lambda x, i: torch.arange(6, -1, -2) * 2 - 6, True),
        (lambda x, i: torch.arange(7) + 1, False),
        (lambda x, i: torch.arange(-8, 0), False),
        (lambda x, i: torch.arange(4) - torch.arange(9)[:, None], False),
        (lambda x, i: torch.tensor([0, -7, 6]), True),
        (lambda x, i: i % 7, True),
        (lambda x, i: i % 8, False),
        (lambda x, i: i.clamp(0, 6), True),
        (lambda x, i: i.clamp(max=6), False),
        (lambda x, i: x.argmax(0), True),
        (lambda x, i: x.argmax().view(1), False),
        (lambda x, i: x.argmax().view(1) // 5, True),
        (lambda x, i: x.topk(2, 0).indices, True),
        (lambda x, i: x.repeat(2, 1).sort(dim=0, stable=True).indices, False),
        (lambda x, i: x.repeat(2, 1).sort().indices, True),
        (lambda x, i: torch.cat([x.argmin(1), (i > 0).long()]), True),
        (lambda x, i: torch.where(i > 0, i, 0), False),
    ],
)
def test_indices_that_cannot_be_out_of_range_get_no_check(indices, is_valid):
    class Stop(Exception):
        pass

    def stop(graph):
        checks.extend(node for node in graph.nodes if "check_range" in str(node.target))
        raise Stop

    checks, options = [], {"joint_custom_post_pass": stop}
    with pytest.raises(Exception, match="Stop"):
        torch.compile(lambda x, i: x[indices(x, i)], backend="inductor_ext", options=options)(*table_and(1, 2, 3))
    assert bool(checks) != is_valid


FUSED = {
    "embedding": lambda x, i: F.embedding(i.view(5, 8), x) * 2,
    "slice of the ids": lambda x, i: F.embedding(i.view(5, 8)[:, 1:], x) * 2,
    "one token": lambda x, i: F.embedding(i[3:4], x) * 2,
    "gather": lambda x, i: x.gather(0, i[:, None].expand_as(x)),
    "subscript": lambda x, i: x[:, i],
    "index_add": lambda x, i: x.index_add(0, i, x),
    "cross_entropy": F.cross_entropy,
}


@pytest.mark.parametrize("name", FUSED)
def test_a_trap_costs_no_launch_and_no_sync(name):
    def fn(x, i):
        return FUSED[name](x, i)

    args = torch.randn(40, 48), torch.arange(40)
    ours, stock = (inductor_ext.generated_code(fn, *args, options={"ext.disable": each}) for each in ("", "index"))
    assert "is out of range" in ours and "is out of range" not in stock
    assert "index out of bounds" in stock and "index out of bounds" not in ours
    assert ours.count("@triton.jit") == stock.count("@triton.jit") and "tolist" not in ours


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("embedding_bag", {}, "ATen's kernel has a device assert"),
        ("embedding", {"assert_indirect_indexing": False}, "assert_indirect_indexing is off"),
    ],
)
def test_what_is_left_to_stock_has_a_reason(name, options, reason):
    code, given = reasons(LOOKUPS[name][0], *table_and(1, 2, 3), **options)
    assert any(each.startswith(reason) for each in given) and "is out of range" not in code


@pytest.mark.slow
def test_a_score_function_of_flex_attention_keeps_stocks_check(cpp):
    def fn(q, table, i):
        return flex_attention(q, q.flip(2), q.flip(3), lambda score, batch, head, query, key: score + table[i[key]])

    args = torch.randn(1, 1, 32, 16), torch.randn(5), torch.randint(5, (32,))
    with collecting_decisions() as decisions:
        result = cpp.compile(fn)(*args)
    q, table, i = args
    torch.testing.assert_close(result, F.scaled_dot_product_attention(q, q.flip(2), q.flip(3), table[i][None]))
    assert not [each for each in decisions if "check_range" in str(each.op) and each.choice.value != "stock"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"cpp_wrapper": True}, {"fallback_by_default": True}, {"freezing": True}, {"ext.disable": "assert"}],
    ids=str,
)
def test_the_message_is_the_same_under_other_options(cpp, options):
    def fn(x, i, p):
        return x[i] + torch.bernoulli(p)

    compiled, (x, i), p = cpp.compile(fn, options=options, dynamic=True), table_and(1, 2), torch.ones(5)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x, i, p), x[i] + 1)
        where = place_of(fn, "return")
        assert failure(compiled, x, i - 9, p).startswith(f"index: index -8 is out of range [-7, 7) ({where})")
        assert failure(compiled, x, i, p * 1.8).startswith("bernoulli: probability 1.8 is out of range [0, 1] (")


@pytest.mark.slow
def test_a_loop_and_a_repeated_region_check_their_indices(cpp):
    def layer(x, i):
        return x[i].sin()

    def fn(x, i):
        _, total = torch.while_loop(lambda at, _: at < 3, lambda at, total: (at + 1, total + x[at[None] + i[0]]), start)
        return total + region(x, i[1:]) + region(x, i[1:] + 1)

    region, start = torch.compiler.nested_compile_region(layer), (torch.tensor(0), torch.zeros(1, 5))
    compiled, (x, i) = cpp.compile(fn), table_and(4, 5)
    torch.testing.assert_close(compiled(x, i), x[4:].sum(0, keepdim=True) + x[5].sin() + x[6].sin())
    assert failure(compiled, *table_and(5, 5)).startswith("index: index 7 ")
    assert failure(compiled, *table_and(4, 6)).endswith(f"({place_of(layer, 'sin')})")


@pytest.mark.slow
def test_no_cache_lends_a_line_or_a_name_to_the_same_code_elsewhere(tmp_path):
    program = """
        import runpy, sys, torch
        from torch._dynamo.utils import counters

        for file in sys.argv[1:]:
            for options, x, i in ({}, 1.0, 9), ({"ext.check": "nan"}, -1.0, 0):
                torch.compiler.reset()
                compiled = torch.compile(runpy.run_path(file)["fn"], backend="inductor_ext", options=options)
                try:
                    compiled(torch.full((4,), x), torch.tensor([i]))
                except RuntimeError as error:
                    print(str(error).rpartition("(")[2])
        print(counters["aot_autograd"]["autograd_cache_hit"])
    """
    files = [tmp_path / "first.py", tmp_path / "50%s 'naïve' {0}.py"]
    for number, file in enumerate(files):
        file.write_text("\n" * number + "def fn(x, i): return x.log()[i]\n")
    printed = python(program, *files, files[0], TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache").stdout.splitlines()
    assert printed == [*(f"{files[number]}:{number + 1})" for number in (0, 0, 1, 1, 0, 0)), "2"]


@pytest.mark.slow
def test_traps_and_flags_build_for_sm90_beside_stocks_assert_and_need_no_shared_memory(tmp_path):
    program = """
        import sys, torch
        from inductor_ext._reports import snapshot
        from inductor_ext.lowerings.index import marks

        def fn(x, i):
            return torch.bernoulli(x)[i] + torch.ops.aten.grid_sampler_2d(x[None, None], x[None, :, None, :2], 1, 0, 0)

        marks.users_place = lambda stack_trace: sys.argv[1]
        snapshot.stable_text = lambda modules: modules[0].source
        for mode in "trap", "raise":
            args = torch.rand(64, 48), torch.arange(64)
            print(snapshot.generated_code(fn, *args, dynamic=True, options={"ext.asserts": mode}))
    """
    sources = [each for each in sm90.kernels(python(program, AWKWARD).stdout) if "inline_asm" in each]
    ptx = [each.ptx for each in sm90_builds(sources, tmp_path)]
    assert any(",".join(map(str, AWKWARD.encode())) in each and "assertMessage" in each for each in ptx)
    assert any("@fails st.global" in each for each in ptx) and not any("st.shared" in each for each in ptx)


def test_the_host_waits_for_checks_of_the_inputs_before_the_heavy_work():
    def fn(table, ids, labels):
        return F.cross_entropy(F.embedding(ids, table) @ table.T, labels)

    args = torch.randn(40, 48), torch.arange(40), torch.arange(40)
    calls = inductor_ext.generated_code(fn, *args, options={"ext.asserts": "raise"}).partition("- calls -")[2]
    assert calls.count(".tolist()") == 1 and calls.index(".tolist()") < calls.index("extern_kernels.mm")


def test_an_op_that_stock_cannot_trace_still_runs_in_eager():
    x = torch.randn(7, 5)
    assert torch.compile(lambda x, i: x.take(i), backend="inductor_ext")(x, torch.tensor(6)) == x[1, 1]


def test_a_scatter_and_a_gather_by_the_same_indices_share_a_kernel(any_target):
    indices = torch.rand(10, 5).argsort(0)[:5]
    any_target.check(lambda x, i: (x.scatter(0, i, 0), x.gather(0, i)), torch.randn(10, 5), indices)
