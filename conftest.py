"""What pytest needs for both the tests and the docstrings' examples."""

import os

import pytest


def pytest_ignore_collect(collection_path, config):
    """The tests' helper scripts hold no examples, and some of them write files when they are imported."""
    among_tests = collection_path.is_relative_to(config.rootpath / "tests")
    if among_tests and collection_path.suffix == ".py" and not collection_path.name.startswith("test_"):
        return True
    return None


@pytest.fixture(autouse=True)
def examples_run_in_a_temporary_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    """``.ci/run`` sets HSINET_NO_SKIPS, so that missing data or a missing program cannot pass unseen."""
    if report.skipped and os.environ.get("HSINET_NO_SKIPS") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[-1]}, and HSINET_NO_SKIPS is set."
    return report
