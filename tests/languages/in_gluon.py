import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def double(x, y):
    at = gl.program_id(0) * 128 + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(y + at, gl.load(x + at) * 2)  # HERE


def custom_kernel(data):
    double[(len(data) // 128,)](data, y := torch.empty_like(data))
    return y
