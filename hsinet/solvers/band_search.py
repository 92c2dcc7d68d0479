"""Select the few bands from which a ridge regression predicts best, for many training sets and penalties at once.

Bands are added one by one (forward selection). After each addition, chosen bands are exchanged for others as long as
that lowers the penalised sum of squares, because in spectra a band often helps only together with a second one. A
few matrix products score all possible additions or exchanges. No matrix of bands × bands is made.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hsinet.numerics.arrays import Moments, centre_targets, inverse_sd

_MIN_GAIN = 1e-9  # the fraction of a target's variance that an exchange must explain, to rule out rounding
_NEIGHBOUR_PENALTY = (
    1e4  # subtracted from the gain of a band that is too near a chosen one; above any real gain
)
_MAX_EXCHANGES = 30  # after each added band, to limit the time


@dataclass(frozen=True, eq=False)
class Targets:
    """Target columns that have values in the same rows."""

    y: Tensor  # (rows, outputs), NaN in the other rows
    classes: bool = False  # whether they are one target's one-hot classes


class _Regression:
    """The correlations from which ridge regressions on any few bands can be computed.

    A member is one of several fits, each with its own training rows and penalty. Bands and targets are standardised on
    each member's training rows. ``with_targets`` holds the correlations of all bands with the targets, and
    ``with_chosen`` those with the bands that were chosen so far.
    """

    def __init__(self, moments: Moments, targets: Targets, train: Tensor, penalty: Tensor) -> None:
        """Standardise on each fit's rows, which ``train`` (fits, rows) marks, and correlate bands with targets."""
        train = train & ~targets.y[:, 0].isnan()
        self.x = moments.x
        self.penalty = penalty[:, None]
        self.weights = train.double() / (train.sum(1, keepdim=True) - 1).clamp(min=1)
        self.mean, variance = moments(train)
        self.gain = inverse_sd(variance)  # (members, bands), 0 for a constant band
        deviations, _, y_variance = centre_targets(targets.y, train)
        if targets.classes:  # all classes together count as one target
            y_variance = y_variance * y_variance.shape[1]
        scaled = deviations * inverse_sd(y_variance)[..., None] * self.weights[:, None]
        self.with_targets = (scaled @ self.x) * self.gain[:, None]  # (members, outputs, bands)
        self.with_chosen = self.x.new_zeros(len(train), 0, self.x.shape[1])  # (members, chosen, bands)

    def correlations(self, members: Tensor, band: Tensor) -> Tensor:
        """Return the correlations (members, bands) of one ``band`` (members,) for each member with all bands.

        ``members`` are the numbers of the fits, each of which uses its own training rows.
        """
        centred = self.x.T[band] - self.mean[members, band, None]
        weighted = centred * self.weights[members] * self.gain[members, band, None]
        return (weighted @ self.x) * self.gain[members]

    def gains(self, members: Tensor, chosen: Tensor, exchange: bool) -> Tensor:
        """Return how much each band would lower the penalised sum of squares, given the ``chosen`` (members, count).

        ``members`` are the numbers of the fits to consider, and ``chosen`` has each fit's present bands.

        Returns:
            (members, 1, bands) for adding a band. With ``exchange``, (members, count, bands) for replacing each
            chosen band.
        """
        with_chosen = self.with_chosen[members]
        with_targets = self.with_targets[members]
        penalty = self.penalty[members]
        ridge = penalty[..., None] * torch.eye(chosen.shape[1], dtype=penalty.dtype)
        inverse = torch.linalg.inv(_select_columns(with_chosen, chosen) + ridge)
        slopes = inverse @ _select_columns(with_targets, chosen).mT  # (members, count, outputs)
        band_slopes = inverse @ with_chosen  # each band regressed on the chosen ones
        # Each band's residual, after regression on the chosen bands: its covariances with the targets, and variance.
        covariance = with_targets - slopes.mT @ with_chosen
        variance = (1 + penalty - (with_chosen * band_slopes).sum(1)).maximum(penalty)[:, None]
        explained = covariance.square().sum(1, keepdim=True)
        if not exchange:
            return explained / variance
        # Update the residual covariance and variance for the removal of each chosen band.
        diagonal = inverse.diagonal(dim1=1, dim2=2)[..., None]
        lost = slopes.square().sum(2, keepdim=True) / diagonal
        restored = band_slopes / diagonal
        explained = explained + restored * (2 * slopes @ covariance + band_slopes * lost)
        return explained / (variance + restored * band_slopes) - lost


def search_bands(
    x: Tensor, targets: Sequence[Targets], train: Tensor, penalty: Tensor, most: int, too_near: Tensor
) -> Iterator[Tensor]:
    """Yield each member's best bands, as column numbers (members, count), for each count from 1 to ``most``.

    A member is one ridge regression, with its own training rows and penalty. Bands are added one by one, and then
    exchanged for others while that improves the fit.

    Args:
        x: (rows, bands) float64.
        targets: What the bands must predict. All targets count equally.
        train: (members, rows) bool. Other rows are not used.
        penalty: (members,) on standardised bands, as a share of a band's variance. It must be above 0.
        most: The largest number of bands to choose. It must not exceed the number of bands in ``x``.
        too_near: (bands, 2) the first and the last column that may not be chosen beside each band. Such columns
            are chosen only if no others are left.
    """
    moments = Moments(x)
    regressions = [_Regression(moments, part, train, penalty) for part in targets]
    all_members = torch.arange(len(train))
    columns = torch.arange(x.shape[1])
    chosen = torch.zeros(len(train), 0, dtype=torch.long)

    def best_move(members: Tensor, exchange: bool) -> tuple[Tensor, Tensor]:
        """Return each fit's largest gain from adding or exchanging one band, and its flat index in (count, bands)."""
        taken = chosen[members]
        gains = regressions[0].gains(members, taken, exchange)
        for regression in regressions[1:]:
            gains += regression.gains(members, taken, exchange)
        first, last = too_near[taken].split(1, 2)
        is_near = (first <= columns) & (columns <= last)  # (members, count, bands)
        neighbours = is_near.sum(1, keepdim=True, dtype=torch.uint8)
        gains = gains.where(neighbours == (is_near if exchange else 0), gains - _NEIGHBOUR_PENALTY)
        gains.scatter_(2, taken[:, None].expand(-1, gains.shape[1], -1), -torch.inf)
        return gains.flatten(1).max(1)

    for count in range(1, most + 1):
        band = best_move(all_members, exchange=False)[1]
        chosen = torch.column_stack([chosen, band])
        for regression in regressions:
            added = regression.correlations(all_members, band)[:, None]
            regression.with_chosen = torch.cat([regression.with_chosen, added], 1)
        members = all_members
        for _ in range(_MAX_EXCHANGES if count > 1 else 0):
            gain, move = best_move(members, exchange=True)
            improves = gain > _MIN_GAIN
            members = members[improves]
            if not len(members):
                break
            place, band = torch.unravel_index(move[improves], (count, x.shape[1]))
            chosen[members, place] = band
            for regression in regressions:
                regression.with_chosen[members, place] = regression.correlations(members, band)
        yield chosen.sort(1).values


def predict_from_bands(x: Tensor, targets: Targets, train: Tensor, penalty: Tensor, chosen: Tensor) -> Tensor:
    """Fit each member on only its ``chosen`` columns (members, count), and predict (members, rows, outputs).

    A member is one fit, with its own ``train`` rows and ``penalty``. Numbers come from the ridge regression. Class
    probabilities come from a linear discriminant with the same penalty.
    """
    train = train & ~targets.y[:, 0].isnan()
    degrees_of_freedom = (train.sum(1) - 1).clamp(min=1)[:, None, None]
    values = x.T[chosen].mT
    z, centre, variance = centre_targets(values, train)  # z is (members, count, rows), and 0 outside training
    gain = inverse_sd(variance)
    z = z * gain[..., None]
    values = (values - centre[:, None]) * gain[:, None]
    deviations, mean, _ = centre_targets(targets.y, train)
    products = z @ z.mT / degrees_of_freedom + penalty[:, None, None] * torch.eye(
        chosen.shape[1], dtype=x.dtype
    )
    with_targets = z @ deviations.mT / degrees_of_freedom
    if not targets.classes:
        return values @ torch.linalg.solve(products, with_targets) + mean[:, None]
    priors = mean[:, None]
    to_population_variance = degrees_of_freedom / (degrees_of_freedom + 1)
    class_means = to_population_variance * with_targets / priors.clamp(min=1e-12)
    within_classes = to_population_variance * (products - with_targets @ class_means.mT)
    slopes = torch.linalg.solve(within_classes, class_means)
    return (values @ slopes - (class_means * slopes).sum(1, keepdim=True) / 2 + priors.log()).softmax(-1)


def _select_columns(values: Tensor, columns: Tensor) -> Tensor:
    """Select each fit's own ``columns`` (fits, count) from ``values`` (fits, any, bands)."""
    return values.gather(2, columns[:, None].expand(-1, values.shape[1], -1))
