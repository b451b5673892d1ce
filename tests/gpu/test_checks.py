"""What only a GPU shows of the checks of indices and NaNs: traps, syncs and a context that stays usable."""

import textwrap

import pytest
import torch
import torch.nn.functional as F

from tests.support.failures import failure
from tests.support.harness import NAN, python

TRAPPING = """
    import sys, torch
    import torch.nn.functional as F
    from torch._dynamo.utils import counters

    def fn(table, ids, chances):
        rows = F.embedding(ids, table) * 2
        return rows, torch.bernoulli(chances)

    compiled = torch.compile(fn, backend="inductor_ext", fullgraph=True, **eval(sys.argv[1]))
    table, ids, chances = torch.ones(50, 768).cuda(), torch.arange(4000).cuda() % 50, torch.rand(99).cuda()
    for _ in range(3):
        compiled(table, ids, chances)
    exec(sys.argv[2])
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    print("skips:", counters["inductor"]["cudagraph_skips"], flush=True)
    compiled(table, ids, chances)
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
"""


@pytest.mark.parametrize(
    ("arguments", "fault", "message", "line"),
    [
        ({}, "ids[1234] = 50", "embedding: index 50 is out of range [0, 50)", 7),
        ({"mode": "reduce-overhead"}, "ids[:] = -7", "embedding: index -7 is out of range [0, 50)", 7),
        ({"dynamic": True}, "ids[-1] = 2**40", f"embedding: index {2**40} is out of range [0, 50)", 7),
        ({}, "chances[98] = 1.8", "bernoulli: probability 1.8 is out of range [0, 1]", 8),
    ],
    ids=["plain", "CUDA graphs", "symbolic size", "float"],
)
def test_a_trap_prints_the_value_once_with_no_sync(gpu, tmp_path, arguments, fault, message, line):
    (script := tmp_path / "50% 'bad' {0} naïve.py").write_text(textwrap.dedent(TRAPPING))
    done = python(str(script), arguments, fault, check=False)
    output = done.stdout + done.stderr
    assert done.stdout.splitlines() == ["skips: 0", f"{message} ({script}:{line})"], output
    assert "device-side assert triggered" in done.stderr
    assert output.count("Assertion `") == 1


@pytest.mark.parametrize("options", [{"ext.asserts": "raise"}, {"ext.check": "nan"}], ids=str)
def test_each_graph_syncs_once_and_a_bad_batch_leaves_the_context_usable(gpu, options):
    def fn(table, ids, labels):
        rows = F.embedding(ids, table) + F.embedding_bag(ids[:, None], table)
        return F.cross_entropy(rows @ table.T, labels)

    compiled = torch.compile(fn, backend="inductor_ext", options={"triton.cudagraphs": True, **options})
    table, ids = torch.randn(500, 64, device="cuda", requires_grad=True), torch.randint(500, (4096,), device="cuda")
    for bad in (500, -1, 2**40):
        wrong = ids.index_fill(0, ids.new_tensor(4000), bad)
        assert failure(compiled, table, wrong, ids).startswith(f"embedding: index {bad} ")
        assert failure(compiled, table, ids, wrong).startswith(f"nll_loss: index {bad} ")
        results = [(loss := each(table, ids, ids), *torch.autograd.grad(loss, table)) for each in (compiled, fn)]
        torch.testing.assert_close(*results)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(match="synchronizing") as syncs:
            compiled(table, ids, ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(syncs) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_one_nan_is_seen_anywhere_in_a_large_kernel(gpu, dtype):
    def fn(x):
        root = x.sqrt().nan_to_num()
        return root, root.sum(0), root.softmax(1)

    compiled, x = gpu.compile(fn, options={"ext.check": "nan"}), torch.rand(1031, 4099, dtype=dtype, device="cuda")
    compiled(x)
    for position in (0, 4098, 2_000_001, x.numel() - 1):
        for value, start in ((-1, "sqrt: "), (NAN, "the input x,")):
            bad = x.clone()
            bad.view(-1)[position] = value
            assert failure(compiled, bad).startswith(start)


def test_indices_on_the_cpu_are_checked_before_the_library_takes_them(gpu):
    compiled, x = gpu.compile(lambda x, i: x[i] * 2, options={"ext.asserts": "raise"}), torch.rand(7, 5, device="cuda")
    assert failure(compiled, x, torch.tensor([1, 7])).startswith("index: index 7 ")
    torch.testing.assert_close(compiled(x, torch.tensor([1, -7])), x[[1, 0]] * 2)
