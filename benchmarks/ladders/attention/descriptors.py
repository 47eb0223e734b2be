"""The same walk past the keys, with its tiles moved through tensor descriptors."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

QUERIES = 128
KEYS = 128
WARPS = 8
STAGES = 3


@triton.jit
def attend(
    q, k, v, y, length, scale, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr
):
    head = tl.program_id(1) * length
    own = head + tl.program_id(0) * QUERIES
    queries = q.load([own, 0])
    largest = tl.full((QUERIES,), -float("inf"), tl.float32)
    total, sums = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(head, head + length, KEYS):
        scores = tl.dot(queries, k.load([start, 0]).T)
        grown = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - grown[:, None])
        shrink = tl.exp2(largest - grown)
        sums = tl.dot(weights.to(tl.float16), v.load([start, 0]), sums * shrink[:, None])
        largest, total = grown, total * shrink + tl.sum(weights, 1)
    y.store([own, 0], (sums / total[:, None]).to(tl.float16))


def custom_kernel(data):
    y = torch.empty_like(data[0])
    _, heads, length, width = y.shape
    tensors = [
        TensorDescriptor.from_tensor(tensor.view(-1, width), [rows, width])
        for tensor, rows in zip((*data, y), (QUERIES, KEYS, KEYS, QUERIES), strict=True)
    ]
    scale = width**-0.5 * 1.4426950408889634
    attend[length // QUERIES, heads](
        *tensors, length, scale, width, QUERIES, KEYS, num_warps=WARPS, num_stages=STAGES
    )
    return y
