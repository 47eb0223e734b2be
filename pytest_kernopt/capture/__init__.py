"""Watching a user's program: ranking its device time, recording calls, and swapping a function.

`launch` runs in the command's process, and the modules of `inside` in the program's.
"""
