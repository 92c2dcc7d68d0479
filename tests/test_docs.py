"""Run the manual's examples as they are printed, each page in a folder that holds the files it names."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hsinet
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.centroids import read_centroids
from hsinet.simulation.discs import simulate_disc, wood_spectra
from hsinet.simulation.pots import simulate_pot
from hsinet.simulation.trial import simulate_trial

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_RUN_HERE = {"research.md": "run in models/test_own_module.py", "clusters.md": "needs Slurm"}
EXAMPLE = re.compile(r"^```(\w+)\n(.*?)^```|^(    hsinet (?:[^\n]*\\\n)*[^\n]*)", re.MULTILINE | re.DOTALL)
PUBLIC_FILES = {
    "leaf.asd": "spectrometers/asd/ribb00001.asd",
    "leaves/a.asd": "spectrometers/asd/ribb00003.asd",
    "tray-31_Data.bil": "psi/*DarkCalibration.bil",
    "tray-31_Data.hdr": "psi/*DarkCalibration.hdr",
    "85centroids.txt": "psi/85centroids.txt",
}


@pytest.fixture(scope="module")
def files(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name, pattern in PUBLIC_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(next((shared / "data").glob(pattern)))
    for file in [*shared.glob("data/cubes/maize_kernel/*"), *shared.glob("data/tables/bundle*/original/*")]:
        (folder / file.name).symlink_to(file)

    for seed, names in enumerate((("trial", "scans"), ("new", "scans-2027"))):
        table = simulate_trial(families=8, trees=4, bands=24, seed=seed).table
        grade = np.where(table["sapwood_lignin"] > table["sapwood_lignin"].median(), "high", "low")
        table = table.assign(lignin=table["sapwood_lignin"], cellulose=table["sapwood_cellulose"])
        for name in names:
            table.assign(grade=grade, origin=grade, height=table["lignin"], density=table["cellulose"]).drop(
                columns=["lignin"] * (name == "scans")
            ).to_csv(folder / f"{name}.csv", index=False)

    centroids = read_centroids(folder / "85centroids.txt", 23)
    (folder / "pots").mkdir()
    pot = simulate_pot(centroids.spectra[:23], centroids.spectra[23:], (80, 90))
    write_envi(folder / "pots/pot.hdr", pot.cube, centroids.wavelengths)
    plants = pd.DataFrame(centroids.spectra[:, ::20], columns=centroids.wavelengths[::20])
    plants.assign(origin=np.where(centroids.plant, "a", "b")).to_csv(folder / "seedlings.csv", index=False)

    nm = np.linspace(1069, 2284, 24)
    (folder / "scans").mkdir()
    for seed in range(6):
        write_envi(
            folder / f"scans/F0{seed + 2}_{107 + seed}.hdr",
            simulate_disc(64, nm, *wood_spectra(nm), seed).cube,
            nm,
        )
    shutil.copytree(folder / "scans", folder / "discs")
    lab = pd.DataFrame({"id": [*map(str, range(107, 113)), "F1-1"], "lignin": np.arange(7.0)})
    lab.assign(heartwood_lignin=lab["lignin"]).to_excel(folder / "lab.xlsx", index=False)
    return folder


def examples(page):
    return [
        (kind or "sh", fenced or indented)
        for kind, fenced, indented in EXAMPLE.findall(page.read_text("utf-8"))
    ]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.name not in NOT_RUN_HERE],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, files, cli, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(
        hsinet, "review", lambda file, **_: Path(file).stat(), raising=False
    )  # it waits for a person
    names = {}
    for kind, text in examples(page):
        if named := re.match(r"# (mine/\S+)", text):
            Path(named[1]).parent.mkdir(exist_ok=True)
            Path(named[1]).write_text(text)
        elif kind == "python":
            exec(text, names)
        elif kind in ("sh", "bash"):
            for line in text.replace("\\\n", "").splitlines():
                _, *words = shlex.split(line, comments=True)
                done = cli(
                    *(
                        each
                        for word in words
                        for each in ("*" in word and sorted(Path().glob(word))) or [word]
                    )
                )
                assert done.status == 0, f"{line}\n{done.err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
