import logging
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from hsinet.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of public data and reference answers, which lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip(f"the public data is not at {folder}")
    return folder


@pytest.fixture(scope="module")
def chromium():
    """A browser that makes no requests of its own. It ends with the module, as its event loop would hinder Dask."""
    from playwright.sync_api import sync_playwright

    quiet = ["background-networking", "component-update", "sync", "quic"]
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        if not program and not os.access(playwright.chromium.executable_path, os.X_OK):
            pytest.skip("Chromium is not installed")
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in quiet)]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def without_pictures(monkeypatch):
    """Reports whose plots are not laid out or saved, which takes most of their time. All else is as usual."""
    from hsinet.report import plot

    monkeypatch.setattr(plot, "_picture", lambda figure, axes: plot.Picture(b"", [0, 0, 1, 1]))


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run the hsinet command in this process, from tmp_path. Gives .status, .out and .err."""
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("hsinet")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["hsinet", *map(str, words)])
        try:
            with pytest.raises(SystemExit) as ended:
                main()
        finally:
            log.handlers.clear()
            log.setLevel(logging.NOTSET)
            log.propagate = True
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code or 0, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def trial_table():
    """Twelve families of five trees, 40 bands, a ``grade`` class and three ``batch`` folds. Read only."""
    from hsinet.simulation.trial import simulate_trial

    table = simulate_trial(families=12, trees=5, bands=40, tissues=(), seed=3).table
    grade = (
        table["lignin"]
        .rank(pct=True)
        .map(lambda share: "low" if share < 0.4 else "mid" if share < 0.7 else "top")
    )
    return table.assign(grade=grade, batch=table.index // 20)
