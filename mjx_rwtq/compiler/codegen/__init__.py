"""Code generation: LLVM IR for a scheduled program, and the CPU and NVIDIA targets that compile it."""
