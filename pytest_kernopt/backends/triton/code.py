"""Reading a compiled Triton kernel: its settings, its tiles, and the constructs that it has."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from pytest_kernopt.backends.triton.kernels import wrapping_launches
from pytest_kernopt.core.records import Tile, TritonCode

_CONSTRUCTS = {
    "loop": r"\bscf\.(for|while)\b",
    "reduction": r"\btt\.reduce\b",
    "transpose": r"\btt\.trans\b",
    "division": r"\barith\.(div|rem)[su]i\b.*tensor<",
    "mask": r"\btt\.(load %[\w#]+|store %[\w#]+, %[\w#]+), %",
    "atomic": r"\btt\.atomic_",
    "load": r"\btt\.(descriptor_)?load\b",
    "descriptor": r"\btt\.descriptor_load\b",
    "exp": r"\bmath\.exp\b",
}
_SHAPE = r"tensor<((?:\d+x)+)(?:!tt\.ptr<)?[a-z]+(\d+)"
_DOT = re.compile(rf"\btt\.dot\b.*? : {_SHAPE}\S* \* {_SHAPE}")
_LOAD = re.compile(rf"\btt\.load\b.* : {_SHAPE}")
_LOOPS_STAGES = re.compile(r"\btt\.num_stages = (\d+)")


@contextlib.contextmanager
def compiled_kernels() -> Iterator[list[Any]]:
    """Yield a list of the compiled kernels that the block launches."""
    kernels: list[Any] = []

    def note(run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (kernel := run(*args, **kwargs)) not in kernels:
            kernels.append(kernel)
        return kernel

    with wrapping_launches(note):
        yield kernels


def code_of(kernel: Any) -> TritonCode | None:
    """Return what advice needs to know of a kernel, or None if it has no Triton IR, as in Gluon."""
    try:
        ir, options, parameters = kernel.asm["ttir"], kernel.metadata, kernel.src.fn.params
        constants = {
            parameters[place[0]].name: value
            for place, value in kernel.src.constants.items()
            if parameters[place[0]].is_constexpr and type(value) is int
        }
        stages = int(own[1]) if (own := _LOOPS_STAGES.search(ir)) else options.num_stages
    except (AttributeError, KeyError):  # The advice is then general.
        return None
    products = (
        Tile((_sides(left)[-2], _sides(right)[-1], _sides(left)[-1]), _bytes(bits))
        for left, bits, right, _ in _DOT.findall(_busiest_loop(ir))
    )
    loads = (Tile(_sides(sides), _bytes(bits)) for sides, bits in _LOAD.findall(ir))
    return TritonCode(
        num_warps=options.num_warps,
        num_stages=stages,
        constants=constants,
        products=tuple(products),
        largest_load=max(loads, key=lambda tile: math.prod(tile.sides), default=None),
        constructs=tuple(sorted(_constructs(ir))),
    )


def _loops(ir: str) -> list[str]:
    """Return the body of each loop, with those of the loops in it. Indentation shows them."""
    bodies = []
    lines = ir.splitlines()
    for number, line in enumerate(lines):
        if re.search(_CONSTRUCTS["loop"], line):
            indent = line.removesuffix(line.lstrip())
            inside = re.compile(rf"{indent}(\s|\^|}} do)").match
            bodies.append("\n".join(itertools.takewhile(inside, lines[number + 1 :])))
    return bodies


def _busiest_loop(ir: str) -> str:
    """Return the code whose products are held at once. A peeled step repeats those of its loop."""
    with_products = [body for body in _loops(ir) if _DOT.search(body)]
    innermost = [body for body in with_products if not _DOT.search("".join(_loops(body)))]
    return max(innermost, key=lambda body: len(_DOT.findall(body)), default=ir)


def _constructs(ir: str) -> set[str]:
    """Return the names of those that the code has. One in a loop is also there as NAME_in_loop."""
    places = {"": ir, "_in_loop": "\n".join(_loops(ir))}
    return {
        name + suffix
        for suffix, code in places.items()
        for name, pattern in _CONSTRUCTS.items()
        if re.search(pattern, code)
    }


def _sides(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.rstrip("x").split("x")))


def _bytes(bits: str) -> int:
    return max(1, int(bits) // 8)
