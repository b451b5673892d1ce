"""Compiles an exported program ahead of time, with our lowerings."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from torch._export.utils import _compiling_state_context
from torch._inductor.compile_fx import _aoti_flatten_inputs, compile_fx_aot
from torch._inductor.package import package_aoti
from torch.export import ExportedProgram

from inductor_ext._compile.driver import compile_graph, compile_whole, read_options
from inductor_ext._core.compat.aoti import OUR_COMPILE


def aoti_compile_and_package(
    exported_program: ExportedProgram,
    *,
    package_path: str | os.PathLike[str],
    inductor_configs: Mapping[str, Any] | None = None,
) -> str:
    """Works like torch's function of this name, with our kernels and asserts. The package runs without inductor-ext.

    ``inductor_configs`` may hold ``ext.`` options too. It returns the path of the package.
    """
    if not isinstance(exported_program, ExportedProgram):
        raise TypeError(f"the first argument must come from torch.export.export, not be a {type(exported_program)}")
    if exported_program.example_inputs is None:
        raise ValueError("the exported program has no example_inputs, which AOTInductor needs")
    path = os.fspath(package_path)
    if not path.endswith(".pt2") or not os.path.isdir(os.path.dirname(path) or "."):
        raise ValueError(f"package_path must end in .pt2 and lie in a folder that exists, not {path!r}")
    settings, patches = read_options(None, {**(inductor_configs or {}), "aot_inductor.package": True})
    module: Any = exported_program.module(check_guards=False)
    inputs, patches = _aoti_flatten_inputs(module, *exported_program.example_inputs, options=patches)
    with _compiling_state_context(), OUR_COMPILE.applied(functools.partial(compile_whole, settings)):
        files: Any = compile_fx_aot(module, inputs, functools.partial(compile_graph, settings), patches)
    package_aoti(path, files)
    return path
