"""The numeric kernels on the CPU. Threads take whole subtrees, and then share each of the fronts above those."""
