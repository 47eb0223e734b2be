"""The keys of Triton's cache of compiled kernels: its installation's, and each kernel's."""

import os
import subprocess
import sys

from pytest_kernopt.device.triton_key import stored_key


def test_triton_gets_its_own_key_and_then_without_hashing(project):
    script = """if True:
        from triton.runtime import cache
        from pytest_kernopt.device.triton_key import remember_key
        own = cache.triton_key
        remember_key(cache)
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
import sys, types
import triton, triton.language as tl
from triton.runtime import jit
from pytest_kernopt.device.triton_constants import count_constants

config = types.ModuleType("config")
config.__file__ = "config.py"

def keys(block, kind):
    global ACC, Sizes, helper
    config.BLOCK, ACC = tl.constexpr(block), kind
    class Sizes:
        BLOCK = tl.constexpr(block)

    @triton.jit
    def helper(): return config.BLOCK
    @triton.jit
    def through_a_helper(x): tl.store(x, helper())
    @triton.jit
    def through_a_class(x): tl.store(x, Sizes.BLOCK)
    @triton.jit
    def typed(x): tl.store(x, tl.zeros((), ACC))
    @triton.jit
    def plain(x): tl.store(x, tl.zeros((), tl.float32))
    return [each.cache_key for each in (helper, through_a_helper, through_a_class, typed, plain)]

tritons = keys(64, tl.float32)
count_constants(jit)
ours, again, changed = keys(64, tl.float32), keys(64, tl.float32), keys(128, tl.float16)
assert ours == again and ours[-1] == tritons[-1]
print(*(one != other for one, other in zip(ours, changed)))
"""


def test_a_kernels_key_follows_every_constant_that_it_names(project):
    done = project.pytester.runpython(project.write("keys.py", KERNELS))
    assert done.outlines == ["True True True True False"]
