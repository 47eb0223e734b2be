"""The parameters of `solve`, with their names from the source and their types from the compiler.

Only the compiler knows what a typedef, a macro or a template's member stands for.
"""

import re
from collections.abc import Sequence

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Record

STREAM = "stream"
VOID = "void"

_MAX_LIST_CHARS = 20_000
_SOLVE = re.compile(r"(?<![\w.:>])solve\s*\(")
_BODY = re.compile(r"\s*(noexcept\s*(\(\s*\w+\s*\)\s*)?)?(->\s*\w+\s*)?(\{|try\b)")
_C_LINKAGE = re.compile(r'\bextern\s*"C"\s*\{?[^;{}]*$')
_IGNORED = re.compile(r"\[\[.*?\]\]|__attribute__\s*\(\(.*?\)\)|=.*", re.DOTALL)
_QUALIFIERS = {"const", "volatile", "restrict", "__restrict", "__restrict__", "struct"}
_INTEGER_WORDS = {"signed", "unsigned", "char", "short", "int", "long"}
# This maps the compiler's name for a type to torch's.
_DTYPES = {
    "bool": "bool",
    "float": "float32",
    "double": "float64",
    **dict.fromkeys(("__half", "cutlass::half_t"), "float16"),
    **dict.fromkeys(("__nv_bfloat16", "cutlass::bfloat16_t"), "bfloat16"),
    **dict.fromkeys(("__nv_fp8_e4m3", "cutlass::float_e4m3_t"), "float8_e4m3fn"),
    **dict.fromkeys(("__nv_fp8_e5m2", "cutlass::float_e5m2_t"), "float8_e5m2"),
    "cutlass::tfloat32_t": "float32",
    "void": VOID,
}
_BY_VALUE = re.compile(r"bool|float(32|64)|u?int\d+")
_SUPPORTED = (
    "solve takes integers, bool, float and double; pointers to those, to half, bfloat16, fp8 or "
    "void; and a cudaStream_t"
)


class Declared(Record, frozen=True):
    """A parameter as it is written."""

    name: str
    text: str

    @property
    def looks_scalar(self) -> bool:
        return not re.search(r"[*\[]|\b(cudaStream_t|CUstream)\b", self.text)


class Parameter(Record, frozen=True):
    """A parameter with its compiled type. `dtype` is a torch dtype's name, VOID or STREAM."""

    name: str
    dtype: str
    is_buffer: bool
    is_output: bool = False

    @property
    def is_scalar(self) -> bool:
        return not self.is_buffer and self.dtype != STREAM


def find_definitions(code: str) -> list[tuple[Declared, ...]]:
    """Return the parameters of each definition of solve.

    Prototypes and calls are passed over. So are helpers of that name, if a definition is exported.
    """
    exported: list[tuple[Declared, ...]] = []
    others: list[tuple[Declared, ...]] = []
    for match in _SOLVE.finditer(code):
        texts, length = _split(code[match.end() : match.end() + _MAX_LIST_CHARS])
        if length and _BODY.match(code, match.end() + length):
            before = code[max(0, match.start() - 200) : match.start()]
            found = exported if _C_LINKAGE.search(before) else others
            found.append(tuple(Declared(_name(text), text) for text in texts))
    return exported or others


def resolve(
    file: str, definitions: Sequence[Sequence[Declared]], compiled_type: str
) -> tuple[Parameter, ...]:
    """Return solve's parameters, by joining the names in its definition to the compiled types.

    `compiled_type` is solve's type as the compiler prints it, such as `void(const float*, int)`.
    """
    returns, _, rest = compiled_type.partition("(")
    if returns.strip() != "void":
        raise SetupError(f"{file}: solve returns {returns.strip()}. It must return void.")
    types, _ = _split(rest)
    fitting = {
        tuple(declared.name for declared in definition): definition
        for definition in definitions
        if len(definition) == len(types)
    }
    if len(fitting) != 1:
        raise SetupError(
            f"{file}: the names of solve's {len(types)} parameters cannot be told from the source. "
            "Define solve once, with no macro or #if that adds or removes a parameter."
        )
    (definition,) = fitting.values()
    numbered = enumerate(zip(definition, types, strict=True), 1)
    return tuple(_parameter(file, number, *pair) for number, pair in numbered)


def _split(text: str) -> tuple[list[str], int]:
    """Return a list's items up to its closing parenthesis, and its length, or 0 if unclosed."""
    items, start, depth, angles = [], 0, 0, 0
    for index, character in enumerate(text):
        depth += {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}.get(character, 0)
        if depth == 0 and "=" not in text[start:index]:
            angles += {"<": 1, ">": -1}.get(character, 0)
        if depth < 0 or (character == "," and depth == angles == 0):
            items.append(" ".join(text[start:index].split()))
            start = index + 1
        if depth < 0:
            return ([] if items in ([""], ["void"]) else items), start
    return [], 0


def _name(text: str) -> str:
    """Return the name in a parameter's declaration, or an empty string if it has none."""
    bare = re.sub(r"\[.*\]", "", _IGNORED.sub("", text))
    words = [word for word in re.findall(r"[\w:]+", bare) if word not in _QUALIFIERS]
    named = len(words) > 1 and words[-1].isidentifier() and words[-1] not in _INTEGER_WORDS
    return words[-1] if named else ""


def _parameter(file: str, number: int, declared: Declared, c_type: str) -> Parameter:
    if not declared.name:
        raise SetupError(
            f"{file}: parameter {number} of solve (`{declared.text}`) has no name. Give it one."
        )
    tokens = re.findall(r"[\w:]+|\S", c_type)
    words = [token for token in tokens if token not in _QUALIFIERS]
    if words == ["CUstream_st", "*"]:
        return Parameter(declared.name, STREAM, is_buffer=False)
    is_buffer = words[-1] == "*"
    dtype = _dtype(words[:-1] if is_buffer else words)
    if dtype is None or not (is_buffer or _BY_VALUE.fullmatch(dtype)):
        raise SetupError(
            f"{file}: the parameter {declared.name} of solve has the type `{c_type}`, which is not "
            f"supported. {_SUPPORTED}. Take one of those, and cast it inside solve."
        )
    return Parameter(declared.name, dtype, is_buffer, is_buffer and "const" not in tokens)


def _dtype(words: list[str]) -> str | None:
    if not set(words) <= _INTEGER_WORDS:
        return _DTYPES.get(" ".join(words))
    widths = {"char": 8, "short": 16, "long": 64}
    bits = next((widths[word] for word in words if word in widths), 32)
    return f"uint{bits}" if "unsigned" in words else f"int{bits}"
