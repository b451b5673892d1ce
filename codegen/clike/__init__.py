"""A code generator from Inductor's loop-level IR to languages like C. SYCL and WGSL are its two dialects."""
