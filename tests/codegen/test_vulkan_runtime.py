"""What moves to a Vulkan device and back, what stays on the CPU and why, and the errors for a missing device."""

import dataclasses
import functools
import logging
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_ext
from inductor_ext import VulkanError
from inductor_ext._reports import doctor
from inductor_ext.codegen.vulkan import device, memory, runtime
from tests.support.harness import python

VULKAN = {"ext.target": "vulkan"}


def transfers(fn, *args):
    return inductor_ext.explain(fn, *args, options=VULKAN).transfers


def products(x):
    return (x @ x.T).softmax(1)


def small_model():
    layers = nn.Embedding(50, 16), nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 9)
    return nn.Sequential(*layers).eval(), torch.randint(50, (3, 9))


@pytest.fixture
def sent(monkeypatch):
    """The names of the tensors that have been uploaded."""
    names, send = [], runtime.Call._send
    monkeypatch.setattr(
        runtime.Call, "_send", lambda call, tensors, *rest: names.extend(tensors) or send(call, tensors, *rest)
    )
    return names


@pytest.fixture
def limited(vulkan, monkeypatch):
    """Gives the device lower limits, for the code that is generated."""
    limits_of = device.limits_of
    return lambda **lower: monkeypatch.setattr(
        device, "limits_of", lambda each: dataclasses.replace(limits_of(each), **lower)
    )


@torch.no_grad()
def test_explain_counts_the_transfers(vulkan):
    model, tokens = small_model()
    # The flag of the embedding's index check comes down with the result.
    assert transfers(model, tokens) == {"uploads": 8, "downloads": 2, "midway": 0, "resident": 0}
    with torch._inductor.config.patch(freezing=True):
        assert transfers(model, tokens) == {"uploads": 1, "downloads": 2, "midway": 0, "resident": 7}
    report = inductor_ext.explain(
        lambda x: x.softmax(0).erfinv().sum(1).cumsum(0) * 2, torch.randn(20, 30), options=VULKAN
    )
    assert report.transfers["midway"] == 3
    assert {(op.op, op.reason) for op in report.left} >= {("erfinv", "it uses the op erfinv")}
    assert "in the middle of a graph: 3." in " ".join(str(report).split())
    assert inductor_ext.explain(torch.sin, tokens).transfers == {}


@pytest.mark.slow
@torch.no_grad()
def test_compare_claims_no_share_of_the_time_for_shaders(vulkan):
    report = inductor_ext.compare(products, torch.rand(9, 9), options=VULKAN, skip_families=True)
    assert (report.matches, report.untouched_share) == (True, None)
    assert "speed of stock" in report.verdict
    assert "cannot touch" not in report.verdict


@torch.no_grad()
@pytest.mark.parametrize("freezing", [False, True])
def test_only_frozen_weights_stay_on_the_device(vulkan, sent, freezing):
    model, tokens = small_model()
    with torch._inductor.config.patch(freezing=freezing):
        compiled = vulkan.compile(model)
        compiled(tokens)
        sent.clear()
        tokens.data.add_(1).remainder_(50)  # A write through ``data`` leaves no trace in the tensor's version.
        if not freezing:
            model[1].weight.data.mul_(2)
        torch.testing.assert_close(compiled(tokens), model(tokens))
    assert len(sent) == (1 if freezing else 8)


@torch.no_grad()
@torch._inductor.config.patch(freezing=True, fx_graph_cache=True)
def test_equal_frozen_models_keep_their_own_weights(vulkan):
    pairs = [small_model() for _ in range(2)]
    for _ in range(2):
        for model, tokens in pairs:
            torch.compiler.reset()
            torch.testing.assert_close(vulkan.compile(model)(tokens), model(tokens))
            model[1].weight.mul_(2)


def test_later_calls_create_no_buffer_and_idle_ones_are_destroyed(vulkan, monkeypatch):
    created, create = [], memory.Pool.create
    monkeypatch.setattr(runtime, "pool_of", functools.cache(memory.Pool))
    monkeypatch.setattr(memory.Pool, "create", lambda *args: created.append(create(*args)) or created[-1])
    monkeypatch.setattr(memory, "_IDLE_CALLS", 4)
    compiled, large = vulkan.compile(lambda x: (x @ x.T).softmax(0) @ x, dynamic=True), torch.randn(99, 70)
    first = compiled(large)
    count = len(created)
    assert torch.equal(compiled(large), first)
    assert len(created) == count
    for _ in range(8):
        compiled(torch.randn(9, 8))
    count = len(created)
    assert torch.equal(compiled(large), first)
    assert len(created) > count


def test_threads_share_a_graph(vulkan):
    def fn(x):
        return (x @ x.T).softmax(1).sum(0)

    # On torch 2.11, overlapping calls with ``dynamic=True`` or ``fullgraph=True`` would change all later compiles.
    compiled = torch.compile(fn, backend="inductor_ext", options=vulkan.settings)
    inputs = [torch.randn(20 + number, 9) for number in range(40)]
    torch._dynamo.mark_dynamic(inputs[0], 0)
    compiled(inputs[0])
    with torch._dynamo.config.patch(error_on_recompile=True), ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(list(threads.map(compiled, inputs)), list(map(fn, inputs)))


def test_views_of_inputs_are_written_without_their_gaps(vulkan):
    def fn(even, odd, flags, repeated):
        even.mul_(repeated)
        odd.add_(even.erfinv().nan_to_num(0, 0, 0))
        flags.logical_not_()
        return even.sum(1)

    def run(call):
        torch.manual_seed(0)
        whole, flags = torch.randn(6, 21), torch.rand(9, 5) < 0.5
        return (
            call(
                whole[1:4, ::3],
                whole[4:5].expand(3, 21)[:, 1::3].clone(),
                flags[::2, 1:3],
                whole[0, :7].clone().expand(3, 7),
            ),
            whole,
            flags,
        )

    torch.testing.assert_close(run(vulkan.compile(fn)), run(fn))


def test_a_cat_is_filled_from_both_sides(vulkan):
    def fn(x, y):
        return torch.cat([x @ y, (x @ y).cumsum(0), x.softmax(1).erfinv(), x.amax(1, keepdim=True)], 1).relu()

    assert vulkan.check(fn, torch.rand(9, 12) / 4, torch.rand(12, 10)).generators == {"vulkan", "cpp"}


def test_tensors_travel_in_several_batches(vulkan, monkeypatch):
    monkeypatch.setattr(runtime, "_STAGED_BYTES", 1024)
    vulkan.check(lambda *xs: [x + 1 for x in xs], *(torch.randn(size) for size in (3, 500, 0, 70, 200)))


def test_control_flow_and_sizes_from_the_data(vulkan):
    def fn(x):
        y = torch.cond(x.sum() > 0, lambda y: y.softmax(0), lambda y: y @ y, (x.sin(),)) * 2
        return y + y[y > 0.2].cos().sum(), x * (x > 0.5).sum().item(), x * y.max().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        compiled = vulkan.compile(fn)
        for x in (torch.rand(9, 9), -torch.rand(9, 9)):
            torch.testing.assert_close(compiled(x), fn(x))


def test_a_failed_assert_leaves_the_input_as_it_was_and_the_next_call_works(vulkan):
    def fn(x):
        torch._assert_async((x < 5).all(), "too large")
        return x.add_(1).sum(0)

    compiled, x = vulkan.compile(fn), torch.full((4, 30), 4.0)
    assert compiled(x).tolist() == [20] * 30
    with pytest.raises(RuntimeError, match="too large"):
        compiled(x)
    assert (x == 5).all()
    assert compiled(x - 5).tolist() == [4] * 30


@pytest.mark.parametrize(
    ("fn", "x", "limits", "reasons"),
    [
        (
            products,
            torch.rand(9, 9).double(),
            {},
            ["it uses torch.float64", "the device has no shader for torch.float64"],
        ),
        (torch.exp, torch.rand(()).bfloat16(), {}, ["it uses torch.bfloat16"]),
        (torch.exp, torch.rand(9).half(), {"has_float16": False}, ["the device has no float16"]),
        (
            products,
            torch.rand(600, 8),
            {"tensor_bytes": 1 << 20},
            ["than the 1 MiB that", "larger than the device can"],
        ),
        (lambda xs: sum(xs), [torch.rand(9) for _ in range(4)], {"tensors": 4}, ["it uses 5 tensors"]),
        (lambda x: x.as_strided([12], [1]) + 1, torch.rand(20)[:9], {}, ["as_strided reaches outside its input"]),
    ],
    ids=["float64", "bfloat16", "no float16", "too large", "too many tensors", "as_strided"],
)
def test_what_the_device_cannot_take_runs_on_the_cpu_with_its_reason(vulkan, limited, caplog, fn, x, limits, reasons):
    limited(**limits)
    with caplog.at_level(logging.INFO, "inductor_ext"):
        run = vulkan.run(fn, x)
    torch.testing.assert_close(run.outputs[0], fn(x))
    assert "cpp" in run.generators
    assert [reason in caplog.text for reason in reasons] == [True] * len(reasons)


def test_a_tensor_that_grows_past_the_limit_moves_to_the_cpu(vulkan, limited, sent):
    limited(tensor_bytes=4096)
    compiled = vulkan.compile(torch.exp, dynamic=True)
    for size, uploads in [(100, 1), (1024, 2), (1025, 2), (200, 3)]:
        x = torch.randn(size)
        torch.testing.assert_close(compiled(x), x.exp())
        assert len(sent) == uploads


def test_fusion_stops_at_the_number_of_bindings(vulkan, limited):
    limited(tensors=4)
    run = vulkan.check(lambda x: [x + number for number in range(1, 7)], torch.randn(40))
    assert (run.generators, run.kernels) == ({"vulkan"}, [2])


def test_a_backward_runs_on_the_cpu_with_its_reason(vulkan, caplog):
    with caplog.at_level(logging.INFO, "inductor_ext"):
        run = vulkan.check(lambda x, w: F.linear(x, w).tanh(), torch.randn(9, 12), torch.randn(10, 12) / 4, grad=True)
    assert [("vulkan_fused" in graph, "cpp_fused" in graph) for graph in run.graphs] == [(True, False), (False, True)]
    assert "the Vulkan target is for inference" in caplog.text


def adapter(name, kind, features=("shader-int64",), backend="Vulkan"):
    info = {"device": name, "adapter_type": kind, "backend_type": backend}
    return types.SimpleNamespace(info=info, features=features, limits={"max-compute-workgroup-storage-size": 1 << 15})


@pytest.fixture
def with_adapters(vulkan, monkeypatch):
    def offer(*adapters):
        monkeypatch.setattr(sys.modules["wgpu"].gpu, "enumerate_adapters_sync", lambda: adapters)
        monkeypatch.setattr(device, "adapters", functools.cache(device.adapters.__wrapped__))

    return offer


def test_the_best_device_is_chosen_unless_one_is_named(with_adapters, monkeypatch):
    old, software = adapter("Old card", "DiscreteGPU", features=()), adapter("llvmpipe", "CPU")
    with_adapters(software, adapter("Iris", "IntegratedGPU"), old, adapter("Fast", "DiscreteGPU", backend="OpenGL"))
    assert device.chosen_adapter("").info["device"] == "Iris"
    assert device.chosen_adapter("LLVM") is software
    with pytest.raises(VulkanError, match="Old card, a discrete GPU, lacks 64-bit integers"):
        device.chosen_adapter("old")
    monkeypatch.setenv("INDUCTOR_EXT_DEVICE", "llvm")
    assert doctor.survey()[0]["Vulkan"].splitlines()[1:] == [
        "Old card, a discrete GPU",
        "Iris, an integrated GPU",
        "llvmpipe, a software device, which runs shaders on the CPU (in use)",
    ]


def test_an_unknown_name_lists_the_devices(vulkan, monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_DEVICE", "no such ''' card")
    with pytest.raises(Exception, match=r"VulkanError: No Vulkan device has .no such ''' card.* these: \w+"):
        vulkan.compile(torch.sin)(torch.ones(3))


@pytest.mark.parametrize(("library", "lack"), [(None, "libvulkan, is not installed"), ("libvulkan.so.1", "no device")])
def test_a_missing_loader_or_device_names_the_cure(with_adapters, monkeypatch, library, lack):
    with_adapters()
    monkeypatch.setattr(device.ctypes.util, "find_library", lambda name: library)
    with pytest.raises(Exception, match=f"VulkanError: .*{lack}.*apt install mesa-vulkan-drivers"):
        torch.compile(torch.sin, backend="inductor_ext", options=VULKAN)(torch.ones(3))
    assert lack in doctor.survey()[0]["Vulkan"]


def test_a_missing_package_names_the_cure(with_adapters, monkeypatch):
    with_adapters()
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(Exception, match=r"VulkanError: .*needs the package wgpu.*pip install '\.\[vulkan\]'"):
        torch.compile(torch.sin, backend="inductor_ext", options=VULKAN)(torch.ones(3))


def test_a_rejected_shader_raises_the_compilers_message(vulkan):
    with pytest.raises(VulkanError, match=r"(?s)rejected a shader.*no_such_name"):
        device.opened("").pipeline("@compute @workgroup_size(1) fn main() { let x = no_such_name; }")


@pytest.mark.slow
def test_a_new_process_runs_a_cached_graph_and_names_a_software_device(vulkan, tmp_path):
    program = """
        import torch
        from torch._dynamo.utils import counters
        x = torch.randn(9, 9)
        torch.testing.assert_close(torch.compile(lambda x: (x @ x).relu(), backend="inductor_ext")(x), (x @ x).relu())
        print(counters["inductor"]["fxgraph_cache_hit"])
    """
    first, second = (python(program, INDUCTOR_EXT_TARGET="vulkan", TORCHINDUCTOR_CACHE_DIR=tmp_path) for _ in range(2))
    assert (first.stdout.strip(), second.stdout.strip()) == ("0", "1")
    assert ("a software device" in second.stderr) == (device.chosen_adapter("").info["adapter_type"] == "CPU")
