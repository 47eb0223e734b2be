"""What is read from NVIDIA's libraries, with stand-ins. test_gpu_ci.py has the real ones."""

import os
import subprocess
import sys

import pytest

from pytest_kernopt.backends.lock import lock_of
from pytest_kernopt.core.records import GpuState

pytestmark = pytest.mark.cold

NVML = """
#include <stdlib.h>
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void** gpu) {
  *gpu = gpu;
  return uuid[4] != (uuid[0] == 'M' ? 'm' : 'a');
}
int nvmlDeviceGetClockInfo(void* gpu, int which, int* mhz) {
  *mhz = which == 1 ? 1410 : 2619;
  return 0;
}
int nvmlDeviceGetMaxClockInfo(void* gpu, int which, int* mhz) { *mhz = 1980; return 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(void* gpu, long* bits) {
  *bits = atoi(getenv("REASONS"));
  return *bits < 0 ? 3 : 0;
}
int nvmlDeviceGetComputeRunningProcesses_v3(void* gpu, int* count, void* list) {
  *count = 3;
  return list ? 0 : 7;
}
"""
DRIVER = """
#include <dlfcn.h>
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = 7 + index; return 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) { memset(uuid, 0, 16); uuid[15] = device; return 0; }
int cuGetProcAddress() __attribute__((alias("cuGetProcAddress_v2")));
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuGetProcAddress_v2(const char* name, void** found, int version, long flags, int* status) {
  *found = strcmp(name, "cuDeviceGetUuid") ? dlsym(dlopen("libcuda.so.1", RTLD_NOW), name)
                                           : (void*)cuDeviceGetUuid_v2;
  return 0;
}
"""


@pytest.fixture
def evaluate(project):
    for name, source in (("libnvidia-ml.so.1", NVML), ("libcuda.so.1", DRIVER)):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", project.path / name]
        subprocess.run(command, input=source, text=True, check=True)

    def evaluate(code, **variables):
        script = (
            "from pytest_kernopt.backends import lock\n"
            f"from pytest_kernopt.backends.nvidia import driver, nvml\nprint({code})"
        )
        variables |= {**os.environ, "LD_LIBRARY_PATH": str(project.path)}
        return subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)

    return evaluate


def test_clocks_throttling_and_strangers_are_read(evaluate):
    joined = "lock.lock_of('a').join() or nvml.state('a')"
    assert evaluate(joined, REASONS="69") == f"{GpuState(1410, 1980, 2619, ('power', 'heat'), 2)}\n"
    lock_of("a").join()
    assert evaluate(joined, REASONS="3") == f"{GpuState(1410, 1980, 2619, (), 1)}\n"
    assert evaluate("nvml.state('a').throttled_by, nvml.state('b')", REASONS="-1") == "None None\n"


def test_a_mig_device_is_found_by_its_own_kind_of_uuid(evaluate):
    assert evaluate("nvml.state('m').sm_clock_mhz", REASONS="0") == "1410\n"


def test_the_visible_gpus_are_the_drivers(evaluate):
    start = "00000000-0000-0000-0000-0000000000"
    assert evaluate("*driver.visible_uuids()").split() == [f"{start}07", f"{start}08"]


def test_a_result_is_marked_for_throttling_at_either_end_and_company_at_both():
    calm, troubled = GpuState(1980, 1980, 2619, (), 0), GpuState(1410, 1980, 2619, ("power",), 2)
    assert calm.since(calm).doubts == GpuState(*[None] * 5).since(calm).doubts == ()
    assert troubled.since(calm).doubts == ("throttled GPU: by power, at 1410 of 1980 MHz",)
    assert calm.since(troubled).throttled_by == ("power",)
    assert troubled.since(troubled).doubts[0] == "busy GPU: other processes had it open (2)"


@pytest.mark.gpu
def test_the_measured_bandwidth_is_near_the_peak():
    from pytest_kernopt.backends.nvidia import bandwidth, driver

    measured = bandwidth.measured_bytes_per_s()
    if driver.is_integrated():
        pytest.skip("this GPU does not report its peak")
    assert measured == pytest.approx(driver.memory_bytes_per_s(), rel=0.25)
