"""A process that does one job at a time, and is replaced when it crashes or hangs."""

import contextlib
import gc
import logging
import multiprocessing
import os
import resource
import signal
import warnings

import torch


class Lost(Exception):
    """The process ended, or was ended, before it gave a result."""


class Worker:
    def __init__(self, interprets):
        self._interprets = interprets
        self._process = self._pipe = None

    def call(self, function, *args, timeout):
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(far_end, self._interprets), daemon=True)
            self._process.start()
            far_end.close()
        self._pipe.send((function, args))
        if not self._pipe.poll(timeout):
            self.stop()
            raise Lost(f"it had not finished after {timeout:.0f} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise Lost(f"the process died with exit code {self.stop()}") from None

    def stop(self):
        """Ends the process with the compilers that it started, and gives its exit code."""
        process, self._process = self._process, None
        if process:
            process.join(1)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            return process.exitcode


def _serve(pipe, interprets):
    os.setpgrp()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ.pop("TRITON_INTERPRET", None)
    if interprets:
        from tests.support import interpreter

        interpreter.install()
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    # The other workers have the other cores. Two threads still reach the parallel forms of C++ loops.
    torch.set_num_threads(2)
    config.compile_threads = 1
    config.fx_graph_cache = autograd_config.enable_autograd_cache = False
    # The reference does not model products in less than their type's precision.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    gc.freeze()
    gc.set_threshold(100_000)
    while True:
        function, args = pipe.recv()
        pipe.send(function(*args))
