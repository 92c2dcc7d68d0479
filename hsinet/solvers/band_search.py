"""The few bands on which a ridge regression predicts best, for many training sets and penalties at once.

The bands are added one by one. After each, a chosen band is exchanged for another for as long as that lowers the
penalised sum of squares, because in spectra a band often helps only beside a second one. One step rates every
addition, or every exchange, of every member by a few matrix products. No matrix of bands × bands is made.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hsinet.numerics.arrays import Moments, centre_targets, inverse_sd

_LEAST_GAIN = 1e-9  # of a target's variance, for which an exchange is made
_BARRIER = 1e4  # more than any band can gain
_MOST_EXCHANGES = 30  # after each added band


@dataclass(frozen=True, eq=False)
class Targets:
    """Outputs that have values in the same rows."""

    y: Tensor  # (rows, outputs), NaN in the other rows
    classes: bool = False  # whether they are one target's one-hot classes


class _Regression:
    """For each member, the correlations from which follow all ridge regressions of some targets on a few bands.

    Bands and targets are standardised on the member's training rows, and sums of squares are divided by their count.
    """

    def __init__(self, moments: Moments, targets: Targets, train: Tensor, penalty: Tensor) -> None:
        train = train & ~targets.y[:, 0].isnan()
        self.x = moments.x
        self.penalty = penalty[:, None]
        self.weights = train.double() / (train.sum(1, keepdim=True) - 1).clamp(min=1)
        self.mean, variance = moments(train)
        self.gain = inverse_sd(variance)  # (members, bands), 0 for a constant band
        deviations, _, y_variance = centre_targets(targets.y, train)
        if targets.classes:  # together they count as one target
            y_variance = y_variance * y_variance.shape[1]
        scaled = deviations * inverse_sd(y_variance)[..., None] * self.weights[:, None]
        self.with_targets = (scaled @ self.x) * self.gain[:, None]  # (members, outputs, bands)
        self.with_chosen = self.x.new_zeros(len(train), 0, self.x.shape[1])  # (members, chosen, bands)

    def correlations(self, members: Tensor, band: Tensor) -> Tensor:
        """Of one band (members,) of each of these members with all bands, (members, bands)."""
        centred = self.x.T[band] - self.mean[members, band, None]
        weighted = centred * self.weights[members] * self.gain[members, band, None]
        return (weighted @ self.x) * self.gain[members]

    def gains(self, members: Tensor, chosen: Tensor, exchange: bool) -> Tensor:
        """How far each band would lower the penalised sum of squares, beside the bands ``chosen`` (members, count).

        Returns:
            (members, 1, bands) or, if it is to take the place of a chosen band, (members, count, bands).
        """
        with_chosen = self.with_chosen[members]
        with_targets = self.with_targets[members]
        penalty = self.penalty[members]
        ridge = penalty[..., None] * torch.eye(chosen.shape[1], dtype=penalty.dtype)
        inverse = torch.linalg.inv(_at(with_chosen, chosen) + ridge)
        slopes = inverse @ _at(with_targets, chosen).mT  # (members, count, outputs)
        band_slopes = inverse @ with_chosen  # of each band on the chosen ones
        # What the chosen bands leave of each band: its covariances with the targets, and its variance.
        covariance = with_targets - slopes.mT @ with_chosen
        variance = (1 + penalty - (with_chosen * band_slopes).sum(1)).maximum(penalty)[:, None]
        explained = covariance.square().sum(1, keepdim=True)
        if not exchange:
            return explained / variance
        # Dropping a band gives its part back to both.
        diagonal = inverse.diagonal(dim1=1, dim2=2)[..., None]
        lost = slopes.square().sum(2, keepdim=True) / diagonal
        returned = band_slopes / diagonal
        explained = explained + returned * (2 * slopes @ covariance + band_slopes * lost)
        return explained / (variance + returned * band_slopes) - lost


def search_bands(
    x: Tensor, targets: Sequence[Targets], train: Tensor, penalty: Tensor, most: int, too_near: Tensor
) -> Iterator[Tensor]:
    """For each count from 1 to ``most``, the columns (members, count) that each member chooses for all targets.

    Args:
        x: (rows, bands) float64.
        targets: Each target counts equally.
        train: (members, rows) bool. Other rows are not used.
        penalty: (members,) on standardised bands, as a share of a band's variance. It must be above 0.
        most: At most the number of bands.
        too_near: (bands, 2) the first and the last column that may not be chosen beside each band. They are chosen
            all the same if no others are left.
    """
    moments = Moments(x)
    regressions = [_Regression(moments, part, train, penalty) for part in targets]
    everyone = torch.arange(len(train))
    columns = torch.arange(x.shape[1])
    chosen = torch.zeros(len(train), 0, dtype=torch.long)

    def best_move(members: Tensor, exchange: bool) -> tuple[Tensor, Tensor]:
        """Its gain, and its place among the (count, bands) moves."""
        taken = chosen[members]
        gains = regressions[0].gains(members, taken, exchange)
        for regression in regressions[1:]:
            gains += regression.gains(members, taken, exchange)
        first, last = too_near[taken].split(1, 2)
        is_near = (first <= columns) & (columns <= last)  # (members, count, bands)
        neighbours = is_near.sum(1, keepdim=True, dtype=torch.uint8)
        gains = gains.where(neighbours == (is_near if exchange else 0), gains - _BARRIER)
        gains.scatter_(2, taken[:, None].expand(-1, gains.shape[1], -1), -torch.inf)
        return gains.flatten(1).max(1)

    for count in range(1, most + 1):
        band = best_move(everyone, exchange=False)[1]
        chosen = torch.column_stack([chosen, band])
        for regression in regressions:
            added = regression.correlations(everyone, band)[:, None]
            regression.with_chosen = torch.cat([regression.with_chosen, added], 1)
        members = everyone
        for _ in range(_MOST_EXCHANGES if count > 1 else 0):
            gain, move = best_move(members, exchange=True)
            improves = gain > _LEAST_GAIN
            members = members[improves]
            if not len(members):
                break
            place, band = torch.unravel_index(move[improves], (count, x.shape[1]))
            chosen[members, place] = band
            for regression in regressions:
                regression.with_chosen[members, place] = regression.correlations(members, band)
        yield chosen.sort(1).values


def predict_from_bands(x: Tensor, targets: Targets, train: Tensor, penalty: Tensor, chosen: Tensor) -> Tensor:
    """Each member's predictions (members, rows, outputs) from its ``chosen`` columns (members, count) alone.

    Numbers come from the ridge regression. Class probabilities come from a linear discriminant with the same penalty.
    """
    train = train & ~targets.y[:, 0].isnan()
    freedom = (train.sum(1) - 1).clamp(min=1)[:, None, None]
    values = x.T[chosen].mT
    z, centre, variance = centre_targets(values, train)  # z is (members, count, rows), and 0 outside training
    gain = inverse_sd(variance)
    z = z * gain[..., None]
    values = (values - centre[:, None]) * gain[:, None]
    deviations, mean, _ = centre_targets(targets.y, train)
    products = z @ z.mT / freedom + penalty[:, None, None] * torch.eye(chosen.shape[1], dtype=x.dtype)
    with_targets = z @ deviations.mT / freedom
    if not targets.classes:
        return values @ torch.linalg.solve(products, with_targets) + mean[:, None]
    shares = mean[:, None]
    of_rows = freedom / (freedom + 1)
    class_means = of_rows * with_targets / shares.clamp(min=1e-12)
    within_classes = of_rows * (products - with_targets @ class_means.mT)
    slopes = torch.linalg.solve(within_classes, class_means)
    return (values @ slopes - (class_means * slopes).sum(1, keepdim=True) / 2 + shares.log()).softmax(-1)


def _at(values: Tensor, columns: Tensor) -> Tensor:
    """Each member's columns (members, count) of ``values`` (members, any, bands)."""
    return values.gather(2, columns[:, None].expand(-1, values.shape[1], -1))
