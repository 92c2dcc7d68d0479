"""PLS on very many rows: the count of components is chosen on a sample, and the model is that of all rows."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from hsinet.numerics.tall import CHOOSING_ROWS, same_moments
from hsinet.solvers.probabilities import common_factor
from hsinet.solvers.tuned_pls import TunedPLS, tuned_pls


def tall_pls(
    x: Tensor, y: Tensor, folds: Tensor, components: int, *, scale: bool, inner: int, groups: Tensor | None
) -> tuple[TunedPLS, Tensor]:
    """One member's joint fit, as :func:`tuned_pls` without ``held_out``; and its factor, if ``y`` is one-hot.

    ``folds`` is (rows,). A row must have all the targets or none.
    """
    rows = ((folds >= 0) & ~y[:, 0].isnan()).nonzero()[:, 0]
    order = np.sort(np.random.default_rng(0).permutation(len(rows))[:CHOOSING_ROWS])
    some = rows[torch.as_tensor(order, device=x.device)]
    fit = partial(tuned_pls, scale=scale, joint=True)
    grouped = None if groups is None else groups[some]
    tried = fit(x[some], y[some], folds[None, some], components, inner=inner, groups=grouped)
    factor = common_factor(tried.held_out.mT, y[some], folds[None, some] >= 0)
    few = same_moments(lambda piece: torch.cat([x[piece], y[piece]], 1), rows)
    count = max(1, int(tried.components.max())) if inner else components
    few_x, few_y = few.split([x.shape[1], y.shape[1]], 1)
    final = fit(few_x, few_y, folds.new_zeros(1, len(few)), count, inner=0)
    return final._replace(inner_error=tried.inner_error, held_out=final.held_out[..., :0]), factor
