"""The keys of Triton's cache of compiled kernels: its installation's, and each kernel's."""

import json
import os
import subprocess
import sys

from pytest_kernopt.backends.triton.compiler import stored_key


def test_triton_gets_its_own_key_and_then_without_hashing(project):
    script = """if True:
        from triton.runtime import cache
        from pytest_kernopt.backends.triton.compiler import remember_key
        own = cache.triton_key
        remember_key()
        key = cache.triton_key()
        print(own.cache_info().misses, key == own())
    """
    said = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert [each.split()[1] for each in said] == ["True", "True"]
    assert said[1].split()[0] == "0"


def test_an_edit_or_a_cut_file_has_it_computed_again(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNOPT_CACHE_DIR", str(tmp_path / "cache"))
    source = tmp_path / "package/compiler/passes.py"
    source.parent.mkdir(parents=True)
    source.write_text("one")

    def key(computed):
        return stored_key(tmp_path / "package", lambda: computed)

    assert (key("a"), key("b")) == ("a", "a")
    before = source.stat()
    while source.stat().st_ctime_ns == before.st_ctime_ns:
        source.write_text("two")
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (key("cc"), key("d")) == ("cc", "cc")
    for stored in (tmp_path / "cache/triton_key").iterdir():
        stored.write_text("c")
    assert key("e") == "e"
    monkeypatch.setenv("KERNOPT_CACHE_DIR", str(source))
    assert key("f") == "f"


KERNELS = """
import contextlib, dataclasses, json, os, sys
from pytest_kernopt.backends.patching import once_imported
from pytest_kernopt.backends.triton.compiler import Compiler

once_imported("triton", Compiler(contextlib.nullcontext).install)
assert "triton" not in sys.modules

import config, numpy, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice

PLAIN = int(sys.argv[1])
config.BLOCK = WRAPPED = tl.constexpr(PLAIN)
KIND = {1: tl.float16, 2: tl.int8}[PLAIN]
TABLE = {"rows": [PLAIN], "names": {"a", "b", "c", "d"}, "token": object()}
SLOTTED = dataclasses.make_dataclass("Slotted", ["block"], slots=True)(PLAIN)
loaded = os.getpid()  # As a script's tensors do, this has the name of a local.

@triton.jit
def module(x): tl.store(x, config.BLOCK)
@triton.jit
def helper(x): module(x)
@triton.jit
def dtype(x):
    loaded = tl.load(x)
    tl.store(x, loaded.to(KIND))
def made(kind):
    @triton.jit
    def closure(x): tl.store(x, tl.load(x).to(kind))
    return closure
@triton.jit
def with_default(x, WRAPPED: tl.constexpr = WRAPPED): tl.store(x, WRAPPED)
@triton.jit
def default(x): with_default(x)
@triton.constexpr_function
def read_plain(): return PLAIN
@triton.jit
def plain(x): tl.store(x, read_plain())
@triton.constexpr_function
def read_table(): return TABLE["rows"][0]
@triton.jit
def table(x): tl.store(x, read_table())
@triton.constexpr_function
def read_slot(): return SLOTTED.block
@triton.jit
def slot(x): tl.store(x, read_slot())
config.STEP = tl.constexpr(module)
@triton.jit
def wrapped_function(x): config.STEP(x)
exp, maths = {1: (tl.exp, tl), 2: (libdevice.fast_expf, libdevice)}[PLAIN]
@triton.jit
def builtin(x): tl.store(x, exp(tl.load(x)))
@triton.jit
def library(x): tl.store(x, maths.exp(tl.load(x)))
class Base: BLOCK = WRAPPED
class Tiles(Base): pass
@triton.jit
def of_class(x, TILES: tl.constexpr): tl.store(x, TILES.BLOCK)
config.Tiles = tl.constexpr(Tiles)
@triton.jit
def passed_class(x): of_class(x, config.Tiles)
class Card:
    def __init__(self): self.block, self.itself = PLAIN, self
    def twice(self): return 2 * self.block
CARDS, WEIGHTS = {"h100": Card()}, numpy.array([1 + PLAIN / 1e9])
@triton.constexpr_function
def read_card(): return CARDS["h100"].twice()
@triton.jit
def instance(x): tl.store(x, read_card())
@triton.constexpr_function
def read_name(name): return getattr(config, name)
@triton.jit
def by_name(x): tl.store(x, read_name("BLOCK"))
@triton.constexpr_function
def read_weight(): return round((WEIGHTS[0] - 1) * 1e9)
@triton.jit
def array(x): tl.store(x, read_weight())
class Run: FIXED, PID = tl.constexpr(7), os.getpid()
config.Run = Run
@triton.jit
def constant(x): tl.store(x, tl.zeros((), tl.float32) + config.Run.FIXED)

def built(kernel):
    source = triton.compiler.ASTSource(kernel, {"x": "*fp32"})
    return kernel.cache_key, triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ttir"]

kernels = module, helper, dtype, made(KIND), default, plain, table, slot, wrapped_function, constant
kernels += builtin, library, passed_class, instance, by_name, array
print(json.dumps({each.__name__: built(each) for each in kernels}))
"""


def test_a_changed_constant_gets_a_new_binary_and_nothing_else_does(project, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project.path / "triton"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    project.write("config.py", "")
    script = project.write("kernels.py", KERNELS)
    first, again, changed = (
        json.loads(subprocess.check_output([sys.executable, script, value])) for value in "112"
    )
    assert first == again
    assert [name for name in first if first[name][1] == changed[name][1]] == ["constant"]


def test_the_hooks_leave_a_kernels_hash_and_a_plain_kernels_key_alone(project, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    script = """
        import contextlib, triton, triton.language as tl
        from pytest_kernopt.backends.triton.compiler import Compiler
        @triton.jit
        def leaky(x, slope=0.01): pass
        @triton.jit
        def plain(x): tl.store(x, tl.zeros((), tl.float32))
        factors, tritons = {leaky: 2}, plain.cache_key
        Compiler(contextlib.nullcontext).install()
        print(factors[leaky], plain.cache_key == tritons)
    """
    assert project.pytester.runpython(project.write("keyed.py", script)).outlines == ["2 True"]


def test_a_constant_that_tritons_own_key_misses_is_told_until_its_cache_is_cleared(
    project, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project.path / "triton"))
    script = """
        import contextlib, shutil, types, triton, triton.language as tl
        from pytest_kernopt.backends.triton.compiler import Compiler
        (compiler := Compiler(contextlib.nullcontext)).install()

        def warnings(hidden, seen):
            global config, SEEN
            config, SEEN = types.SimpleNamespace(BLOCK=tl.constexpr(hidden)), tl.constexpr(seen)
            @triton.jit
            def fill(x): tl.store(x, config.BLOCK + SEEN)
            fill.cache_key
            print(compiler.take_warnings())

        for hidden, seen in ((1, 1), (1, 1), (1, 2), (2, 1), (2, 1)):
            warnings(hidden, seen)
        shutil.rmtree("triton")
        warnings(2, 1)
    """
    said = project.pytester.runpython(project.write("stale.py", script)).outlines
    assert [line != "[]" for line in said] == [False, False, False, True, True, False]
    assert all(fact in said[3] for fact in ("STALE", "config.BLOCK", "fill", str(project.path)))
