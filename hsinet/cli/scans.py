"""The flags and printed lines of the commands that read scans."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import hsinet
from hsinet.cli import flags
from hsinet.cli.flags import files_and_settings, flag, with_flags
from hsinet.errors import InputError, some
from hsinet.progress import command_line

app = Typer()
PLOTS = {
    "plots": flag("FILE", "A mosaic's plots: GeoJSON, a shapefile (zipped too) or a GeoPackage.", Path),
    "plot_id": flag("FIELD", "The polygons' field that names each plot (default: id). a:b joins two."),
}


@app.command()
@with_flags(
    flags.SCANS,
    PLOTS,
    flags.OVERWRITE,
    flags.CONFIG_DIR,
    id_pattern=flag("TEXT", "Columns from file names, such as '{family}_{id}_*'."),
)
def extract(
    scans: Annotated[
        list[str],
        Argument(
            metavar="SCAN... [KEY=VALUE]...",
            help="Cubes, photographs, spectrometer files or folders; roi=whole, mask, seedlings, disc and so on.",
        ),
    ],
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="The table to write: CSV, TSV, Excel or Parquet. FILE.hdr maps the indices= instead.",
        ),
    ],
    **given: Any,
) -> None:
    """Turn scans into a table of spectra. Run it again to read only what is left."""
    files, overrides = files_and_settings(scans)
    if not files:
        raise InputError("Name at least one scan, or a folder of them.")
    result = hsinet.extract(files, out=out, overrides=overrides, **given)
    print(f"Wrote {some(result.maps or [out])}.")
    if result.contact_sheet and given["plots"]:
        print(f"Check the plots in {result.contact_sheet}.")
    elif result.contact_sheet:
        print(f"Check the masks in {result.contact_sheet}, and correct them with:")
        print(f"  {command_line('review', out)}")
    if result.failures:
        raise InputError(f"{out} lacks the files named above. Correct them and run the same command again.")


@app.command()
@with_flags(flags.CONFIG_DIR)
def review(
    file: Annotated[Path, Argument(metavar="FILE", help="The table that extract wrote.")],
    port: Annotated[int, Option(min=0, max=65535, help="The local port (default: a free one).")] = 0,
    browser: Annotated[bool, Option(help="Open the page in your browser.")] = True,
    **given: Any,
) -> None:
    """Check and correct the masks in a local page. The table changes as you work."""
    hsinet.review(file, port=port, browser=browser, **given)


@app.command()
@with_flags(
    flags.OVERWRITE, band_axis=flag("AXIS", "first or last, if a TIFF does not say where its bands are.")
)
def convert(
    scan: Annotated[Path, Argument(metavar="SCAN", help="The cube: its header or its data file.")],
    out: Annotated[Path, Option(metavar="FILE.hdr", help="The ENVI header; the data go to FILE.img.")],
    **given: Any,
) -> None:
    """Copy a PSI, TIFF or MATLAB cube to ENVI, for other programs. hsinet itself reads them all."""
    hsinet.convert(scan, out=out, **given)
    print(f"Wrote {out} and {out.with_suffix('.img')}.")
