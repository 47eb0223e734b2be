def reference(x, y, n):
    y.copy_(2 * x)


def buffers(n):
    return {"x": n, "y": n}
