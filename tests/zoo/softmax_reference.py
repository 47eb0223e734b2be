atol = rtol = 1e-2


def buffers(rows, n):
    return {"x": (rows, n), "y": (rows, n)}


def reference(x, y):
    y.copy_(x.softmax(-1))
