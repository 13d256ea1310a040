"""Runs code without launching our Triton kernels, so that all which it would launch compile side by side."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_MOST_THREADS = 16
_REHEARSING = ContextVar("rehearsing", default=False)


def is_rehearsal() -> bool:
    """If so, a kernel's output is whatever was in the memory."""
    return _REHEARSING.get()


@contextmanager
def rehearsal() -> Iterator[None]:
    """Needs Triton, and holds for this thread. A kernel that fails to compile raises when it is really launched."""
    import triton
    from triton.runtime._async_compile import active_mode

    own = triton.JITFunction.run

    def run(kernel: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        skips = is_rehearsal() and kernel.fn.__module__.startswith("trl_fused.")
        return own(kernel, *args, warmup=warmup or skips, **kwargs)

    triton.JITFunction.run, token = run, _REHEARSING.set(True)
    try:
        threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        with _Compilers(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
    finally:
        triton.JITFunction.run = own
        active_mode.set(None)  # Triton leaves it set if its wait is interrupted, and could compile nothing more.
        _REHEARSING.reset(token)


class _Compilers(ThreadPoolExecutor):
    def submit(self, compile_kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def with_launcher() -> Any:
            import triton

            # Triton 3.6 builds one in C for each kernel, and keeps it on disk.
            kernel = compile_kernel(*args, **kwargs)
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(with_launcher)
