"""A first compile and launch, after which Triton's next ones are quicker. It imports Triton."""

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _total(x, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    tl.store(x, tl.sum(tl.load(x + tl.arange(0, BLOCK))))


def run() -> None:
    """Compile and launch a small kernel, although Triton's cache may hold it."""
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        _total[(1,)](torch.zeros(128, device="cuda"), 128)
    torch.cuda.synchronize()
