"""The knowledge base: its form, its examples, and searching it."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_kernopt.backends.languages import backend_names, languages
from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.profiling.advice import entries
from pytest_kernopt.profiling.advice.changes import changes_for
from pytest_kernopt.profiling.advice.code import Code
from pytest_kernopt.profiling.advice.entries import all_entries
from pytest_kernopt.profiling.diagnosis.diagnose import IDS
from pytest_kernopt.profiling.ncu.report import read_report
from pytest_kernopt.runs.history.records import parse_tags

COMPILE_FOR_HOPPER = """
for kernel in [each for each in list(globals().values()) if isinstance(each, KernelInterface)]:
    kernel = kernel if isinstance(kernel, triton.JITFunction) else kernel.fn
    if "return" not in kernel.src:
        kinds = {name: "i32" if name in INTEGERS else "*fp32" for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, kinds | {"BLOCK": "constexpr"}, {"BLOCK": 32})
        triton.compile(source, target=GPUTarget("cuda", 90, 32))
        print("compiled")
"""


# A measured example has a function that launches it, whose parameters' names say what they take.
COMPILE_THE_LAUNCHES = """
import inspect, runpy, sys, torch, triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

def compile_only(kernel, *arguments, grid, warmup, **options):
    given = dict(zip(kernel.arg_names, arguments))
    constants = {each.name: given[each.name] for each in kernel.params if each.is_constexpr}
    kinds = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in given}
    source = triton.compiler.ASTSource(kernel, kinds, constants)
    triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    print("compiled")

def argument(name):
    shape = (1, 128, 16) if name in "qkv" else (128, 128)
    dtype = torch.float8_e4m3fn if "8" in name else torch.half if name[0] in "abqkv" else None
    return {"sms": 132, "scale": 1.0}.get(name, torch.zeros(shape, dtype=dtype))

JITFunction.run = compile_only
for file in sys.argv[1:]:
    *_, launch = filter(inspect.isfunction, runpy.run_path(file).values())
    launch(*map(argument, inspect.signature(launch).parameters))
"""
TRITON = "import torch, triton, triton.language as tl\n"
TRAITS = {
    word.lstrip("!")
    for table in entries.advice_table().values()
    for advice in table.values()
    for key in advice
    for word in key.split()[2:]
}
LAUNCHES = read_report(Path(__file__).parents[1] / "data/planted_cuda.csv")


def examples(folder, is_measured=None):
    texts = [each.text for name, each in all_entries().items() if name.startswith(f"{folder}/")]
    texts = [text for text in texts if is_measured in (None, "## Measured" in text)]
    return [code for text in texts for code in re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)]


@pytest.mark.parametrize("language", languages())
def test_every_finding_has_advice_whatever_the_code_has(language):
    kinds = {key.partition("/")[::2] for each in entries.advice_table().values() for key in each}
    assert {id for id, _ in kinds} == {*IDS, "*"}
    rng = random.Random(0)
    always_have_a_kind = {("cache_bound", ""), ("low_occupancy", "")}
    for id, kind in sorted(kinds - always_have_a_kind - {("*", "")}) * 10:
        code = Code(
            LAUNCHES[0], None, frozenset(one for one in sorted(TRAITS) if rng.random() < 0.5)
        )
        changes = changes_for(id, kind or "any", language, code)
        assert changes, (id, kind)
        for change in changes:
            assert parse_tags(change.tag) == (change.tag,)
            if language in backend_names():
                assert all_entries()[change.entry].tag == change.tag
            else:
                assert not re.search(r"threadIdx|\btl\.|__", change.text)
                assert not change.entry


def test_every_entry_is_whole_and_is_advised():
    advised = {
        entries.entry_name(key.split()[0], backend)
        for backend in backend_names()
        for advice in entries.advice_table()[backend].values()
        for key in advice
    }
    assert advised == set(all_entries())
    for entry in all_entries().values():
        headings = [one for one in re.findall("^## (.*)", entry.text, re.M) if one != "Measured"]
        assert headings == ["When it applies", "The change", "Risks", "Official page"]
        assert f"Tag: `{entry.tag}`" in entry.text
        assert "```" in entry.text
        assert any(f"`{id}`" in entry.applies for id in IDS), entry.name
        assert re.search(r"`[a-z0-9]+__|`memory_l", entry.applies), entry.name
        assert re.match(r"https://(\w+\.nvidia\.com|triton-lang\.org)/", entry.url)


@pytest.mark.needs_cutlass
def test_the_cuda_and_cutlass_examples_compile(tmp_path):
    headers = (
        "cutlass/gemm/collective/collective_builder.hpp",
        "cutlass/epilogue/collective/collective_builder.hpp",
        "cutlass/gemm/kernel/gemm_universal.hpp",
    )
    includes = [f"#include <{each}>" for each in headers]
    aliases = [f"namespace example{n} {{\n{code}}}" for n, code in enumerate(examples("cutlass"))]
    (tmp_path / "all.cu").write_text("\n".join(includes + examples("cuda") + aliases))
    flags = [f"-I{each}" for each in toolchain.find_cutlass()]
    command = [toolchain.find_nvcc(None).path, "-std=c++17", "-arch=sm_90a", "-ptx", *flags]
    done = subprocess.run([*command, "all.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_triton_examples_compile(project):
    start = (
        f"{TRITON}from triton.backends.compiler import GPUTarget\n"
        "from triton.runtime import KernelInterface\n"
        "INTEGERS = ('n', 'k', 'columns', 'steps')\n"
    )
    short = enumerate(examples("triton", is_measured=False))
    numbered = (code.replace("\ndef ", f"\ndef k{n}_") for n, code in short)
    script = project.write("examples.py", start + "\n".join(numbered) + COMPILE_FOR_HOPPER)
    result = project.pytester.run(sys.executable, script)
    assert result.outlines == ["compiled"] * 11, result.stderr.str()


def test_the_measured_triton_examples_compile_as_they_are_launched(project):
    measured = enumerate(examples("triton", is_measured=True))
    files = [project.write(f"example{n}.py", TRITON + code) for n, code in measured]
    result = project.pytester.run(
        sys.executable, project.write("run.py", COMPILE_THE_LAUNCHES), *files
    )
    assert result.outlines == ["compiled"] * 10, result.stderr.str()


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("bank conflicts", "cuda/shared_memory_padding"),
        ("why does my CUDA kernel spill registers?", "cuda/avoid_local_memory"),
        ("Triton split-K", "triton/split_k"),
        ("num_stages", "triton/num_stages"),
        ("triton autotune reset_to_zero", "triton/autotune"),
        ("CUTLASS stream-K", "cutlass/stream_k"),
        ("cutlass epilogue", "cutlass/epilogue_fusion"),
        ("dram_bound", "cuda/vector_loads"),
        ("triton memory latency", "triton/block_size"),
        ("register spills", "cuda/avoid_local_memory"),
        ("synchronization", "cuda/fewer_barriers"),
        ("float4", "cuda/vector_loads"),
        ("__syncthreads barrier", "cuda/fewer_barriers"),
        ('cuda "occupancy AND (warps*', "cuda/occupancy"),
        ("triton/fusion", "triton/fusion"),
        ("triton TMA", "triton/tensor_descriptors"),
        ("flash attention", "triton/flash_attention"),
        ("triton layer norm", "triton/single_pass"),
        ("layer norm backward", "triton/norm_backward"),
        ("triton warp specialization", "triton/warp_specialisation"),
        ("wgmma", "cutlass/wgmma"),
        ("cutlass fp8", "cutlass/fp8"),
        ("cumsum", "triton/scan"),
        ("zymurgy", None),
        ("?!", None),
    ],
)
def test_a_query_finds_its_entry(query, first):
    found = entries.search(query, entries.backend_in(query), most=1)
    assert [entry.name for entry in found] == [first] * bool(first)
