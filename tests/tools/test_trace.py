"""``inductor-ext trace``, on traces that the profiler writes here, and on made-up ones for the devices that we lack."""

import gzip
import json
import random
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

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
    "it holds no JSON object": lambda data: b"name,time\n",
    "it is JSON with no traceEvents": lambda data: b'{"name": "package"}',
    "it holds no PyTorch ops": lambda data: data.replace(b"cpu_op", b"browser"),
    "is malformed": lambda data: data.replace(b'"dur"', b'"length"'),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_bad_file_gets_its_cause(trace, capsys, cause):
    trace.write_bytes(BROKEN[cause](trace.read_bytes()))
    assert main(["trace", str(trace)]) == 2
    assert cause in capsys.readouterr().err


def test_no_shapes_no_file_and_an_output_that_is_the_input(tmp_path, capsys):
    path = record(tmp_path / "trace.json", padded_and_dilated, record_shapes=False)
    for args, cause in (
        ([path], "record_shapes=True"),
        ([tmp_path / "x"], "No such file"),
        ([path, "--json", path], "overwrite"),
    ):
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
