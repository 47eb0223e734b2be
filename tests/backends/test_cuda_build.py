"""Building .cu candidates with the real nvcc, where there is no GPU to run them."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.backends.nvcc.build import build
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import BuildOptions
from pytest_kernopt.core.sources import read_sources

pytestmark = [pytest.mark.needs_nvcc, pytest.mark.no_worker]

KERNEL = """
#include "parts/factor.cuh"
__global__ void scale(const float* x, float* y) { y[threadIdx.x] = FACTOR * x[threadIdx.x]; }
extern "C" void solve(const float* x, float* y, int n) { scale<<<1, n>>>(x, y); }
"""
BUILD = """
import sys
from pathlib import Path
from pytest_kernopt.core.settings import BuildOptions
from pytest_kernopt.backends.nvcc.build import build
from pytest_kernopt.core.sources import read_sources
path = Path(sys.argv[1])
print(build(path, read_sources(path), BuildOptions(), "sm_90a").build.cached)
"""


@pytest.fixture
def source(project, monkeypatch):
    monkeypatch.setenv("KERNOPT_CACHE_DIR", str(project.path / "the cache"))
    project.write("parts/factor.cuh", '#include "../value.h"\n#define FACTOR VALUE')
    project.write("value.h", "#define VALUE 2")
    project.write("reference.py", "def reference(x, y): y.copy_(2 * x)")
    return project.write("k.cu", KERNEL)


def built(path, *flags, arch="sm_90a"):
    return build(path, read_sources(path), BuildOptions(nvcc_flags=flags), arch)


def start_building(path):
    command = [sys.executable, "-c", BUILD, path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def test_the_cache_follows_content(project, source):
    first = built(source)
    assert not first.build.cached
    renamed = project.path / "other name.cu"
    renamed.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n"))
    assert (built(renamed).build.cached, built(renamed).library) == (True, first.library)

    project.write("value.h", "#define VALUE 3")
    assert not built(source).build.cached
    project.write("value.h", "#define VALUE 2")
    assert built(source).build.cached
    assert not built(source, arch="sm_80").build.cached

    os.truncate(first.library, 100)
    assert not built(source).build.cached


def test_a_header_that_only_a_flag_leads_to_is_watched(project, source):
    project.write("value.h", "#include <far.h>")
    for value, cached in ((2, False), (2, True), (3, False)):
        project.write("far away/far.h", f"#define VALUE {value}")
        assert built(source, "-Ifar away").build.cached == cached


def test_of_processes_that_build_at_once_one_compiles(source):
    processes = [start_building(source) for _ in range(3)]
    said = sorted(process.communicate(timeout=200)[0] for process in processes)
    assert said == ["False\n", "True\n", "True\n"]


def test_a_killed_build_leaves_nothing_in_the_way(project, source):
    process = start_building(source)
    while not list(project.path.glob("the cache/cuda/*/building-*/*")):
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert not built(source).build.cached
    assert not list(project.path.glob("the cache/cuda/*/building-*"))


def test_resources_and_warnings_are_reported_also_from_the_cache(project):
    project.write(
        "k.cu",
        """
        #include <__clang_cuda_runtime_wrapper.h>
        template <int N> __global__ void __launch_bounds__(1024, 2) crowded(float* y) {
          float kept[N];
          int never_used;
          _Pragma("unroll") for (int i = 0; i < N; ++i) kept[i] = ((volatile float*)y)[i];
          _Pragma("unroll") for (int i = 0; i < N; ++i) ((volatile float*)y)[i] = kept[N - 1 - i];
        }
        __global__ void hopper_only(float* y) {
          __shared__ float tile[250];
          tile[threadIdx.x] = y[0];
          asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
          y[1] = tile[7];
        }
        extern "C" void solve(float* y) { crowded<SIZE><<<1, 1>>>(y); hopper_only<<<1, 128>>>(y); }
        """,
    )
    for how in ("in * s", "from the cache"):
        result = project.run("--kernel=k.cu", "--kernopt-nvcc-flags=-DSIZE=64")
        result.assert_outcomes(skipped=1)
        result.stdout.fnmatch_lines(
            [f"built for sm_90a, {how}", "note: k.cu(4): warning*never_used*"]
        )
    stored = project.json(project.runs()[0] / "iter_v0/benchmark_result.json")
    kernels = {each["name"]: each for each in stored["tests"][0]["cases"][0]["build"]["kernels"]}
    crowded, hopper_only = kernels["crowded<64>"], kernels["hopper_only"]
    assert crowded["registers"] == 32
    assert min(crowded["spill_store_bytes"], crowded["spill_load_bytes"]) > 100
    assert (hopper_only["spill_store_bytes"], hopper_only["static_shared_bytes"]) == (0, 1000)

    result = project.run("--kernel=k.cu", "--kernopt-nvcc-flags=-DSIZE=64", "--arch=sm_90")
    result.stdout.fnmatch_lines(["*wgmma.fence*not supported on*sm_90*"])
    assert len(project.manifest()["iterations"]) == 2, "other flags make another version"


def test_a_compile_error_shows_nvccs_lines_once(project, source):
    project.write("parts/factor.cuh", "// a comment\n__device__ float wrong() { return missing; }")
    project.write("task.yml", "tests: [{n: 1}, {n: 2}]")
    result = project.run("--kernel=k.cu")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(
        [
            "k.cu did not build:",
            'parts/factor.cuh(2): error: identifier "missing" is undefined',
            'k.cu(2): error: identifier "FACTOR" is undefined',
            "k.cu did not build in an earlier test: parts/factor.cuh(2): error*",
        ]
    )
    assert project.manifest()["iterations"][0]["strategy"]["reason"] == "build_failed"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "shift_jis"])
def test_files_as_people_save_them(project, source, encoding):
    folder = project.path / "mes données, $HOME's 核"
    shutil.copytree(project.path / "parts", folder / "parts")
    shutil.copy(project.path / "value.h", folder)
    saved = KERNEL.replace("int n)", "int n /* 長さ, размер */)")
    (folder / "é k.cu").write_text(saved, encoding, newline="\r\n")
    result = project.run(f"--kernel={folder}/é k.cu", "--ref=reference.py", "--n=1e2")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["NOT RUN: 1 test: é k.cu compiles for sm_90a*"])
    (snapshot,) = folder.glob("optimize_runs/run_*/iter_v0")
    assert (snapshot / "value.h").is_file()
    assert (snapshot / "é k_v0.cu").read_bytes() == (folder / "é k.cu").read_bytes()


@pytest.mark.parametrize(
    ("args", "file", "text", "message"),
    [
        ("--n=1 --m=2", None, None, "*--m is neither*Its dimensions are: n."),
        ("", None, None, "solve in k.cu needs n. Give each dimension*"),
        ("--n=3e9", None, None, "n is 3000000000, which the int32 parameter * cannot hold*"),
        ("--n=0.5", None, None, "n is 0.5, which the int32 parameter*"),
        ("--n=1 --ptr-size=1e12", None, None, "the shape does not fit in memory*7,450.6 GiB*"),
        ("--n=1 --backend=triton", None, None, "*--backend=triton does not fit*"),
        ("--n=1 --nvcc-bin=/no/nvcc", None, None, "*--nvcc-bin names /no/nvcc*"),
        ("--n=1 --nvcc-bin=true", None, None, "*--version did not answer as nvcc does*"),
        ("--n=1 --arch=sm_20", None, None, "*nvcc * cannot build for sm_20*"),
        ("", "k.cu", 'extern "C" void solve(const float* x) {}', "*has no output*"),
        (
            "",
            "k.cu",
            'extern "C" void solve(const float* x, void* y) {}',
            "*parameter y of solve is a void*",
        ),
        ("", "k.cu", 'extern "C" void solve(float4* y) {}', "*parameter y of solve has the type*"),
        (
            "",
            "k.cu",
            "void solve(float* y) {}",
            '*fits no format*Found: solve, with no extern "C".',
        ),
        ("", "k.cu", 'extern "C" void run(float* y) {}', "*fits no format*Found: run."),
        ("--n=1", "reference.py", "ref_kernel = id", "*is no reference for k.cu. Looked for: ref*"),
        (
            "--n=1",
            "reference.py",
            "reference = lambda: 0\ndef buffers(n): return {'z': n}",
            "*buffers declares z, and solve's pointers are x, y*",
        ),
        (
            "--n=1",
            "reference.py",
            "import torch\nreference = lambda: 0\ndef buffers(n): return {'x': (n, torch.half)}",
            "*x of solve points to torch.float32, and * declares torch.float16*",
        ),
    ],
    ids=range(17),
)
def test_bad_input_is_explained_and_not_recorded(
    project, source, monkeypatch, tmp_path_factory, args, file, text, message
):
    monkeypatch.setenv("KERNOPT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "builds"))
    if file:
        project.write(file, text)
    result = project.run("--kernel=k.cu", *args.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    pytest.LineMatcher(result.outlines + result.errlines).fnmatch_lines([message])
    assert "Traceback" not in result.stdout.str() + result.stderr.str()
    assert not project.runs()


def test_where_cutlass_is_looked_for(project, monkeypatch):
    project.write("checkout/include/cutlass/cutlass.h", "")
    project.write("checkout/tools/util/include/any.h", "")
    folders = [project.path / "checkout" / each for each in ("include", "tools/util/include")]
    monkeypatch.delenv("CUTLASS_PATH", raising=False)
    monkeypatch.setenv("CUTLASS_INCLUDE_DIR", "checkout/include")
    assert toolchain.find_cutlass() == folders
    monkeypatch.setenv("CUTLASS_PATH", "elsewhere")
    with pytest.raises(SetupError, match="CUTLASS_PATH is elsewhere, which has no"):
        toolchain.find_cutlass()
    monkeypatch.setenv("CUTLASS_PATH", "checkout")
    assert toolchain.find_cutlass() == folders


EMPTY = 'extern "C" void solve(float* y, int n) {}\n'


@pytest.mark.needs_nvcc
@pytest.mark.parametrize(
    ("flags", "edited"),
    [("-isystem inc", "inc/v.h"), ("-Iinc h.cu", "inc/v.h"), ("-Iinc h.cu", "h.cu")],
)
def test_an_edit_to_what_the_flags_bring_in_is_seen(project, flags, edited):
    project.write("k.cu", f"#include <v.h>\n{EMPTY}")
    project.write("inc/v.h", "")
    project.write("h.cu", "")
    command = ("--kernel=k.cu", "--n=1", f"--kernopt-nvcc-flags={flags}")
    project.run(*command).assert_outcomes(skipped=1)
    project.write(edited, "#error edited")
    project.run(*command).stdout.fnmatch_lines(["*#error edited*"])


def test_an_archive_that_is_linked_counts_by_its_content(tmp_path):
    hashes = []
    for content in (b"one", b"two"):
        (tmp_path / "libh.a").write_bytes(content)
        spellings = ([f"-L{tmp_path}", "-lh"], ["-L", str(tmp_path), "-l", "h"])
        hashes += [toolchain.hash_named_files(flags) for flags in spellings]
    assert hashes[0] == hashes[1] != hashes[2] == hashes[3]


@pytest.mark.needs_nvcc
@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        (f'#include "kernel.cu"\n{EMPTY}', 0, "NOT RUN: *compiles for*"),
        ("// 性能\n#error seen\n" + EMPTY, 1, "*#error seen*"),
        (f'#include "wide.h"\n{EMPTY}', 4, "nvcc would misread *wide.h. Save it as UTF-8."),
        ('extern "C" void f() {}\nvoid solve(float* y, int n) {}', 4, "*does not export solve*"),
        ("void f();\n" + EMPTY.replace("{}", "{ f(); }"), 1, "*undefined symbol: _Z1fv*"),
        (EMPTY.replace(" y", " out"), 4, "*needs y, and the candidate's inputs are out, n*"),
        (EMPTY.replace("}", ""), 1, '*expected a "}"*'),
        (
            "namespace in { template <class T> void solve(T* a, int b) {} }\n"
            'extern "C" auto solve(float* y, int n) noexcept(true) -> void { in::solve(y, n); }',
            0,
            "NOT RUN: *compiles for*",
        ),
    ],
    ids=["wrapper", "shift-jis", "utf-16", "linkage", "undefined", "names", "brace", "helper"],
)
def test_what_would_not_run_is_told_with_no_gpu(project, source, code, message):
    (project.path / "k.cu").write_bytes(source.encode("shift-jis"))
    (project.path / "wide.h").write_text("// nothing", encoding="utf-16")
    project.write("kernel.cu", "__global__ void nothing() {}")
    project.write("reference.py", "def reference(y): y.zero_()")
    result = project.run("--kernel=k.cu", "--n=1")
    assert result.ret == code
    result.stdout.fnmatch_lines([message])
    result.stdout.no_fnmatch_line("<added by kernopt>*")


def test_two_versions_in_one_process_keep_their_own_statics(project, source):
    def first_value(value):
        code = f"""
            template <class T> T kept(T value) {{ static T first = value; return first; }}
            extern "C" int probe(int value) {{ return kept(value); }}
            extern "C" void solve(float* x) {{}}  // {value}
            """
        return ctypes.CDLL(str(built(project.write("k.cu", code)).library)).probe(value)

    assert (first_value(1), first_value(2)) == (1, 2)
