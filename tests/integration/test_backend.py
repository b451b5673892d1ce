"""The entry point, its settings and log, and its separation from stock."""

import copy
import json
import logging
import pickle
import re
from importlib import metadata

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees
from torch._inductor.custom_graph_pass import CustomGraphPass

from inductor_ext import SettingsError
from inductor_ext._backend import backend
from inductor_ext._core.settings import Settings
from inductor_ext.lowerings import FAMILIES
from inductor_ext.lowerings.common.routes import GENERATED_LOOPS
from tests.support.harness import avg_pool, max_pool, python, safe_softmax


def every_op(x):
    return avg_pool(x, (3, 4)), max_pool(x, (2, 3)), avg_pool(x, (1, 1)), safe_softmax(x, -1)


def image():
    return torch.randn(1, 2, 20, 27)


def normalised(code):
    return re.sub(r"# AOT ID.*", "", code)


@pytest.mark.parametrize(
    ("value", "disabled"),
    [
        ("", ()),
        (" Pool ", ("pool",)),
        ("SOFTMAX , pool,", ("pool", "softmax")),
        ("pool softmax", ("pool", "softmax")),
        ("all", tuple(sorted(FAMILIES))),
    ],
)
def test_spellings_of_disable(monkeypatch, value, disabled):
    assert Settings.read({"ext.disable": value}, FAMILIES).disabled == disabled
    assert Settings.read({"ext.disable": value.split(",")}, FAMILIES).disabled == disabled
    monkeypatch.setenv("INDUCTOR_EXT_DISABLE", value)
    assert Settings.read({}, FAMILIES).disabled == disabled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {},
            "INDUCTOR_EXT_DISABLE holds the unknown word 'pools'; valid words are index, pool, .*softmax, .*all",
        ),
        ({"ext.disable": "pool,max"}, r"options\['ext.disable'\] holds the unknown word 'max'"),
        ({"ext.disable": "", "ext.asserts": "throw"}, "must be one of trap, raise, not 'throw'"),
        ({"ext.disable": "", "ext.check": "inf"}, "must be one of off, nan, finite, not 'inf'"),
        ({"ext.disable": True}, "must be a string or a list of strings"),
        ({"ext.disabled": "pool"}, "unknown option 'ext.disabled'; inductor-ext's options are ext.disable"),
    ],
)
def test_bad_settings_name_their_cause(cpp, monkeypatch, options, message):
    monkeypatch.setenv("INDUCTOR_EXT_DISABLE", "pools")
    with pytest.raises(BackendCompilerFailed, match=message) as error:
        cpp.run(every_op, image(), options=options)
    assert isinstance(error.value.inner_exception, SettingsError)


def test_an_unknown_stock_option_gets_stocks_error(cpp):
    with pytest.raises(BackendCompilerFailed, match="Unexpected optimization option max_autotuen"):
        cpp.run(every_op, image(), options={"max_autotuen": True})


def test_the_variable_is_read_at_each_compile_and_the_option_overrides_it(triton, monkeypatch):
    def ours(**options):
        return {name.split("_")[0] for name in triton.check(every_op, image(), options=options).tile_kernels}

    monkeypatch.setenv("INDUCTOR_EXT_DISABLE", "pool")
    assert ours() == {"safe"}
    assert ours(**{"ext.disable": ""}) == {"adaptive", "safe"}
    monkeypatch.setenv("INDUCTOR_EXT_DISABLE", "softmax")
    assert ours() == {"adaptive"}


def test_disabling_everything_gives_stocks_code(target):
    stock = target.run(every_op, image(), grad=True, backend="inductor")
    disabled = target.run(every_op, image(), grad=True, options={"ext.disable": "all"})
    assert normalised(disabled.code) == normalised(stock.code)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune-no-cudagraphs"])
def test_modes_reach_inductor(monkeypatch, mode):
    from inductor_ext._compile import driver

    seen, compile_graph = [], driver.compile_fx_inner

    def spy(*args, **kwargs):
        seen.append((torch._inductor.config.triton.cudagraphs, torch._inductor.config.max_autotune))
        return compile_graph(*args, **kwargs)

    monkeypatch.setattr(driver, "compile_fx_inner", spy)
    x = image()
    torch.testing.assert_close(
        torch.compile(max_pool, backend="inductor_ext", mode=mode)(x, (2, 3)), max_pool(x, (2, 3))
    )
    assert seen == [(mode == "reduce-overhead", "autotune" in mode)]


@pytest.mark.parametrize(("version", "is_named"), [("2.14.1+cpu", False), ("3.0.0", True)])
def test_a_missing_hook_names_an_untested_torch(cpp, monkeypatch, version, is_named):
    monkeypatch.setattr(
        metadata, "version", lambda name, known=metadata.version: version if name == "torch" else known(name)
    )
    monkeypatch.delattr(torch._inductor.lowering, "reduce_amax")
    with pytest.raises(Exception, match="no attribute 'reduce_amax'") as error:
        cpp.run(lambda x: safe_softmax(x, 1), image())
    assert str(error.value).count("has not been tested with torch 3.0.0") == is_named


def test_each_decision_is_logged_with_its_reason(cpp, caplog):
    def fn(x):
        return max_pool(x, (2, 3)), avg_pool(x, (0, 1)), safe_softmax(x, 1)

    with caplog.at_level(logging.INFO, "inductor_ext"):
        cpp.run(fn, image(), options={"ext.disable": "softmax"})
    operand = "default on float32[1, 2, 20, 27] (cpu) ->"
    assert sorted(record.getMessage() for record in caplog.records if record.name == "inductor_ext") == [
        f"inductor_ext.adaptive_avg_pool.{operand} ATen: the input or the output is empty",
        f"inductor_ext.adaptive_max_pool.{operand} Inductor IR: {GENERATED_LOOPS}",
        f"inductor_ext.safe_softmax.{operand} stock: its family is disabled",
    ]


class Recorder(CustomGraphPass):
    def __init__(self):
        self.targets = []

    def __call__(self, graph):
        self.targets += [node.target for node in graph.nodes]

    def uuid(self):
        return "recorder"


def test_the_users_own_pass_runs_before_ours(triton):
    recorder = Recorder()
    with torch._inductor.config.patch(post_grad_custom_post_pass=recorder):
        run = triton.check(lambda x: avg_pool(x, (1, 1)), image())
    assert torch.ops.aten.mean.dim in recorder.targets
    assert run.tile_kernels == ["adaptive_avg_pool"]


def test_ops_inside_cond_are_ours(triton):
    def fn(flag, x):
        return torch.cond(flag, lambda x: avg_pool(x, (3, 4)), lambda x: safe_softmax(max_pool(x, (3, 4)), 1), (x,))

    run = triton.check(fn, torch.tensor(False), image())
    assert sorted(run.tile_kernels) == ["adaptive_avg_pool", "adaptive_max_pool", "safe_softmax"]


def unpickled(value):
    return pickle.loads(pickle.dumps(value))


class Pool(torch.nn.Module):
    def forward(self, x):
        return max_pool(x, (2, 3))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled])
@pytest.mark.parametrize("settings", [{}, {"mode": "reduce-overhead"}, {"options": {"ext.disable": ["softmax"]}}])
def test_copies_of_a_compiled_module_share_one_graph(duplicate, settings):
    compiled, x = torch.compile(Pool(), backend="inductor_ext", **settings), image()
    counters.clear()
    for each in [duplicate(compiled) for _ in range(12)] + [compiled]:
        torch.testing.assert_close(each(x), max_pool(x, (2, 3)))
    assert counters["stats"]["unique_graphs"] == 1
    duplicate(torch.compile(Pool(), backend="inductor_ext", options={"ext.disable": "conv1d"}))(x)
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_reset_frees_the_cuda_graphs_of_a_copy(monkeypatch, mode):
    resets = []
    monkeypatch.setattr(backend, "_used_cuda_graphs", False)
    monkeypatch.setattr(cudagraph_trees, "reset_cudagraph_trees", lambda: resets.append(1))
    copy.deepcopy(torch.compile(Pool(), backend="inductor_ext", mode=mode))(image())
    # torch.compiler.reset() calls this to reset each backend. The test calls it directly, because in torch 2.16 the
    # full reset frees CUDA graphs whatever the backend does.
    torch._dynamo.eval_frame._reset_guarded_backend_cache()
    assert bool(resets) == (mode == "reduce-overhead")


def test_a_compiled_function_can_call_torch_compile_without_our_patch_being_traced():
    def fn(x):
        return torch.compile(Pool(), backend="eager")(x + 1)

    torch.compile(fn, backend="eager")(image())
    traced = {code.co_filename for reference in torch._dynamo.convert_frame.input_codes.seen if (code := reference())}
    assert __file__ in traced
    assert not [name for name in traced if "inductor_ext/_core/compat/" in name]


PRECOMPILE = """
import json, os, sys, torch
from torch._dynamo.precompile_context import PrecompileContext
from torch._dynamo.utils import counters

def fn(x):
    x = torch.nn.functional.adaptive_max_pool2d(x, (0, 3))
    torch._dynamo.graph_break()
    return torch.nn.functional.adaptive_max_pool2d(x.new_empty(1, 2, 20, 27), (0, 3))

def wrap(step):
    if step == "edited":
        import inductor_ext._compile.cache_key
        inductor_ext._compile.cache_key.source_digest = lambda: "another version"
    options = {"ext.disable": step} if step == "pool" else {}
    os.environ["INDUCTOR_EXT_DISABLE"] = "softmax" if step == "variable" else ""
    backend = "inductor" if step == "stock" else "inductor_ext"
    # The argument dynamic is in no key. It keeps Dynamo from reusing the graphs of the step before in this process.
    compiled = torch.compile(fn, backend=backend, options=options, dynamic=False if step == "edited" else None)
    os.environ["INDUCTOR_EXT_DISABLE"] = "all"  # too late to count
    return compiled

def run(compiled):
    counters.clear()
    x = torch.randn(1, 2, 20, 27)
    compiled(x)
    graphs = counters["stats"]["unique_graphs"]
    with torch.profiler.profile() as profile:
        compiled(x)
    return graphs, sum(event.name == "inductor_ext::adaptive_max_pool" for event in profile.events())

wrapped = {step: wrap(step) for step in sys.argv[1:]}
print(json.dumps({step: run(compiled) for step, compiled in wrapped.items()}))
PrecompileContext.save_to_dynamo_cache()
"""


@pytest.mark.slow
def test_precompiled_code_serves_only_the_same_backend_settings_and_version(tmp_path):
    """An empty pool needs no C++ build. It stays a call of our op, which shows whose code has run."""

    def graphs_and_calls_of_ours(*steps):
        variables = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache", "TORCH_CACHING_PRECOMPILE": 1}
        return json.loads(python(str(tmp_path / "program.py"), *steps, **variables).stdout.splitlines()[-1])

    (tmp_path / "program.py").write_text(PRECOMPILE)
    assert graphs_and_calls_of_ours("stock") == {"stock": [2, 0]}
    assert graphs_and_calls_of_ours("stock", "ours") == {"stock": [0, 0], "ours": [2, 2]}
    assert graphs_and_calls_of_ours("pool", "stock", "ours", "variable", "edited") == {
        "pool": [2, 0],
        "stock": [0, 0],
        "ours": [0, 2],
        "variable": [2, 2],
        "edited": [2, 2],
    }


def test_a_wrapped_backend_refuses_to_be_saved_under_stocks_key(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with (
        torch._dynamo.config.patch(caching_precompile=True),
        pytest.raises(BackendCompilerFailed, match="saved under the key that stock Inductor loads"),
    ):
        torch.compile(every_op, backend=lambda graph, inputs: backend(graph, inputs))(image())


SEQUENCE = """
    import json, re, sys, torch
    from torch._dynamo.utils import counters
    from torch._inductor.utils import run_and_get_code

    def fn(x):
        return torch.ops.aten._safe_softmax(torch.nn.functional.adaptive_max_pool2d(x, (2, 3)), -1)

    steps = []
    for step in sys.argv[1:]:
        torch.compiler.reset()
        counters.clear()
        if step == "edited":
            import inductor_ext._compile.cache_key
            inductor_ext._compile.cache_key.source_digest = lambda: "another version"
        backend = "inductor" if step == "stock" else "inductor_ext"
        options = {"ext.disable": step} if step == "softmax" else {}
        _, code = run_and_get_code(torch.compile(fn, backend=backend, options=options), torch.randn(1, 2, 20, 27))
        steps.append([counters["inductor"]["fxgraph_cache_hit"], re.sub("# AOT ID.*", "", code[0])])
    print(json.dumps(steps))
"""


def compile_in_turn(*steps, **variables):
    return zip(*json.loads(python(SEQUENCE, *steps, **variables).stdout.splitlines()[-1]))


@pytest.mark.slow
def test_stock_generates_the_same_code_before_and_after_us():
    no_caches = {"TORCHINDUCTOR_FX_GRAPH_CACHE": 0, "TORCHINDUCTOR_AUTOGRAD_CACHE": 0}
    _, (before, ours, after) = compile_in_turn("stock", "ours", "stock", **no_caches)
    assert before == after != ours


@pytest.mark.slow
def test_caches_hit_only_for_the_same_backend_settings_and_version(tmp_path):
    hits, first = compile_in_turn("ours", "stock", "softmax", TORCHINDUCTOR_CACHE_DIR=tmp_path)
    assert hits == (0, 0, 0)
    assert len(set(first)) == 3
    hits, second = compile_in_turn("ours", "stock", "softmax", "edited", TORCHINDUCTOR_CACHE_DIR=tmp_path)
    assert hits == (1, 1, 1, 0)
    assert second[:3] == first


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86 vectors")
def test_a_cpu_with_narrower_vectors_does_not_get_cached_code(tmp_path):
    program = """
        import torch
        from torch._dynamo.utils import counters

        x = torch.randn(64, 1000)
        torch.testing.assert_close(torch.compile(torch.relu, backend="inductor_ext")(x), x.relu())
        print(counters["inductor"]["fxgraph_cache_hit"])
    """
    native = torch.backends.cpu.get_cpu_capability().lower()
    sets = [native, {"avx512": "avx2", "avx2": "default"}[native], native]
    runs = [python(program, TORCHINDUCTOR_CACHE_DIR=tmp_path, ATEN_CPU_CAPABILITY=each) for each in sets]
    assert [run.stdout.split()[-1] for run in runs] == ["0", "0", "1"]
