"""Turns one group of fused nodes into one kernel: its source, and the wrapper's call of it."""

import abc
from collections.abc import Sequence
from typing import Any

from torch._inductor.codegen.common import Kernel
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from inductor_ext.codegen.asserts.nodes import WritesChecks
from inductor_ext.codegen.clike.body import Body
from inductor_ext.codegen.clike.grid import Grid
from inductor_ext.codegen.clike.scalars import HostScalars


class CLikeKernel(Kernel[Any], WritesChecks):
    """A kernel in either dialect. Its base class tracks the arguments, and drops the buffers that never leave it."""

    overrides = object  # type: ignore[assignment]
    grid: Grid
    body: Body

    @abc.abstractmethod
    def source(self, name: str) -> str:
        """Returns the text of the kernel."""

    @abc.abstractmethod
    def definition(self, name: str, source: str) -> str:
        """Returns the wrapper's expression that makes a callable kernel of ``source``."""

    @abc.abstractmethod
    def launch(self, name: str) -> None:
        """Writes the wrapper's call of the kernel."""

    @property
    def reason(self) -> str:
        return f"one {self.grid.mapping.owner.value} suits its layout"

    @property
    def heading(self) -> str:
        """The comment with which the source begins."""
        mapping, unit = self.grid.mapping, "row" if self.grid.space.reduces else "element"
        return f"// One {mapping.owner.value} for each {f'{mapping.vector} {unit}s' if mapping.vector > 1 else unit}"

    def write(self, nodes: Sequence[SchedulerNode]) -> None:
        """Writes the work-item's position into ``head``, and the statements of ``nodes`` into ``body``."""
        self.head = IndentedBuffer()
        with self, V.set_ops_handler(HostScalars(self.body)):
            self._begin(nodes)
            self._write_passes(nodes)

    def _begin(self, nodes: Sequence[SchedulerNode]) -> None:
        self.grid.place(self.head)

    def _write_passes(self, nodes: Sequence[SchedulerNode]) -> None:
        in_loop: set[str] = set()
        unfinished: set[str] = set()
        for node in nodes:
            inside = self.grid.space.is_in_loop(node)
            if (unfinished if inside else in_loop) & set(node.ancestors):
                self.body.end_loop()
                in_loop, unfinished = set(), set()
            if not inside:
                self._write_node(node)
                continue
            with self.body.in_loop():
                self._write_node(node)
            in_loop.add(node.get_name())
            if node.is_reduction():
                unfinished.add(node.get_name())
        self.body.end_loop()

    def _write_node(self, node: SchedulerNode) -> None:
        indices = self.grid.space.indices(node)
        for _ in self.grid.components():
            node.codegen(indices)

    def integer_arguments(self) -> dict[str, str]:
        """Returns the name of each int64 parameter, with the wrapper's expression for it."""
        python = V.graph.wrapper_code.codegen_python_sizevar
        sizes = {name: python(value, simplify=False) for value, name in self.args.sizevars.items()}
        return sizes | {name: value for value, name in self.grid.host_arguments.items()}
