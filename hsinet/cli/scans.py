"""The command line of ``extract``, ``review`` and ``convert``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import hsinet
from hsinet.cli import flags
from hsinet.cli.flags import flag, split_files_and_settings, with_flags
from hsinet.errors import InputError, first_few
from hsinet.progress import command_line

app = Typer()
PLOTS = {
    "plots": flag(
        "FILE",
        "The polygons of field plots on a mosaic: GeoJSON, GeoPackage, or a shapefile (it may be zipped).",
        Path,
    ),
    "plot_id": flag(
        "FIELD", "The attribute of --plots that names each plot (default: id). Write A:B to join two."
    ),
}


@app.command()
@with_flags(
    flags.SCANS,
    PLOTS,
    flags.OVERWRITE,
    flags.CONFIG_DIR,
    id_pattern=flag("TEXT", "Make columns from the parts of each file name, such as '{family}_{id}_*'."),
)
def extract(
    scans: Annotated[
        list[str],
        Argument(
            metavar="SCAN|KEY=VALUE",
            help="Cubes, photographs, spectrometer files, or folders of them. The setting roi= chooses the pixels "
            "to average: auto, whole, foreground, mask, objects, seedlings, disc or plots.",
        ),
    ],
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="The table to write: CSV, TSV, Excel or Parquet. With FILE.hdr, the indices= are written as maps.",
        ),
    ],
    **given: Any,
) -> None:
    """Turn scans into a table of spectra.

    If you run it again, it reads only the scans that are new, changed or unfinished.
    """
    files, overrides = split_files_and_settings(scans)
    if not files:
        raise InputError("Name at least one scan, or a folder of them.")
    result = hsinet.extract(files, out=out, overrides=overrides, **given)
    print(f"Wrote {first_few(result.maps or [out])}.")
    # The contact sheet is an overview of the scans with their masks.
    if result.contact_sheet and given["plots"]:
        print(f"Check the plots in {result.contact_sheet}.")
    elif result.contact_sheet:
        print(f"Check the masks in {result.contact_sheet}, and correct them with:")
        print(f"  {command_line('review', out)}")
    if result.failures:
        raise InputError(
            f"The files named above could not be read, so {out} has no rows for them. "
            "Correct them and run the same command again."
        )


@app.command()
@with_flags(flags.CONFIG_DIR)
def review(
    file: Annotated[Path, Argument(metavar="FILE", help="The table that extract wrote.")],
    port: Annotated[int, Option(min=0, max=65535, help="The local port (default: a free one).")] = 0,
    browser: Annotated[bool, Option(help="Open the page in your browser.")] = True,
    **given: Any,
) -> None:
    """Check and correct the masks of extract in your browser.

    The page runs on this computer. The table is updated as you work.
    """
    hsinet.review(file, port=port, browser=browser, **given)


@app.command()
@with_flags(
    flags.OVERWRITE,
    band_axis=flag(
        "AXIS", "first or last: the axis of a TIFF that holds the bands, if the file does not say."
    ),
)
def convert(
    scan: Annotated[Path, Argument(metavar="SCAN", help="The cube: its header or its data file.")],
    out: Annotated[
        Path, Option(metavar="FILE.hdr", help="The ENVI header to write. The data go to FILE.img.")
    ],
    **given: Any,
) -> None:
    """Copy a PSI, TIFF or MATLAB cube to ENVI format.

    This is for other programs. hsinet reads all of these formats directly.
    """
    hsinet.convert(scan, out=out, **given)
    print(f"Wrote {out} and {out.with_suffix('.img')}.")
