"""The ways to correct for another instrument. Each learns from some of the standards' rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from hsinet.calibration.standards import Standards
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples
from hsinet.inference.corrected import Corrected
from hsinet.solvers.model import TorchModel
from hsinet.training.cross_validation import refuse_diverged
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings

PAIRED, ASSAYED = ("none", "offset", "pds", "refit"), ("none", "bias", "slope")
_HALF_WINDOW = 5  # bands
_PENALTIES = (1e-2, 1e-4, 1e-6)  # of a window's variance: noisy scans need the first, a clean shift the last
_MOST_DOUBLED = 2000  # more training rows average the differences out without a second copy


@dataclass(frozen=True, eq=False)
class Correction:
    """What a method learnt. The answers are ``model(x @ matrix + offset) * slope + bias``."""

    model: TorchModel | Corrected
    matrix: sparse.csr_array  # (new bands, model's bands)
    offset: np.ndarray  # (model's bands,)
    slope: np.ndarray  # (outputs,)
    bias: np.ndarray  # (outputs,)

    @classmethod
    def none(cls, model: TorchModel | Corrected, standards: Standards) -> "Correction":
        """Resampling alone."""
        zeros = np.zeros(model.task.outputs)
        return cls(model, standards.grid.matrix, np.zeros(len(model.task.bands)), zeros + 1, zeros)

    def module(self, standards: Standards, targets: tuple[str, ...]) -> Corrected:
        """The corrected model for some of the targets."""
        task = self.model.task
        kept = np.full(task.outputs, True) if task.classes else [task.targets.index(name) for name in targets]
        vectors = {"offset": self.offset, "slope": self.slope[kept], "bias": self.bias[kept]}
        return Corrected.of(self.model, standards.grid.bands, targets, self.matrix, **vectors)


#: From the correction that changes nothing, and a mask of the rows to learn from.
Method = Callable[[Correction, np.ndarray], Correction]


def methods(standards: Standards, answers: np.ndarray, refit: "Refit | None") -> list[tuple[str, Method]]:
    """The methods that these standards allow, the simplest first. ``answers`` are the uncorrected model's."""
    found: list[tuple[str, Method]] = [("none", lambda none, rows: none)]
    if standards.old is None:
        return found + [
            (name, partial(_line, answers, standards.reference, name == "slope")) for name in ASSAYED[1:]
        ]
    new, old = standards.new, standards.old
    found.append(("offset", lambda none, rows: replace(none, offset=(old - new)[rows].mean(0))))
    found += [("pds", partial(_pds, standards, new, old, penalty)) for penalty in _PENALTIES]
    if refit is not None:
        found.append(("refit", partial(refit.ignoring, standards, new - standards.grid.blurred(old))))
    return found


def _line(
    answers: np.ndarray, lab: np.ndarray, sloped: bool, none: Correction, rows: np.ndarray
) -> Correction:
    """The least-squares line of lab values on answers; with a slope of 1, unless ``sloped``."""
    slope, bias = none.slope.copy(), none.bias.copy()
    for column in np.flatnonzero(~np.isnan(lab[rows]).all(0)):
        known = rows & ~np.isnan(lab[:, column])
        x, y = answers[known, column], lab[known, column]
        if sloped and np.ptp(x) > 0:
            slope[column] = np.cov(x, y)[0, 1] / x.var(ddof=1)
        bias[column] = y.mean() - slope[column] * x.mean()
    return replace(none, slope=slope, bias=bias)


def _pds(
    standards: Standards, new: np.ndarray, old: np.ndarray, penalty: float, none: Correction, rows: np.ndarray
) -> Correction:
    check = standards.grid.old
    blocks = [check.used[part] for part in check.bands[check.used].tissues.values()]
    picking = sparse.eye_array(len(check.bands), format="csr")[np.concatenate(blocks)]
    local = [piecewise(new[rows][:, columns], old[rows][:, columns], penalty) for columns in blocks]
    matrix = picking.T @ sparse.block_diag(local) @ picking
    return replace(none, matrix=none.matrix @ matrix, offset=old[rows].mean(0) - new[rows].mean(0) @ matrix)


def piecewise(new: np.ndarray, old: np.ndarray, penalty: float) -> sparse.csr_array:
    """The banded matrix (bands, bands) from centred ``new`` spectra to centred ``old`` ones.

    Piecewise direct standardisation (Wang, Veltkamp and Kowalski 1991, Analytical Chemistry 63: 2750-2756)
    regresses each old band on a window of new ones. Here a ridge pulls it towards changing nothing.
    """
    bands, width = new.shape[1], 2 * _HALF_WINDOW + 1
    padded = np.pad(new - new.mean(0), ((0, 0), (_HALF_WINDOW, _HALF_WINDOW)))
    windows = sliding_window_view(padded, width, 1).transpose(1, 2, 0)  # (bands, width, rows)
    products = windows @ windows.transpose(0, 2, 1)
    ridge = penalty * np.trace(products, axis1=1, axis2=2)
    products += np.where(ridge > 0, ridge, 1)[:, None, None] * np.eye(width)
    weights = np.linalg.solve(products, windows @ (old - new).T[..., None])[..., 0]
    weights[:, _HALF_WINDOW] += 1
    sources = np.arange(bands)[:, None] + np.arange(width) - _HALF_WINDOW
    real = (sources >= 0) & (sources < bands)
    return sparse.csr_array((weights[real], (sources[real], real.nonzero()[0])), shape=(bands, bands))


@dataclass(frozen=True, eq=False)
class Refit:
    """What it takes to train a task's model again."""

    settings: FitSettings
    samples: Samples

    def ignoring(
        self, standards: Standards, differences: np.ndarray, none: Correction, rows: np.ndarray
    ) -> Correction:
        """Train on spectra that are shifted by the instruments' mean difference, and blurred by its variation.

        Each training row comes twice, with a random difference added and subtracted. For a linear model that is a
        penalty on whatever tells the instruments apart; the same rows serve any other model.
        """
        samples, mean = self.samples, differences[rows].mean(0)
        draws = np.random.default_rng(0).standard_normal((len(samples.x), rows.sum()))
        noise = draws @ (differences[rows] - mean) / np.sqrt(rows.sum() - 1)
        x = standards.grid.blurred(samples.x) + mean
        copies = [x + noise] if len(x) > _MOST_DOUBLED else [x + noise, x - noise]
        y, groups = np.tile(samples.y, (len(copies), 1)), np.tile(samples.groups, len(copies))
        samples = replace(samples, x=np.vstack(copies), y=y, groups=groups)
        state = (
            Dispatcher().fit_members(self.settings, samples, [Member(np.ones(len(y), bool))], [0]).states[0]
        )
        refuse_diverged(self.settings.spec.name, state, [])
        return replace(none, model=self.settings.spec.build(samples.task, state))
