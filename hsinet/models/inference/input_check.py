"""The check on new spectra before a fitted model sees them: bands are matched, and the scale is checked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np
from scipy import sparse

from hsinet.errors import InputError, some
from hsinet.evaluation.domain import LEVEL_RATIO, Domain
from hsinet.formats.bands import Bands
from hsinet.formats.interpolation import interpolation
from hsinet.formats.tables import Table
from hsinet.formats.tissues import empty_tissues, with_stand_ins
from hsinet.models.base import as_tensor

# What the spectra may be, what the model then learnt from, and the cure in words and in arithmetic.
_MIX_UPS: list[tuple[str, str, str, Callable[[np.ndarray], np.ndarray]]] = [
    ("percent", "fractions", "Divide them by 100", lambda x: x / 100),
    ("fractions", "percent", "Multiply them by 100", lambda x: x * 100),
    ("absorbance", "reflectance as fractions", "Convert them with R = 10^-A", lambda x: 10.0**-x),
    ("absorbance", "reflectance in percent", "Convert them with R = 100 × 10^-A", lambda x: 100 * 10.0**-x),
    ("reflectance", "absorbance", "Convert them with A = -log10(R)", lambda x: -np.log10(x)),
    (
        "reflectance in percent",
        "absorbance",
        "Convert them with A = -log10(R / 100)",
        lambda x: 2 - np.log10(x),
    ),
]


@dataclass(frozen=True, eq=False)
class InputCheck:
    """A model's bands and applicability domain, against which new spectra are checked."""

    bands: Bands  # what the model takes
    used: np.ndarray  # those of its columns that it looks at
    domain: Domain  # over the used columns

    @classmethod
    def fit(cls, bands: Bands, used: np.ndarray, x: np.ndarray, groups: np.ndarray) -> "InputCheck":
        return cls(bands, used, Domain.fit(x if len(used) == len(bands) else x[:, used], groups))

    def arrays(self) -> dict[str, np.ndarray]:
        """What :meth:`restored` needs beside the bands."""
        return {"used": self.used, **asdict(self.domain)}

    @classmethod
    def restored(cls, bands: Bands, arrays: Mapping[str, np.ndarray]) -> "InputCheck":
        """Raises ValueError or IndexError if the arrays do not suit the bands."""
        renamed = {"spread": "std"}  # since version 1
        domain = Domain(**{renamed.get(name, name): arrays[name] for name in arrays if name != "used"})
        input_check = cls(bands, arrays["used"], domain)
        input_check.domain.distance(np.zeros((1, len(bands[input_check.used]))))
        return input_check

    def matching(self, given: Bands, source: str) -> sparse.csr_array:
        """The matrix (given bands, model's bands) that matches by tissue and wavelength; unused bands get 0."""
        wanted = self.bands[self.used]
        offered = {name.casefold(): part for name, part in given.tissues.items()}
        rows, columns, entries = [], [], []
        for tissue, part in wanted.tissues.items():
            found = offered.get(tissue.casefold())
            if (
                found is None
                and len(offered) == len(wanted.tissues) == 1
                and not (tissue and "" not in offered)
            ):
                found = slice(0, len(given))  # one spectrum on each side, and no two names to disagree
            if found is None:
                needs = (
                    f"the {tissue} spectrum, named like {wanted[part].headers[0]}"
                    if tissue
                    else "one spectrum"
                )
                has = some(filter(None, given.tissues)) or "one without a tissue's name"
                raise InputError(f"The model needs {needs}. {source} has {has}.")
            block = interpolation(given.wavelengths[found], wanted.wavelengths[part], source).tocoo()
            rows.append(block.row + found.start)
            columns.append(self.used[part][block.col])
            entries.append(block.data)
        places = np.concatenate(rows), np.concatenate(columns)
        return sparse.csr_array((np.concatenate(entries), places), shape=(len(given), len(self.bands)))

    def admit(self, table: Table, matching: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
        """The table's matched spectra, and their rows: all but those that lack a tissue that the model needs."""
        x, rows = matched(table.spectra, matching), np.arange(len(table))
        if not (whole := as_tensor(x).sum(1).isfinite().numpy()).all():
            read = np.unique(matching.nonzero()[0])
            spectra, bands = table.spectra[:, read], table.bands[read]
            replace(table, spectra=with_stand_ins(spectra, bands), bands=bands).require_spectra()
            for tissue, empty in empty_tissues(spectra, bands).items():
                if count := np.count_nonzero(empty):
                    what = f"{tissue} spectrum".strip()
                    table.note(f"{count:,} rows have no {what}, and so no prediction that needs it.")
            x, rows = x[whole], rows[whole]
        if matching.nnz > len(self.used):
            table.note(
                f"The bands of {table.source} differ from the model's, and were resampled by wavelength."
            )
        if len(x):
            self.check_scale(x, table.source)
        return x, rows

    def check_scale(self, x: np.ndarray, source: str) -> None:
        """Refuse matched spectra (rows, bands) that are in another unit than the training spectra."""
        sample, mean = x[:: math.ceil(len(x) / 64), self.used], self.domain.mean
        if np.median(self.domain.distance(sample)) <= 1:
            return
        usual = np.median(sample, axis=0)
        with np.errstate(all="ignore"):
            converted = np.nan_to_num([usual, *(convert(usual) for *_, convert in _MIX_UPS)])
            as_given, *misfits = np.linalg.norm(converted - mean, axis=1) / np.linalg.norm(mean)
            best = int(np.argmin(misfits))
            alike = len(mean) < 3 or np.corrcoef(converted[best + 1], mean)[0, 1] > 0.8
            size = np.median(np.linalg.norm(sample, axis=1))  # centred spectra's median is near zero
            ratio = size / np.linalg.norm(np.hypot(mean, self.domain.std))
        if alike and misfits[best] < min(0.4, as_given / 3):  # the conversion gives the training spectra back
            given, learnt, cure, _ = _MIX_UPS[best]
            raise InputError(
                f"The spectra in {source} look like {given}, but the model learnt from {learnt}. {cure}."
            )
        if not 1 / LEVEL_RATIO < ratio < LEVEL_RATIO:
            raise InputError(
                f"The spectra in {source} are {ratio:.3g} times as large as the training spectra. They are on "
                "another scale, such as percent against fractions or raw counts against reflectance. Convert them."
            )

    def distance(self, x: np.ndarray) -> np.ndarray:
        """(rows,) how far matched spectra are from the training set; its limit is 1."""
        return self.domain.distance(x if len(self.used) == len(self.bands) else x[:, self.used])

    def outside(self, x: np.ndarray) -> np.ndarray:
        """(rows,) which matched spectra are unlike the training set."""
        return self.distance(x) > 1


def matched(x: np.ndarray, matching: sparse.csr_array) -> np.ndarray:
    """``x @ matching``, without a copy where the bands are a run of the given ones."""
    rows, columns = matching.nonzero()
    if matching.nnz == matching.shape[1] and (rows - columns == rows[0]).all():
        return x[:, rows[0] : rows[-1] + 1]
    return np.ascontiguousarray(x @ matching.astype(x.dtype))
