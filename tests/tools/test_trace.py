"""``inductor-ext trace``, on traces that the profiler writes here, and on made-up ones for the devices that we lack."""

import gzip
import json
import random
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.distributed.fake_pg import FakeStore

from inductor_ext import FlopCounter
from inductor_ext._cli.main import main
from tests.support.harness import AWKWARD


def record(path, fn, activities=(ProfilerActivity.CPU,), record_shapes=True):
    with profile(activities=activities, record_shapes=record_shapes) as profiler:
        fn()
    profiler.export_chrome_trace(str(path))
    return path


def summary(path):
    saved = path.with_name("report.json")
    assert main(["trace", str(path), "--json", str(saved)]) == 0
    return json.loads(saved.read_text())


def rows(path):
    return {op["name"]: op for op in summary(path)["ops"]}


def padded_and_dilated():
    return F.conv1d(torch.ones(2, 3, 10), torch.ones(4, 3, 5), padding=4, dilation=2)


@pytest.fixture
def trace(tmp_path):
    return record(tmp_path / "trace.json", padded_and_dilated)


def test_a_convolution_is_counted_once_under_its_many_names(trace, capsys):
    report = summary(trace)
    (conv,) = (op for op in report["ops"] if "conv" in op["name"])
    assert (report["version"], report["flops"], report["uncounted"]) == (1, 2400, [])
    assert (conv["calls"], conv["flops"], conv["bytes"]) == (1, 2400, 4 * (60 + 60 + 80))
    assert conv["flops_per_second"] == pytest.approx(2400 / conv["host_seconds"])
    assert "2,400" in capsys.readouterr().out


def training_step(device="cpu"):
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
        nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.Conv2d(4, 4, 2, padding="same"),
        nn.GELU(),
        nn.AdaptiveMaxPool2d((7, 9)),
        nn.AdaptiveAvgPool2d((5, 8)),
        nn.Linear(8, 8),
    ).to(device)
    x = torch.randn(2, 4, 13, 11, device=device)

    def step():
        y = model(x)
        F.adaptive_avg_pool2d(F.scaled_dot_product_attention(y, y, y), 1).sum().backward()

    return step


def test_a_training_step_has_the_counters_flops_and_the_time_of_its_outermost_events(tmp_path):
    with FlopCounter(display=False) as counter:
        training_step()()
    path = record(tmp_path / "trace.json", training_step())
    report = summary(path)
    assert report["flops"] == counter.get_total_flops()
    assert {"aten::gelu", "aten::gelu_backward"} <= set(report["uncounted"])
    calls = [each for each in json.loads(path.read_text())["traceEvents"] if each.get("cat") == "cpu_op"]
    busy, end = 0, 0
    for call in sorted(calls, key=lambda each: each["ts"]):
        busy += max(call["ts"] + call["dur"] - max(call["ts"], end), 0)
        end = max(end, call["ts"] + call["dur"])
    assert sum(op["host_seconds"] for op in report["ops"]) == pytest.approx(busy / 1e6, rel=1e-3)


def test_a_cuda_trace_gives_each_kernel_to_its_op(gpu, tmp_path):
    step = training_step("cuda")
    with FlopCounter(display=False) as counter:
        step()
    path = record(tmp_path / "trace.json", step, [ProfilerActivity.CPU, ProfilerActivity.CUDA])
    report, events = summary(path), json.loads(path.read_text())["traceEvents"]
    busy = sum(each["dur"] for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
    assert report["flops"] == counter.get_total_flops()
    assert sum(op["device_seconds"] for op in report["ops"]) == pytest.approx(busy / 1e6, rel=1e-3)
    assert all(op["device_seconds"] for op in report["ops"] if op["flops"])


def event(name, start, length, link=None, category="cpu_op", thread=1, **args):
    args = {name.replace("_", " "): value for name, value in args.items()}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": thread,
        "ts": start,
        "dur": length,
        "args": {"External id": link, **args},
    }


def overrideable(start, link, **changes):
    recorded = {
        "Input_Dims": [[2, 3, 10], [4, 3, 5], *[[]] * 7],
        "Input_type": ["c10::Half"] * 2 + [""] + ["ScalarList"] * 3 + ["Scalar", "ScalarList", "Scalar"],
        "Concrete_Inputs": ["", "", "", "[1]", "[4]", "[2]", "False", "[0]", "1"],
    }
    return event("aten::convolution_overrideable", start, 50, link, **{**recorded, **changes})


def written(tmp_path, events):
    (path := tmp_path / "made.json").write_text(json.dumps({"traceEvents": events}))
    return path


def test_device_time_follows_links_whatever_the_order_of_events(tmp_path, capsys):
    events = [
        overrideable(100, 1),
        event("aten::copy_", 110, 10, 2),
        event("aten::relu", 105, 20, 3, thread=2),
        event("gen_conv", 900, 30, 1, "kernel"),
        event("Memcpy D2D", 890, 2, 2, "gpu_memcpy"),
        event("relu", 940, 5, 3, "kernel"),
        event(f"[bold]{AWKWARD}"[:60], 950, 7, None, "kernel"),
        event("urEnqueueKernelLaunch", 125, 5, 1, "xpu_runtime"),
        event("step", 880, 100, 1, "gpu_user_annotation"),
    ]
    random.Random(0).shuffle(events)
    found = {
        name: (op["host_seconds"], op["device_seconds"], op["flops"])
        for name, op in rows(written(tmp_path, events)).items()
    }
    assert found == {
        "aten::convolution_overrideable": (50e-6, 32e-6, 2400),
        "aten::relu": (20e-6, 5e-6, None),
        f"[bold]{AWKWARD}"[:60]: (0, 7e-6, None),
    }
    assert '[bold]"a"' in capsys.readouterr().out


def test_a_convolution_whose_geometry_was_not_recorded_is_uncounted(tmp_path):
    report = summary(written(tmp_path, [overrideable(0, 1, Concrete_Inputs=None), overrideable(100, 2)]))
    assert (report["flops"], report["uncounted"]) == (2400, ["aten::convolution_overrideable"])


def test_nanoseconds_count_in_timestamps_since_1970(tmp_path):
    path = written(tmp_path, [overrideable(111, 1), overrideable(222, 2)])
    path.write_text(path.read_text().replace("111", "1790000000000000.124").replace("222", "1790000000000050.124"))
    assert summary(path)["flops"] == 4800


SAVED_AS = {
    "gzip": gzip.compress,
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "gzipped bom": lambda data: gzip.compress(b"\xef\xbb\xbf" + data),
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "bare array": lambda data: json.dumps(json.loads(data)["traceEvents"]).encode(),
    "a name in latin-1": lambda data: data.replace(b'"traceName"', b'"caf\xe9"'),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_form_of_the_file_changes_nothing(trace, form):
    expected = summary(trace)
    trace.write_bytes(SAVED_AS[form](trace.read_bytes()))
    assert summary(trace) == expected


BROKEN = {
    "it is cut off: the JSON": lambda data: data[: len(data) // 2],
    "it is cut off: the gzip": lambda data: gzip.compress(data)[:-200],
    "its gzip stream is damaged": lambda data: gzip.compress(data)[:20] + bytes(range(256)),
    "it is empty": lambda data: b"",
    "it is not valid JSON": lambda data: data.replace(b'"ph"', b"ph", 1),
    "it is not valid JSON (lexical error": lambda data: data.replace(b'"ph"', "ph€".encode() * 30, 1),
    "it holds no JSON object": lambda data: b"name,time\n",
    "it is JSON with no traceEvents": lambda data: b'{"name": "package"}',
    "it holds no PyTorch ops": lambda data: data.replace(b"cpu_op", b"browser"),
    'is malformed: it has no field "dur"': lambda data: data.replace(b'"dur"', b'"length"'),
    "is malformed: a field has a wrong type": lambda data: data.replace(b'"dur":', b'"dur": [], "length":'),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_bad_file_gets_its_cause(trace, capsys, cause):
    trace.write_bytes(BROKEN[cause](trace.read_bytes()))
    assert main(["trace", str(trace)]) == 2
    assert cause in capsys.readouterr().err


def test_no_file_and_an_output_that_is_the_input(trace, capsys):
    for args, cause in (([trace.with_name("x")], "No such file"), ([trace, "--json", trace], "overwrite")):
        assert main(["trace", *map(str, args)]) == 2
        assert cause in capsys.readouterr().err


def test_events_are_not_held_in_memory(tmp_path):
    path = written(tmp_path, [overrideable(100 * number, number, Padding="x" * 10000) for number in range(1, 2001)])
    # This call does the imports, so that they are not measured.
    summary(written(tmp_path / "..", [overrideable(0, 1)]))
    tracemalloc.start()
    try:
        assert summary(path)["flops"] == 2000 * 2400
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


def product(start, link, **changes):
    return event(
        "aten::mm", start, 50, link, **{"Input_Dims": [[2, 3], [3, 4]], "Input_type": ["float"] * 2, **changes}
    )


def device_microseconds(path):
    return {name: round(op["device_seconds"] * 1e6) for name, op in rows(path).items() if op["device_seconds"]}


def test_a_kernel_reaches_its_op_through_the_launch_call(tmp_path):
    """The kernels repeat their correlation ids, one of which is also the id of an op that launched nothing."""
    events = [
        product(100, 1),
        event("aten::relu", 200, 50, 2),
        event("aten::view", 210, 5, 71),
        event("aten::tanh", 100, 200, 3, thread=2),
        *(
            event("cudaLaunchKernel", start, 2, id, "cuda_runtime", correlation=id)
            for start, id in ((120, 71), (230, 72), (400, 73))
        ),
        event("cudaGraphLaunch", 150, 2, 3, "cuda_runtime", thread=2, correlation=74),
        *(
            event(name, 900, length, id, "kernel", correlation=id)
            for name, length, id in (("gemm", 150, 71), ("relu", 7, 72), ("lone", 3, 73))
        ),
        event("replayed", 900, 4, 3, "kernel", correlation=74),
    ]
    random.Random(0).shuffle(events)
    path = written(tmp_path, events)
    assert device_microseconds(path) == {"aten::mm": 150, "aten::relu": 7, "lone": 3, "replayed": 4}
    assert rows(path)["aten::mm"]["flops_per_second"] == pytest.approx(48 / 150e-6)


def test_the_categories_of_older_releases(tmp_path):
    kernel, copy = (
        event("gemm", 900, 30, None, "Kernel", external_id=1),
        event("DtoD", 950, 2, None, "Memcpy", external_id=1),
    )
    path = written(
        tmp_path, [product(100, 1, category="Operator"), event("launch", 110, 2, None, "Runtime"), kernel, copy]
    )
    assert (device_microseconds(path), summary(path)["unread"]) == ({"aten::mm": 32}, {})


def test_the_events_of_an_unknown_device_are_named_and_give_no_false_rate(tmp_path, capsys):
    report = summary(written(tmp_path, [product(0, 1), *[event("gemm", 90, 500, 1, "npu_events")] * 3]))
    assert (report["unread"], report["flops"], report["ops"][0]["flops_per_second"]) == ({"npu_events": 3}, 48, None)
    assert "3 events of the unknown category npu_events were not read" in capsys.readouterr().out


def ranks(devices):
    """Returns the ops of two ranks, and their kernels. Both ranks use the same id, for different ops."""
    ops = [{**product(100, 1), "pid": 500}, {**event("aten::relu", 100, 50, 1), "pid": 501}]
    return ops, [{**event("kernel", 900, length, 1, "kernel"), "pid": pid} for length, pid in zip((30, 4), devices)]


def test_the_kernels_of_two_ranks_stay_with_their_own_ops(tmp_path):
    for devices in ((0, 1), (0, 0), (500, 501)):
        ops, kernels = ranks(devices)
        path = written(tmp_path, [*ops, *kernels] if devices[0] else [ops[0], kernels[0], ops[1], kernels[1]])
        assert (device_microseconds(path), summary(path)["processes"]) == ({"aten::mm": 30, "aten::relu": 4}, 2)


def test_ranks_that_cannot_be_told_apart_are_refused(tmp_path, capsys):
    ops, kernels = ranks((0, 1))
    assert main(["trace", str(written(tmp_path, ops + kernels))]) == 2
    assert "Give one rank's file at a time" in capsys.readouterr().err


def test_under_vmap_the_whole_batch_counts(tmp_path):
    x, weight = torch.ones(5, 2, 3, 10), torch.ones(4, 3, 5)

    def one_sample(x):
        return F.linear(F.conv1d(x, weight)[0], torch.ones(7, 6), torch.ones(7)).softmax(-1).relu()

    whole = summary(record(tmp_path / "batch.json", lambda: torch.vmap(one_sample)(x)))
    sample = summary(record(tmp_path / "sample.json", lambda: one_sample(x[0])))
    assert whole["flops"] == 5 * sample["flops"]
    moved = [next(op["bytes"] for op in report["ops"] if op["name"] == "aten::relu") for report in (whole, sample)]
    assert moved[0] == 5 * moved[1]


def test_under_dtensor_only_this_ranks_shard_counts(tmp_path):
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (4,))
        x, weight = DTensor.from_local(torch.ones(3, 5), mesh, [Shard(0)]), DTensor.from_local(torch.ones(5, 7), mesh)
        path = record(tmp_path / "trace.json", lambda: [x @ weight, x @ weight])
    finally:
        torch.distributed.destroy_process_group()
    assert (summary(path)["flops"], rows(path)["aten::mm"]["calls"]) == (2 * 2 * 3 * 5 * 7, 2)


def test_calls_that_raised_and_were_caught_count_nothing(tmp_path):
    def fn():
        for bad in (
            lambda: torch.ones(2, 3) @ torch.ones(4, 5),
            lambda: torch.mm(torch.ones(()), torch.ones(3)),
            lambda: F.conv2d(torch.ones(1, 2, 5, 5), torch.ones(3, 2, 2, 2), stride=0),
            lambda: F.conv2d(torch.ones(1, 2, 5, 5), torch.ones(3, 2, 2, 2), padding=(1, 1, 1)),
            lambda: F.conv2d(torch.ones(1, 2, 5, 5), torch.ones(3, 2, 9, 9)),
            lambda: F.conv2d(torch.ones(1, 7, 5, 5), torch.ones(3, 2, 2, 2)),
            lambda: F.max_pool2d(torch.ones(1, 2, 5, 5), 2, padding=9),
        ):
            with pytest.raises(RuntimeError):
                bad()
        padded_and_dilated()

    assert summary(record(tmp_path / "trace.json", fn))["flops"] == 2400


@pytest.mark.parametrize("record_shapes", [True, False])
def test_the_ops_that_we_would_take_are_marked_with_their_share(tmp_path, capsys, record_shapes):
    x = torch.randn(2, 4, 8, 8, requires_grad=True)

    def step():
        y = F.conv2d(F.conv2d(x, torch.ones(4, 1, 3, 3), groups=4), torch.ones(4, 4, 1, 1))
        y = F.interpolate(F.max_pool2d(y, 2), scale_factor=2)
        y = (y @ y.mT / 3).softmax(-1) @ y
        y = F.linear(y, torch.ones(6, 6)).softmax(-1)
        y = F.linear(y, torch.ones(6, 6))
        F.cross_entropy((y @ y).flatten(1), torch.tensor([1, 2])).backward()

    report = summary(record(tmp_path / "trace.json", step, record_shapes=record_shapes))
    calls = {(op["name"].removeprefix("aten::"), op["family"]): op["calls"] for op in report["ops"]}
    assert (calls["bmm", "attention"], calls["bmm", None], calls["div", "attention"]) == (6, 3, 2)
    assert calls["_softmax", "attention"] == calls["_softmax", "softmax"] == calls["_log_softmax", "loss"] == 1
    assert set(report["shares"]) == {"attention", "loss", "softmax", "pool", "resize", *["depthwise"] * record_shapes}
    assert calls["convolution", None] == 2 - record_shapes
    marked, total = (
        sum(op["host_seconds"] for op in report["ops"] if op["family"] or is_all) for is_all in (False, True)
    )
    assert sum(report["shares"].values()) == pytest.approx(marked / total)
    printed = capsys.readouterr().out
    assert f"would take ops with {marked / total:.1%} of the host time" in printed
    assert (report["flops"] > 0, report["has_shapes"], "record_shapes=True" not in printed) == (record_shapes,) * 3


def test_the_table_fits_a_terminal_whatever_the_names(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    kernels = [event(f"two\nlines {number} {'x' * 200}", 900, 100 + number, None, "kernel") for number in range(50)]
    assert len(summary(written(tmp_path, [product(0, 1), *kernels]))["ops"]) == 51
    lines = capsys.readouterr().out.splitlines()
    assert [line[:13] for line in lines[2:22]] == [f"two\\nlines {number}" for number in range(49, 29, -1)]
    assert (len(lines), lines[23][:12]) == (26, "31 more rows")
