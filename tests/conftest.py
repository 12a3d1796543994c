import os

# Before torch is imported. Tests run side by side, where OpenMP's spinning threads would hold each other up.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import pytest
from support import Project

from buildtool.tasks.engine.workers import kept_workers


@pytest.fixture(scope="session", autouse=True)
def shared_build_env(tmp_path_factory):
    """All tests share one kernel cache, never the user's, and one set of workers, so torch is imported once."""
    with pytest.MonkeyPatch.context() as patch, kept_workers():
        patch.setenv("BUILDTOOL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A small model and its recipe, in the current folder."""
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)
