"""The steps that turn treated spectra into a network's input: standardising, and principal components."""

from dataclasses import dataclass

from torch import Tensor

from hsinet.numerics.pca import principal_components
from hsinet.numerics.scaling import Moments, inverse_sd
from hsinet.preprocessing.step import Learnt, Step

WHITENING, SPECTRA_WHITENING, LENGTH = 0.2, 0.5, 4.0


@dataclass
class Standardise(Step):
    """Centring of each band and, with ``scale``, division by its SD. A constant band becomes zero."""

    scale: bool

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        if (
            len(train) == 1 and not train.all()
        ):  # other rows would touch the rounding, which whitening magnifies
            x, train = x[:, train[0]], train[:, train[0]]
        moments = Moments(x.squeeze(0))
        mean, variance = moments(train)
        return {"mean": mean + moments.origin.squeeze(-2), "gain": inverse_sd(variance, self.scale)}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return (x - learnt["mean"][:, None].to(x.dtype)).mul_(learnt["gain"][:, None].to(x.dtype))


@dataclass
class PrincipalComponents(Step):
    """The scores of standardised spectra on ``count`` principal axes; zero beyond the training rows' rank.

    The axes share one length, at which the scores' mean variance is that of the bands. If ``whitened``, each score
    is instead divided by a power of its SD, and all are scaled together to a root mean square length of 4.
    """

    count: int
    whitened: bool = False
    linear = True

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        axes = x.new_zeros(len(train), x.shape[-1], self.count)
        for member, rows in enumerate(train):
            found, variances = principal_components(x[member, rows], self.count)
            gains = whitening(variances) if self.whitened else (self.count / x.shape[-1]) ** 0.5
            axes[member, :, : found.shape[1]] = found * gains
        return {"axes": axes}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        return x @ learnt["axes"].to(x.dtype)


@dataclass
class WhitenedSpectra(Step):
    """Standardised spectra rebuilt from ``count`` partly whitened principal components, with a mean variance of 1.

    Faint components become large enough to learn from, while neighbouring bands stay neighbours.
    """

    count: int
    linear = True

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        axes, gains = x.new_zeros(len(train), x.shape[-1], self.count), x.new_zeros(len(train), 1, self.count)
        for member, rows in enumerate(train):
            found, variances = principal_components(x[member, rows], self.count)
            axes[member, :, : len(variances)] = found
            gains[member, 0, : len(variances)] = whitening(variances, SPECTRA_WHITENING)
        return {"axes": axes, "axis_gains": gains * (x.shape[-1] ** 0.5 / LENGTH)}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        axes = learnt["axes"].to(x.dtype)
        return (x @ axes * learnt["axis_gains"].to(x.dtype)) @ axes.mT


def whitening(variances: Tensor, power: float = WHITENING) -> Tensor:
    """The factors on scores of these variances that even them out in part, and give them a length of ``LENGTH``."""
    gains = variances ** (-power / 2)
    return gains * LENGTH / (variances * gains.square()).sum().sqrt()
