import pytest


@pytest.fixture(params=["cpu", "sm_90"])
def target(request):
    """Without a GPU, the second runs the real library's kernels in Triton's interpreter."""
    return request.param
