import pytest
import torch
from triton_softmax import softmax


@pytest.mark.parametrize("columns", [256, 512, 768, 1024, 1536, 2048, 4096, 6144, 8192, 16384])
def test_softmax(kernopt, columns):
    x = torch.randn(4096 if kernopt.device.type == "cuda" else 2, columns, device=kernopt.device)
    kernopt.case(softmax, lambda x: x.softmax(-1), inputs=lambda: torch.randn_like(x)).benchmark()
