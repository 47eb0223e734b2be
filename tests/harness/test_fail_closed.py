"""With a name of torch's or Triton's gone, no faulty kernel passes in silence."""

import json
import re
from importlib import metadata
from pathlib import Path

import pytest

import pytest_kernopt

pytestmark = pytest.mark.no_worker

BUILDER = "triton.runtime.interpreter:InterpreterBuilder"
MODE = "torch.utils._python_dispatch:TorchDispatchMode"
# Each name that the plugin patches or relies on, and how the summary's line on it begins.
ANYWHERE = {
    "triton.runtime.autotuner:Autotuner.run": "NOT CHECKED: configs",
    "triton.runtime.autotuner:Autotuner.prune_configs": "NOT CHECKED: configs",
    "triton.runtime.jit:JITCallable.cache_key": "NOT CHECKED: whether a binary",
    "triton.runtime.jit:JITFunction._do_compile": "keeping compiles",
    "triton.runtime.cache:triton_key": "remembering",
    "triton.runtime.cache:get_cache_manager": "warning of stale",
    f"{MODE}._should_skip_dynamo": "NOT CHECKED: poison",
    f"{MODE}.ignore_compile_internals": "NOT CHECKED: poison",
    "torch._ops:OpOverload.redispatch": "NOT CHECKED: poison",
}
INTERPRETED = {
    f"{BUILDER}.create_masked_load": "NOT CHECKED: bounds",
    f"{BUILDER}.create_masked_store": "NOT CHECKED: bounds",
    f"{BUILDER}.create_atomic_rmw": "NOT CHECKED: bounds",
    f"{BUILDER}.create_atomic_cas": "NOT CHECKED: bounds",
    f"{BUILDER}.create_int_to_ptr": "NOT CHECKED: bounds",
    f"{BUILDER}.create_fp_to_fp": "NOT CHECKED: whether the interpreter rounds",
    f"{BUILDER}.cast_impl": "NOT CHECKED: whether the interpreter rounds",
    f"{BUILDER}.create_dot": "NOT CHECKED: whether the interpreter rounds",
    f"{BUILDER}.create_fma": "NOT CHECKED: whether the interpreter rounds",
    "triton.runtime.interpreter:ReduceOps.sum": "NOT CHECKED: whether the interpreter rounds",
    "triton.runtime.interpreter:ScanOps.cumsum": "NOT CHECKED: whether the interpreter rounds",
    f"{BUILDER}.set_grid_dim": "mending",
    f"{BUILDER}.set_grid_idx": "mending",
    "triton.runtime.interpreter:GridExecutor._init_args_hst": "NOT CHECKED: bounds",
    "triton.runtime.interpreter:GridExecutor.__call__": "NOT CHECKED: whether a kernel was",
    "triton.runtime.interpreter:_get_np_dtype": "NOT CHECKED: whether the interpreter rounds",
    "triton.runtime.interpreter:_implicit_cvt": "mending",
    "triton.runtime.interpreter:_patch_lang_tensor": "mending",
    "triton.runtime:driver.set_active": "mending",
    "torch:Generator": "running code that names the GPU",
    "torch.cuda:device": "running code that names the GPU",
    "torch.cuda:current_device": "running code that names the GPU",
    "torch.cuda:set_device": "running code that names the GPU",
    "torch.cuda:synchronize": "running code that names the GPU",
}
ON_A_GPU = {
    "torch.cuda:Stream.__new__": "NOT CHECKED: streams",
    "torch.cuda:Event.__new__": "NOT CHECKED: whether an autotuner",
    "triton.runtime.jit:JITFunction.run": "telling which Triton kernel",
}
# These are looked for only when an extension is built, a trace is wanted, or torch compiles.
ON_USE = {
    "torch._dynamo.callback:CompilationCallbackHandler.install_callbacks",
    "torch.utils.cpp_extension:_jit_compile",
    "triton.knobs:runtime.launch_enter_hook",
    "torch.autograd.profiler:profile._prepare_trace",
    "torch.cuda:_lazy_init",
}
# These are used only with the versions that scripts/test-oldest runs.
OF_OLD_VERSIONS = {"triton.compiler:compile", "torch._dynamo.eval_frame:_callback_from_stance"}

CONFTEST = """
    import json, os, torch
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    import triton, moved_names
    {change}

    def pytest_kernopt_result(nodeid, outcome, result):
        with open("results.jsonl", "a") as file:
            print(json.dumps([nodeid, outcome, result.warnings]), file=file)
"""
SPECIMENS = """
    import pytest, torch, triton, triton.language as tl

    @triton.jit
    def double(x, out, n, FAULT: tl.constexpr):
        at = tl.arange(0, 8)
        inside = at < n
        values = tl.load(x + at) if FAULT == "load" else tl.load(x + at, inside)
        if FAULT == "store":
            tl.store(out + at, 2 * values)
        tl.store(out + at, 2 * values, inside & ((at > 0) | (FAULT != "unwritten")))
        if FAULT == "atomic":
            tl.atomic_max(out.to(tl.pointer_type(tl.int32)) + n, -2**31)
        if FAULT == "swap":
            tl.atomic_cas(out.to(tl.pointer_type(tl.int32)) + n, 0, 0)

    @triton.autotune([triton.Config({"FAULT": ""}), triton.Config({"FAULT": "unwritten"})], [])
    @triton.jit
    def tuned(x, out, n, FAULT: tl.constexpr):
        double(x, out, n, FAULT)

    def launch(x, fault):
        out = torch.empty_like(x)
        tuned[(1,)](x, out, 5) if fault == "config" else double[(1,)](x, out, 5, fault)
        return out

    def check(kernopt, candidate):
        inputs = lambda: torch.arange(5.0, device=kernopt.device)
        kernopt.case(candidate, lambda x: 2 * x, inputs=inputs).check(on="configs")

    def test_honest(kernopt):
        check(kernopt, lambda x: launch(x, ""))

    library = torch.library.Library("specimens", "DEF")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: launch(x, "unwritten"), "CompositeExplicitAutograd")

    def test_faulty_custom_op(kernopt):
        check(kernopt, torch.ops.specimens.double)

    # On a GPU these would fault against a guard page, which the zoo covers.
    STRAY = [] if torch.cuda.is_available() else ["load", "atomic", "swap"]
    @pytest.mark.parametrize("fault", ["store", "unwritten", "config", *STRAY])
    def test_faulty(kernopt, fault):
        check(kernopt, lambda x: launch(x, fault))
"""


def run_specimens(project, change, *options):
    project.write("moved_names.py", (Path(__file__).parents[1] / "moved_names.py").read_text())
    project.write("conftest.py", CONFTEST.format(change=change))
    project.write("test_specimens.py", SPECIMENS)
    # A worker would patch torch and Triton before a conftest.py could change them.
    project.has_worker = False
    result = project.run("--kernopt-checks-off=state,timed,decoys", *options)
    lines = (project.path / "results.jsonl").read_text().splitlines()
    return result, [json.loads(line) for line in lines]


def assert_nothing_silent(project, target, line):
    result, cases = run_specimens(project, f"moved_names.remove({target!r})")
    assert len(cases) >= 5
    silent = [name for name, outcome, warnings in cases if outcome == "passed" and not warnings]
    assert [name for name in silent if "faulty" in name] == []
    version = metadata.version(re.match(r"\w+", target)[0])
    result.stdout.fnmatch_lines([f"*{line}*{version}*has no {target.replace(':', '.')}*"])


@pytest.mark.parametrize(("target", "line"), (ANYWHERE | INTERPRETED).items())
def test_on_the_cpu(project, target, line):
    assert_nothing_silent(project, target, line)


@pytest.mark.gpu
@pytest.mark.parametrize(("target", "line"), (ANYWHERE | ON_A_GPU).items())
def test_on_the_gpu(project, target, line):
    assert_nothing_silent(project, target, line)


def test_with_nothing_moved_each_fault_fails_and_nothing_is_said(project):
    result, cases = run_specimens(project, "")
    result.assert_outcomes(passed=1, failed=7)
    assert not any(warnings for _, _, warnings in cases)
    result.stdout.no_fnmatch_line("*does not work*")


def test_a_name_that_is_there_but_no_longer_called_is_noticed(project):
    bypass = (
        "from triton.runtime.interpreter import InterpreterBuilder as B, interpreter_builder as b; "
        "b.create_masked_load = B.create_masked_load.__get__(b)"
    )
    result, _ = run_specimens(project, bypass, "-k", "honest or load", "--kernopt-strict")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["NOT CHECKED: bounds, as Triton * no longer calls *masked_load*"])


def test_the_doctor_says_it_too(project):
    script = f"""
        import os, sys
        os.environ["TRITON_INTERPRET"] = "1"
        sys.path.append({str(Path(__file__).parents[1])!r})
        import moved_names
        from pytest_kernopt.cli.main import main
        moved_names.remove("{BUILDER}.create_masked_load")
        sys.exit(main(["doctor"]))
    """
    result = project.pytester.runpython(project.write("doctor.py", script))
    version = metadata.version("triton")
    result.stdout.fnmatch_lines([f"warning*NOT CHECKED: bounds, as Triton {version}*masked_load"])


def test_every_target_in_the_source_is_listed_here():
    backends = (Path(pytest_kernopt.__file__).parent / "backends").rglob("*.py")
    source = "".join(path.read_text() for path in backends)
    names = re.findall(
        r'"(?:(?:triton|torch)[\w.]*:|{_?MODULE}:|{builder})(?:\w*\.)?(\w+)"', source
    )
    listed = {
        re.split("[.:]", target)[-1]
        for target in (*ANYWHERE, *INTERPRETED, *ON_A_GPU, *ON_USE, *OF_OLD_VERSIONS)
    }
    assert len(names) > 15
    assert set(names) - listed == {"InterpreterBuilder"}
