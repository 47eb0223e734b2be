"""One launch, and the same bits every time: the last program adds the others' sums in order.

A program posts its sum in a slot where zero bits mean "not yet", so no flag or fence is needed.
"""

import functools

import torch
import triton
import triton.language as tl

BLOCK = 8192  # tune: 4096, 8192, 16384
WARPS = 4  # tune: 2, 4, 8
PROGRAMS_PER_SM = 16  # tune: 8, 16
# A long vector streams best through fewer programs, which are all on the GPU at once.
STREAMING_PER_SM = 5  # tune: 4, 5, 6
MINUS_ZERO = tl.constexpr(1 << 31)


@triton.jit
def sum_in_order(
    values,
    total,
    slots,
    size,
    blocks,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
):
    program, last = tl.program_id(0), tl.num_programs(0) - 1
    others = tl.arange(0, SLOTS)
    if program == last:  # Into L2, while the values are still on their way.
        tl.load(slots + others, others < last, volatile=True)

    lanes = tl.zeros((LANES,), tl.float32)
    in_block = tl.arange(0, BLOCK // LANES)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    for block in range(program, blocks, last + 1):
        offsets = tl.cast(block, tl.int64) * BLOCK + in_block
        loaded = tl.load(values + offsets, offsets < size, 0.0, eviction_policy="evict_first")
        lanes += tl.sum(loaded, axis=0)
    own = tl.sum(lanes)

    if program < last:
        bits = own.to(tl.uint32, bitcast=True)
        tl.atomic_xchg(slots + program, tl.where(bits == 0, MINUS_ZERO, bits), sem="relaxed")
    else:
        # Only this program waits, so the others always get to run.
        posts = tl.load(slots + others, others < last, MINUS_ZERO, volatile=True)
        while tl.min(posts) == 0:
            posts = tl.load(slots + others, others < last, MINUS_ZERO, volatile=True)
        tl.store(total, own + tl.sum(posts.to(tl.float32, bitcast=True)))
        tl.store(slots + others, 0, others < last)


def new_slots(device: torch.device) -> torch.Tensor:
    is_gpu = device.type == "cuda"
    sms = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1
    return torch.zeros(sms * PROGRAMS_PER_SM, dtype=torch.uint32, device=device)


@functools.cache
def kept_slots(stream: torch.cuda.Stream) -> torch.Tensor:
    """Every call leaves them empty. Calls that may run at once must not share them."""
    return new_slots(stream.device)


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    values, total = data
    size = values.numel()
    has_stream = values.device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    slots = kept_slots(torch.cuda.current_stream()) if has_stream else new_slots(values.device)
    blocks, most = max(1, triton.cdiv(size, BLOCK)), len(slots)
    if blocks > 2 * most:
        most = most // PROGRAMS_PER_SM * STREAMING_PER_SM
    # The fewest programs that need no more rounds, so that all have about as much to do.
    programs = triton.cdiv(blocks, triton.cdiv(blocks, most))
    # With fewer slots than threads, several would read each, and might not see the same.
    threads = 32 * WARPS
    padded = max(triton.next_power_of_2(programs), threads)
    sum_in_order[(programs,)](
        values, total, slots, size, blocks, BLOCK, 4 * threads, padded, num_warps=WARPS
    )
    return total
