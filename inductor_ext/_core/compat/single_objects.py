"""Patches that change one object of torch's, and leave its class and all other objects alone.

The replacement needs code from a higher folder, so its caller supplies it through ``Patch.put``.
"""

from inductor_ext._core.compat.patches import Patch

NODE_CODEGEN = Patch(
    "node_codegen",
    avoids="The scheduler node of an assert would write a store, and that of a clamped index a needless bounds check.",
    until="Inductor's C++ scheduling accepts subclasses of SchedulerNode",
)
KERNEL_METADATA = Patch(
    "kernel_metadata",
    avoids="With assert_indirect_indexing off, Inductor would build a kernel without the device assert of our trap.",
    until="a kernel can ask for device asserts apart from that option",
)
PART_OF_A_CAT = Patch(
    "part_of_a_cat",
    avoids="The node that fills one part of a cat counts as an alias, and so would not fuse with our window kernel.",
    until="the scheduler lets such a node be the epilogue of a template",
)
TRANSFERS = Patch(
    "transfers",
    avoids="A scheduler would write no copies between the CPU's tensors and the buffers of a Vulkan device.",
    until="a backend can add lines to the wrapper before each node of any generator, and after the last",
)
COUNTED_CONTROL_FLOW = Patch(
    "counted_control_flow",
    avoids="Torch's FLOP counter raises for every higher-order op other than cond and Triton kernels.",
    until="FlopCounterMode runs the higher-order ops that it cannot count",
)
