"""Automatic model choice: adds a field trend, or a residual variance for each site, where the data call for one.

Each addition is fitted, and is kept for all traits if it clearly improves the likelihood of at least one.
"""

import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from hsinet.breeding.covariances import indicators
from hsinet.breeding.diagnostics import correlation
from hsinet.breeding.elimination import TooLarge
from hsinet.breeding.from_table import Note
from hsinet.breeding.joint import refuse_too_large
from hsinet.breeding.mixed_model import MixedModel, SeparateFit
from hsinet.breeding.model_terms import find_fields, with_field
from hsinet.breeding.trial import Trial
from hsinet.errors import InputError, first_few

MAX_RESIDUALS = 200  # sites with a variance of their own; each is one more parameter to search
_MIN_FIELD_GAIN = 6.0  # the fall in deviance that a trend must give; chance gives it in about 5% of trials
_FEW_VALUES = 150  # with fewer values, a trend may absorb the genetic variance by chance
_MIN_NEIGHBOUR_PAIRS = 1_500  # with fewer, the neighbours' correlation is too uncertain to rule out a trend
_MIN_NEIGHBOUR_CORRELATION = 0.035  # of residuals; a weaker trend is not worth a fit
_P_OF_EQUAL_SITES = 0.01  # the significance level for unequal residual variances, over all traits
_MIN_GENETIC_KEPT = 0.3  # the share of the genetic variance that must remain with a residual for each site
_MIN_SCALING_GAIN = 2.0  # the fall in deviance that shows that all of a site's effects differ in scale


def add_field_trend_if_better(
    trial: Trial, fit: SeparateFit, is_joint: bool, note: Note
) -> tuple[Trial, SeparateFit]:
    """Add a field trend that the user did not ask for, if the table has field positions and the trend fits better.

    Args:
        trial, fit: The trial and its fit without that trend.
        is_joint: Whether the traits will be fitted together, which lowers the limit on the model's size.
        note: Tells the user what was decided.

    Returns:
        The trial and its fit, with the trend or unchanged.
    """
    factors = trial.factors
    columns = factors.columns_for("row", "column")
    if not columns:
        return trial, fit
    positions = np.column_stack(list(columns.values()))
    if trial.model.field:
        lacking = np.count_nonzero(np.isnan(positions).any(1) & ~np.isnan(trial.records).all(1))
        if lacking:
            note(
                f"{lacking:,} rows have no field position, so their values are not corrected for the field's trend."
            )
        return trial, fit
    is_grid = (pd.DataFrame(positions).nunique() > 1).all()
    fields = find_fields(factors, positions) if is_grid else None
    if fields is None or _lacks_trend(fit, fields[1], positions):
        return trial, fit
    with_trend = trial.with_model(with_field(trial.model, factors, trial.terms))
    trend_fit = _fit_within_limits(with_trend, is_joint)
    if trend_fit is None:
        note(f"No field trend is fitted along {first_few(columns)}, since the model would then be too large.")
        return trial, fit
    # The threshold rises with the number of traits, since each trait is another test.
    is_better = fit.deviance - trend_fit.deviance > _MIN_FIELD_GAIN + 2 * np.log(len(trial.traits))
    if not is_better.any() or not trend_fit.estimable.all():
        return trial, fit
    if _trend_absorbs_genetics(trial, fit, trend_fit)[is_better].all():
        flags = shlex.join(["--row", *factors.named["row"], "--column", *factors.named["column"]])
        note(
            f"No field trend is fitted along {first_few(columns)}: there are too few values to separate it from the "
            f"differences between {trial.words.groups}. To fit it anyway, add {flags}."
        )
        return trial, fit
    improved = np.array(trial.traits, object)[is_better]
    note(
        f"The field has a trend along {first_few(columns)} in {first_few(improved)}, and the model corrects for "
        f"it. To leave the trend out, add {shlex.join(['--ignore', next(iter(columns))])}."
    )
    return replace(with_trend, factors=replace(factors, used=factors.used | set(columns))), trend_fit


def _lacks_trend(fit: SeparateFit, field: np.ndarray, positions: np.ndarray) -> bool:
    """Whether the residuals of neighbouring plots are so little correlated that no trait needs a field trend.

    This quick check saves a large trial a slow fit. It returns False if there are too few neighbours to be sure.

    Args:
        fit: The fit without a trend.
        field: (records,) codes of the fields.
        positions: (records, 2) rows and columns, NaN where unknown.
    """
    block = fit.model.design.block
    for residuals in fit.residuals().T:
        known = np.flatnonzero(~np.isnan(residuals) & ~np.isnan(positions).any(1))
        block_sizes = np.bincount(block[known])
        for along, across in (positions.T, positions.T[::-1]):
            order = known[np.lexsort((along[known], across[known], field[known]))]
            in_line = (np.diff(field[order]) == 0) & (np.diff(across[order]) == 0)
            first = order[:-1][in_line]
            second = order[1:][in_line]
            if len(first) < _MIN_NEIGHBOUR_PAIRS:
                return False
            # The residuals of a block sum to zero, which makes them correlate below zero.
            by_chance = -np.mean((block[first] == block[second]) / (block_sizes[block[first]] - 1).clip(1))
            if correlation(residuals[first], residuals[second]) - by_chance > _MIN_NEIGHBOUR_CORRELATION:
                return False
    return True


def _trend_absorbs_genetics(trial: Trial, fit: SeparateFit, with_trend: SeparateFit) -> np.ndarray:
    """(traits,) whether, in a small trial, adding a field trend reduces a non-significant genetic variance to zero.

    The trend is then left out: in simulations of such trials, an uncertain ranking gives more genetic gain than none.
    """
    is_small = (~np.isnan(trial.records)).sum(0) < _FEW_VALUES
    is_absorbed = is_small & fit.merit.value.any(1) & ~with_trend.merit.value.any(1)
    return is_absorbed & (fit.p_value(0) >= 0.05) if is_absorbed.any() else is_absorbed


def _fit_within_limits(trial: Trial, is_joint: bool, near: SeparateFit | None = None) -> SeparateFit | None:
    """Fit the trial's traits separately, starting ``near`` another fit if one is given.

    Returns None if the model is too large, or if ``is_joint`` and it would be too large for a joint fit.
    """
    try:
        if is_joint:
            refuse_too_large(trial.model, len(trial.traits))
        return trial.model.fit(trial.records, near=near)
    except TooLarge:
        return None


def with_site_residuals(trial: Trial) -> Trial:
    """A copy of the trial whose model has a residual variance for each site, if there are several sites.

    Raises an ``InputError`` if there are more than ``MAX_RESIDUALS`` sites.
    """
    sites = len(trial.model.sites)
    if sites > MAX_RESIDUALS:
        raise InputError(
            f"residual=by_site takes at most {MAX_RESIDUALS} sites, and there are {sites:,}. Set residual=shared."
        )
    return trial.with_model(replace(trial.model, residual_by_site=sites > 1))


def add_site_residuals_if_better(
    trial: Trial, fit: SeparateFit, is_joint: bool, note: Note
) -> tuple[Trial, SeparateFit]:
    """Give each site its own residual variance, if those clearly differ and each is estimated well.

    A site whose values vary less then gets more weight. That is wrong if the groups differ less there too, as where the
    crop failed or nearly all trees survived. Such trials keep one residual variance.

    Args:
        trial, fit: The trial and its fit with one residual variance.
        is_joint: Whether the traits will be fitted together, which lowers the limit on the model's size.
        note: Tells the user about the change.

    Returns:
        The trial and its fit, changed or not.
    """
    model = trial.model
    if not 2 <= len(model.sites) <= MAX_RESIDUALS:
        return trial, fit
    # Bartlett's test on the residuals saves a second fit for most trials.
    residuals = fit.residuals()
    members = indicators(model.site, len(model.sites)).T
    counts = members @ ~np.isnan(residuals)
    squares = (members @ np.nan_to_num(residuals) ** 2).clip(1e-300)
    ratios = squares / counts.clip(1) / (squares.sum(0) / counts.sum(0))
    freedom = ((counts > 0).sum(0) - 1).clip(1)
    level = _P_OF_EQUAL_SITES / len(trial.traits)
    bartlett = -(counts * np.log(ratios.clip(1e-300))).sum(0).clip(max=0)
    is_unequal = chdtrc(freedom, bartlett) < level
    if not is_unequal.any() or (is_unequal & trial.is_binary).any():
        return trial, fit
    if _differ_in_scale(model, fit.adjusted_values()[:, is_unequal]).any():
        return trial, fit

    by_site = with_site_residuals(trial)
    by_site_fit = _fit_within_limits(by_site, is_joint, fit)
    if by_site_fit is None:
        return trial, fit
    differs = chdtrc(freedom, (fit.deviance - by_site_fit.deviance).clip(0)) < level
    # A variance that is near zero by chance would let its site decide the ranking.
    variances, errors = by_site_fit.site_residuals
    if not differs.any() or (variances < 1.5 * errors).any() or not by_site_fit.estimable.all():
        return trial, fit
    # A site without genetic variance could also decide the ranking. The sign of it is that the overall genetic
    # variance falls.
    genetic_after = by_site_fit.merit.variance.mean(1)[differs]
    genetic_before = fit.merit.variance.mean(1)[differs]
    if (genetic_after < _MIN_GENETIC_KEPT * genetic_before).any():
        return trial, fit
    note(
        f"The residual variance of {first_few(np.array(trial.traits, object)[differs])} differs between sites, so "
        "sites with less noise get more weight. To use one residual variance for all sites, set residual=shared."
    )
    return by_site, by_site_fit


def _differ_in_scale(model: MixedModel, adjusted: np.ndarray) -> np.ndarray:
    """(traits,) whether the sites differ in the spread of all their effects, and not only in that of the residuals.

    Two fits of the ``adjusted`` values (trees, traits) are compared: with a residual variance for each site, and with
    one variance after each site's values are divided by their standard deviation.
    """
    model = model.without_field()
    values = pd.DataFrame(model.pad_records(adjusted))
    by_site = values.groupby(model.site)
    scales = by_site.transform("std").fillna(values.std())
    is_constant = (scales < 1e-6 * values.std()).any().to_numpy()
    if is_constant.any():
        return is_constant
    scaled = model.fit(((values - by_site.transform("mean")) / scales).to_numpy())
    # Undo the scaling in the deviance. In REML, a block with n values has n − 1 degrees of freedom.
    log_scales = np.log(scales).where(values.notna()).groupby(model.design.block)
    deviance = scaled.deviance + 2 * (log_scales.sum() - log_scales.mean()).sum().to_numpy()
    unscaled = replace(model, residual_by_site=True).fit(values.to_numpy())
    return np.asarray(unscaled.deviance - deviance > _MIN_SCALING_GAIN)
