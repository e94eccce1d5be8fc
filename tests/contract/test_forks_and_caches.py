"""A process may fork after threaded work, and may find a damaged kernel on disk."""

from test_runtime import linux_only, run_python

IN_A_CHILD = """
    import multiprocessing, warnings
    warnings.filterwarnings("ignore", ".*fork.*")

    def in_a_child(function, *arguments):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply_async(function, arguments).get(120)
"""


@linux_only
def test_a_child_that_is_forked_after_threaded_work_solves_on_new_patterns():
    """The second child stands for an OpenMP runtime that cannot end its workers."""
    code = """
    def means(side):
        return torch.ones(side**2, 400, dtype=torch.float64).mean(1)  # Large enough for torch to use its threads.

    def total():
        return means(21).sum().item()

    def solve_all(side):
        A = tsolve.gallery.poisson((side, side))
        b = means(side)
        for options in [{}, {"method": "direct"}]:
            x = tsolve.solve(A, b.requires_grad_(), **options)
            found = torch.stack((x, *torch.autograd.grad(x.sum(), b)), 1)
            assert (A.to_dense() @ found - 1).abs().max() < 1e-6
        return torch.get_num_threads()

    torch.set_num_threads(3)
    print(solve_all(20), in_a_child(solve_all, 21), solve_all(22))
    print(all(in_a_child(total) == 441 for _ in range(10)))  # The workers that start in a child must not race.
    tsolve._torch.fork._pause = lambda: False
    print(in_a_child(solve_all, 23))
    """
    assert run_python(IN_A_CHILD + code).split() == ["3", "3", "3", "True", "1"]


@linux_only
def test_a_cached_kernel_with_a_page_of_zeros_is_compiled_again(tmp_path):
    """The page lies within the machine code, so the file can still be unpickled."""
    code = f"""
    import pathlib

    def product():
        U = torch.tensor([[1.0, 0], [0, 2], [3, 4]])
        return tsolve.sampled_matmul(tsolve.Pattern([0, 1, 2], [0, 2, 2], (3, 3)), U, U.T).values.tolist()

    in_a_child(product)
    (path,) = pathlib.Path({str(tmp_path)!r}).rglob("*.nbc")
    content = bytearray(path.read_bytes())
    start = content.index(b"ELF") + 100
    content[start : start + 4096] = bytes(4096)
    path.write_bytes(content)
    print(product(), path.read_bytes() != content)
    """
    assert run_python(IN_A_CHILD + code, NUMBA_CACHE_DIR=str(tmp_path)) == "[1.0, 8.0, 25.0] True"
