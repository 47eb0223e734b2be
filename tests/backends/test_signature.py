"""Reading solve's parameters, however they are written."""

import random

import pytest

from pytest_kernopt.backends.nvcc import signature, toolchain
from pytest_kernopt.backends.nvcc.build import build
from pytest_kernopt.core import cpp_text
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Device
from pytest_kernopt.core.settings import BuildOptions
from pytest_kernopt.core.sources import read_sources

PREAMBLE = """
#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#define RESTRICT __restrict__
#define REAL double
#define F 1
#define e 2
typedef half element_t;
template <class A, int N> struct Traits { using Element = A; };
// extern "C" void solve(int in_a_comment) {}
const char* text = "/* not a comment";
const char* raw = R"x(extern "C" void solve(int in_a_string) {} )" )x";
#if 0
extern "C" void solve(int switched_off) {}
#endif
struct Other { void resolve(int a) {} };
"""
SCALARS = {
    "int": "int32",
    "unsigned": "uint32",
    "long long": "int64",
    "long long int": "int64",
    "unsigned long long": "uint64",
    "int64_t": "int64",
    "std::uint8_t": "uint8",
    "size_t": "uint64",
    "short": "int16",
    "signed char": "int8",
    "bool": "bool",
    "float": "float32",
    "REAL": "float64",
    "Traits<float, 2>::Element": "float32",
}
POINTEES = {
    **SCALARS,
    "half": "float16",
    "element_t": "float16",
    "__nv_bfloat16": "bfloat16",
    "nv_bfloat16": "bfloat16",
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "void": "void",
}
GAPS = (" ", "\t", "\n", "\r\n", " /* a, b) */ ", " // 長さ, 🚀\n", " \\\n")


def random_parameter(rng, number):
    """Its text, and what it means."""
    name = rng.choice(("constant", "n_const", "A", "long_", "solve_")) + str(number)
    is_buffer, is_const = rng.random() < 0.6, rng.random() < 0.5
    c_type, dtype = rng.choice(list((POINTEES if is_buffer else SCALARS).items()))
    words = rng.choice((["const", c_type], [c_type, "const"])) if is_const else [c_type]
    if is_buffer and c_type != "void" and rng.random() < 0.2:
        words += [name + rng.choice(("[]", "[4]"))]
    elif is_buffer:
        words += rng.choice(
            (["*" + name], ["*", "__restrict__", name], ["*const", name], ["*", "RESTRICT", name])
        )
    else:
        words += [name]
    written = "".join(word + rng.choice(GAPS) for word in words)
    return written, signature.Parameter(name, dtype, is_buffer, is_buffer and not is_const)


def compiled_parameters(path):
    sources = read_sources(path)
    built = build(path, sources, BuildOptions(), "sm_90a")
    definitions = signature.find_definitions(cpp_text.code_of(path.read_bytes()))
    return signature.resolve(path.name, definitions, built.solve_type)


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNOPT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.needs_nvcc
def test_random_spellings_mean_what_they_were_made_from(tmp_path):
    rng = random.Random(0)
    texts, expected = zip(*(random_parameter(rng, number) for number in range(200)), strict=True)
    listed = ",".join(texts)
    prototype = f'extern "C" {{ void solve({listed}, cudaStream_t); }}'
    definition = f"void\nsolve ({listed}, cudaStream_t stream = 0)\n{{}}"
    (path := tmp_path / "k.cu").write_text("\n".join([PREAMBLE, prototype, definition]), "utf-8")
    stream = signature.Parameter("stream", signature.STREAM, is_buffer=False)
    assert compiled_parameters(path) == (*expected, stream)


def test_mangled_sources_are_read_or_passed_over():
    rng = random.Random(1)
    clean = (PREAMBLE + 'extern "C" void solve(const float* a, int n = (1 < 2)) {}').encode()
    counts = set()
    for _ in range(500):
        content = bytearray(clean)
        for _ in range(rng.randint(1, 6)):
            content[rng.randrange(len(content))] = rng.choice(b"()<>{},*/\\\"'#\n\xff")
        counts.add(len(signature.find_definitions(cpp_text.code_of(bytes(content)))))
    assert {0, 1} <= counts


@pytest.mark.parametrize(
    ("written", "compiled", "message"),
    [
        ("float4* wide", "void(float4*)", "parameter wide of solve has the type `float4\\*`"),
        ("float** rows", "void(float**)", "parameter rows of solve"),
        ("half alpha", "void(__half)", "parameter alpha of solve"),
        ("int& n", "void(int&)", "parameter n of solve"),
        ("long double x", "void(long double)", "parameter x of solve"),
        ("int n, unsigned int", "void(int, unsigned int)", "parameter 2 of solve .* has no name"),
        ("ARGUMENTS", "void(int, int)", "names of solve's 2 parameters cannot be told"),
        ("int n", "int(int)", "solve returns int"),
    ],
)
def test_what_cannot_be_passed_is_refused_by_name(written, compiled, message):
    definitions = signature.find_definitions(f"void solve({written}) {{}}")
    with pytest.raises(SetupError, match=f"k.cu: .*{message}"):
        signature.resolve("k.cu", definitions, compiled)


@pytest.mark.parametrize(
    ("capability", "asked", "chosen"),
    [
        ("9.0", None, "sm_90a"),
        ("8.6", None, "sm_86"),
        (None, None, "sm_90a"),
        (None, "10.0a", "sm_100a"),
        ("9.0", "80", "sm_80"),
        ("10.3", "sm_100f", "sm_100f"),
        ("9.0", "sm_100", None),
        ("10.0", "sm_90a", None),
    ],
)
def test_the_architecture(capability, asked, chosen):
    device = Device("cuda", "card", "2.11", None, False, capability)
    asked = asked and toolchain.parse_arch(asked)
    if chosen is None:
        with pytest.raises(SetupError, match="cannot run on the card"):
            toolchain.choose_arch(asked, device)
    else:
        assert toolchain.choose_arch(asked, device) == chosen
