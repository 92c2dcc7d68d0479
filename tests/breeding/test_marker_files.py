"""Markers and pedigrees give the same result in every layout that breeders' programs and spreadsheets write."""

import gzip

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from hsinet.breeding.relatives import marker_files
from hsinet.breeding.relatives.markers import read_markers
from hsinet.breeding.relatives.pedigree import read_pedigree
from hsinet.formats.tables import write_table

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.integers(3, size=(14, 70))
GAPS = RANDOM.random(COUNTS.shape) < 0.04
LINES = [f"L{line}" for line in range(14)]
SCALED = stats.zscore(np.where(GAPS, np.nanmean(np.where(GAPS, np.nan, COUNTS), 0), COUNTS), ddof=1)


def calls(coding="0 1 2", missing="NA"):
    cells = np.where(GAPS, missing, np.array(coding.split())[COUNTS])
    return pd.DataFrame(cells, pd.Index(LINES, name="line")).add_prefix("snp")


def turned(frame, corner, **about):
    rows = frame.T.rename_axis(corner)
    return pd.concat([pd.DataFrame(about, rows.index), rows], axis=1)


def vcf(frame, fields):
    about = {"POS": range(70), "ID": ".", "REF": "A", "ALT": "G", "QUAL": ".", "FILTER": "PASS", "INFO": "."}
    rows = turned(frame, "#CHROM", **about, FORMAT=fields).rename(index=lambda _: "1")
    return "##fileformat=VCFv4.2\n" + "##contig=<ID=a,length=9>\n" * 200 + rows.to_csv(sep="\t")


PLAIN = calls().reset_index()
REMARKS = ["", "leaf, old; dry", 'said "ok"', "two\nlines", *[""] * 10]
LAYOUTS = {
    "title and footnote": "Chip 3, May 2024\n\n" + calls().to_csv() + "Called by the lab in June\n",
    "padded title": "Chip 3" + ";" * 70 + "\n" + calls().to_csv(sep=";"),
    "title between spaces": "Chip 3, May\n" + calls("0|0 0|1 1|1").to_csv(sep=" "),
    "total": calls().to_csv() + "Total" + ",14" * 70 + "\n",
    "remarks last": calls().assign(Remarks=REMARKS).to_csv(),
    "remarks first": PLAIN.assign(why=REMARKS)[["why", *PLAIN]].to_csv(index=False),
    "groups": calls().assign(Group=np.arange(14) % 3).to_csv() + "Source: the lab,2024\n",
    "indels": calls("DEL:DEL INS:DEL INS:INS").to_csv(),
    "turned, with statistics": turned(calls(), "SNP", n_missing=1, Rate=0.93, PIC=0.3, Het=0.4).to_csv(),
    "VCF without its first lines": "#CHROM" + vcf(calls("0/0:9 0/1:4 1/1:7", ".:0"), "GT:DP").partition("#CHROM")[2],
    "ids last": PLAIN[[*PLAIN.columns[1:], "line"]].to_csv(index=False),
    "ids within": PLAIN[[*PLAIN.columns[1:36], "line", *PLAIN.columns[36:]]].to_csv(index=False),
    "numbered": PLAIN.set_axis(pd.Index(range(1, 15), name="No.")).to_csv(),
    "trailing separators": calls().to_csv(lineterminator=",,\n"),
    "R/qtl": pd.concat([calls()[:2].set_axis(["", ""]).map(lambda _: 1), calls("A H B", "-")]).to_csv(index_label="id"),
    "KASP": "KBiosciences grid report\nProject,17\n\n"
    + calls("A:A A:G G:G", "Uncallable").rename_axis("DNA \\ Assay").to_csv()
    + ("NTC" + ",NTC" * 70 + "\n") * 2,
    "Intertek": PLAIN[[]].assign(PlateID="P1", Well="A01", SubjectID=LINES)
    .join(calls("T:T C:T C:C", "?").reset_index(drop=True))
    .to_csv(index=False),
    "Breedbase": turned(calls(), "Marker").to_csv(sep="\t"),
    "rrBLUP": turned(calls("-1 0 1"), "name", chr=1, pos=range(70)).to_csv(),
    "turned, with remarks": turned(calls(), "SNP", LG=2, rate=0.93).assign(Remarks="").to_csv(sep=";", decimal=","),
    "HapMap": turned(calls("A M C", "N"), "rs#", alleles="A/C", chrom=1, pos=5, center="NA").to_csv(sep="\t"),
    "VCF": vcf(calls("0/0 1|0 1/1", "./."), "GT"),
    "VCF with depths": vcf(calls("0/0:9,0 0/1:4,5 1/1:0,7", ".:0,0"), "GT:AD"),
    "tetraploid VCF": vcf(calls("0/0/0/0 0/0/1/1 1/1/1/1", "./././."), "GT"),
}  # fmt: skip


def assert_right(source, known=(), names=LINES):
    genomic, _ = read_markers(source, known=known)
    assert genomic.names.tolist() == names
    np.testing.assert_allclose(genomic.relationships, SCALED @ SCALED.T / 70, atol=2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_relationships(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(marker_files, "_CALLS_PER_CHUNK", 500)
    (tmp_path / "markers.gz").write_bytes(gzip.compress(LAYOUTS[layout].encode()))
    assert_right(tmp_path / "markers.gz", LINES[3:])


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_markers_may_be_in_a_workbook_or_a_parquet_file(suffix, tmp_path):
    write_table(PLAIN, tmp_path / f"markers{suffix}")
    assert_right(tmp_path / f"markers{suffix}")


def test_the_trials_names_show_which_way_the_calls_are_turned(tmp_path):
    numbers = [str(line) for line in range(101, 115)]
    numbered = calls().set_axis(numbers).set_axis(range(1, 71), axis=1)
    for frame, names in [(calls().T, LINES), (calls().rename_axis("SNP"), LINES), (numbered.T, numbers)]:
        frame.to_csv(tmp_path / "markers.csv")
        assert_right(tmp_path / "markers.csv", names, names)
        assert_right(frame, names, names)


PEDIGREE = pd.DataFrame(
    {"id": list("abcde"), "dam": [None, None, "a", "a", "c"], "sire": [None, None, "b", None, "c"]}
)


@pytest.mark.parametrize(
    "text",
    [
        "Accession\tFemale_Parent\tMale_Parent\tCross_Type\na\t\t\t\nb\tNA\tNA\t\nc\ta\tb\tbiparental\n"
        "d\ta\tblock 2024\topen\ne\tc\t\tself\n",
        "Crosses of 2024\n\nmother;father;Remarks;Code\n;;old;a\n;;;b\na;b;;c\na;0;;d\nc;c;;e\n",
        "id,dam,sire,\nc,a,b,felled\na,,,\nb,,,\nd,a,,\ne,c,c,\nSource:,the orchard's book,,\n",
        "ID,Name,Dam,Sire\n1,a,,\n2,b,,\n3,c,a,b\n4,d,a,\n5,e,c,c\n",
    ],
)
def test_every_layout_gives_the_same_pedigree(text, tmp_path):
    (tmp_path / "pedigree.txt").write_text(text)
    found = read_pedigree(tmp_path / "pedigree.txt")[["id", "dam", "sire"]]
    assert found.sort_values("id").fillna("").to_numpy().tolist() == PEDIGREE.fillna("").to_numpy().tolist()


def test_a_pedigree_of_mothers_may_have_remarks():
    mothers = PEDIGREE[["dam", "id"]].assign(remarks="felled")
    assert read_pedigree(mothers).dam.tolist()[2:] == ["a", "a", "c"]
