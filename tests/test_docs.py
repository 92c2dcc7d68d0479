"""Run the manual's examples as they are printed, each page in a folder of simulated files with the names it uses."""

import json
import re
import shlex
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
from PIL import Image

import hsinet
from hsinet.formats.cubes.envi import write_envi
from hsinet.formats.stored.centroids import read_centroids
from hsinet.imaging.objects.layout import well_names
from hsinet.nn.network import NetworkModel
from hsinet.simulation.discs import simulate_disc, wood_spectra
from hsinet.simulation.pots import simulate_pot
from hsinet.simulation.trays import simulate_tray
from hsinet.simulation.trial import simulate_trial
from tests.breeding.manual_files import write_design_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_RUN_HERE = {"research.md": "run in models/test_own_module.py", "gpu.md": "needs Slurm"} | {
    page.name: "run in commands/test_demo.py" for page in ROOT.glob("docs/tutorial-*.md")
}
EXAMPLE = re.compile(r"^```(\w+)\n(.*?)^```|^(    hsinet (?:[^\n]*\\\n)*[^\n]*)", re.MULTILINE | re.DOTALL)


def write_asd(file):
    """A version 1 file: reflectance from 350 to 2500 nm, on three detectors."""
    header = struct.pack("<3s 183x B 4x f f B 4x H 238x f f 32x", b"ASD", 1, 350, 1, 0, 2151, 1000, 1800)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(header + np.linspace(0.1, 0.5, 2151, dtype="<f4").tobytes())


def write_raw_scans(folder):
    """Counts with white and dark references, and a PlantScreen scan."""
    nm = np.linspace(400, 1000, 12)
    for name, level in (("kernel", 1500), ("white", 3000), ("dark", 100)):
        counts = np.random.default_rng(level).integers(level, level + 50, (4, 6, 12), dtype="u2")
        write_envi(folder / f"{name}.hdr", counts, nm)
    keys = "BYTEORDER I\nLAYOUT BIL\nNROWS 4\nNCOLS 6\nNBANDS 12\nNBITS 16\nWAVELENGTHS\n"
    (folder / "tray-31_Data.hdr").write_text(keys + "".join(f"{band:.2f}\n" for band in nm))
    counts.transpose(0, 2, 1).tofile(folder / "tray-31_Data.bil")


def write_centroids_as_published(file):
    """23 needles with a green peak and a red edge, then 62 sloping backgrounds, as R writes a table."""
    random, nm = np.random.default_rng(0), np.linspace(449.66, 898.3, 394)
    needle = 0.04 + 0.08 * np.exp(-(((nm - 550) / 35) ** 2)) + 0.5 / (1 + np.exp((715 - nm) / 12))
    backgrounds = random.uniform(0.03, 0.4, (62, 1)) + random.uniform(0, 0.1, (62, 1)) * (nm - 450) / 450
    spectra = np.vstack([needle * random.uniform(0.6, 1.3, (23, 1)), backgrounds])
    table = pd.DataFrame(10_000 * (spectra + random.normal(0, 0.002, spectra.shape))).add_prefix("V")
    table.round().to_csv(file, sep=" ", index_label=False)


def write_forage_trial(folder):
    """Scans, lab sheet and layout with the bundleflower files' names and columns. Each spells the plots its own way."""
    trial = simulate_trial(families=8, trees=4, bands=24, tissues=(), seed=2).table
    plots = pd.Series(101 + np.arange(len(trial)))
    names = "LMP-" + plots.astype(str)
    scans = pd.concat(
        trial.filter(regex=r"^\d").assign(**{"Sample Name": names + scan}) for scan in ("_1", "_2")
    )
    scans.to_csv(folder / "lumpkin_ibf_nir_spectra_1mm.csv", index=False)
    lab = {"sample_name": names, "crude_protein_pct": trial["lignin"], "ndf_pct": trial["cellulose"]}
    pd.DataFrame(lab).to_csv(folder / "lumpkin_ibf_wet_chemistry_results.csv", index=False)
    layout = {"plots": plots, "block": trial["block"], "trts": trial["family"]}
    pd.DataFrame(layout).to_csv(folder / "trial_layout_metadata.csv", index=False)


def write_mosaic(folder):
    """Six lines in three replicates, on plots of 2 × 2 pixels."""
    random = np.random.default_rng(0)
    vigour = (random.normal(size=6) + random.normal(0, 0.5, (3, 6))).repeat(2, 0).repeat(2, 1)
    values = np.array([0.04, 0.1, 0.05, 0.25, 0.5])[:, None, None] + np.multiply.outer(
        [0, 0, 0, 0, 0.03], vigour
    )
    place = {"transform": rasterio.Affine(1, 0, 10, 0, -1, 50), "crs": "EPSG:4326"}
    with rasterio.open(folder / "june.tif", "w", "GTiff", 12, 6, 5, dtype="float64", **place) as mosaic:
        mosaic.write(values)
        mosaic.descriptions = ["Blue", "Green", "Red", "Red edge", "NIR"]
    square = np.array([[10, 50], [12, 50], [12, 48], [10, 48]])
    features = [
        {
            "properties": {"plot": 100 * rep + line, "line": f"L{line}", "rep": rep},
            "geometry": {"type": "Polygon", "coordinates": [np.add(square, [2 * line, -2 * rep]).tolist()]},
        }
        for rep, line in np.ndindex(3, 6)
    ]
    (folder / "plots.geojson").write_text(json.dumps({"features": features}))


def write_trays(folder):
    """A tray of seeds with its layout sheet, and the next one."""
    nm = np.linspace(950, 1700, 16)
    for number, prefix in enumerate(("", "next_"), 1):
        tray = simulate_tray(nm, pitch=14, touching=0, seed=number)
        (folder / f"{prefix}trays").mkdir()
        write_envi(folder / f"{prefix}trays/tray{number}.hdr", tray.cube, nm)
        sheet = {
            "tray": f"tray{number}",
            "well": well_names(8, 12),
            "variety": np.repeat(list("abcdefgh"), 12),
        }
        pd.DataFrame(sheet | {"protein": tray.protein.ravel()}).to_csv(
            folder / f"{prefix}layout.csv", index=False
        )


def write_pots(folder, centroids):
    """Five trays of six seedlings with their origins, and the next one."""
    places = tuple((down, across) for down in (0.25, 0.75) for across in (0.17, 0.5, 0.83))
    for tray in range(6):
        pot = simulate_pot(centroids.spectra[:23], centroids.spectra[23:], (44, 66), places, seed=tray)
        file = folder / ("pots" if tray else "next_pots") / f"{30 + tray}_Data.hdr"
        file.parent.mkdir(exist_ok=True)
        write_envi(file, pot.cube[..., ::6], centroids.wavelengths[::6])
    origins = {
        "tray": np.repeat(range(31, 36), 6),
        "position": well_names(2, 3) * 5,
        "origin": ["a", "b"] * 15,
    }
    pd.DataFrame(origins).to_csv(folder / "origins.csv", index=False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    write_asd(folder / "leaf.asd")
    write_asd(folder / "leaves/a.asd")
    write_raw_scans(folder)
    write_mosaic(folder)
    write_centroids_as_published(folder / "85centroids.txt")
    write_forage_trial(folder)
    write_design_files(folder)

    for seed, names in enumerate((("trial", "scans"), ("new", "scans-2027"))):
        table = simulate_trial(families=8, trees=4, bands=24, seed=seed).table
        grade = np.where(table["sapwood_lignin"] > table["sapwood_lignin"].median(), "high", "low")
        table = table.assign(lignin=table["sapwood_lignin"], cellulose=table["sapwood_cellulose"])
        for name in names:
            table.assign(grade=grade, origin=grade, height=table["lignin"], density=table["cellulose"]).drop(
                columns=["lignin"] if name == "scans" else []
            ).to_csv(folder / f"{name}.csv", index=False)

    more = pd.read_csv(folder / "new.csv")
    more.assign(id="N" + more["id"], family="N" + more["family"]).to_csv(folder / "more.csv", index=False)

    standards = pd.read_csv(folder / "trial.csv").filter(regex=r"^id$|\d$")[::2].set_index("id")
    standards.to_csv(folder / "standards-old.csv")
    (1.02 * standards + 0.01).to_csv(folder / "standards-new.csv")
    pd.read_csv(folder / "scans-2027.csv").drop(columns="lignin").to_csv(folder / "season.csv", index=False)

    centroids = read_centroids(folder / "85centroids.txt", 23)
    write_pots(folder, centroids)
    write_trays(folder)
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
    shutil.copytree(folder / "scans", folder / "more_scans")
    (folder / "masks").mkdir()
    examples = np.zeros((64, 64, 3), np.uint8)
    examples[:4], examples[28:36, 28:36] = (255, 0, 0), (0, 255, 0)
    for scan in (folder / "scans").glob("*.hdr"):
        Image.fromarray(examples).save(folder / f"masks/{scan.stem}.png")
    lab = pd.DataFrame({"id": [*map(str, range(107, 113)), "F1-1"], "lignin": np.arange(7.0)})
    lab.assign(heartwood_lignin=lab["lignin"]).to_excel(folder / "lab.xlsx", index=False)
    return folder


def expand_wildcards(word):
    matches = sorted(Path().glob(word)) if "*" in word else []
    return matches or [word]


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
def test_the_examples_run(page, files, cli, tmp_path, monkeypatch, request):
    if page.name != "README.md":
        request.getfixturevalue("without_pictures")
    # Only whether an example runs is checked, so every network takes few steps, whatever it is given.
    monkeypatch.setattr(
        NetworkModel, "steps", property(lambda self: 4, lambda self, steps: None), raising=False
    )
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    # The real review waits for a person, so only check that its table exists.
    monkeypatch.setattr(hsinet, "review", lambda file, **_: Path(file).stat(), raising=False)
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
                done = cli(*(expanded for word in words for expanded in expand_wildcards(word)))
                assert done.status == 0, f"{line}\n{done.err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_point_to_existing_pages_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
