"""Small kernels with known behaviour. Every one ends by itself within seconds."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["nanoseconds"])
def spin_kernel(nanoseconds):
    start = globaltimer()
    now = start
    while now - start < nanoseconds:
        now = globaltimer()


@triton.jit
def store_kernel(address):
    tl.store(address.to(tl.int64).to(tl.pointer_type(tl.int32)), 1)


def spin(microseconds):
    spin_kernel[(1,)](int(microseconds * 1000), num_warps=1)


def illegal_access():
    store_kernel[(1,)](64)  # The first page is never mapped.


def failed_assert():
    return torch.zeros(4, device="cuda")[torch.tensor([9], device="cuda")]
