"""Compiles a function for one code generator, and compares it with eager in float64."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves, tree_map_only

ROOT = Path(__file__).parents[2]
INF, NAN = float("inf"), float("nan")
AWKWARD = "\"a\" 'b' ''' c\\train\\\nnext\r\t%s %22 100% {0} {name} naïve 日本語 🙂 ??/ */ KERNEL_NAME #pragma CMT"
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
safe_softmax = torch.ops.aten._safe_softmax


@dataclass
class Build:
    ptx: str
    cubin: bytes


@dataclass
class Run:
    outputs: list
    graphs: list[str]  # It holds the generated code of the forward, and then of the backward.

    @property
    def code(self):
        return "\n".join(self.graphs)

    @property
    def kernels(self):
        """For each graph, how many kernels and shaders it launches and how many C++ loop nests it runs.

        Inductor puts neighbouring nests in one C++ function whether or not they fused, so functions say nothing about
        fusion. A function with no nest of Inductor's, such as one of our own loops, counts as one.
        """
        return [
            sum(
                max(len(_loop_nests(_cpp_source(graph, kernel))), 1) if kernel.startswith("cpp") else 1
                for kernel in re.findall(r"^ +(triton_\w+\.run|(?:cpp|sycl|vulkan)_fused\w*)\(", graph, re.MULTILINE)
            )
            for graph in self.graphs
        ]

    @property
    def passes_over_first_input(self):
        """How many loop nests read the first tensor argument."""
        name = re.search(r"assert_size_stride\w*\(+(arg\w+)", self.code)[1]
        calls = re.findall(rf"^ +(\w+)(?:\.run)?\((.*\b{name}\b.*)\)$", self.code, re.MULTILINE)
        passes = 0
        for kernel, arguments in calls:
            if kernel.startswith("cpp_fused"):
                source = _cpp_source(self.code, kernel)
                pointer = re.findall(r"\w+_ptr\d+", source)[arguments.split(", ").index(name)]
                passes += sum(pointer in nest for nest in _loop_nests(source))
            else:
                passes += "_fused" in kernel
        return passes

    @property
    def generators(self):
        return set(re.findall(r"^ +(triton|cpp|sycl|vulkan)_\w*fused", self.code, re.MULTILINE))

    @property
    def tile_kernels(self):
        return re.findall(r"# inductor_ext: (.+)", self.code)

    @property
    def fallbacks(self):
        """The ops that the wrapper calls through the dispatcher, including those in place, which assign no result.

        Matrix products and convolutions that go to a library are not among them: look for ``extern_kernels``.
        """
        return re.findall(r"^ +(?:\w+ = )?(?:torch\.ops\.|(?=aten\.))(\w+\.\w+)[.\w]*\(", self.code, re.MULTILINE)


def _cpp_source(code, kernel):
    return code.split(f"{kernel} = ")[1].split("''')")[0]


def _loop_nests(source):
    """The text of each outermost loop over a tensor. Inductor names their indices x0, x1 and so on."""
    loops = re.finditer(r"^( +)for\(int64_t x\d+=.*?^\1\}", source, re.MULTILINE | re.DOTALL)
    return [loop[0] for loop in loops]


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    settings: dict = field(default_factory=dict)

    @property
    def options(self):
        return {"cpu_backend": "triton"} if (self.name, self.device) == ("triton", "cpu") else {}

    def compile(self, fn, backend="inductor_ext", options=None, **kwargs):
        options = {**self.options, **(self.settings if backend == "inductor_ext" else {}), **(options or {})}
        return torch.compile(fn, backend=backend, fullgraph=True, options=options, **kwargs)

    def place(self, *args):
        return tree_map_only(torch.Tensor, lambda x: copy_of(x, self.device), args)

    def run(self, fn, *args, grad=False, **kwargs):
        torch.compiler.reset()
        return Run(*run_and_get_code(evaluate, self.compile(fn, **kwargs), self.place(*args), grad))

    def check(self, fn, *args, grad=False, **kwargs):
        run = self.run(fn, *args, grad=grad, **kwargs)
        self.compare(run.outputs, fn, args, grad)
        return run

    def compare(self, outputs, fn, args, grad=False):
        """Values must be those of float64 eager on the CPU; types and layouts those of eager on this device."""
        compare_values(outputs, fn, args, grad)
        for got, like in zip(outputs, evaluate(fn, self.place(*args), grad=False)):
            assert (got.dtype, layout_of(got)) == (like.dtype, layout_of(like))


def compare_values(outputs, fn, args, grad=False):
    exact = evaluate_in_float64(fn, args, grad)
    for number, (got, want) in enumerate(zip(outputs, exact, strict=True)):
        torch.testing.assert_close(got.cpu(), want.to(got.dtype), equal_nan=True, msg=f"output {number}: {{}}".format)


def evaluate(fn, args, grad):
    """The outputs, followed with ``grad`` by the gradients of the floating-point inputs."""
    leaves = [x.requires_grad_() for x in tree_leaves(args) if grad and torch.is_tensor(x) and x.is_floating_point()]
    outputs = tree_leaves(fn(*args))
    if grad:
        live = [output for output in outputs if output.requires_grad]
        seeds = [(torch.arange(output.numel()) % 5 - 1).view(output.shape).to(output) for output in live]
        outputs += torch.autograd.grad(live, leaves, seeds)
    return [output.detach() for output in outputs]


def evaluate_in_float64(fn, args, grad):
    """The reference for ``evaluate``, which eager computes on the CPU."""
    return evaluate(fn, tree_map_only(torch.Tensor, _widened, args), grad)


def copy_of(x, device, dtype=None):
    """Keeps the strides and the offset, gaps and overlaps included."""
    storage = torch.empty(0, dtype=x.dtype).set_(x.detach().cpu().untyped_storage())
    return storage.to(device, dtype, copy=True).as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def _widened(x):
    return copy_of(x, "cpu", torch.float64 if x.is_floating_point() else None)


def layout_of(x):
    return [stride for size, stride in zip(x.shape, x.stride()) if size > 1 and x.numel()]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def avg_pool(x, size):
    return getattr(F, f"adaptive_avg_pool{len(size)}d")(x, size)


def max_pool(x, size):
    return getattr(F, f"adaptive_max_pool{len(size)}d")(x, size)


def indexed_max_pool(x, size):
    return getattr(F, f"adaptive_max_pool{len(size)}d")(x, size, return_indices=True)


POOLS = [avg_pool, max_pool, indexed_max_pool]


def conv_operands(size, weight_size, dtype=torch.float32):
    """An input, a weight and a bias. They are short binary fractions, whose sums are exact in any order."""
    return [(torch.randn(each) * 4).round().to(dtype) / 8 for each in (size, weight_size, weight_size[:1])]


def with_specials(x, share=0.05):
    """``x`` with ties everywhere, and some NaN and infinite elements."""
    specials = torch.tensor([NAN, INF, -INF, -INF], dtype=x.dtype)[torch.randint(4, x.shape)]
    return x.copy_(torch.where(torch.rand(x.shape) < share, specials, x.round()))


@contextlib.contextmanager
def deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def python(*args, cwd=ROOT, check=True, **variables):
    """Runs a new interpreter. A first argument with line breaks is the program."""
    if "\n" in args[0]:
        args = ("-c", textwrap.dedent(args[0]), *args[1:])
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if pick_vec_isa():  # Otherwise each process builds and loads a test program for every instruction set.
        environment["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
    environment |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def sm90_builds(sources, folder, **variables):
    """Builds Triton kernels for an H100, in order and in one new process, and returns the PTX and binary of each."""
    files = [folder / f"{number}.py" for number in range(len(sources))]
    for file, source in zip(files, sources, strict=True):
        file.write_text(source)
    python("-m", "tests.support.sm90", *files, **variables)
    return [Build(file.with_suffix(".ptx").read_text(), file.with_suffix(".cubin").read_bytes()) for file in files]
