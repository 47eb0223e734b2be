"""The transpose of a square float32 matrix, whose side is a multiple of 64."""


def buffers(n):
    return {"x": (n, n), "y": (n, n)}


def reference(x, y):
    y.copy_(x.T)
