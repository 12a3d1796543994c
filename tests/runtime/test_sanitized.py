"""Short runs of the C checks under AddressSanitizer, UndefinedBehaviorSanitizer and ThreadSanitizer."""

import functools

import pytest

from runtime.sanitized import Checks

ON_BOTH = [
    ("address", "api", 0),
    ("address", "allocation_failures", 0),
    ("address", "cycles", 20),
    ("address", "fuzzing", 2000),
    ("address", "threads", 800),
    ("thread", "threads", 800),
]
CASES = [
    *((device, *case) for device in ("cpu", "gpu") for case in ON_BOTH),
    ("cpu", "thread", "pool", 1000),
    ("cpu", "address", "fork", 0),
]


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    return functools.cache(lambda sanitizer: Checks(tmp_path_factory.mktemp(sanitizer), sanitizer))


@pytest.mark.parametrize(("device", "sanitizer", "check", "count"), CASES)
def test_check(checks, device, sanitizer, check, count):
    result = checks(sanitizer).run(device, check, count)
    if "unexpected memory mapping" in result.stderr:
        pytest.skip("this ThreadSanitizer is older than this kernel's address randomisation")
    assert result.returncode == 0, result.stderr
