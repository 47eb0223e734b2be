"""A program takes a tile of queries past all keys, and rescales its sums as their maxima grow."""

import torch
import triton
import triton.language as tl

QUERIES = 32
KEYS = 32
WARPS = 4
STAGES = 1
BASE_TWO = 0


@triton.jit
def power(x, BASE_TWO: tl.constexpr):
    return tl.exp2(x) if BASE_TWO else tl.exp(x)


@triton.jit
def attend(
    q, k, v, y, length, scale,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, BASE_TWO: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    own = head + (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES))[:, None] * WIDTH
    queries = tl.load(q + own)
    largest = tl.full((QUERIES,), -float("inf"), tl.float32)
    total, sums = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, length, KEYS):
        at = head + (start + tl.arange(0, KEYS))[:, None] * WIDTH
        scores = tl.dot(queries, tl.load(k + at).T)
        grown = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights = power(scores * scale - grown[:, None], BASE_TWO)
        shrink = power(largest - grown, BASE_TWO)
        sums = tl.dot(weights.to(tl.float16), tl.load(v + at), sums * shrink[:, None])
        largest, total = grown, total * shrink + tl.sum(weights, 1)
    tl.store(y + own, sums / total[:, None])


def custom_kernel(data):
    y = torch.empty_like(data[0])
    _, heads, length, width = y.shape
    scale = width**-0.5 * (1.4426950408889634 if BASE_TWO else 1)
    attend[length // QUERIES, heads](
        *data, y, length, scale, width, QUERIES, KEYS, BASE_TWO, num_warps=WARPS, num_stages=STAGES
    )
    return y
