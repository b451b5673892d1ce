"""The tile kernels of depthwise conv2d and conv3d, and their planner."""
