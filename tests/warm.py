"""Starts Python programs without their wait for torch, by forking a process that has loaded it.

A program has its own process, folder, variables and pipes, imports lightmeter for itself, and runs
its exit handlers. To test what is imported, or when, or how Python shuts down, start it anew.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

LOADED = ["lightning.pytorch", "pytorch_lightning", "torch.utils.tensorboard", "sklearn.metrics"]
VARIABLES = dict(os.environ)  # before any test changes them


class Process:
    """What tests use of `subprocess.Popen`, with text pipes and a session of its own.

    The arguments are Python's: a script, or `-c` and code, and then the program's own.
    """

    def __init__(self, arguments, env, stderr=subprocess.PIPE):
        read, written = zip(*(os.pipe() for _ in range(3)), strict=True)
        self.stdout, self.stderr, self._news = map(open, read)
        out, errors, news = written
        request = json.dumps([list(map(str, arguments)), os.getcwd(), env]).encode()
        pipes = [out, out if stderr == subprocess.STDOUT else errors, news]
        socket.send_fds(_server(), [request], pipes)
        for end in written:
            os.close(end)
        self.pid, self.returncode = int(self._news.readline()), None

    def communicate(self, timeout=None):
        threads = ThreadPoolExecutor()
        results = [threads.submit(each) for each in (self.stdout.read, self.stderr.read, self.wait)]
        threads.shutdown(wait=False)
        out, errors, _ = (each.result(timeout) for each in results)
        return out, errors

    def wait(self):
        if code := self._news.readline():
            self.returncode = int(code)
        return self.returncode

    def send_signal(self, number):
        has_ended, _, _ = select.select([self._news], [], [], 0)
        if not has_ended:  # Afterwards its number may be another's.
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command, folder = [sys.executable, __file__], Path(__file__).parent
        server = subprocess.Popen(command, stdin=theirs, cwd=folder, env=VARIABLES)

    @atexit.register
    def stop():
        ours.close()
        server.kill()
        server.wait()

    return ours


def _serve():
    """Returns a request in each process that it forks for one."""
    for name in LOADED:
        importlib.import_module(name)
    gc.freeze()  # or each program would copy all of that memory as it searched it
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        request, pipes, _, _ = socket.recv_fds(requests, 1 << 20, 3)
        if not request:
            sys.exit()
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        if os.fork() == 0:
            requests.close()
            _fork_and_report(*pipes)
            return json.loads(request)
        for pipe in pipes:
            os.close(pipe)


def _fork_and_report(out, errors, news):
    """Returns in the child. Only a parent can learn the exit code, so this one stays to tell it."""
    if pid := os.fork():
        os.close(out)
        os.close(errors)
        with suppress(BrokenPipeError):
            os.write(news, b"%d\n" % pid)
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    os.dup2(out, 1)
    os.dup2(errors, 2)
    for pipe in (out, errors, news):
        os.close(pipe)


def _run(arguments, folder, variables):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    main = types.ModuleType("__main__")
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main  # as multiprocessing has it
    if arguments[0] == "-c":
        code, name, first = arguments.pop(1), "<string>", ""
    else:
        name = main.__file__ = os.path.abspath(arguments[0])
        code, first = Path(name).read_bytes(), os.path.dirname(name)
    sys.argv = arguments
    sys.path[:0] = [first, *variables["PYTHONPATH"].split(os.pathsep)]
    exec(compile(code, name, "exec"), vars(main))


def _main():
    code = 1

    @atexit.register  # The first handler runs last.
    def leave():
        """Taking torch apart would cost more than most programs do."""
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)

    del sys.path[0]  # this folder
    try:
        _run(*_serve())
        code = 0
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise


if __name__ == "__main__":
    _main()
