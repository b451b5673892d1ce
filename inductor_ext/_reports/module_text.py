"""Finds the kernels in the source of a module that Inductor generated."""

import ast

_DEFINES_A_KERNEL = ("async_compile.", "sycl_program.add(", "vulkan_program.add(")


def kernel_sources(module_source: str) -> dict[str, str]:
    """Returns the source of each kernel in a generated module, by the kernel's name.

    A kernel is defined by a call whose longest string is its source. From torch 2.16 on, a Triton kernel is a function
    of the module itself, and the names of its helpers and constants end with the kernel's name.
    """
    definitions = {name: each for each in ast.parse(module_source).body if (name := _defined_name(each))}
    sources, lines = {}, module_source.split("\n")
    for name, statement in definitions.items():
        if isinstance(statement, ast.Assign) and ast.unparse(statement.value).startswith(_DEFINES_A_KERNEL):
            texts = [str(each.value) for each in ast.walk(statement) if isinstance(each, ast.Constant)]
            sources[name] = max(texts, key=len, default="").strip("\n")
        elif any(ast.unparse(each).startswith("triton_heuristics.") for each in _decorators(statement)):
            parts = [each for other, each in definitions.items() if other == name or other.endswith(f"_{name}")]
            spans = [slice(_first_line(each) - 1, each.end_lineno) for each in parts]
            sources[name] = "\n".join(line for span in spans for line in lines[span]).replace(f"_{name}", "")
    return sources


def _defined_name(statement: ast.stmt) -> str | None:
    return ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else getattr(statement, "name", None)


def _decorators(statement: ast.stmt) -> list[ast.expr]:
    return getattr(statement, "decorator_list", [])


def _first_line(statement: ast.stmt) -> int:
    return min([statement.lineno, *(each.lineno for each in _decorators(statement))])
