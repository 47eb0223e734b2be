"""A workload's inputs: drawn as its benchmark would, read from safetensors, or made by its code."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import path_within
from pytest_kernopt.problems.definitions import schema
from pytest_kernopt.problems.definitions.schema import DefinedProblem, TensorSpec, Workload

_DATA_VARIABLE = "FLASHINFER_TRACE_DIR"
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# SOL-ExecBench chooses an input's distribution by such names.
_NORMS = re.compile(r"(.*norm\d*)_(weight|bias)")
_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
_BINARY = re.compile(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked")
_ANGLES = re.compile(r"(cos|sin)(_cached)?|rope_(cos|sin)")
_POSITIVE = re.compile(r"(rstd|std|variance|var|.*_(rstd|std|var))\d*|.*_variance")
_DECAYS = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
_PROBABILITIES = ("attn_weights", "attention_weights", "routing_weights")
_MATRIX = re.compile(r"(weight|.*_(weights?|projs?|weight_matrix))\d*")


def dtype_of(spec: TensorSpec) -> torch.dtype:
    name = "float4_e2m1fn_x2" if spec.dtype == "float4_e2m1" else spec.dtype
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@dataclass
class WorkloadInputs:
    """The maker of one workload's arguments. `custom` is the definition's own generator."""

    problem: DefinedProblem
    workload: Workload
    device: torch.device
    custom: Callable[..., Any] | None

    def __post_init__(self) -> None:
        self._definition, self._sizes = self.problem.definition, self.problem.sizes(self.workload)

    @property
    def constant_parameters(self) -> list[str]:
        """The norms' weights and biases, which SOL-ExecBench fills with ones and zeros."""
        return [
            name
            for name, spec in self._definition.inputs.items()
            if self._goes_by_name(spec) and _NORMS.fullmatch(name)
            if isinstance(self.workload.inputs.get(name, schema.Random()), schema.Random)
        ]

    def make(self, is_first: bool) -> list[Any]:
        """Return the inputs in order. Only the first have the constant parameters as they are."""
        sources, values = self.workload.inputs, list[Any]()
        scalars = {
            name: one.value for name, one in sources.items() if isinstance(one, schema.Scalar)
        }
        made = self.custom(self._sizes | scalars, self.device) if self.custom else {}
        for name, spec in self._definition.inputs.items():
            match sources.get(name):
                case schema.Scalar(value):
                    values.append(value)
                case schema.Stored() as stored:
                    values.append(self._read(name, spec, stored))
                case schema.Custom():
                    values.append(self._taken_from(made, name))
                case _:
                    values.append(self._drawn(name, spec, is_first))
        return values

    def outputs(self) -> list[torch.Tensor]:
        """Return the tensors that a solution in destination-passing style writes to."""
        return [
            torch.zeros(self._shape(spec), dtype=dtype_of(spec), device=self.device)
            for spec in self._definition.outputs.values()
        ]

    def _shape(self, spec: TensorSpec) -> list[int]:
        return [int(axis) if axis.isdecimal() else self._sizes[axis] for axis in spec.shape or ()]

    def _goes_by_name(self, spec: TensorSpec) -> bool:
        is_wide_float = dtype_of(spec).is_floating_point and dtype_of(spec).itemsize > 1
        return is_wide_float and spec.shape is not None and not self.problem.is_flashinfers

    def _drawn(self, name: str, spec: TensorSpec, is_first: bool) -> Any:
        with self.device:
            values = _plain(self._shape(spec), dtype_of(spec))
            if self._goes_by_name(spec):
                values = _by_name(name, (spec.description or "").lower(), values, is_first)
        if self._definition.op_type == "sampling" and name == "probs":
            values = values.softmax(-1)
        return values.item() if spec.shape is None else values

    def _taken_from(self, made: Any, name: str) -> Any:
        if not isinstance(made, dict) or name not in made:
            raise SetupError(
                f"{self._definition.custom_inputs_entrypoint} in {self.problem.path} must return "
                f"a dict with the key {name!r}."
            )
        return made[name].to(self.device) if isinstance(made[name], torch.Tensor) else made[name]

    def _read(self, name: str, spec: TensorSpec, stored: schema.Stored) -> torch.Tensor:
        where = f"{self.problem.workloads_path}, workload {self.workload.uuid}, `inputs.{name}`"
        path = self._find(stored.path, where)
        try:
            with safe_open(path, "pt") as file:
                tensor: torch.Tensor = file.get_tensor(stored.tensor_key)
        except SafetensorError as error:
            raise SetupError(
                f"{where}: {path}: {error}. Check `tensor_key`, and that `git lfs pull` has run."
            ) from None
        wanted = f"{dtype_of(spec)} of shape {self._shape(spec)}"
        if (found := f"{tensor.dtype} of shape {list(tensor.shape)}") != wanted:
            raise SetupError(f"{where}: {path} holds {found}, not {wanted}. Check the axes.")
        return tensor.to(self.device, copy=True)

    def _find(self, name: str, where: str) -> Path:
        """Return a stored file. Its path may begin with folders that lie above the root."""
        roots = [self.problem.root, *map(Path, filter(None, [os.environ.get(_DATA_VARIABLE)]))]
        parts = Path(name).parts
        for root in roots:
            for start in range(len(parts)):
                if os.path.isfile(path := path_within(root, os.path.join(*parts[start:]), where)):
                    return path
        raise SetupError(
            f"{where}: {name} is not in {' or '.join(map(str, roots))}. "
            f"Download it, or set {_DATA_VARIABLE} to the data set's folder."
        )


def _plain(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.randint(2, shape, dtype=dtype)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.randint(max(limits.min, -1024), min(limits.max + 1, 1024), shape, dtype=dtype)
    if dtype.itemsize > 1:
        return torch.randn(shape, dtype=dtype)
    values = torch.randn(shape)
    return _packed(values) if dtype == torch.float4_e2m1fn_x2 else values.clamp(-2, 2).to(dtype)


def _packed(values: torch.Tensor) -> torch.Tensor:
    """Round to fp4. Two neighbours share a byte, the first in its low bits."""
    sizes = torch.tensor(_FP4_VALUES)
    codes = torch.bucketize(values.abs(), (sizes[1:] + sizes[:-1]) / 2) + 8 * (values < 0)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(torch.float4_e2m1fn_x2)


def _by_name(name: str, about: str, normal: torch.Tensor, is_first: bool) -> torch.Tensor:
    """Return the values that SOL-ExecBench gives an input of this name and description."""
    if norm := _NORMS.fullmatch(name):
        centre = torch.full_like(normal, norm[2] == "weight")
        return centre if is_first else centre + normal / 4
    is_square = normal.ndim >= 2 and normal.shape[-1] == normal.shape[-2]
    says_causal = "attention mask" in about and "causal" in about
    if is_square and (name in ("attention_mask", "causal_mask") or says_causal):
        return torch.full_like(normal, torch.finfo(normal.dtype).min).triu(1)
    if name in _MASKS or (name.endswith("_mask") and _BINARY.search(about)):
        return (normal > 0).to(normal.dtype)
    if _ANGLES.fullmatch(name):
        angles = normal.clamp(-math.pi, math.pi)
        return angles.cos() if "cos" in name else angles.sin()
    if _POSITIVE.fullmatch(name):
        return normal.abs() + 0.1
    if name in _DECAYS:
        decays = normal.uniform_(*_DECAYS[name])
        return decays.cumsum(-1) if name == "A_cumsum" else decays
    if name in _PROBABILITIES or ("softmax" in about and "output" in about):
        return normal.softmax(-1)
    if normal.ndim >= 2 and _MATRIX.fullmatch(name):
        return normal / math.sqrt(normal.shape[-1])
    return normal
