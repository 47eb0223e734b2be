"""A Python that has torch, Triton and the plugin imported, since that is most of a session.

`serving` gives a program to use as `sys.executable`. It has a server fork a process that runs its
arguments with its streams, folder and environment, and it ends as that process does. A test that
is marked `cold` or `gpu` gets the real Python.
"""

import contextlib
import json
import os
import signal
import socket
import sys

_PRELOADED = (
    *("pytest", "execnet", "torch", "triton.runtime.interpreter", "triton.experimental.gluon"),
    "pytest_kernopt.backends.triton.narrow_floats",
    "pytest_kernopt.plugin.controller",
    "pytest_kernopt.plugin.stages.ending",
    "pytest_kernopt.plugin.worker.execution",
    "pytest_kernopt.plugin.worker.main",
)


@contextlib.contextmanager
def serving(folder):
    import shlex
    import subprocess

    address, program = folder / "socket", folder / "python"
    client = shlex.join([sys.executable, "-I", "-S", __file__, "ask", str(address)])
    program.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    program.chmod(0o700)
    command = [sys.executable, "-u", __file__, "serve", address, program]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as server:
        assert server.stdout.readline() == b"ready\n"
        yield str(program)


def ask(address, *arguments):
    words = arguments[1:] if arguments[:1] == ("-u",) else arguments
    if words[:1] == ("-mpytest",):  # This is how pytester writes it.
        words = ("-m", "pytest", *words[1:])
    if words[:1] not in (("-c",), ("-m",)):
        os.execv(sys.executable, [sys.executable, *arguments])
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([words, os.getcwd(), dict(os.environ)]).encode() + b"\n")
    replies = connection.makefile()
    child = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPWR):
        signal.signal(number, lambda number, frame: os.kill(child, number))
    if (status := int(replies.readline())) < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def serve(address, program):
    import gc
    import importlib
    import select

    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    sys.executable = program
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    print("ready")
    # Its input closes when the tests end, however they do.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                try:
                    _supervise(connection)
                finally:
                    os._exit(0)


def _supervise(connection):
    import select

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(connection, 1, 3)[1]
    request = json.loads(connection.makefile().readline())
    if (child := os.fork()) == 0:
        os.close(connection.detach())
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
    for stream in streams:
        os.close(stream)
    if child == 0:
        os._exit(_run(*request))
    connection.sendall(b"%d\n" % child)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if select.select([connection], [], [], 0.01)[0]:  # The program was killed.
            os.killpg(child, signal.SIGKILL)
    connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))


def _run(words, folder, environment):
    import atexit
    import runpy
    import traceback

    option, what, *rest = words
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, TRITON_INTERPRET="1")
    named = map(os.path.abspath, filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))
    sys.path[:1] = ["" if option == "-c" else folder, *named]
    sys.argv = [option, *rest]
    try:
        if option == "-c":
            exec(what, {"__name__": "__main__"})
        else:
            runpy.run_module(what, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as exit_:
        status = int(exit_.code or 0)
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    return status


if __name__ == "__main__":
    {"ask": ask, "serve": serve}[sys.argv[1]](*sys.argv[2:])
