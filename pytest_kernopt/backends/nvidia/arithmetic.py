"""The peak rate of a GPU's arithmetic, from its generation, its SMs and its highest clock."""

from pytest_kernopt.backends.nvidia import driver

# An SM does this many dense operations a cycle: in 16 bits on the tensor cores, and in float32.
_PER_CYCLE = {
    "7.5": (1024, 128),
    "8.0": (2048, 128),
    "8.6": (1024, 256),
    "8.9": (1024, 256),
    "9.0": (4096, 256),
    "10.0": (8192, 256),
    "10.3": (8192, 256),
    "12.0": (1024, 256),
}


def peak_flops_per_s(
    capability: str | None, element_bytes: int, on_tensor_cores: bool
) -> float | None:
    """Return the peak for operands of this size, or None if it is not known for this GPU."""
    if capability not in _PER_CYCLE or element_bytes > 4:
        return None
    tensor, plain = _PER_CYCLE[capability]
    per_cycle = 2 * tensor / element_bytes if on_tensor_cores else plain
    return per_cycle * driver.sm_limits().sms * driver.sm_hertz()
