"""PLS1, PLS2 and PLS-DA."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hsinet.errors import one_of, whole
from hsinet.models.base import Model, Pack
from hsinet.numerics.arrays import TALL_ROWS
from hsinet.numerics.execution import as_tensor, ordinary_autograd
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.probabilities import common_factor
from hsinet.solvers.tuned_pls import TunedPLS, tall_pls, tuned_pls

MAX_COMPONENTS = 200


class PLS(Model):
    """Partial least squares in float64. Centring and scaling are folded into the coefficients.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        components: A fixed count, or None to choose one on inner grouped folds.
        max_components: The highest count to try.
        joint: One set of components for all targets (PLS2). Classes are always joint.
        choose_by: ``rows``, or ``groups`` to choose by the error of the groups' means.

    Example:
        >>> PLS(Preprocess(scatter="snv"), components=8).most
        8
    """

    coefficients: Tensor  # (members, outputs, bands)
    intercept: Tensor  # (members, outputs)
    sharpness: Tensor  # (members,) turns PLS-DA's scores into probabilities

    def __init__(
        self,
        preprocess: Preprocess | None = None,
        components: int | None = None,
        max_components: int = 30,
        joint: bool = False,
        choose_by: str = "rows",
    ) -> None:
        super().__init__(preprocess)
        self.choose = components is None
        self.most = whole("model.max_components", max_components, most=MAX_COMPONENTS)
        if components is not None:
            self.most = whole("model.components", components, most=MAX_COMPONENTS)
        self.joint = one_of("model.joint", joint, (True, False))
        self.choose_by = one_of("model.choose_by", choose_by, ("rows", "groups"))

    def solve(self, pack: Pack) -> None:
        shaped = self.preprocess.fit_transform(pack.x, pack.train)
        folds = pack.inner_folds() if self.choose else pack.train.long() - 1
        if self._is_tall(pack):
            self._solve_tall(pack, shaped, folds)
            return
        if self.choose and not pack.samples.known.all():  # rows without one go with their group
            groups = pack.samples.groups
            by_group = np.full((groups.max() + 1, len(folds)), -1)
            np.maximum.at(by_group, groups, folds.T.cpu().numpy())
            folds = torch.where(pack.y.isnan().all(1), as_tensor(by_group[groups].T, folds.device), folds)
        starts = [at for at, (a, b) in enumerate(pairwise(pack.members), 1) if a.outer is not b.outer]
        batches = np.diff([0, *starts, len(pack.members)]).tolist()  # runs of one outer partition's members
        sharing = len(shaped) == 1 and shaped.shape[1] > shaped.shape[2] / 2  # wide tables form no XᵀX
        parts = [
            tuned_pls(
                x,
                pack.y,
                inner_folds,
                min(self.most, x.shape[1], len(x) - 1),
                scale=self.preprocess.scale,
                joint=self.joint or bool(self.task.classes),
                groups=as_tensor(pack.samples.groups, x.device) if self.choose_by == "groups" else None,
                batches=batches if sharing else None,
                inner=pack.samples.inner_fold_count if self.choose else 0,
            )
            for x, inner_folds in zip(shaped, folds.chunk(len(shaped)), strict=True)
        ]
        self.fitted = fitted = TunedPLS.joined(parts)
        self.remember(coefficients=fitted.coefficients, intercept=fitted.intercept)
        if self.task.classes:
            self.remember(sharpness=common_factor(fitted.held_out.mT, pack.y, pack.train))

    def _is_tall(self, pack: Pack) -> bool:
        """Whether the rows are very many. Joint targets with gaps of their own cannot be reduced to a few."""
        if len(pack.x) <= TALL_ROWS:
            return False
        gaps = pack.y.isnan()
        return not self.joint or bool((gaps.any(1) == gaps.all(1)).all())

    def _solve_tall(self, pack: Pack, shaped: Tensor, folds: Tensor) -> None:
        groups = as_tensor(pack.samples.groups, folds.device) if self.choose_by == "groups" else None
        inner, most = pack.samples.inner_fold_count if self.choose else 0, min(self.most, shaped.shape[2])
        targets = [pack.y] if self.joint or self.task.classes else pack.y.split(1, 1)
        members = [
            [
                tall_pls(x, y, its_folds, most, scale=self.preprocess.scale, inner=inner, groups=groups)
                for y in targets
            ]
            for x, its_folds in zip(shaped.expand(len(folds), -1, -1), folds, strict=True)
        ]
        self.fitted = TunedPLS.joined([TunedPLS.joined([fit for fit, _ in fits], 1) for fits in members])
        self.remember(coefficients=self.fitted.coefficients, intercept=self.fitted.intercept)
        if self.task.classes:
            self.remember(sharpness=torch.cat([factor for [(_, factor)] in members]))

    def forward(self, x: Tensor) -> Tensor:
        scores = (self.coefficients @ self.preprocess.transform(x).squeeze(0).mT).mT + self.intercept[:, None]
        return (scores * self.sharpness[:, None, None]).softmax(-1) if self.task.classes else scores

    @ordinary_autograd()
    def linear(self) -> tuple[Tensor, Tensor] | None:
        if self.task.classes or not self.preprocess.linear:
            return None
        zero = self.coefficients.new_zeros(1, len(self.task.bands))
        slopes = torch.autograd.functional.jacobian(lambda x: self.forward(x)[0, 0], zero)
        return slopes[:, 0].T, self.intercept[0]

    def diagnostics(self) -> dict[str, np.ndarray]:
        shown = ("components", "inner_error", "vip", "coefficients", "held_out")
        return {name: getattr(self.fitted, name).cpu().numpy() for name in shown}
