"""Measures what `kernopt capture` of one function costs a program once its values are recorded.

The program takes turns between the watched function and a copy of it, in a small training step.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
import resource, statistics, time, torch

device = "cuda" if torch.cuda.is_available() else "cpu"

def watched(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight

def unwatched(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight

layer, x = torch.nn.Linear(64, 64, device=device), torch.randn(32, 64, device=device)

def seconds(norm, steps=50):
    began = time.perf_counter()
    for _ in range(steps):
        (loss := norm(layer(x), layer.bias).sum()).backward()
    loss.item()
    return time.perf_counter() - began

seconds(watched)
ratios = [seconds(watched) / seconds(unwatched) for _ in range(40)]
step_us = 1e6 * seconds(unwatched) / 50
print(f"{device}: a step of {step_us:.0f} us takes {statistics.median(ratios):.3f} times as long")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for _ in range(50_000):
    watched(layer.weight, layer.bias)
grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(f"50,000 more calls add {grown} KiB to the peak memory")
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(PROGRAM)
        capture = ["-m", "pytest_kernopt", "capture", "program:watched", "--output=problem"]
        command = [sys.executable, *capture, "--", sys.executable, "program.py"]
        done = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True)
    sys.exit(done.stderr if done.returncode else 0)
