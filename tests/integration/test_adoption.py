"""``enable()``, ``inductor-ext run``, and torch's own tools for debugging a compile."""

import ast
import copy
import re
import signal
import textwrap
import threading

import pytest
import torch
from torch._dynamo.utils import counters

import inductor_ext
from inductor_ext._cli.main import main
from inductor_ext._compile import driver
from inductor_ext._core.decisions import collecting_decisions
from inductor_ext._reports.subject import Subject
from tests.support.harness import ROOT, avg_pool, python

X = torch.randn(1, 2, 20, 27)


def pooled(x):
    return avg_pool(x, (3, 4))


@pytest.fixture
def backends(monkeypatch):
    """Both compilers build nothing, and the result of each compiled function says which of them made it."""
    options = []

    def ours(settings, graph, inputs, inner_compile, patches):
        options.append((settings.disabled, patches))
        return lambda *args: [each + 1000 for each in graph(*args)]

    monkeypatch.setattr(driver, "compile_whole", ours)
    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", lambda graph, *args, **kwargs: graph.forward)
    return options


def is_ours(compiled):
    return bool(compiled(X).mean() > 500)


WRAPPERS = {
    "by default": lambda: torch.compile(pooled),
    "by name": lambda: torch.compile(pooled, backend="inductor", fullgraph=True),
    "decorator": lambda: torch.compile(dynamic=False)(pooled),
    "module": lambda: torch.compile(torch.nn.AdaptiveAvgPool2d((3, 4))),
    "copy": lambda: copy.deepcopy(torch.compile(torch.nn.AdaptiveAvgPool2d((3, 4)))),
    "Dynamo's own function": lambda: torch._dynamo.optimize("inductor")(pooled),
}


@pytest.mark.parametrize("form", WRAPPERS)
def test_enable_takes_what_is_wrapped_or_called_inside_it_and_nothing_else(backends, form):
    wrap, patched = WRAPPERS[form], (torch._dynamo.optimize, torch._dynamo.eval_frame._callback_from_stance)
    earlier = wrap()
    assert not is_ours(earlier)
    with inductor_ext.enable():
        inside = wrap()
        assert is_ours(earlier)
        assert is_ours(inside)
        assert not is_ours(torch.compile(pooled, backend="eager"))
    assert (is_ours(earlier), is_ours(wrap()), is_ours(inside)) == (False, False, True)
    assert patched == (torch._dynamo.optimize, torch._dynamo.eval_frame._callback_from_stance)


@pytest.mark.parametrize("is_wrapped_earlier", [False, True])
def test_the_callers_mode_options_and_fullgraph_are_kept(backends, is_wrapped_earlier):
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    def wrap_all():
        keywords = {"mode": "max-autotune-no-cudagraphs"}, {"options": {"epilogue_fusion": False}}
        return *(torch.compile(pooled, **each) for each in keywords), torch.compile(broken, fullgraph=True)

    earlier = wrap_all()
    with inductor_ext.enable():
        tuned, unfused, whole = earlier if is_wrapped_earlier else wrap_all()
        for fn in (tuned, unfused) * 2:
            fn(X)
        with pytest.raises(torch._dynamo.exc.Unsupported):
            whole(X)
    (_, tuning), (_, fusing) = backends
    assert (tuning["max_autotune"], fusing) == (True, {"epilogue_fusion": False})


def test_our_options_are_accepted_only_inside(backends):
    with inductor_ext.enable():
        torch.compile(pooled, options={"ext.disable": "pool"})(X)
    assert backends == [(("pool",), {})]
    with pytest.raises(RuntimeError, match="Unexpected optimization option"):
        torch.compile(pooled, options={"ext.disable": "pool"})


def test_calls_of_enable_overlap_and_reach_every_thread(backends):
    first, found = inductor_ext.enable(), []
    with inductor_ext.enable():
        first.close()
        first.close()
        (thread := threading.Thread(target=lambda: found.append(is_ours(torch.compile(pooled))))).start()
        thread.join()
    assert (found, is_ours(torch.compile(pooled))) == ([True], False)
    with pytest.raises(RuntimeError, match=r"this enable\(\) has been closed"), first:
        pass


def test_a_compiled_function_may_compile_another(backends):
    def outer(x):
        torch._dynamo.graph_break()
        return torch.compile(pooled)(x)

    with inductor_ext.enable():
        assert is_ours(torch.compile(outer))


def test_stocks_caches_and_a_comparison_with_stock_are_untouched():
    def compile_once():
        torch.compiler.reset()
        counters.clear()
        with collecting_decisions() as decisions:
            torch.testing.assert_close(torch.compile(pooled)(X), pooled(X))
        return bool(decisions), counters["inductor"]["fxgraph_cache_hit"]

    with torch._inductor.config.patch(fx_graph_cache=True), torch._inductor.utils.fresh_cache():
        assert compile_once() == (False, 0)
        with inductor_ext.enable():
            assert compile_once() == (True, 0)
        assert compile_once() == (False, 1)
    with inductor_ext.enable(), collecting_decisions() as decisions:
        subject = Subject(pooled, [X], backward=False)
        with subject, subject.compiled("inductor") as stock:
            stock(X)
    assert not decisions


def run(*args, cwd, **variables):
    return python("-m", "inductor_ext", "run", *args, cwd=cwd, check=False, **variables)


SHOWS_ITSELF = """
import sys
print([__name__, sys.argv[1:], sys.path[0], "torch" in sys.modules, getattr(sys, "site_ran", False)])
sys.exit(7)
"""


@pytest.mark.parametrize("program", [["my script.py"], ["-m", "my script"]], ids=["script", "module"])
def test_run_starts_a_program_as_python_does(tmp_path, program):
    (tmp_path / "my script.py").write_text(SHOWS_ITSELF)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.site_ran = True")
    arguments = ["--help", "-m", "a b", "--", "--version"]
    done = run(*program, *arguments, cwd=tmp_path, PYTHONPATH=site)
    assert (done.returncode, done.stderr) == (7, "")
    assert ast.literal_eval(done.stdout) == ["__main__", arguments, str(tmp_path), False, True]


def test_run_passes_on_a_crash_and_a_signal(tmp_path):
    (tmp_path / "raises.py").write_text("1 / 0")
    (tmp_path / "killed.py").write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    done = run("raises.py", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("File "), "ZeroDivisionError" in done.stderr) == (1, 1, True)
    assert run("killed.py", cwd=tmp_path).returncode == -signal.SIGTERM


@pytest.mark.parametrize(("args", "cause"), [([], "name a script"), (["nonesuch.py"], "no script nonesuch.py")])
def test_run_names_a_missing_program(capsys, args, cause):
    assert main(["run", *args]) == 2
    assert cause in capsys.readouterr().err


def test_run_reaches_a_child_process_and_lets_it_set_torchs_variables_first(tmp_path):
    child = """
        import os
        os.environ["TORCH_LOGS"] = "inductor_ext"
        import torch
        torch.compile(torch.nn.AdaptiveAvgPool2d((0, 2)))(torch.ones(1, 2, 5, 5))
    """
    (tmp_path / "child.py").write_text(textwrap.dedent(child))
    (tmp_path / "parent.py").write_text(
        "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)"
    )
    done = run("parent.py", cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "inductor_ext.adaptive_avg_pool.default on float32[1, 2, 5, 5] (cpu) -> ATen" in done.stderr


def losses_of(*launcher, recipe, **variables):
    done = python(*launcher, ROOT / "examples" / "recipes" / recipe, **variables)
    return [
        ast.literal_eval(each) for _, each in sorted(re.findall(r"(\d?) ?losses (\[.*?\])", done.stdout))
    ], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "ranks"), [("with_trainer.py", 1), ("with_ranks.py", 2)], ids=["Trainer", "torchrun"]
)
def test_an_unedited_recipe_trains_with_our_kernels_as_in_eager(recipe, ranks):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks] * (ranks > 1)
    # On a GPU the recipes train in bfloat16, which would need a far wider tolerance.
    settings = {"recipe": recipe, "CUDA_VISIBLE_DEVICES": ""}
    uncached = {"TORCHINDUCTOR_FX_GRAPH_CACHE": 0, "TORCHINDUCTOR_AUTOGRAD_CACHE": 0}
    want, _ = losses_of(*launcher or ["-u"], TORCHDYNAMO_DISABLE=1, **settings)
    got, log = losses_of(*launcher, "-m", "inductor_ext", "run", TORCH_LOGS="inductor_ext", **uncached, **settings)
    assert len(want) == log.count("inductor_ext.cross_entropy_backward.default") == ranks
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0)


def artifacts(folder, name):
    (file,) = folder.iterdir()
    found = re.findall(rf'"name": "{name}".*\n((?:\t.*\n)+)', file.read_text())
    return [re.sub(r"(?m)^\t", "", each) for each in found]


@pytest.mark.slow
def test_torchs_trace_holds_our_decisions_and_scripts_that_reproduce_them(tmp_path):
    program = """
        import torch

        def fn(x):
            torch._assert_async((x < 99).all())
            return torch.nn.functional.adaptive_avg_pool2d(x, (3, 4))

        options = {"ext.disable": "softmax"}
        x = torch.ones(1, 2, 20, 27, requires_grad=True)
        torch.compile(fn, backend="inductor_ext", options=options)(x).sum().backward()
    """
    python(program, TORCH_TRACE=tmp_path / "trace", TORCHINDUCTOR_FX_GRAPH_CACHE=0, TORCHINDUCTOR_AUTOGRAD_CACHE=0)
    decisions = "".join(artifacts(tmp_path / "trace", "inductor_ext_decisions"))
    assert decisions.count("inductor_ext.adaptive_avg_pool.default on float32[1, 2, 20, 27] (cpu) -> Inductor IR") == 1
    assert decisions.count("inductor_ext.adaptive_avg_pool_backward.default") == 1
    (tmp_path / "forward.py").write_text(artifacts(tmp_path / "trace", "fx_graph_runnable")[0])
    log = python(str(tmp_path / "forward.py"), cwd=tmp_path, TORCH_LOGS="inductor_ext").stderr
    assert re.search(r"adaptive_avg_pool.default on .* -> Inductor IR", log)
    assert re.search(r"device_assert.default on .* -> Inductor IR", log)  # This takes our passes too.
    assert "'ext.disable': ('softmax',)" in (tmp_path / "forward.py").read_text()
