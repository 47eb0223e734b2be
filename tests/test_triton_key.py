"""The stored key of Triton's installation, on which its cache of compiled kernels rests."""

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
