import ctypes

import pytest

from runtime import stand_in_driver, toy


@pytest.fixture(scope="session")
def toy_builder(tmp_path_factory):
    return toy.Builder(tmp_path_factory.mktemp("objects"))


@pytest.fixture(scope="session")
def cpu_package(toy_builder, tmp_path_factory):
    return toy_builder.package(tmp_path_factory.mktemp("cpu"))


@pytest.fixture(scope="session")
def stateless_package(toy_builder, tmp_path_factory):
    return toy_builder.package(tmp_path_factory.mktemp("stateless"), "-DTOY_STATELESS")


@pytest.fixture(scope="session")
def gpu_package(toy_builder, tmp_path_factory):
    return toy_builder.package(tmp_path_factory.mktemp("gpu"), gpu=True)


@pytest.fixture
def driver(gpu_package):
    """The stand-in driver, running the toy's kernels. `driver.launched` lists their names."""
    kernels = ctypes.CDLL(str(gpu_package.library))
    launched = []

    def on_launch(name, blocks, pointers):
        launched.append(name)
        arguments = (ctypes.c_void_p * len(pointers))(*pointers)
        assert kernels.toy_on_launch(name.encode(), ctypes.c_int64(blocks), arguments) == 0, "a misaligned tensor"

    def argument_bytes(name):
        sizes = (ctypes.c_int * 128)()
        return sizes[: kernels.toy_argument_bytes(name.encode(), sizes)]

    with stand_in_driver.plugged_in(on_launch, argument_bytes) as plugged:
        plugged.launched = launched
        yield plugged


@pytest.fixture(params=["cpu", "gpu"])
def package(request):
    """The toy for each device in turn."""
    if request.param == "gpu":
        request.getfixturevalue("driver")
    return request.getfixturevalue(f"{request.param}_package")


@pytest.fixture
def model(package):
    return package.open()
