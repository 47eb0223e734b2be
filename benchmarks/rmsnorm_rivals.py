"""Ranks examples/rmsnorm against torch.compile and Liger-Kernel, timed in turns. It needs a GPU.

Install liger-kernel first. Further arguments go to pytest, as in --kernopt-mode=backward.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/rmsnorm"
RIVALS = {
    "compiled.py": """
import torch
from reference import Model

class ModelNew(Model):
    forward = torch.compile(Model.forward, dynamic=False)
""",
    "liger.py": """
from liger_kernel.transformers.functional import liger_rms_norm
from reference import Model

class ModelNew(Model):
    def forward(self, x):
        return liger_rms_norm(x, self.weight, 1e-6)
""",
}


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
        for name, source in RIVALS.items():
            Path(folder, name).write_text(source, encoding="utf-8")
        kernels = (f"--kernel={name}" for name in ("rmsnorm.py", "rmsnorm_atomic.py", *RIVALS))
        options = ("-q", "-k", "speed", "--kernopt-mode=both", *sys.argv[1:])
        return subprocess.run(
            [sys.executable, "-m", "pytest", *kernels, *options], cwd=folder
        ).returncode


if __name__ == "__main__":
    sys.exit(main())
