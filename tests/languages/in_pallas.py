import jax
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton


def double(x, y):
    y[...] = x[...] * 2


@jax.jit
def launch(x):
    block = pl.BlockSpec((128,), lambda i: (i,))
    return pl.pallas_call(
        double,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // 128,),
        in_specs=[block],
        out_specs=block,
        compiler_params=pltriton.CompilerParams(),
    )(x)


def custom_kernel(data):
    return torch.from_dlpack(launch(jax.dlpack.from_dlpack(data)).block_until_ready())
