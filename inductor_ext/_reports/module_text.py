"""Finds the kernels in the source of a module that Inductor generated."""

import ast

_DEFINES_A_KERNEL = ("async_compile.", "sycl_program.add(")


def kernel_sources(module_source: str) -> dict[str, str]:
    """The source of each kernel in a generated module, by the kernel's name.

    A kernel is defined by a call whose longest string is its source. From torch 2.16 on, a Triton kernel is a decorated
    function of the module.
    """
    sources, lines = {}, module_source.split("\n")
    for statement in ast.parse(module_source).body:
        if isinstance(statement, ast.FunctionDef) and statement.decorator_list:
            sources[statement.name] = "\n".join(lines[statement.decorator_list[0].lineno - 1 : statement.end_lineno])
        elif isinstance(statement, ast.Assign) and ast.unparse(statement.value).startswith(_DEFINES_A_KERNEL):
            texts = [str(each.value) for each in ast.walk(statement) if isinstance(each, ast.Constant)]
            sources[ast.unparse(statement.targets[0])] = max(texts, key=len, default="").strip("\n")
    return sources
