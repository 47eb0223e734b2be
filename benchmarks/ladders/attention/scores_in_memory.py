"""Two library products, with a softmax kernel between them."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax(scores, weights, scale, LENGTH: tl.constexpr):
    at = tl.program_id(0) * LENGTH + tl.arange(0, LENGTH)
    values = tl.load(scores + at).to(tl.float32) * scale
    powers = tl.exp(values - tl.max(values))
    tl.store(weights + at, powers / tl.sum(powers))


def custom_kernel(data):
    q, k, v = data
    scores = q @ k.mT
    weights, length = torch.empty_like(scores), scores.shape[-1]
    softmax[(scores.numel() // length,)](scores, weights, q.shape[-1] ** -0.5, length)
    return weights @ v
