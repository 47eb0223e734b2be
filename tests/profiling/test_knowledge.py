"""The knowledge base: its form, its examples, and searching it."""

import re
import subprocess
import sys

import pytest

from pytest_kernopt.backends.languages import backend_names
from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.profiling.advice import entries
from pytest_kernopt.profiling.advice.entries import all_entries
from pytest_kernopt.profiling.diagnosis.diagnose import IDS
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


def examples(folder):
    texts = (each.text for name, each in all_entries().items() if name.startswith(f"{folder}/"))
    return [code for text in texts for code in re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)]


@pytest.mark.parametrize("backend", backend_names())
def test_every_finding_links_to_entries(backend):
    kinds = {tuple(key.split("/")) for each in entries.advice_table().values() for key in each}
    assert {kind[0] for kind in kinds} == set(IDS)
    for id, *kind in kinds:
        changes = entries.changes_for(id, kind[0] if kind else "any", backend)
        assert changes
        for change in changes:
            assert all_entries()[change.entry].tag == change.tag
            assert parse_tags(change.tag) == (change.tag,)


def test_every_entry_is_whole_and_is_advised():
    advised = {
        change.entry
        for backend, table in entries.advice_table().items()
        for id, _, kind in (key.partition("/") for key in table)
        for change in entries.changes_for(id, kind, backend)
    }
    assert advised == set(all_entries())
    for entry in all_entries().values():
        headings = re.findall("^## (.*)", entry.text, re.MULTILINE)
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
    (tmp_path / "all.cu").write_text("\n".join(includes + examples("cuda") + examples("cutlass")))
    flags = [f"-I{each}" for each in toolchain.find_cutlass()]
    command = [toolchain.find_nvcc(None).path, "-std=c++17", "-arch=sm_90a", "-ptx", *flags]
    done = subprocess.run([*command, "all.cu"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_triton_examples_compile(project):
    start = (
        "import triton, triton.language as tl\n"
        "from triton.backends.compiler import GPUTarget\n"
        "from triton.runtime import KernelInterface\n"
        "INTEGERS = ('n', 'k', 'columns', 'steps')\n"
    )
    numbered = (code.replace("\ndef ", f"\ndef k{n}_") for n, code in enumerate(examples("triton")))
    script = project.write("examples.py", start + "\n".join(numbered) + COMPILE_FOR_HOPPER)
    result = project.pytester.run(sys.executable, script)
    assert result.outlines == ["compiled"] * 11, result.stderr.str()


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
        ("triton small grid", "triton/block_size"),
        ("register spills", "cuda/avoid_local_memory"),
        ("synchronization", "cuda/fewer_barriers"),
        ("float4", "cuda/vector_loads"),
        ("__syncthreads barrier", "cuda/fewer_barriers"),
        ('cuda "occupancy AND (warps*', "cuda/occupancy"),
        ("triton/fusion", "triton/fusion"),
        ("zymurgy", None),
        ("?!", None),
    ],
)
def test_a_query_finds_its_entry(query, first):
    found = entries.search(query, entries.backend_in(query), most=1)
    assert [entry.name for entry in found] == [first] * bool(first)
