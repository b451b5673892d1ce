"""Builds generated Triton kernels with no GPU, by default for an H100. Run it in a process with no interpreter."""

import importlib.util
import re
import sys
import tempfile
from pathlib import Path

_KERNEL = re.compile(r"async_compile\.triton\('\w+', '''\n(.*?)\n''',", re.DOTALL)
# From torch 2.16 on, a kernel is code of the wrapper's own module.
_INLINE_KERNEL = re.compile(r"^# kernel path: .*?\n(?=# kernel path: |async_compile\.wait)", re.DOTALL | re.MULTILINE)
_DECORATOR = re.compile(r"@triton_heuristics\.\w+\(\n.*?\n\)\n(?=@triton\.jit)", re.DOTALL)


def kernels(code):
    return _KERNEL.findall(code) or _INLINE_KERNEL.findall(code)


def tile_kernels(code):
    return [source for source in kernels(code) if "# inductor_ext:" in source]


def build(source, folder, block=256, warps=4, target=("cuda", 90, 32)):
    """``block`` and ``warps`` serve Inductor's own kernels, which leave them to autotuning."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    settings = _DECORATOR.search(source)[0]
    name = re.search(r"^def (\w+)", source, re.MULTILINE)[1]
    path = Path(tempfile.mkdtemp(dir=folder), "kernel.py")
    path.write_text(re.sub(r"triton_helpers\.set_driver_to_\w+\(\)", "", source.replace(settings, "")))
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("kernel", path))
    module.__spec__.loader.exec_module(module)
    signature = dict(re.findall(r"'(\w+)': '([*\w]+)'", re.search(r"'signature': \{.*?\}", settings)[0]))
    aligned = {(number,): [["tt.divisibility", 16]] for number, kind in enumerate(signature.values()) if "*" in kind}
    fixed = {name: int(value) for name, value in re.findall(r"(num_warps|num_stages)=(\d+)", settings)}
    options = {"num_warps": warps, "num_stages": 1, "debug": True, "sanitize_overflow": False} | fixed
    block = min(block, 32) if list(signature.values()).count("constexpr") > 1 or "r0_numel" in signature else block
    blocks = {name: block for name, kind in signature.items() if kind == "constexpr"}
    kernel = ASTSource(getattr(module, name), signature, blocks, attrs=aligned)
    return triton.compile(kernel, target=GPUTarget(*target), options=options)


if __name__ == "__main__":
    for file in map(Path, sys.argv[1:]):
        compiled = build(file.read_text(), file.parent)
        file.with_suffix(".ptx").write_text(compiled.asm["ptx"])
        file.with_suffix(".cubin").write_bytes(compiled.asm["cubin"])
