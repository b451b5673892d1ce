"""A graph with no float64 tensor gets kernels with no float64, which Intel's Arc GPUs lack."""

import logging
import re
import struct

import pytest
import torch
import torch.nn.functional as F

from inductor_ext.codegen.clike import host_math
from inductor_ext.codegen.clike.dialect import PREDICATES
from inductor_ext.codegen.sycl import runtime, toolchain
from tests.support.harness import INF, NAN, Run, evaluate, python

pytestmark = pytest.mark.usefixtures("sycl")

OP_CAPABILITY, KERNEL, FLOAT64 = 17, 6, 10  # These numbers are from the SPIR-V specification.

TO_SPIRV = """
    import ctypes, pathlib, sys
    sys.path.insert(0, sys.argv[1])
    import binding

    host, queue = binding.load(sys.argv[2], RuntimeError), ctypes.c_void_p()
    host.sycl_open_cpu(ctypes.byref(queue))
    for file in pathlib.Path(sys.argv[3]).glob("*.cpp"):
        for number, image in enumerate(binding.compiled(host, queue, file.read_text(), sys.argv[4:], False)):
            file.with_suffix(f".{number}.spv").write_bytes(image)
"""


def capabilities(folder, **runs):
    """For each run, the capabilities that the SPIR-V of its kernels declares."""
    for name, run in runs.items():
        kernels = re.findall(r"sycl_program\.add\('(\w+)', r'''(.*?)'''", run.code, re.DOTALL)
        sources = [source.replace(kernel, f"kernel{number}") for number, (kernel, source) in enumerate(kernels)]
        (folder / f"{name}.cpp").write_text('#include "prelude.hpp"\n' + "".join(sources))
    flags = [*runtime.FLAGS, f"-I{toolchain.FOLDER}"]
    python(TO_SPIRV, toolchain.FOLDER, toolchain.host_path(), folder, *flags, OCL_ICD_FILENAMES=toolchain.cpu_driver())
    found = {name: set() for name in runs}
    for file in folder.glob("*.spv"):
        # The capabilities come first in a module.
        for header, capability in struct.iter_unpack("<II", file.read_bytes()[20:420]):
            if header != 2 << 16 | OP_CAPABILITY:
                break
            found[file.name.partition(".")[0]].add(capability)
    return found


def resizes(x):
    height = x.shape[2]
    return (
        F.interpolate(x, scale_factor=1.7),
        F.interpolate(x, size=(height + 3, 20), mode="nearest-exact"),
        F.interpolate(x, scale_factor=(1.5, 0.5), mode="bilinear", align_corners=True),
    )


def statistics(x):
    height, width = x.shape[2:]
    scaled = x * width**-0.5, x / (height / width), x + int(height * 0.3)
    return x.mean(2), x.var(3), F.adaptive_avg_pool2d(x, (3, 4)), scaled


@pytest.mark.slow
def test_symbolic_sizes_and_python_floats_need_no_float64(sycl, tmp_path):
    x = torch.randn(2, 3, 11, 13)
    resize = sycl.run(resizes, x, dynamic=True)
    # Eager finds the source positions in the input's type, so float64 is no reference for a resize.
    torch.testing.assert_close(resize.outputs, evaluate(resizes, [x], grad=False))
    runs = [
        resize,
        sycl.check(statistics, x, dynamic=True, grad=True),
        sycl.check(lambda x, rate: (x * (1 - rate) + rate / 3, x > rate), x, 0.1, dynamic=True),
    ]
    assert all(run.generators == {"sycl"} for run in runs)
    narrow = Run([], [run.code for run in runs])
    wide = sycl.check(lambda x: x / (x.shape[2] / x.shape[3]), x.double(), dynamic=True)
    found = capabilities(tmp_path, narrow=narrow, wide=wide)
    assert (found["narrow"] & {KERNEL, FLOAT64}, found["wide"] & {KERNEL, FLOAT64}) == ({KERNEL}, {KERNEL, FLOAT64})


def test_scalars_round_as_in_eager_at_sizes_that_float32_cannot_hold(sycl):
    def fn(x, sizes):
        a, b = sizes.shape
        return x * (a / b), x * (a / b - 1), x * (a - 0.5 * b), x.long() + int(a * 0.7), x.double() * (a / b)

    compiled, x = sycl.compile(fn, dynamic=True), torch.ones(3)
    for size in [(2**24 + 1, 2**24 + 3), (2**31 + 129, 2**25 + 2), (5, 7)]:
        sizes = torch.zeros(()).expand(size)
        torch.testing.assert_close(compiled(x, sizes), fn(x, sizes), rtol=0, atol=0)


def test_float64_for_each_element_of_a_float32_graph_is_left_to_stock(sycl, caplog):
    with caplog.at_level(logging.INFO, "inductor_ext"):
        run = sycl.check(lambda x: x + torch.arange(0, 1, 0.1), torch.randn(10))
    assert run.generators == {"cpp"}
    assert "stock: it computes in float64, which some GPUs lack" in caplog.text


@pytest.mark.parametrize("name", host_math.OPS)
def test_the_host_computes_as_eager_does(name):
    eager = getattr(torch, "div" if name == "truediv" else name)
    values = torch.tensor([0.0, -0.0, 0.5, -0.5, 2.5, -3, 1e300, INF, -INF, NAN], dtype=torch.float64)
    is_binary = name in (*PREDICATES, "add", "sub", "mul", "truediv", "pow", "maximum", "minimum")
    operands = torch.cartesian_prod(values, values) if is_binary else values[:, None]
    want = eager(*operands.T)
    got = torch.tensor([host_math.apply(name, *each) for each in operands.tolist()], dtype=want.dtype)
    torch.testing.assert_close(got, want, equal_nan=True)
