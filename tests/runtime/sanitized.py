"""Builds the programs of checks/ under a sanitizer. The long runs in benchmarks/robustness use this too."""

import os
import subprocess
from pathlib import Path

from runtime import stand_in_driver, toy

WRAPPED = ("malloc", "calloc", "realloc", "posix_memalign", "free", "mmap", "munmap", "pthread_create")
SANITIZERS = {
    "address": ("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    "thread": ("-fsanitize=thread",),
    "fuzzer": ("-fsanitize=fuzzer-no-link,address,undefined", "-fno-sanitize-recover=all", "-DWITH_LIBFUZZER"),
    "none": (),
}


class Checks:
    def __init__(self, folder, sanitizer, cc="cc", optimisation="-O0"):
        self.folder = Path(folder)
        self.sanitizer = sanitizer
        self.cc = cc
        self.builder = toy.Builder(folder, (optimisation, "-g", *SANITIZERS[sanitizer]), cc)
        self.weights = [toy.write_weights(self.folder / f"scale-{scale}.safetensors", scale) for scale in (2, 5)]

    def program(self, device):
        path = self.folder / f"checks-{device}"
        if not path.exists():
            fuzzer = self.sanitizer == "fuzzer"
            extra = ["-fsanitize=fuzzer"] if fuzzer else []
            extra += [f"-Wl,--wrap={name}" for name in (*WRAPPED, "sched_getaffinity")]
            if device == "gpu":
                flags = () if fuzzer else SANITIZERS[self.sanitizer]
                driver = stand_in_driver.build(self.folder, "-g", *flags, cc=self.cc)
                extra.append(f'-DSTAND_IN_PATH="{driver}"')
            self.builder.link(path, *sorted((toy.HERE / "checks").glob("*.c")), *extra, gpu=device == "gpu")
        return path

    def run(self, device, check, count=0, timeout=120):
        # The program counts its own leaks, since LeakSanitizer needs ptrace, which containers often forbid.
        environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1"}
        command = [self.program(device), check, str(count), *self.weights]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
