"""bfloat16 and fp8 in Triton's interpreter, which holds them as integers and rounds them wrongly.

With ml_dtypes' bfloat16 in the place of uint16, numpy's own arithmetic is right.
"""

import copy
import importlib
from typing import Any

import ml_dtypes
import numpy as np

from pytest_kernopt.backends.patching import Feature
from pytest_kernopt.core.errors import NeedsGpu

_MODULE = "triton.runtime.interpreter"
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_FP8 = {"fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}


def install(feature: Feature) -> None:
    """Patch each step that reads or makes these types' values."""
    builder = f"{_MODULE}:InterpreterBuilder"
    feature.wrap(f"{_MODULE}:_get_np_dtype", _numpy_dtype)
    feature.wrap(f"{builder}.cast_impl", _cast, "self", "src", "dst_type")
    feature.wrap(f"{builder}.create_fp_to_fp", _convert, "self", "src", "dst_type")
    feature.wrap(f"{builder}.create_masked_load", _load, "self", "ptrs", "mask", "other")
    feature.wrap(f"{builder}.create_masked_store", _store, "self", "ptrs", "value")
    feature.wrap(f"{builder}.create_dot", _dot, "self", "a", "b")
    feature.wrap(f"{builder}.create_fma", _fma)
    feature.wrap(f"{builder}.create_atomic_rmw", _refuse_atomic)
    feature.wrap(f"{builder}.create_atomic_cas", _refuse_atomic)
    feature.wrap(f"{_MODULE}:ReduceOps.sum", _sum_widely)
    feature.wrap(f"{_MODULE}:ScanOps.cumsum", _sum_widely)
    if builder_class := feature.find(builder):  # Triton 3.6 lacks the method.
        builder_class.get_bf16 = lambda self, value: _handle(np.array([value]), _tl().bfloat16)


def _tl() -> Any:
    return importlib.import_module("triton.language")


def _is_bfloat16(handle: Any) -> bool:
    return bool(getattr(getattr(handle, "data", None), "dtype", None) == _BFLOAT16)


def _handle(values: np.ndarray, dtype: Any) -> Any:
    """Return the values rounded to nearest in this type. fp8 saturates, as it does on a GPU."""
    interpreter = importlib.import_module(_MODULE)
    if fp8 := _FP8.get(dtype.name):
        largest = float(ml_dtypes.finfo(fp8).max)
        values = np.clip(values, -largest, largest).astype(fp8).view(np.uint8)
    return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)


def _widened(handle: Any) -> Any:
    """Return the handle in float32 if its type is one of these, and otherwise as it is."""
    fp8 = _FP8.get(handle.dtype.scalar.name)
    if not fp8 and not _is_bfloat16(handle):
        return handle
    values = handle.data.view(fp8) if fp8 else handle.data
    return _handle(values.astype(np.float32), _tl().float32)


def _numpy_dtype(get_np_dtype: Any, dtype: Any) -> Any:
    return _BFLOAT16 if dtype.scalar.is_bf16() else get_np_dtype(dtype)


def _cast(cast: Any, builder: Any, value: Any, to: Any) -> Any:
    if to.scalar.is_bf16():
        return _handle(_widened(value).data, to.scalar)
    return cast(builder, _widened(value) if _is_bfloat16(value) else value, to)


def _convert(convert: Any, builder: Any, value: Any, to: Any, rounding: Any = None) -> Any:
    source, target = value.dtype.scalar, to.scalar
    is_known = all(not one.is_fp8() or one.name in _FP8 for one in (source, target))
    is_narrowing = target.fp_mantissa_width < source.fp_mantissa_width
    if is_known and not (is_narrowing and "RTZ" in str(rounding)):
        return _handle(_widened(value).data, target)
    if is_narrowing:
        raise NeedsGpu(f"Triton's interpreter gets this rounding to {target} wrong")
    return convert(builder, value, to, rounding)


def _as_bits(handle: Any) -> Any:
    """Return a handle that Triton's native code can take, which knows no bfloat16."""
    if not _is_bfloat16(handle):
        return handle
    return type(handle)(handle.data.view(np.uint16), _tl().uint16)


def _load(
    load: Any, builder: Any, pointers: Any, mask: Any, other: Any, /, *rest: Any, **named: Any
) -> Any:
    tl = _tl()
    if not pointers.get_element_ty().is_bf16():
        return load(builder, pointers, mask, other, *rest, **named)
    to_bits = type(pointers)(pointers.data, tl.pointer_type(tl.uint16))
    bits = load(builder, to_bits, mask, _as_bits(other), *rest, **named)
    return type(bits)(bits.data.view(_BFLOAT16), tl.bfloat16)


def _store(store: Any, builder: Any, pointers: Any, value: Any, /, *rest: Any, **named: Any) -> Any:
    return store(builder, pointers, _as_bits(value), *rest, **named)


def _dot(dot: Any, builder: Any, left: Any, right: Any, /, *rest: Any) -> Any:
    return dot(builder, _widened(left), _widened(right), *rest)


def _fma(fma: Any, builder: Any, /, *operands: Any) -> Any:
    if not _is_bfloat16(operands[0]):
        return fma(builder, *operands)
    return _handle(fma(builder, *map(_widened, operands)).data, operands[0].dtype.scalar)


def _sum_widely(add_up: Any, reduction: Any, tensor: Any) -> Any:
    """Add in float32. numpy would round after each element, where a GPU adds in a tree."""
    if _is_bfloat16(tensor.handle):
        tensor = copy.copy(tensor)
        tensor.handle = _widened(tensor.handle)
    return add_up(reduction, tensor)


def _refuse_atomic(atomic: Any, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(map(_is_bfloat16, args)):
        raise NeedsGpu("Triton's interpreter has no atomics for bfloat16")
    return atomic(builder, *args, **kwargs)
