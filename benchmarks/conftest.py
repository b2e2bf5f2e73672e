import pytest


def pytest_addoption(parser):
    parser.addoption("--size", choices=["full", "cpu", "tiny"], help='default: "full" on a GPU, else "cpu"')


@pytest.fixture(scope="session", autouse=True)
def _empty_caches(tmp_path_factory):
    """So that the first step includes compilation."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("TRACEFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            patch.setenv(variable, str(tmp_path_factory.mktemp("cache")))
        yield
