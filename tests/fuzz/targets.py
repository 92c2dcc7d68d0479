"""The parsers to fuzz, each with small valid files to mutate."""

import io
import struct
import zipfile
from contextlib import suppress
from functools import partial

import numpy as np
import pyogrio.raw
import tifffile
from scipy.io import savemat

from hsinet.breeding.relatives.kinship import read_kinship
from hsinet.breeding.relatives.markers import read_markers
from hsinet.breeding.relatives.pedigree import build_pedigree, read_pedigree
from hsinet.errors import InputError
from hsinet.formats.cubes.files import is_cube, read_header
from hsinet.formats.polygons import read_polygons
from hsinet.formats.spectrometers import read_spectra
from hsinet.formats.stored.centroids import Centroids, read_centroids, write_centroids
from hsinet.formats.tables import read_table
from hsinet.imaging.masks import read_labels
from hsinet.imaging.reflectance import open_scan

TABLES = [
    "id,family,y,500,510,520\n007,NA,1.5,0.1,0.2,0.3\na_1,F2,,0.4,0.5,0.6\nb,f2,2.5,0.7,0.8,0.9\n",
    'Title\r\n\r\nid;y;X500,5;X510;X520\r\n;%;;;\r\n"é;a";1.234,5;0,1;0,2;0,3\r\nb;n/a;1;2;3\r\nMean;1;1;1;1\r\n',
    "nm\ta\tb\ny\t1\t2\n500\t0.1\t0.2\n510\t0.3\t0.4\n520\t0.5\t0.6\n",
    'id,y,x.350_ref,x.352_ref,"1,000",band_1,band_2\nstr,float,c,float,int,c,c\nmeta,class,,,,,\na,1,2,3,4,5,6\n',
    "id,y,2021,a_4000 cm-1,a_5000 cm-1,b_4000 cm-1,b_5000 cm-1\na,1,2,3,4,5,6\na,2,2,3,4,5,6\n",
]
PEDIGREES = [
    "id,dam,sire\n5,3,4\n3,1,2\n4,1,NA\n6,5,5\n1,0,0\n",
    "Accession\tFemale_Parent\tMale_Parent\tCross_Type\nb\ta\t\tself\nc\tb\tmix\topen\n",
]
MARKERS = [
    "id,a,b,c\nL1,0,1,2\nL2,2,NA,0\nL3,1,1,0.5\n",
    '"a";"b"\r\n"L;1";"AA";C/T\r\n"L2";AG;--\r\nL3;R;T/T\r\n',
    "FID IID PAT MAT SEX PHENOTYPE a_A b_C\n1 L1 0 0 1 -9 0 2\n1 L2 0 0 2 -9 1 NA\n",
    'Chip 3\nMarker,Chrom,pos,L1,L2,L3,Notes\na,1,500,A:A,A:G,Uncallable,"x,\ny"\nb,1,900,C:C,T:T,C:T,\nMean,1\n',
    "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tFORMAT\tL1\tL2\n1\t5\t.\tGT:DP\t0/1:3\t1|1:9\n1\t9\t.\tGT\t./.\t0/0\n",
]
KINSHIP = [
    "id,a,b,c,d\na,1,0.5,0,0\nb,0.5,1,0,0\nc,0,0,1,0.25\nd,0,0,0.25,1\n",
    "a\t1\nb\t0.5\t1\nc\t0\t0\t1\n",
    "x;y;k\na;a;1\nb;a;0,5\nb;b;1\n",
]
SIG = "/*** SIG ***/\nname= a\ndata= \n" + "".join(
    f"{nm},5 9 3 33,3\n" for nm in (990, 1000, 1010, 1000, 1020)
)
SED = "Channels: 3\nData:\nWvl\tDN (Ref.)\tDN (Target)\tReflect. %\n500\t2E+0\t1\t50\n501\t2\t1\t50\n502\t4\t1\t25\n"
JCAMP = "##TITLE=a\n##XUNITS=1/CM\n##YUNITS=TRANSMITTANCE\n##FIRSTX=900\n##LASTX=500\n##YFACTOR=0.01\n##NPOINTS=5\n"
ENVI = (
    "ENVI\n; remark\ndescription = {a,\n b}\nsamples = 4\nlines = 3\nbands = 3\nheader offset = 0\ndata type = 12\n"
    "interleave = bil\nbyte order = 0\nwavelength units = Micrometers\nwavelength = {0.5, 0.6,\n0.7}\n"
    "bbl = {1, 0, 1}\ndata ignore value = 0\nreflectance scale factor = 1000\n"
)
EXPOSED = (
    "ENVI\ndescription = {Integration time = 85}\nsamples = 1\nlines = 2\nbands = 3\ndata type = 1\ninterleave = bil\n"
    "tint1 = 20\ntint2 = 5\nvimg1 = {1, 2}\nvimg2 = {3, 3}\nshutter = 4\ngain = 6\ndata offset values = {0, 0, 0}\n"
    "data reflectance gain values = {1, 1, 1}\n"
)
LIBRARY = (
    "ENVI\nsamples = 3\nlines = 2\nbands = 1\ndata type = 1\nfile type = ENVI Spectral Library\nbbl = {1, 1, 1}\n"
    "spectra names = {a, b}\nwavelength = {5, 6, 7}\nreflectance scale factor = 100\ndata gain values = {1, 2, 3}\n"
)
COLUMNS = [
    "Wavelength;a.asd\n350; 1.1E-02\n351; 0.2\n352; 0.3\n353; nan\n",
    "XUNITS: 1/cm\n>>>>>Begin<<<<<\nx\t%R\n4000,5\t11,5\n3990\t12\n3990\t13\n3980\t14\n>>>>>End<<<<<\n",
]
GEOJSON = (
    '{"crs": {"properties": {"name": "EPSG:32633"}}, "features": [{"id": 1, "properties": {"a": 2.0}, '
    '"geometry": {"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [1, 1], [0, 0]]]}}]}'
)
PSI = (
    "BYTEORDER I\nLAYOUT BIL\nNROWS 5\nNCOLS 4\nNBANDS 3\nNBITS 12\nBANDROWBYTES 8\nTOTALROWBYTES 24\n"
    "BANDGAPBYTES 0\nWAVELENGTHS\n901.47\n903.97\n906.47\nWAVELENGTHS_END\n"
)


def asd(tag, code, dtype):
    """Return the bytes of a small ASD file with this version ``tag``, number format ``code`` and NumPy ``dtype``."""
    header = struct.pack("<186s B 4x f f B 4x H 238x f f 32x", tag, 1, 998, 1, code, 8, 1000, 1003)
    values = np.arange(1, 9).astype(dtype).tobytes()
    return header + values + struct.pack("<h16xH", -1, 0) + values


def opus():
    """Return the bytes of a small Bruker OPUS file with one absorbance spectrum."""

    def parameter(name, kind, value):
        return struct.pack("<4sHH", name, kind, len(value) // 2) + value

    floats = {b"FXV": 4000, b"LXV": 3000, b"CSF": 1, b"MXY": 4, b"MNY": 1}
    status = parameter(b"NPT", 0, struct.pack("<i", 4)) + parameter(b"DXU", 3, b"WN\0\0")
    status += b"".join(parameter(name, 1, struct.pack("<d", value)) for name, value in floats.items())
    status += parameter(b"END", 0, b"")
    header = b"\x0a\x0a\xfe\xfe" + struct.pack("<d3i", 920622, 24, 4, 3)
    entries = [(0x3400, 12, 24), (0x100F, 4, 72), (0x101F, len(status) // 4, 88)]
    directory = b"".join(struct.pack("<3i", *entry) for entry in entries).ljust(48, b"\0")
    return header + directory + np.arange(1, 5, dtype="<f4").tobytes() + status


def spc(flags, *subfiles, exponent=-128, points=4, axis=b"", ends=(900, 1200), codes=(3, 129)):
    """Return the bytes of a GRAMS .spc file. Each of ``subfiles`` is a pair of an exponent and the values' bytes."""
    header = struct.pack("<BcxbI2dI2B482x", flags, b"K", exponent, points, *ends, len(subfiles), *codes)
    return (
        header + axis + b"".join(struct.pack("<xb14xI12x", power, points) + data for power, data in subfiles)
    )


def old_spc(numbers, exponent):
    """Return the bytes of a GRAMS .spc file in the old format, which holds these integers and this exponent."""
    header = struct.pack("<Bch3f2B238x", 0, b"M", exponent, len(numbers), 4000, 1000, 1, 2)
    return header + b"".join(struct.pack("<hH", number >> 16, number & 0xFFFF) for number in numbers)


def written(write, *content, **options):
    """Call ``write`` on a file in memory with the further arguments, and return the bytes that it wrote."""
    write(file := io.BytesIO(), *content, **options)
    return file.getvalue()


def tiffs():
    """Return the bytes of five small TIFFs: two stacks of pages, a GeoTIFF, tiles with alpha, and a photograph."""
    values = np.arange(60, dtype=np.uint16).reshape(5, 3, 4)
    described = '<GDALMetadata><Item name="SCALE" sample="0">0.5</Item></GDALMetadata>'
    tags = [(33550, "d", 3, (1, 1, 0)), (33922, "d", 6, (0, 0, 0, 5, 6, 0)), (42112, "s", 0, described)]
    tags += [(34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633)), (42113, "s", 0, "7")]
    grey = {"photometric": "minisblack", "metadata": None}
    return [
        written(tifffile.imwrite, values, **grey),
        written(tifffile.imwrite, values, imagej=True, metadata={"Labels": ["500 nm"] * 5}),
        written(
            tifffile.imwrite, values, planarconfig="separate", compression="zlib", extratags=tags, **grey
        ),
        written(
            tifffile.imwrite, values, planarconfig="contig", extrasamples=[0, 0, 2], tile=(16, 16), **grey
        ),
        written(tifffile.imwrite, values[..., :3], photometric="rgb", compression="zlib"),
    ]


def mats():
    """Return the bytes of four small MATLAB files: a matrix, a struct, a compressed struct and a cube."""
    nm, values = np.array([500.0, 600, 700]), np.ones((2, 3))
    nested = {"data": {"x": values, "axis": np.array([nm, "nm"], object), "id": ["ab", "cd"]}}
    return [
        written(savemat, {"X": values, "wl": nm, "y": [1, 2]}),
        written(savemat, nested),
        written(savemat, nested, do_compression=True),
        written(savemat, {"cube": np.ones((2, 2, 3), np.uint16), "wl": nm}),
    ]


def layer(file):
    """Write a shapefile or a GeoPackage with two plots, and return the bytes of its main file."""
    shape = struct.pack("<BIII8d", 1, 3, 1, 4, 0, 0, 1, 0, 1, 1, 0, 0)
    columns = [np.array(["a", "b"], object), np.array([1.5, 2])]
    options = {"geometry_type": "Polygon", "crs": "EPSG:32633"}
    pyogrio.raw.write(str(file), np.array([shape] * 2, object), columns, ["id", "rep"], **options)
    return file.read_bytes()


def zipped(files):
    """Return the bytes of a zip archive of these files."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for file in files:
            archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes())
    return content.getvalue()


def shapefile_targets(folder):
    """Return a fuzzing target for each part of a shapefile, beside valid other parts, and one for their zip."""
    found = {}
    for part in ("shp", "shx", "dbf", "prj"):
        layer(folder / f"{part}.shp")
        name = f"{part}.{part}"
        found[part] = (
            lambda path: read_polygons(path.with_suffix(".shp")),
            name,
            [(folder / name).read_bytes()],
        )
    return found | {"zip": (read_polygons, "a.zip", [zipped(sorted(folder.glob("shp.*")))])}


def scan(path, white=None):
    """Open a cube and read all its pixels."""
    with np.errstate(all="ignore"):
        for _ in open_scan(path, white).pieces():
            pass


def table(path):
    """Read a table, and use its last non-spectral column in every way. One file in eight is joined to itself."""
    found = read_table(path, join=path if path.stat().st_size % 8 == 0 else None)
    assert found.spectra.shape == (len(found), len(found.bands))
    for name in found.facts.columns[-1:]:
        for use in found.labels, found.is_numeric, found.numbers:
            with suppress(InputError):
                use(name)


def spectra(path):
    """Read a spectrometer's file, and check that each spectrum has increasing wavelengths and as many values."""
    for spectrum in read_spectra(path):
        assert (np.diff(spectrum.wavelengths) > 0).all() and len(spectrum.values) == len(spectrum.wavelengths)


def matlab(path):
    """Read a MATLAB file as a cube if it holds one, and otherwise as spectra."""
    (scan if is_cube(path) else spectra)(path)


def targets(folder):
    """Return each target by name: a parser, a file name and valid contents. Helper files are written to ``folder``."""
    (folder / "WLs.txt").write_text("nm\n500\n600\n700\n")
    (folder / "white.hdr").write_text(EXPOSED.replace("20", "10").replace("= 6", "= 0"))
    for name in ("white.raw", "exposed.raw", "library.sli"):
        (folder / name).write_bytes(bytes(range(1, 7)))
    floats, shorts = np.array([5e2, 6e2, 7e2, 8e2], "<f4").tobytes(), np.arange(4, dtype="<i2").tobytes()
    spcs = [spc(0, (0, floats)), spc(0x85, (3, shorts), (4, shorts), exponent=0, axis=floats)]
    spcs += [spc(0xC4, (0, floats * 2)), old_spc([1, 2, 3], 30)]
    own = folder / "centroids.json"
    write_centroids(Centroids(np.array([500.0, 600]), np.eye(2), np.array([True, False]), {1: True}), own)
    points = [
        "##XYDATA=(X++(Y..Y))\n900A0%J1\n700B1jT\n500A9\n",
        "##XYDATA=(X++(Y..Y))\n900,0 0,1 2E1\n700 ? -9999 5\n",
        "##XYPOINTS=(XY..XY)\n9,1;8,2\n7,3 6,4 5,5\n",
    ]
    return {
        "table": (table, "a.csv", [text.encode() for text in TABLES]),
        "asd": (spectra, "a.asd", [asd(b"ASD", 0, "<f4"), asd(b"as7", 2, "<f8")]),
        "sig": (spectra, "a.sig", [SIG.encode()]),
        "sed": (spectra, "a.sed", [SED.encode()]),
        "jcamp": (spectra, "a.jdx", [f"{JCAMP}{each}##END=\n".encode() for each in points]),
        "opus": (spectra, "a.0", [opus()]),
        "columns": (spectra, "b.txt", [text.encode() for text in COLUMNS]),
        "spc": (spectra, "a.spc", spcs),
        "mat": (matlab, "a.mat", mats()),
        "library": (spectra, "library.hdr", [LIBRARY.encode()]),
        "tiff": (scan, "a.tif", tiffs()),
        "labels": (read_labels, "labels.tif", tiffs()[-1:]),
        "polygons": (read_polygons, "a.geojson", [GEOJSON.encode()]),
        "geopackage": (read_polygons, "a.gpkg", [layer(folder / "a.gpkg")]),
        **shapefile_targets(folder),
        "exposure": (lambda path: scan(path, folder / "white.hdr"), "exposed.hdr", [EXPOSED.encode()]),
        "envi": (read_header, "a.hdr", [ENVI.encode()]),
        "psi": (read_header, "a.hdr", [PSI.encode()]),
        "centroids": (
            lambda path: read_centroids(path, 1),
            "a.txt",
            [b'"V1" "V2" "V3"\n"1" 850.5 700 600\n"2" 100 200 300\n'],
        ),
        "pedigree": (
            lambda path: build_pedigree(read_pedigree(path)),
            "p.csv",
            [text.encode() for text in PEDIGREES],
        ),
        "markers": (partial(read_markers, known=["L1", "L2"]), "m.csv", [text.encode() for text in MARKERS]),
        "kinship": (read_kinship, "k.csv", [text.encode() for text in KINSHIP]),
        "centroids-json": (read_centroids, "a.json", [own.read_bytes()]),
    }
