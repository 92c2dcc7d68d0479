"""The corrections that transfer a model to another instrument. Each is fitted on some rows of the standards."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from hsinet.calibration.standards import Standards
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.inference.corrected import CorrectedModel
from hsinet.solvers.model import TorchModel
from hsinet.training.cross_validation import refuse_diverged
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

PAIRED_METHODS = ("none", "offset", "pds", "refit")  # for standards that both instruments scanned
LAB_METHODS = ("none", "bias", "slope")  # for standards with lab values
_HALF_WINDOW = 5  # PDS uses this many bands on each side of a band
# The ridge penalties of PDS, as shares of a window's variance. Noisy scans need the first, and a clean shift the last.
_PENALTIES = (1e-2, 1e-4, 1e-6)
# With more training rows, a refit's random differences cancel without a mirrored copy.
_MAX_DOUBLED_ROWS = 2000


@dataclass(frozen=True, eq=False)
class Correction:
    """A fitted correction for a new instrument. It predicts ``model(x @ matrix + offset) * slope + bias``."""

    model: TorchModel | CorrectedModel
    matrix: sparse.csr_array  # (new bands, model's bands)
    offset: np.ndarray  # (model's bands,)
    slope: np.ndarray  # (outputs,)
    bias: np.ndarray  # (outputs,)

    @classmethod
    def identity(cls, model: TorchModel | CorrectedModel, standards: Standards) -> "Correction":
        """Return the correction that only resamples the new instrument's spectra to the model's bands."""
        zeros = np.zeros(model.task.outputs)
        return cls(model, standards.grid.matrix, np.zeros(len(model.task.bands)), zeros + 1, zeros)

    def to_model(self, standards: Standards, targets: tuple[str, ...]) -> CorrectedModel:
        """Return the corrected model as a torch module that predicts ``targets``."""
        task = self.model.task
        kept = np.full(task.outputs, True) if task.classes else [task.targets.index(name) for name in targets]
        vectors = {"offset": self.offset, "slope": self.slope[kept], "bias": self.bias[kept]}
        return CorrectedModel.from_matrix(self.model, standards.grid.bands, targets, self.matrix, **vectors)


#: A function that fits a correction, given the identity correction and a mask of the standards' rows to fit on.
Method = Callable[[Correction, np.ndarray], Correction]


def available_methods(
    standards: Standards, predicted: np.ndarray, refit: "Refit | None"
) -> list[tuple[str, Method]]:
    """Return the named corrections for a new instrument that the standards (transfer samples) allow, simplest first.

    With lab values only, the predictions get a ``bias``, or a bias and a ``slope``. With scans from both instruments,
    the spectra get an ``offset`` or piecewise direct standardisation (``pds``), or the model is trained again
    (``refit``).

    Args:
        standards: The standards of one task.
        predicted: (rows, outputs) the uncorrected model's predictions for the new scans.
        refit: What is needed to train the model again, if that is possible.
    """
    methods: list[tuple[str, Method]] = [("none", lambda identity, rows: identity)]
    if standards.old is None:
        methods.append(("bias", partial(_fit_line, predicted, standards.reference, False)))
        methods.append(("slope", partial(_fit_line, predicted, standards.reference, True)))
        return methods
    new = standards.new
    old = standards.old
    methods.append(("offset", lambda identity, rows: replace(identity, offset=(old - new)[rows].mean(0))))
    methods += [("pds", partial(_fit_pds, standards, new, old, penalty)) for penalty in _PENALTIES]
    if refit is not None:
        differences = new - standards.grid.at_new_resolution(old)
        methods.append(("refit", partial(refit.fit_with_differences, standards, differences)))
    return methods


def _fit_line(
    predicted: np.ndarray, lab: np.ndarray, fit_slope: bool, identity: Correction, rows: np.ndarray
) -> Correction:
    """Fit a bias, and a slope if ``fit_slope``, by least squares of the ``lab`` values on the ``predicted`` ones.

    Both are (rows, outputs), and only the samples in the mask ``rows`` are used. The result is ``identity``, the
    correction that changes nothing, with this slope and bias.
    """
    slope = identity.slope.copy()
    bias = identity.bias.copy()
    for column in np.flatnonzero(~np.isnan(lab[rows]).all(0)):
        known = rows & ~np.isnan(lab[:, column])
        x = predicted[known, column]
        y = lab[known, column]
        if fit_slope and np.ptp(x) > 0:
            slope[column] = np.cov(x, y)[0, 1] / x.var(ddof=1)
        bias[column] = y.mean() - slope[column] * x.mean()
    return replace(identity, slope=slope, bias=bias)


def _fit_pds(
    standards: Standards,
    new: np.ndarray,
    old: np.ndarray,
    penalty: float,
    identity: Correction,
    rows: np.ndarray,
) -> Correction:
    """Fit piecewise direct standardisation (PDS), which maps the new instrument's spectra to the old one's.

    Each tissue is fitted alone, on the standards (samples scanned on both instruments) in the mask ``rows``. The map is
    applied after ``identity``, the correction that only resamples to the model's bands.

    ``new`` and ``old`` (rows, model's bands) are the standards' spectra on the two instruments.
    """
    check = standards.grid.old
    blocks = [check.used[part] for part in check.bands[check.used].tissues.values()]
    selection = sparse.eye_array(len(check.bands), format="csr")[np.concatenate(blocks)]
    local = [pds_matrix(new[rows][:, columns], old[rows][:, columns], penalty) for columns in blocks]
    matrix = selection.T @ sparse.block_diag(local) @ selection
    offset = old[rows].mean(0) - new[rows].mean(0) @ matrix
    return replace(identity, matrix=identity.matrix @ matrix, offset=offset)


def pds_matrix(new: np.ndarray, old: np.ndarray, penalty: float) -> sparse.csr_array:
    """Return the banded matrix (bands, bands) that maps centred ``new`` spectra to centred ``old`` spectra.

    Piecewise direct standardisation (Wang, Veltkamp and Kowalski 1991, Analytical Chemistry 63: 2750-2756) regresses
    each old band on a window of new bands. Here a ridge ``penalty``, given as a share of the window's variance, shrinks
    the matrix towards the identity. Both inputs are (standards, bands).
    """
    bands = new.shape[1]
    width = 2 * _HALF_WINDOW + 1
    padded = np.pad(new - new.mean(0), ((0, 0), (_HALF_WINDOW, _HALF_WINDOW)))
    windows = sliding_window_view(padded, width, 1).transpose(1, 2, 0)  # (bands, width, rows)
    products = windows @ windows.transpose(0, 2, 1)
    ridge = penalty * np.trace(products, axis1=1, axis2=2)
    products += np.where(ridge > 0, ridge, 1)[:, None, None] * np.eye(width)
    weights = np.linalg.solve(products, windows @ (old - new).T[..., None])[..., 0]
    weights[:, _HALF_WINDOW] += 1
    sources = np.arange(bands)[:, None] + np.arange(width) - _HALF_WINDOW
    in_range = (sources >= 0) & (sources < bands)
    return sparse.csr_array(
        (weights[in_range], (sources[in_range], in_range.nonzero()[0])), shape=(bands, bands)
    )


@dataclass(frozen=True, eq=False)
class Refit:
    """The settings and the training data with which a task's model is trained again for a new instrument."""

    settings: FitSettings
    samples: Samples

    def fit_with_differences(
        self, standards: Standards, differences: np.ndarray, identity: Correction, rows: np.ndarray
    ) -> Correction:
        """Train the model again, on training spectra with the differences between the instruments added.

        Each training spectrum gets the mean difference, and is used twice: with a random difference added, and with it
        subtracted. For a linear model, this penalises whatever tells the instruments apart.

        Args:
            standards: The paired standards.
            differences: (rows, model's bands) each standard's new spectrum minus its old spectrum.
            identity: The correction that only resamples.
            rows: A mask of the standards whose differences are used.
        """
        samples = self.samples
        mean = differences[rows].mean(0)
        draws = np.random.default_rng(0).standard_normal((len(samples.x), rows.sum()))
        noise = draws @ (differences[rows] - mean) / np.sqrt(rows.sum() - 1)
        x = standards.grid.at_new_resolution(samples.x) + mean
        copies = [x + noise] if len(x) > _MAX_DOUBLED_ROWS else [x + noise, x - noise]
        y = np.tile(samples.y, (len(copies), 1))
        groups = np.tile(samples.groups, len(copies))
        unlabelled = samples.unlabelled
        if unlabelled:  # these spectra must look like the new instrument's too
            unlabelled = replace(
                unlabelled,
                x=standards.grid.at_new_resolution(unlabelled.x) + mean,
                row_units=np.tile(unlabelled.row_units, len(copies)),
            )
        samples = replace(samples, x=np.vstack(copies), y=y, groups=groups, unlabelled=unlabelled)
        all_rows = Member(np.ones(len(y), bool))
        state = Dispatcher().fit_members(self.settings, samples, [all_rows], [0]).states[0]
        refuse_diverged(self.settings.spec.name, state, [])
        return replace(identity, model=self.settings.spec.build(samples.task, state))
