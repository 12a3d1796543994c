"""A bench whose candidates misbehave on request. It lives apart so that the tuner's child need not import torch."""

import os
import signal
import time

from buildtool.compiler.backends.cpu.bench import CpuBench


class FaultyBench(CpuBench):
    """A runnable's last entry says how it misbehaves."""

    def run(self, runnable):
        *real, fault = runnable
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(600)
        written = super().run(real)
        if fault == "wrong":
            written["out0"][-1] += 1
        return written

    def time(self, runnable):
        return super().time(runnable[:-1]) * (1e-6 if runnable[-1] else 1)  # a faulty one would win


class BusyBench(CpuBench):
    """Busy at its first two probes."""

    probes = 2

    def is_busy(self):
        self.probes -= 1
        return self.probes >= 0


class EverBusyBench(BusyBench):
    probes = 1000
