"""The pytest plugin that every test folder shares."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from . import keys, user
from .paths import STAGE
from .testbed import NamespacesUnavailableError, Testbed


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--forbid-skips", action="store_true", help="fail a test that cannot run on this machine")
    parser.addoption("--links", choices=["auto", "udp", "tcp"], default="auto", help="the `links` setting of each job")


def _links_of(item: pytest.Item) -> str | None:
    """The value that the test gets in this run. The first that it names is the plain run's."""
    marker, asked = item.get_closest_marker("links"), str(item.config.getoption("--links"))
    if not marker:
        return asked
    first, *others = map(str, marker.args)
    return first if asked == "auto" else asked if asked in others else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not _links_of(item)])
    items[:] = filter(_links_of, items)


@pytest.fixture(autouse=True)
def links(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """The `links` setting, which every process of the test inherits."""
    value = str(_links_of(request.node))
    if value != "auto":
        monkeypatch.setenv("SEQLANE_LINKS", value)
    return value


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("--forbid-skips"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop() -> Generator[None, object, object]:
    with user.ordinary():
        return (yield)


def _skip_without_namespaces() -> Generator[None, None, None]:
    try:
        return (yield)
    except NamespacesUnavailableError as why:
        pytest.skip(f"NOT TESTED: {why}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup() -> Generator[None, None, None]:
    yield from _skip_without_namespaces()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    yield from _skip_without_namespaces()


@pytest.fixture(scope="session")
def stage() -> Path:
    """The prefix under which `make` laid the products out."""
    if not (STAGE / "lib" / "libseqlane.so").exists():
        pytest.fail(f"nothing is built in {STAGE}: run `make` first")
    return STAGE


@pytest.fixture
def key_file(stage: Path, tmp_path: Path) -> Path:
    """A new key, for the setting `key_file`."""
    return keys.make(tmp_path / "key")


@pytest.fixture
def testbed() -> Iterator[Callable[..., Testbed]]:
    """Makes clusters that end with the test: `bed = testbed(hosts=3, rails=2)`."""
    with ExitStack() as clusters:
        yield lambda *args, **kwargs: clusters.enter_context(Testbed(*args, **kwargs))
