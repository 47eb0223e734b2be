"""solve, load_inline and KernelBench on a real GPU."""

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.needs_nvcc]


def test_every_kind_of_parameter_arrives(project):
    project.write(
        "é dir/k.cu",
        """
        #include <cstdint>
        #include <cuda.h>
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        #include <cuda_fp8.h>

        __global__ void mix(const half* h, const nv_bfloat16* b, const __nv_fp8_e4m3* e,
                            const unsigned* u, const int* order, double* out, double add) {
          int i = order[threadIdx.x];
          out[threadIdx.x] += double(h[i]) + double(b[i]) + float(e[i]) + u[i] % 7 + add;
        }

        extern "C" void solve(half const *h, const void* __restrict__ b, const __nv_fp8_e4m3* e,
                              const unsigned* u, const int order[], double* const out,
                              float alpha, long long big, double beta, bool on, size_t n,
                              cudaStream_t stream) {
          int version;
          cuDriverGetVersion(&version);
          mix<<<1, n, 0, stream>>>(h, (const nv_bfloat16*)b, e, u, order, out,
                                   alpha + beta + on + (big >> 40));
        }
        """,
    )
    project.write(
        "é dir/reference.py",
        """
        import torch

        def buffers(n):
            return {"b": (n, torch.bfloat16), "order": torch.randperm(n).int(), "out": (n,)}

        def reference(h, b, e, u, order, out, alpha, big, beta, on, n):
            assert h.shape == (300,) and u.dtype == torch.uint32
            terms = h[:n].double() + b.double() + e[:n].double() + u[:n].long() % 7
            out += terms[order] + alpha + beta + on + (big >> 40)
        """,
    )
    shape = ("--n=100", "--alpha=.5", "--beta=-1e-3", "--on=true", "--big=5e12")
    project.run("--kernel=é dir/k.cu", *shape, "--ptr-size=300").assert_outcomes(passed=1)


def test_each_way_in_which_solve_fails(project):
    project.write("reference.py", "def reference(x, y, n):\n    y[:n] = 2 * x[:n]")
    project.write(
        "k.cu",
        """
        __global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
        extern "C" void solve(const float* x, float* y, int n, int fault) {
          if (fault != 1) twice<<<1, n>>>(x, fault == 2 ? nullptr : y);
          if (fault == 3) twice<<<1, 2048>>>(x, y);
        }
        """,
    )
    project.write(
        "test_k.py",
        """
        import pytest, torch
        pytestmark = pytest.mark.kernel("k.cu")

        @pytest.mark.shapes(n=64, fault=[1, 2, 3, 0])
        def test_faults(kernel): kernel.check()

        @pytest.mark.shapes(n=2**31 - 1, fault=1000)
        def test_too_large(kernel): kernel.check()

        @pytest.mark.shapes(n=1, fault=0)
        def test_direct(kernel):
            x, y = torch.ones(2, 4, device="cuda")
            kernel(x, y, 3, fault=0)
            assert y.tolist() == [2, 2, 2, 1]
        """,
    )
    result = project.run()
    result.assert_outcomes(failed=4, passed=2)
    result.stdout.fnmatch_lines(
        [
            "  the candidate left y as it was: did its kernel run?",
            "*illegal memory access*",
            "k.cu: a launch or a CUDA call in solve failed: invalid *",
            "the shape does not fit in memory: *the GPU has * GiB free*",
        ]
    )


def test_a_library_that_was_not_linked_is_named(project):
    project.write("k.cu", 'extern "C" void elsewhere();\nextern "C" void solve() { elsewhere(); }')
    result = project.run("--kernel=k.cu")
    result.stdout.fnmatch_lines(["k.cu was built but does not load: undefined symbol: elsewhere*"])
    result = project.run("--kernel=k.cu", "--arch=sm_121a")
    result.stderr.fnmatch_lines(["*code for --arch=sm_121a cannot run on the *"])


def test_a_model_that_builds_its_kernel_with_load_inline(project):
    project.write(
        "problem.py",
        """
        import torch
        class Model(torch.nn.Linear):
            def forward(self, x): return torch.dropout(super().forward(x), 0.5, True).relu()
        def get_inputs(): return [torch.rand(4, 32, generator=torch.Generator().manual_seed(1))]
        def get_init_inputs(): return [32, 32]
        """,
    )
    project.write(
        "é 核/new.py",
        '''
        import ctypes, torch
        from torch.utils.cpp_extension import load_inline

        CUDA = """
        __global__ void clamp(float* x) { x[threadIdx.x] = fmaxf(x[threadIdx.x], 0); }
        extern "C" void relu(float* x, int n) { clamp<<<1, n>>>(x); }
        """

        class ModelNew(torch.nn.Linear):
            def __init__(self, *sizes):
                super().__init__(*sizes)
                built = load_inline("relu", "", CUDA, is_python_module=False,
                                    no_implicit_headers=True)
                self.relu = ctypes.CDLL(built).relu

            def forward(self, x):
                y = torch.dropout(super().forward(x), 0.5, True)
                self.relu(ctypes.c_void_p(y.data_ptr()), y.numel())
                return y
        ''',
    )
    project.run("--kernel=é 核/new.py", "--ref=problem.py").assert_outcomes(passed=1)
