"""``generated_code`` gives the same text everywhere, builds nothing, and leaves the process as it was."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config, ir
from torch._inductor.codecache import PyCodeCache

from inductor_ext import SettingsError, generated_code
from inductor_ext._core.compat.reference_machine import H100
from inductor_ext._reports.stable_text import stable_text
from tests.support.harness import AWKWARD, ROOT, avg_pool, python, safe_softmax

TARGETS = ["triton", "cpp", "sycl", "vulkan"]


def every_family(x, weight):
    torch._assert_async((x > -100).all(), "x is too low")
    filtered = F.conv1d(x.flatten(2), weight, padding=1, groups=8) * torch.tensor([[1.0], [2.0]] * 4, device=x.device)
    return avg_pool(x.relu(), (3, 4)), safe_softmax(filtered, -1), x.var()


def operands():
    return torch.randn(32, 8, 20, 27, requires_grad=True), torch.randn(8, 1, 3, requires_grad=True)


PROGRAM = """
import sys, torch
sys.path.insert(0, sys.argv[1])
sys.modules["triton"] = None
from inductor_ext import generated_code
from tests.tools.test_generated_code import TARGETS, every_family, operands

for target in TARGETS:
    print(generated_code(every_family, *operands(), target=target, backward=True))
"""


@pytest.mark.slow
def test_the_text_is_the_same_on_another_machine(tmp_path):
    """The other process has no Triton, compiler or vector instructions, and other threads, hashes and settings."""
    here = [generated_code(every_family, *operands(), target=target, backward=True) for target in TARGETS]
    machine = {
        "CXX": "/no/compiler",
        "ATEN_CPU_CAPABILITY": "default",
        "OMP_NUM_THREADS": 3,
        "CUDA_VISIBLE_DEVICES": "",
    }
    settings = {"PYTHONHASHSEED": 7, "INDUCTOR_EXT_DISABLE": "all", "TORCHINDUCTOR_CACHE_DIR": tmp_path}
    there = python(PROGRAM, ROOT, cwd=tmp_path, **machine, **settings).stdout
    assert there == "".join(f"{text}\n" for text in here)
    assert not [file for file in tmp_path.rglob("*") if file.suffix in (".so", ".cubin", ".bin")]


@pytest.mark.parametrize("target", TARGETS)
def test_the_text_holds_kernels_and_calls_and_no_path_or_hash(target, monkeypatch):
    monkeypatch.setattr(PyCodeCache, "load_by_key_path", lambda *args, **kwargs: pytest.fail("a module was loaded"))
    text = generated_code(every_family, *operands(), target=target, backward=True, dynamic=True)
    assert re.findall(r"^==== (\w+) ====$", text, re.MULTILINE) == ["forward", "backward"]
    names = set(re.findall(r"^---- (\w+_fused\w*) ----$", text, re.MULTILINE))
    assert {name.partition("_")[0] for name in names} == {
        target,
        *["cpp"] * (target == "vulkan"),
    }  # It has no backward.
    assert all(re.search(rf"^ +{name}(\.run)?\(", text, re.MULTILINE) for name in names)
    assert "x is too low" in text
    assert not re.search(r"\.py\b|/tmp|[\W_](?=\d{0,11}[a-f])[0-9a-f]{12}|\bs\d\d\b", text)


def test_the_backward_is_left_out_unless_it_is_asked_for():
    text = generated_code(lambda x: avg_pool(x, (3, 4)), torch.randn(2, 3, 20, 27, requires_grad=True), dynamic=True)
    assert re.findall(r"^==== (\w+)", text, re.MULTILINE) == ["forward"]


def test_options_change_the_text():
    def ours(**options):
        return re.findall(r"# inductor_ext: (.+)", generated_code(every_family, *operands(), options=options))

    assert sorted(ours()) == ["adaptive_avg_pool", "conv1d", "safe_softmax"]
    assert ours(**{"ext.disable": "pool conv1d"}) == ["safe_softmax"]


def test_graphs_after_a_break_follow_the_real_values():
    def fn(x):
        return avg_pool(x, (3, 4)) if x.sum() > 0 else safe_softmax(x, -1)

    texts = [generated_code(fn, sign * torch.ones(2, 3, 20, 27)) for sign in (1, -1)]
    assert [re.findall(r"# inductor_ext: (.+)", text) for text in texts] == [["adaptive_avg_pool"], ["safe_softmax"]]
    assert texts[0].count("==== forward ====") == 2


def test_the_branches_of_a_cond_are_in_the_text():
    def fn(flag, x):
        return torch.cond(flag, lambda x: safe_softmax(x, 0), lambda x: x.cos(), (x,))

    text = generated_code(fn, torch.tensor(True), torch.randn(9, 5))
    assert "# inductor_ext: safe_softmax" in text
    assert text.count(".run(") == 2


def test_a_users_message_stays_text():
    def fn(x):
        torch._assert_async((x > 0).all(), f"s77 {AWKWARD}")

    text = generated_code(fn, torch.ones(9), target="cpp")
    assert repr(f"s77 {AWKWARD}") in text


def test_the_process_is_left_as_it_was(cpp):
    model, x = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Dropout()), torch.randn(2, 3, 9, 9)
    compiled = cpp.compile(torch.sin)
    compiled(x)

    def state():
        functions = torch.cuda.get_device_capability, torch.backends.cpu.get_cpu_capability, ir.get_stride_order
        values = torch.get_rng_state(), model[0].running_mean, model[0].num_batches_tracked
        return functions, [each.tolist() for each in values], model[0].weight.grad, config.get_config_copy()

    before = state()
    for target in TARGETS:
        generated_code(model, x, target=target, backward=True)
    assert state() == before
    counters.clear()
    torch.testing.assert_close(compiled(x), x.sin())
    assert not counters["stats"]["unique_graphs"]
    assert cpp.check(lambda x: avg_pool(x, (2, 2)), x).generators == {"cpp"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": "cuda"}, ValueError, "target must be one of triton, cpp, sycl, vulkan, not 'cuda'"),
        ({"options": {"max_autotune": True}}, ValueError, "cannot follow the option 'max_autotune'"),
        ({"options": {"ext.target": "sycl"}}, ValueError, "contradicts target='triton'"),
        ({"options": {"ext.disable": "pools"}}, SettingsError, "unknown word 'pools'"),
        ({"backward": True}, ValueError, "no output requires a gradient"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        generated_code(torch.sin, torch.ones(3), **arguments)


def test_the_text_from_cpu_tensors_is_what_an_h100_compiles(gpu):
    if torch.cuda.get_device_properties(0).multi_processor_count != H100.multi_processor_count:
        pytest.skip("needs a GPU of the H100's size")
    args = [each.detach() for each in operands()]
    real = stable_text([("forward", gpu.run(every_family, *args).code)])
    text = generated_code(every_family, *args)
    assert text == generated_code(every_family, *gpu.place(*args))
    assert text == re.sub(r" \(/.*:\d+\)", "", real)  # A real compile adds the source line to an assert's message.
    with pytest.raises(ValueError, match="generates code for CPU tensors, but the function uses cuda:0"):
        generated_code(every_family, *gpu.place(*args), target="cpp")
