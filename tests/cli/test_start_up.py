"""Short commands start quickly because they import only what they use."""

import subprocess
import sys

import numpy as np
import pytest

import hsinet
from hsinet.formats.cubes.envi import write_envi

pytestmark = pytest.mark.usefixtures("without_pictures")

SCRIPT = "import sys, hsinet.cli; hsinet.cli.app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"


def imported_by(folder, *words):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *words], cwd=folder, capture_output=True, text=True, check=True
    )
    return set(done.stdout.splitlines()[-1].split())


def test_predicting_a_table_imports_only_what_it_uses(trial_table, tmp_path):
    trial_table.to_csv(tmp_path / "t.csv", index=False)
    hsinet.train(trial_table, "lignin", group="family", overrides=["model=pls"], out=tmp_path / "run")
    modules = imported_by(tmp_path, "predict", "run", "t.csv", "--out", "p.csv")
    assert "hsinet.commands.predict" in modules
    assert not modules & {"hsinet.extraction", "hsinet.imaging", "hsinet.report", "hsinet.training"}
    assert not modules & {
        "hydra",
        "omegaconf",
        "lightning",
        "matplotlib",
        "PIL",
        "skimage",
        "scipy",
        "jinja2",
        "rich",
    }


def test_extracting_with_a_chosen_roi_composes_nothing_with_hydra(tmp_path):
    write_envi(tmp_path / "a.hdr", np.full((4, 4, 3), 0.5, np.float32), np.array([500, 600, 700]))
    modules = imported_by(tmp_path, "extract", "a.hdr", "roi=whole", "--out", "t.csv")
    assert "hsinet.commands.extract" in modules
    assert not modules & {"hydra", "matplotlib", "rich", "scipy", "torch"}


def test_inspecting_imports_no_torch(trial_table, tmp_path):
    trial_table.to_csv(tmp_path / "t.csv", index=False)
    assert not imported_by(tmp_path, "inspect", "t.csv", "--out", "look") & {"torch", "hydra", "sklearn"}
