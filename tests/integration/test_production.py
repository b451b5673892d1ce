"""The ways in which models are deployed: packages, threads, streams, CUDA graphs and several ranks."""

import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from inductor_ext import aoti_compile_and_package
from inductor_ext._core.decisions import collecting_decisions
from inductor_ext._measure.accuracy import Difference, relative_error
from inductor_ext.codegen.cpp import loop_buffer
from inductor_ext.lowerings import FAMILIES
from tests.support.harness import avg_pool, conv_operands, evaluate, indexed_max_pool, max_pool, python, safe_softmax


class EveryFamily(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(4, 4, 3, padding=1, groups=4)
        self.blur = nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.bias = nn.Embedding(7, 1)
        self.register_buffer("distances", torch.randint(7, (10, 10)))
        self.register_buffer("labels", torch.randint(4, (1, 10, 13)))

    def forward(self, x):
        torch._assert_async(x.isfinite().all(), 'x is "not" finite')
        y = self.filter(x.flatten(2)).view_as(x)
        corner = avg_pool(x[:, :, :7, :9], (3, 4))
        resized = F.interpolate(F.avg_pool2d(self.blur(x), 3, 2, 1), (3, 4), mode="bilinear")
        tokens = F.max_pool2d(x, 2)
        attended = ((tokens @ tokens.mT / 16).tanh() + self.bias(self.distances)[..., 0]).softmax(-1) @ tokens
        loss = F.cross_entropy(attended, self.labels.expand(x.shape[0], -1, -1))
        return safe_softmax(avg_pool(y, (3, 4)) + max_pool(y, (3, 4)) + corner + resized, -1) * loss


def assert_reaches_every_family(decisions, target, left_on_a_gpu=()):
    """In C++, the library keeps depthwise filters, and attention with a score function stays in separate kernels."""
    taken = {each.family for each in decisions if each.choice != "stock"}
    assert set(FAMILIES) - taken == ({"attention", "depthwise"} if target.name == "cpp" else set(left_on_a_gpu))


SERVER = """
    import sys, torch
    sys.modules["inductor_ext"] = None  # as if it were not installed

    model = torch._inductor.aoti_load_package(sys.argv[1])
    x, expected = torch.load(sys.argv[2])
    try:
        model(x / 0)
    except RuntimeError:
        print("raised")
    torch.testing.assert_close(model(x), expected)
"""


@pytest.mark.slow
@torch.no_grad()
def test_a_package_runs_our_kernels_and_asserts_without_this_library(target, tmp_path, monkeypatch):
    # With this limit, the filter and all pools but the corner get C++ loops.
    monkeypatch.setattr(loop_buffer, "_LARGE", 1000)
    if target.options:
        pytest.skip("a package cannot hold the interpreter's kernels")
    model, (x, larger) = (
        EveryFamily().to(target.device),
        target.place(*map(torch.randn, [(2, 4, 20, 27), (5, 4, 20, 27)])),
    )
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    before = str(program.graph)
    with collecting_decisions() as decisions:
        package = aoti_compile_and_package(program, package_path=tmp_path / "model.pt2")
    assert_reaches_every_family(decisions, target, left_on_a_gpu=["index"])
    assert [each.choice for each in decisions].count("C++ loop") == (3 if target.name == "cpp" else 0)
    assert str(program.graph) == before
    assert any(name.endswith(".cubin") for name in zipfile.ZipFile(package).namelist()) == (target.device == "cuda")
    torch.save((larger, model.double()(larger.double()).float()), tmp_path / "case.pt")
    done = python(SERVER, package, tmp_path / "case.pt", cwd=tmp_path)
    assert "raised" in done.stdout
    assert f'x is "not" finite ({__file__}:' in done.stdout + done.stderr


def test_what_cannot_be_packaged_is_named(tmp_path):
    program = torch.export.export(nn.AdaptiveMaxPool2d(2), (torch.ones(0, 1, 5, 5),))
    with pytest.raises(TypeError, match=r"must come from torch\.export\.export"):
        aoti_compile_and_package(nn.ReLU(), package_path=tmp_path / "model.pt2")
    with pytest.raises(ValueError, match=r"must end in \.pt2"):
        aoti_compile_and_package(program, package_path=tmp_path / "model.zip")
    with pytest.raises(Exception, match="runs without inductor-ext: the input or the output is empty"):
        aoti_compile_and_package(program, package_path=tmp_path / "model.pt2")


def test_threads_keep_their_own_backend_and_settings(target):
    functions = {  # Dynamo keeps its graphs by code object.
        "ours": (lambda x: avg_pool(x, (3, 4)), {}),
        "disabled": (lambda x: avg_pool(x, (3, 4)), {"options": {"ext.disable": "pool"}}),
        "stock": (lambda x: avg_pool(x, (3, 4)), {"backend": "inductor"}),
    }
    (x,) = target.place(torch.randn(1, 2, 20, 27))

    def choices(name):
        fn, kwargs = functions[name]
        with collecting_decisions() as decisions:
            # Not fullgraph: on torch 2.11, such calls that overlap leave Dynamo skipping frames for good.
            torch.testing.assert_close(torch.compile(fn, **{"backend": "inductor_ext", **kwargs})(x), fn(x))
        return [each.choice == "stock" for each in decisions]

    if target.options:
        pytest.skip("the interpreter is not thread-safe")
    with FakeTensorMode():  # With no GPU, torch 2.11 crashes later if the first thread to do this ends.
        pass
    torch.compile(backend="inductor_ext")(abs)  # Torch registers a backend at its first use, with no lock.
    counters.clear()
    with fresh_cache(), ThreadPoolExecutor(3) as threads:
        assert list(threads.map(choices, functions)) == [[False], [True], []]
    assert counters["stats"]["unique_graphs"] == len(functions)
    assert not counters["graph_break"]


def with_parameter_gradients(fn, model, x):
    output = fn(x := x.clone().requires_grad_())
    seed = (torch.arange(output.numel()) % 5 - 1).view(output.shape).to(output)
    return [output.detach(), *torch.autograd.grad(output, [x, *model.parameters()], seed)]


@pytest.mark.slow
def test_a_checkpointed_step_computes_every_family_again(target):
    model, (x,) = EveryFamily().to(target.device), target.place(torch.randn(2, 4, 20, 27))
    saved = []
    with collecting_decisions() as decisions, saved_tensors_hooks(lambda each: saved.append(each) or each, lambda x: x):
        got = with_parameter_gradients(target.compile(lambda x: checkpoint(model, x, use_reentrant=False)), model, x)
    assert_reaches_every_family(decisions, target)
    assert sum(each.numel() for each in saved) < 1.25 * x.numel()
    exact = with_parameter_gradients(model.double(), model, x.double())
    torch.testing.assert_close(got, [each.float() for each in exact])


@pytest.mark.slow
def test_autocast_gives_eagers_types_and_accuracy(triton):
    model, (x,) = EveryFamily().to(triton.device), triton.place(torch.randn(2, 4, 20, 27))
    cast = torch.autocast(triton.device, torch.bfloat16)(model.forward)
    with collecting_decisions() as decisions:
        got = with_parameter_gradients(triton.compile(cast), model, x)
    assert_reaches_every_family(decisions, triton)
    eager, exact = with_parameter_gradients(cast, model, x), with_parameter_gradients(model.double(), model, x.double())
    for ours, eagers, want in zip(got, eager, exact, strict=True):
        assert ours.dtype == eagers.dtype
        assert relative_error(Difference(ours, want)) <= max(2 * relative_error(Difference(eagers, want)), 2**-7)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_training_is_captured_in_cuda_graphs(gpu, mode):
    model = EveryFamily().cuda()
    compiled = torch.compile(model, backend="inductor_ext", mode=mode)
    counters.clear()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), collecting_decisions() as decisions:
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            x = torch.randn(2, 4, 20, 27, device="cuda")
            torch.testing.assert_close(evaluate(compiled, (x,), grad=True), evaluate(model, (x,), grad=True))
    assert_reaches_every_family(decisions, gpu)
    assert torch._inductor.cudagraph_trees.get_manager(0).roots
    assert not counters["inductor"]["cudagraph_skips"]


@torch.no_grad()
def test_kernels_run_on_the_current_stream(gpu):
    model, (x, late) = EveryFamily().cuda(), gpu.place(*torch.randn(2, 2, 4, 20, 27))
    compiled = gpu.compile(model)
    expected = compiled(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        compiled(x)  # After this, the next call need not wait for an allocation.
        torch.cuda._sleep(10**8)  # A kernel on another stream would overtake the copy.
        result = compiled(x.copy_(late))
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


def tuned(x, rows, *operands):
    convolved = F.conv1d(*operands, padding=3, groups=operands[0].shape[1])
    return avg_pool(x, (6, 6)), indexed_max_pool(x.flip(0), (7, 5)), safe_softmax(rows, -1), convolved


def test_max_autotune_adds_configs_unless_results_must_repeat(triton):
    def fn(x):
        return avg_pool(x, (3, 4))

    x, options = torch.randn(1, 2, 20, 27), {"max_autotune": True}
    assert "{'num_warps': 8," in triton.check(fn, x, options=options).code
    assert "user_autotune" not in triton.check(fn, x, options={**options, "deterministic": True}).code


@pytest.mark.parametrize(("turn", "taps"), [(turn, taps) for turn in range(4) for taps in (4, 31)])
def test_every_config_of_max_autotune_is_right(gpu, monkeypatch, turn, taps):
    def timings(self, *args, **kwargs):
        return {each: (number - turn) % len(self.launchers) for number, each in enumerate(self.launchers)}

    monkeypatch.setattr(CachingAutotuner, "benchmark_all_configs", timings)
    torch._inductor.codecache.PyCodeCache.cache_clear()
    torch._inductor.async_compile.CompiledTritonKernels.cache_clear()
    args = torch.randn(4, 64, 65, 65), torch.randn(300, 50 * taps), *conv_operands((3, 64, 1000), (64, 1, taps))
    gpu.check(tuned, *args, grad=True, options={"max_autotune_pointwise": True, "autotune_local_cache": False})


def test_autotuning_a_softmax_that_overwrites_its_input_leaves_it_right(gpu):
    q = torch.randint(-4, 4, (300, 3)) / 4
    run = gpu.check(
        lambda q: safe_softmax(q @ q.T, -1), q, options={"max_autotune_pointwise": True, "autotune_local_cache": False}
    )
    assert "user_autotune" in run.code
    assert "in_out_ptr" in run.code


RANK = """
import copy, sys, torch, torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from tests.integration.test_production import EveryFamily

def loss(model, x):
    return model(x).square().sum()

device = sys.argv[1]
dist.init_process_group("nccl" if device == "cuda" else "gloo")
torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)
ranks = dist.get_world_size()
model, batches = EveryFamily().to(device), torch.randn(ranks, 2, 4, 20, 27, device=device)
replicated, sharded = copy.deepcopy(model), copy.deepcopy(model)
(sum(loss(model, x) for x in batches) / ranks).backward()

wrapped = torch.compile(DistributedDataParallel(replicated), backend="inductor_ext")
loss(wrapped, batches[dist.get_rank()]).backward()
sharded.compile(backend="inductor_ext")
fully_shard(sharded, mesh=init_device_mesh(device, (ranks,)))
loss(sharded, batches[dist.get_rank()]).backward()

for eager, ddp, fsdp in zip(model.parameters(), replicated.parameters(), sharded.parameters(), strict=True):
    torch.testing.assert_close([ddp.grad, fsdp.grad.full_tensor()], [eager.grad] * 2)
print(f"graphs: {counters['aot_autograd']['ok']}.")
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ddp_and_fsdp2_match_eager_with_one_cache(target, tmp_path):
    if target.options:
        pytest.skip("the ranks cannot run the interpreter's kernels")
    ranks = 2 if target.device == "cpu" else 1  # NCCL needs a GPU for each rank.
    (script := tmp_path / "rank.py").write_text(RANK)
    launch = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    done = python(
        *launch, *meeting, script, target.device, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", PYTHONPATH="."
    )
    assert done.stdout.count("graphs: 2.") == ranks


class Lookup(nn.Module):
    def forward(self, table, ids):
        return F.embedding(ids, table).log()


@pytest.mark.slow
def test_a_package_names_a_bad_index_and_the_first_nan(target, tmp_path):
    if target.options:
        pytest.skip("a package cannot hold the interpreter's kernels")
    table, ids = target.place(torch.ones(7, 5), torch.tensor([1, 6, 0]))
    program = torch.export.export(Lookup(), (table, ids), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}, None])
    path = aoti_compile_and_package(program, package_path=tmp_path / "model.pt2", inductor_configs={"ext.check": "nan"})
    server = """
        import sys, torch
        sys.modules["inductor_ext"] = None
        model = torch._inductor.aoti_load_package(sys.argv[1])
        torch.set_default_device(sys.argv[2])
        for rows, value in (6, 1.0), (9, -1.0), (9, float("nan")), (9, 1.0):
            try:
                print(model(torch.full((rows, 5), value), torch.tensor([1, 6, 0])).sum().item())
            except RuntimeError as error:
                print(error)
    """
    done = python(server, path, target.device, cwd=tmp_path)
    output = done.stdout + done.stderr
    assert f"embedding: index 6 is out of range [0, 6) ({__file__}:" in output
    assert "log: the result is the first to hold a NaN" in output and "the input table, " in output
    assert done.stdout.endswith("0.0\n")
