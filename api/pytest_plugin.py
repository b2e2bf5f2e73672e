"""The pytest plugin. Every pytest run loads it, so it imports torch only once a test asks for an executor."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .testing import ExecutorUnderTest

_USUAL = ("cpu", "cuda-sim", "cuda", "torch")
_CHOSEN = pytest.StashKey[dict[str, "ExecutorUnderTest"]]()
_HELP = (
    f"for the `executor` fixture: names or module:attribute (default: {', '.join(_USUAL)}, installed ones)"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tracefuse")
    group.addoption("--tracefuse-executors", action="append", metavar="A,B", help=_HELP)
    parser.addini("tracefuse_executors", _HELP, type="args")


def _names(config: pytest.Config) -> list[str]:
    given = config.getoption("tracefuse_executors") or config.getini("tracefuse_executors")
    if names := [name.strip() for text in given for name in text.split(",") if name.strip()]:
        return list(dict.fromkeys(names))
    from tracefuse.executors import BUILT_IN, known

    return [*_USUAL, *(name for name in known() if name not in BUILT_IN)]


def _named(config: pytest.Config, name: str) -> "ExecutorUnderTest":
    from .testing import ExecutorUnderTest

    found = config.stash.setdefault(_CHOSEN, {}).setdefault(name, ExecutorUnderTest(name))
    try:
        _ = found.executor
    except (ValueError, ImportError, AttributeError) as error:
        message = f"--tracefuse-executors: {name}: {error}"
        if isinstance(error, ImportError):
            message += "; `python -m pytest` also imports from the current folder"
        raise pytest.fail.Exception(message, pytrace=False) from None
    return found


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = metafunc.definition.iter_markers("parametrize")
    chosen = [mark.args[0] if mark.args else mark.kwargs["argnames"] for mark in marks]
    by_hand = {
        name.strip() for names in chosen for name in (names.split(",") if isinstance(names, str) else names)
    }
    # Only our own `executor` asks for the second fixture, so a suite's own is left alone.
    for name, sign in (("executor", "_tracefuse_marker"), ("tracefuse_executor", "tracefuse_executor")):
        if sign in metafunc.fixturenames and name not in by_hand:
            names = [_named(metafunc.config, each).name for each in _names(metafunc.config)]
            metafunc.parametrize(name, names, indirect=True, scope="function")


def _available(request: Any) -> "ExecutorUnderTest":
    if not hasattr(request, "param"):
        pytest.fail(
            f"`{request.fixturename}` must be a parameter of the test or of its fixtures", pytrace=False
        )
    found = _named(request.config, request.param)
    if reason := found.unavailable():
        pytest.skip(f"executor {found.name}: {reason}")
    return found


# These hold no state, and hypothesis refuses fixtures that are declared for one function.
@pytest.fixture(scope="session")
def _tracefuse_marker() -> None:
    pass


@pytest.fixture(scope="session")
def executor(request: pytest.FixtureRequest, _tracefuse_marker: None) -> "ExecutorUnderTest":
    """Runs the test once for each tracefuse executor. It has `.name`, `.device` and `.jit(fn, **options)`."""
    return _available(request)


@pytest.fixture(scope="session")
def tracefuse_executor(request: pytest.FixtureRequest) -> "ExecutorUnderTest":
    """The same as `executor`, for suites in which that name is taken."""
    return _available(request)
