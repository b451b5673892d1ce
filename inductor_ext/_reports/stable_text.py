"""Reduces the modules that Inductor generates to their kernels and calls, with nothing that differs between runs."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from inductor_ext._reports.module_text import kernel_sources

# The lines of a kernel's source that hold imports, paths, cache keys, or notes on how it is built.
_SCAFFOLDING = re.compile(
    r"^(?:(?:import|from) .*|install_\w+\(\)|triton_helpers\.set_driver.*|#include .*"
    r"| *(?:filename|triton_meta|inductor_meta)=.*| *# Built with .*|)\n",
    re.MULTILINE,
)
_DECORATOR = re.compile(r"(@triton_heuristics\.\w+\()\n(.*?)^\)$", re.MULTILINE | re.DOTALL)
_HASHED_NAME = re.compile(r"^(message_)[0-9a-f]{12}_(\d+) = ", re.MULTILINE)
# The statements of a wrapper that check strides, free buffers, or choose the device and the stream.
_BOOKKEEPING = re.compile(
    r"assert_\w+\(|del |args\.clear\(|torch\.\w+\.set_device\(|\w+ = (get_raw_stream|copy_\w*misaligned)\("
)
_BENCHMARK_FUNCTIONS = ("get_args", "benchmark_compiled_module")


class Module(NamedTuple):
    title: str
    source: str


def stable_text(modules: Sequence[Module]) -> str:
    parts = []
    for title, source in modules:
        kernels = kernel_sources(source)
        parts.append(f"==== {title} ====")
        parts += [f"---- {name} ----\n{_kernel_text(text)}" for name, text in kernels.items()]
        parts.append("---- calls ----\n" + "\n\n".join(map(_wrapper_text, _wrapper_functions(source))))
    return "".join(f"{part}\n\n" for part in parts).removesuffix("\n")


def _kernel_text(source: str) -> str:
    text = _SCAFFOLDING.sub("", source + "\n")
    text = _DECORATOR.sub(lambda match: f"{match[1]}{' '.join(match[2].split()).rstrip(',')})", text)
    for match in _HASHED_NAME.finditer(text):
        text = text.replace(match[0].removesuffix(" = "), match[1] + match[2])
    return "\n".join(line.rstrip() for line in text.splitlines())


def _wrapper_functions(source: str) -> list[ast.FunctionDef]:
    """Returns the functions that run the subgraphs, and then the one that runs the graph. Kernels are left out."""
    body = ast.parse(source).body
    methods = [each for owner in body if isinstance(owner, ast.ClassDef) for each in owner.body]
    return [
        each
        for each in (*body, *methods)
        if isinstance(each, ast.FunctionDef) and not each.decorator_list
        if (each.name == "call" if each in methods else each.name not in _BENCHMARK_FUNCTIONS)
    ]


def _wrapper_text(function: ast.FunctionDef) -> str:
    function.args.args = [each for each in function.args.args if each.arg != "self"]
    return ast.unparse(_WithoutBookkeeping().generic_visit(function))


class _WithoutBookkeeping(ast.NodeTransformer):
    """Removes the bookkeeping from a wrapper, and numbers its symbolic sizes, which torch names after a hash."""

    def __init__(self) -> None:
        self._sizes: dict[str, str] = {}

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt] | None:
        if isinstance(node, (ast.Expr, ast.Assign, ast.Delete)) and _BOOKKEEPING.match(ast.unparse(node)):
            return None
        if isinstance(node, ast.Call):
            node.keywords = [each for each in node.keywords if each.arg != "stream"]
        if isinstance(node, ast.Name) and re.fullmatch(r"s\d+", node.id):
            node.id = self._sizes.setdefault(node.id, f"s{len(self._sizes)}")
        self.generic_visit(node)
        return node.body if isinstance(node, ast.With) and "_DeviceGuard" in ast.unparse(node.items[0]) else node
