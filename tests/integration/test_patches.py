"""Torch still calls every function that we patch. A patch that it no longer calls would fail without a word."""

import importlib
import json
import pkgutil
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

import inductor_ext
from inductor_ext._core import compat
from inductor_ext._core.compat.patches import PATCHES, PatchSet
from inductor_ext._core.compat.resizes import EAGER_RESIZES
from tests.ops.test_odd_neighbours import foreach_between_reductions
from tests.support.harness import ROOT, avg_pool, conv_operands, deterministic_mode, python, safe_softmax

for module in pkgutil.iter_modules(compat.__path__):
    importlib.import_module(f"{compat.__name__}.{module.name}")


def triton_graph(tmp_path):
    def fn(flag, x, weight):
        torch._assert_async((x < 9).all())
        y = torch.cond(flag, torch.sin, torch.cos, (x,)) * torch.tensor([1.0, 2.0] * 6)
        y = F.pad(y, (1, 1)).flatten(1).sum(1) * (x.shape[0] + 1)
        return y, F.conv2d(x, weight), torch.full((3,), 1.0).cumsum(0)[:, None] @ x[0, 0, :1].float()

    operands = torch.tensor(True), torch.randn(5, 8, 11, 12).bfloat16(), torch.randn(8, 8, 3, 3).bfloat16()
    torch._dynamo.mark_dynamic(operands[1], 0)
    inductor_ext.generated_code(fn, *operands)


def cpp_graph(tmp_path):
    def fn(scores, values, x, weight, bias):
        torch._assert_async((x.bfloat16().masked_fill(x < 0, -torch.inf) < 99).all())
        terms = safe_softmax(scores, -1).transpose(1, 2).flatten(0, 1) * values.mT.flatten(0, 1)[:, None]
        return terms.argmax(-1), F.conv1d(x, weight, bias, groups=4), F.pad(scores, (1, 1)).neg()

    operands = torch.randn(3, 21, 3, 45), torch.randn(3, 45, 3), *conv_operands((2, 4, 9), (4, 1, 3))
    inductor_ext.generated_code(fn, *operands, target="cpp")


def frozen_vulkan_graph(tmp_path):
    pytest.importorskip("wgpu")
    layer = torch.nn.Linear(20, 9)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        torch.compile(lambda x: layer(x).sum(), backend="inductor_ext", options={"ext.target": "vulkan"})(
            torch.ones(9, 20)
        )


def size_that_a_later_op_fixes(tmp_path):
    if torch.__version__ < "2.12":
        pytest.skip("torch 2.11 keeps this size symbolic, and then uses no lowering for its arithmetic")

    def fn(x, weight):
        return F.conv1d(x.roll(2, 1), weight, groups=2)

    inductor_ext.generated_code(fn, torch.randn(4, 16, 5), torch.randn(32, 8, 3), target="cpp", dynamic=True)


def fused_foreach_op(tmp_path):
    inductor_ext.generated_code(foreach_between_reductions, torch.randn(5, 2, 8, 7, 1), torch.randn(1, 1, 1, 1, 1))


def explained_graph(tmp_path):
    inductor_ext.explain(lambda x: (avg_pool(x, (3, 4)), x @ x.mT, print()), torch.randn(1, 2, 20, 27))


def enabled_compile(tmp_path):
    with inductor_ext.enable():
        torch.compile(lambda: None)()


def counted_flex_attention(tmp_path):
    with inductor_ext.FlopCounter(display=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex_attention, "_warn_once", lambda *args, **kwargs: None)
        flex_attention.flex_attention(*[torch.ones(1, 1, 4, 4)] * 3)


def reproduction_script(tmp_path):
    """The program compiles a graph that needs no kernel, and then runs the script that torch wrote for it."""
    program = """
import glob, os, re, torch
torch.compile(torch.nn.AdaptiveAvgPool2d((0, 2)), backend="inductor_ext")(torch.ones(1, 2, 5, 5))
trace = open(glob.glob(os.environ["TORCH_TRACE"] + "/*")[0]).read()
exec(re.search(r'"fx_graph_runnable".*((\\n\\t.*)+)', trace)[1].replace("\\n\\t", "\\n"))
"""
    in_a_new_process(program, tmp_path, TORCH_TRACE=tmp_path / "trace")


def counted_cond(tmp_path):
    with inductor_ext.FlopCounter(display=False):
        torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.ones(3),))


def exported_graph(tmp_path):
    program = torch.export.export(torch.nn.AdaptiveAvgPool2d((0, 2)), (torch.randn(1, 2, 5, 5),))
    with pytest.raises(Exception, match="cannot go into a package"):  # That error comes before any C++ is built.
        inductor_ext.aoti_compile_and_package(program, package_path=tmp_path / "model.pt2")


def traced_resizes(tmp_path):
    def fn(x):
        return torch.cat([F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")])

    inductor_ext.generated_code(fn, torch.randn(1, 2, 3, 4))


def deterministic_resize_in_eager(tmp_path):
    with deterministic_mode(), EAGER_RESIZES.applied_to_all_threads():  # Torch takes this path on all but a CPU.
        F.interpolate(torch.empty(1, 2, 3, 4, device="meta"), scale_factor=2, mode="bilinear")


def in_a_new_process(program, tmp_path, **variables):
    """Runs patches that stay in place for good, and adds their calls to the counts of this process."""
    program = f"""{program}
import json
from inductor_ext._core.compat.patches import PATCHES
print(json.dumps({{name: patch.calls for name, patch in PATCHES.items()}}))
"""
    (file := tmp_path / "program.py").write_text(program)
    caches = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "TRITON_CACHE_DIR": tmp_path, "PYTHONPATH": ROOT}
    for name, calls in json.loads(python(str(file), **caches, **variables).stdout.splitlines()[-1]).items():
        PATCHES[name].calls += calls


def triton_build(tmp_path):
    pytest.importorskip("triton")
    program = f"""
from tests.codegen.test_triton_builds import marked_and_unmarked
from tests.support import sm90
sm90.build(marked_and_unmarked()[0], {str(tmp_path)!r})
"""
    in_a_new_process(program, tmp_path)


def precompiled_graph(tmp_path):
    program = """
import torch
from torch._dynamo.precompile_context import PrecompileContext

def fn(x):
    return torch.nn.functional.adaptive_max_pool2d(x, (0, 3))

for _ in range(2):
    torch.compile(fn, backend="inductor_ext")(torch.randn(1, 2, 20, 27))
    PrecompileContext.save_to_dynamo_cache()
    torch.compiler.reset()
"""
    in_a_new_process(program, tmp_path, TORCH_CACHING_PRECOMPILE=1)


REACHED_BY = {
    triton_graph: """reshape_with_fixed_strides split_by_value branch_with_traced_strides
        size_as_a_factor reduction_of_nothing order_of_symbolic_strides
        reduction_with_row_masks masked_value_in_a_register
        marked_kernel node_codegen kernel_metadata module_that_is_not_built reference_gpu_properties gpu_counts_as_big
        reference_gpu_generation bfloat16_counts_as_supported triton_counts_as_usable no_hash_of_triton
        shapes_from_the_cpu constant_with_its_values node_with_higher_limits""",
    cpp_graph: """range_of_sum stride_in_a_loop reduction_with_a_tail one_vector_axis
        position_within_a_tile masked_scalar_stays_a_scalar
        reference_vectors reference_instruction_set reference_compiler""",
    frozen_vulkan_graph: "freezing_without_packing splits_for_a_gpu transfers",
    size_that_a_later_op_fixes: "arithmetic_on_sizes",
    fused_foreach_op: "loops_of_a_foreach_op",
    explained_graph: "watched_module watched_node watched_launch watched_library_call watched_graph_break",
    enabled_compile: "wrapper_for_our_backend callback_for_our_backend options_with_ours",
    counted_flex_attention: "flex_attention_with_dynamo",
    reproduction_script: "script_that_imports_us reproduced_compile",
    counted_cond: "counted_control_flow",
    exported_graph: "compile_with_our_decompositions",
    traced_resizes: "traced_nearest traced_linear traced_cubic part_of_a_cat",
    deterministic_resize_in_eager: "eager_linear",
    triton_build: """first_stage_that_notices_marks ptx_without_packed_instructions second_try_without_the_layout_pass
        optional_layout_pass""",
    precompiled_graph: """wrapper_with_an_owner key_with_its_owner code_reserved_for_its_owner loaded_code_that_is_kept
        unique_global_names""",
}


@pytest.mark.parametrize("scenario", REACHED_BY, ids=lambda each: each.__name__)
def test_torch_calls_each_patch(scenario, tmp_path):
    patches = [PATCHES[name] for name in REACHED_BY[scenario].split() if PATCHES[name].is_needed]
    before = {patch: patch.calls for patch in patches}
    scenario(tmp_path)
    assert [patch.name for patch in patches if patch.calls == before[patch]] == []


def test_every_patch_has_a_scenario_and_says_what_it_avoids_and_when_it_can_go():
    assert sorted(" ".join(REACHED_BY.values()).split()) == sorted(PATCHES)
    assert all(patch.avoids and patch.until for patch in PATCHES.values())


def test_no_other_folder_patches_torch():
    """The two files that are left set a flag of Inductor's, and count the calls of our own generated kernels."""
    sources = [file for folder in ("inductor_ext", "lowerings", "codegen") for file in (ROOT / folder).rglob("*.py")]
    patching = re.compile(r"mock\.patch|setattr\(|ignore\[.*method-assign")
    found = {file.name for file in sources if "compat" not in file.parts and patching.search(file.read_text())}
    assert found == {"layouts.py", "usage.py"}


class Stock:
    @staticmethod
    def answer():
        return "stock"


def test_a_patch_acts_on_its_own_thread_and_is_then_taken_off(monkeypatch):
    monkeypatch.setattr(compat.patches, "PATCHES", {})
    patches, original, answers = PatchSet("test"), Stock.answer, []
    patches.wraps(f"{__name__}.Stock.answer", until="never")(lambda stock: f"{patches.state} and {stock()}")
    with patches.applied("ours"):
        (thread := threading.Thread(target=lambda: answers.append(Stock.answer()))).start()
        thread.join()
        with patches.applied(None):
            answers.append(Stock.answer())
        answers.append(Stock().answer())
    assert answers == ["stock", "stock", "ours and stock"]
    assert Stock.answer is original
