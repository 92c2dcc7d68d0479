"""The extract, review and convert commands."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hsinet
from hsinet.cli.flags import ConfigDir, Overwrite
from hsinet.errors import InputError

app = typer.Typer()

White = Annotated[Path | None, Option(metavar="FILE", help="The white reference (default: found by name).")]
Dark = Annotated[Path | None, Option(metavar="FILE", help="The dark reference (default: found by name).")]
MaskFile = Annotated[
    Path | None, Option(metavar="PATH", help="A label image, or a folder with one per scan.")
]
CentroidFile = Annotated[Path | None, Option(metavar="FILE", help="Labelled centroids for roi=seedlings.")]


def files_and_settings(words: list[str]) -> tuple[list[str], list[str]]:
    """Part the arguments. One that names a file is a file, even with ``=`` in its name."""
    settings = [word for word in words if re.match(r"[+~]*[\w.@]+=", word) and not Path(word).exists()]
    return [word for word in words if word not in settings], settings


@app.command()
def extract(
    scans: Annotated[
        list[str],
        Argument(
            metavar="SCAN... [KEY=VALUE]...",
            help="Cubes, photographs, spectrometer files or folders; roi=whole, mask, seedlings, disc and so on.",
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The table to write: CSV, TSV, Excel or Parquet.")],
    white: White = None,
    dark: Dark = None,
    mask: MaskFile = None,
    centroids: CentroidFile = None,
    id_pattern: Annotated[
        str | None, Option(metavar="TEXT", help="Columns from file names, such as '{family}_{id}_*'.")
    ] = None,
    overwrite: Overwrite = False,
    config_dir: ConfigDir = None,
) -> None:
    """Turn scans into a table of spectra. Run it again to read only what is left."""
    from hsinet.progress import command_line

    files, overrides = files_and_settings(scans)
    if not files:
        raise InputError("Name at least one scan, or a folder of them.")
    result = hsinet.extract(
        files,
        out=out,
        white=white,
        dark=dark,
        mask=mask,
        centroids=centroids,
        id_pattern=id_pattern,
        overrides=overrides,
        overwrite=overwrite,
        config_dir=config_dir,
    )
    print(f"Wrote {out}.")
    if result.contact_sheet:
        print(f"Check the masks in {result.contact_sheet}, and correct them with:")
        print(f"  {command_line('review', out)}")
    if result.failures:
        raise InputError(f"{out} lacks the files named above. Mend them and run the same command again.")


@app.command()
def review(
    file: Annotated[Path, Argument(metavar="FILE", help="The table that extract wrote.")],
    port: Annotated[int, Option(min=0, max=65535, help="The local port (default: a free one).")] = 0,
    browser: Annotated[bool, Option(help="Open the page in your browser.")] = True,
    config_dir: ConfigDir = None,
) -> None:
    """Check and correct the masks in a local page. The table changes as you work."""
    hsinet.review(file, port=port, browser=browser, config_dir=config_dir)


@app.command()
def convert(
    scan: Annotated[Path, Argument(metavar="SCAN", help="A PSI cube: its header or its data file.")],
    out: Annotated[Path, Option(metavar="FILE.hdr", help="The ENVI header; the data go to FILE.img.")],
    overwrite: Overwrite = False,
) -> None:
    """Copy a PSI, TIFF or MATLAB cube to ENVI, for other programs. hsinet itself reads them all."""
    from hsinet.formats.cubes import files

    files.convert(scan, out=out, overwrite=overwrite)
    print(f"Wrote {out} and {out.with_suffix('.img')}.")
