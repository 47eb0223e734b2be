"""The softmax of each row of a float32 matrix. A row has at most 4,096 values, in fours."""

import torch


def buffers(rows, columns):
    return {"x": (rows, columns), "y": (rows, columns)}


def reference(x, y):
    torch.softmax(x, 1, out=y)
