"""libdevice's common functions for Triton's interpreter, where they are empty or missing."""

import functools
import importlib
import inspect
import math
import statistics
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from pytest_kernopt.backends.patching import Feature
from pytest_kernopt.core.errors import NeedsGpu

_MODULES = ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice")
Function = Callable[..., Any]


def _of_each(function: Callable[[float], float], outside: float = math.nan) -> Function:
    """Return a function of arrays from one of `math`, which raises outside its domain."""

    def of_one(value: float) -> float:
        try:
            return function(value)
        except (ValueError, OverflowError):
            return outside

    return np.vectorize(of_one, otypes=[np.float64])


def _round_away(x: np.ndarray) -> Any:
    return np.trunc(x + np.copysign(0.5, x))


def _erfinv(x: np.ndarray) -> Any:
    inner = _of_each(statistics.NormalDist().inv_cdf)((x + 1) / 2) / math.sqrt(2)
    return np.where(abs(x) == 1, x * math.inf, inner)


_AS_IN_NUMPY = (
    "abs cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot log log10 log1p log2 rint "
    "sin sinh sqrt tan tanh trunc"
)
_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "div_rn": np.divide,
    "rcp_rn": np.reciprocal,
    "sqrt_rn": np.sqrt,
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    "pow": np.power,
    "exp10": lambda x: 10.0**x,
    "ldexp": lambda x, exponent: x * 2.0**exponent,
    "nearbyint": np.rint,
    "round": _round_away,
    "saturatef": lambda x: np.clip(np.nan_to_num(x), 0, 1),
    "erf": _of_each(math.erf),
    "erfc": _of_each(math.erfc),
    "erfinv": _erfinv,
    "normcdf": _of_each(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "lgamma": _of_each(math.lgamma, math.inf),
    "fast_dividef": np.divide,
}
_FAST = ("sin", "cos", "tan", "tanh", "exp", "exp10", "log", "log2", "log10", "pow")
_FLOATS.update({f"fast_{name}f": _FLOATS[name] for name in _FAST})
# These give another type than they take, whose name stands first.
_OTHERS: dict[str, tuple[str, Function]] = {
    "isnan": ("int1", np.isnan),
    "isinf": ("int1", np.isinf),
    **dict.fromkeys(("finitef", "isfinited"), ("int1", np.isfinite)),
    "signbit": ("int32", np.signbit),
    "llrint": ("int64", np.rint),
    "llround": ("int64", _round_away),
    "float2int_rn": ("int32", np.rint),
    "float2int_rz": ("int32", np.trunc),
    "float2int_rd": ("int32", np.floor),
    "float2int_ru": ("int32", np.ceil),
}


def install(feature: Feature) -> None:
    """Put a version for the interpreter, or a refusal, in the place of each function."""
    for module in _MODULES:
        for name, function in inspect.getmembers(feature.find(f"{module}:"), inspect.isfunction):
            if function.__module__ == module and not name.startswith("_"):
                is_known = name in _FLOATS or name in _OTHERS
                feature.wrap(
                    f"{module}:{name}", functools.partial(_run if is_known else _refuse, name)
                )


def _refuse(name: str, original: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NeedsGpu(f"Triton's interpreter lacks libdevice.{name}")


def _run(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Compute in float64, and round to the type that the GPU's function gives."""
    interpreter = importlib.import_module("triton.runtime.interpreter")
    tl = interpreter.tl
    given = [*args, *(value for key, value in kwargs.items() if not key.startswith("_"))]
    tensors = [interpreter.interpreter_semantic.to_tensor(value) for value in given]
    dtype = tensors[0].dtype
    is_wide = dtype.is_fp32() or dtype.is_fp64()
    takes_integers = name == "abs" and dtype.is_int()
    if any(one.dtype.is_floating() and one.dtype.primitive_bitwidth < 32 for one in tensors):
        # A GPU would not compile it.
        raise TypeError(f"libdevice.{name} takes no half precision. Convert with .to(tl.float32)")
    if not is_wide and not takes_integers:
        raise NeedsGpu(f"Triton's interpreter lacks libdevice.{name} for {dtype}")
    result_name, function = _OTHERS.get(name) or ("", _FLOATS[name])
    dtype = getattr(tl, result_name) if result_name else dtype
    with np.errstate(all="ignore"):
        arrays = (one.handle.data.astype(np.float64 if is_wide else np.int64) for one in tensors)
        values = np.asarray(function(*arrays)).astype(interpreter._get_np_dtype(dtype))
    is_block = any(one.type.is_block() for one in tensors)
    kind = tl.block_type(dtype, list(values.shape)) if is_block else dtype
    return tl.tensor(interpreter.TensorHandle(values, dtype), kind)
