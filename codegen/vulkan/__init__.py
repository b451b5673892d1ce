"""The WGSL dialect of our code generator, with the runtime that runs its shaders on a Vulkan device through wgpu."""
