"""What the ranking assumes about the covariances of lab traits and spectral predictions, where data cannot decide.

``joint_model.py`` estimates the covariances, and then applies these assumptions in this order:

1. *Spectra may see only the environment* (:func:`shrink_spectral_covariances`). Their genetic covariances with the
   lab traits shrink towards 0 until the data show one clearly.
2. *A prediction never counts against its own trait* (:func:`enforce_positive_correlations`).
3. At most one of these three, by the trial's design:

   - One row for each line, and no relatives: *the genetic shares of the variance are fixed*, since they cannot be
     estimated (:func:`split_by_assumed_shares`). The intervals widen for that (:func:`add_error_of_assumed_shares`).
   - No lab trait has genetic variance when it is fitted alone: *the prior must not create any*
     (:func:`remove_genetic_terms`).
   - One row for each line, with relatives: *the markers miss part of the genetic variance, which the spectra see*
     (:func:`add_genetics_missed_by_markers`).

The constants are choices, not estimates. docs/methods.md gives their results on simulated and real trials.

Every covariance matrix here has the ``lab_count`` lab traits first, and then the predictions. The matrices are stacked
by random term, with the genetic term first and the residual last. A function with nothing to change returns the very
object that it was given, and the caller then does not solve the equations again.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hsinet.breeding.family_model import Estimates
from hsinet.breeding.joint import Covariances
from hsinet.breeding.mixed_model import GROUP_ROLES, MixedModel
from hsinet.breeding.model_terms import with_specific_term
from hsinet.breeding.trial import Trial

# The least genetic correlation of a trait with its own prediction. It is positive so that families without lab values
# keep the order of their predictions, and small so that they stay near the mean.
_MIN_GENETIC_CORRELATION = 0.05
# With one row for each line: the share taken as genetic of the variance that the spectra predict. It is below 1
# because a spectrum also sees the environment of its plot.
GENETIC_SHARE_OF_PREDICTED = 0.85
# The standard error that the intervals allow for assumed genetic shares, as a fraction of those shares.
RELATIVE_ERROR_OF_ASSUMED_SHARES = 0.3
# The genetic covariance between traits and spectra that markers miss, as a multiple of that which they capture.
# So the markers are taken to capture two thirds of it.
_MISSED_PER_CAPTURED = 0.5


def shrink_spectral_covariances(
    covariances: Covariances, model: MixedModel, lab_count: int, weight: float
) -> Covariances:
    """Multiply the genetic covariances between lab traits and spectral predictions by ``weight``, from 0 to 1.

    The prior of the fit expects a genetic correlation wherever there is a phenotypic one. But spectra may see only the
    plot's environment. Without this shrinkage, such spectra would move unassayed families away from the mean.
    """
    if weight == 1:
        return covariances
    matrices = covariances.matrices.copy()
    for term, matrix in zip(model.random, matrices, strict=False):
        if term.role in GROUP_ROLES:
            matrix[:lab_count, lab_count:] *= weight
            matrix[lab_count:, :lab_count] *= weight
    return covariances._replace(matrices=matrices)


def enforce_positive_correlations(
    covariances: Covariances, predicted_traits: Sequence[int], lab_count: int
) -> Covariances:
    """Raise each trait's genetic correlation with its own prediction to a small positive minimum, if it is lower.

    The prediction was calibrated on this same trait, so a negative estimate is taken to be sampling error. It would
    rank unassayed families in the reverse order of their predictions. The variances do not change.

    The matrices hold the ``lab_count`` lab traits first, and then their predictions from spectra.

    Args:
        predicted_traits: For each prediction in the matrices, the position of its lab trait.
    """
    genetic = covariances.matrices[0].copy()
    variances = genetic.diagonal().copy()
    for prediction, trait in enumerate(predicted_traits, start=lab_count):
        pair = [trait, prediction]
        sd_product = np.sqrt(variances[pair].prod())
        shortfall = _MIN_GENETIC_CORRELATION * sd_product - genetic[trait, prediction]
        if shortfall > 0 and sd_product > 0:
            # Setting the one cell could give the matrix a negative eigenvalue. So add a factor that only this pair
            # shares, and then scale their variances back. The correlation r becomes (r + added) / (1 + added).
            added = shortfall / sd_product / (1 - _MIN_GENETIC_CORRELATION)
            genetic[np.ix_(pair, pair)] += added * np.sqrt(np.outer(variances[pair], variances[pair]))
            genetic[pair] /= np.sqrt(1 + added)
            genetic[:, pair] /= np.sqrt(1 + added)
    if np.array_equal(genetic, covariances.matrices[0]):
        return covariances
    return covariances._replace(matrices=np.concatenate([genetic[None], covariances.matrices[1:]]))


def split_by_assumed_shares(covariances: Covariances, lab_count: int, assumed_share: float) -> Covariances:
    """Split the phenotypic covariance into a genetic and a residual part by fixed shares.

    This is for a trial with one row for each line and no relatives, where only the sum of the two can be estimated.
    Of the covariance that the spectra predict, ``GENETIC_SHARE_OF_PREDICTED`` is taken as genetic. Of the remaining
    covariance, the user's ``assumed_share`` is taken as genetic.
    """
    phenotypic = covariances.matrices[0] + covariances.matrices[-1]
    explained = _explained_by_predictions(phenotypic, lab_count)
    matrices = covariances.matrices.copy()
    matrices[0] = GENETIC_SHARE_OF_PREDICTED * explained + assumed_share * (phenotypic - explained)
    matrices[-1] = phenotypic - matrices[0]
    return _with_matrices(covariances, matrices)


def add_error_of_assumed_shares(effects: Estimates) -> Estimates:
    """The BLUPs of a joint fit, with the added uncertainty of genetic shares that were assumed and not estimated.

    If the true shares differ by a fraction f, the BLUPs and their error covariances both differ by about f. That adds
    ``f² × BLUP² + f × error covariance``. Half of this is stored, because ``Index.standard_errors`` doubles it.
    """
    assert effects.error_covariance is not None
    fraction = RELATIVE_ERROR_OF_ASSUMED_SHARES
    blup_products = np.einsum("an,bn->nab", effects.value, effects.value)
    added_covariance = fraction**2 * blup_products + fraction * effects.error_covariance
    return replace(effects, estimation_error=added_covariance / 2)


def remove_genetic_terms(covariances: Covariances, model: MixedModel) -> Covariances:
    """Set the covariances of all genetic terms to 0, so that every family's BLUP is 0.

    This is for lab traits that all have no genetic variance when fitted alone. The prior of a joint fit gives every
    trait a little, and that alone must not rank families.
    """
    is_genetic = np.zeros(len(covariances.matrices), bool)
    is_genetic[: len(model.random)] = [term.role in GROUP_ROLES for term in model.random]
    matrices = np.where(is_genetic[:, None, None], 0, covariances.matrices)
    return Covariances(matrices, covariances.has_term & ~is_genetic[:, None], covariances.correlations)


def add_genetics_missed_by_markers(
    trial: Trial, covariances: Covariances, lab_count: int
) -> tuple[Trial, Covariances]:
    """Move part of the residual covariance into a new genetic term, for the genetics that the markers do not capture.

    With one row for each line, the genetic value that markers (or a pedigree) miss is confounded with the residual.
    Spectra see that value as well as they see the rest. So a share of what the spectra explain of the residual is taken
    as genetic. The share grows with the genetic covariance that the markers show between traits and spectra.

    Returns:
        The trial with an independent effect for each line in its model, and the covariances for that model. Both are
        unchanged if the genetic or the residual covariance with the spectra is not positive, or if each site has its
        own residual.
    """
    model = trial.model
    lab = slice(0, lab_count)
    spectral = slice(lab_count, None)
    genetic = covariances.matrices[0] * model.group_variances.mean()
    residual = covariances.matrices[-1]

    # Each trait's covariance with its best predictor from spectra, over its phenotypic variance, summed over traits.
    slopes = np.linalg.pinv(residual[spectral, spectral], hermitian=True) @ residual[spectral, lab]
    slopes /= (genetic + residual).diagonal()[lab].clip(1e-300)
    captured_by_markers = np.trace(genetic[lab, spectral] @ slopes)
    left_in_residual = np.trace(residual[lab, spectral] @ slopes)
    if not (captured_by_markers > 0 and left_in_residual > 0) or model.residual_by_site:
        return trial, covariances

    share = min(_MISSED_PER_CAPTURED * captured_by_markers / left_in_residual, GENETIC_SHARE_OF_PREDICTED)
    missed = share * _explained_by_predictions(residual, lab_count)
    model = with_specific_term(model, trial.factors.group)
    matrices = np.insert(covariances.matrices, model.term_index("specific") or 0, missed, axis=0)
    matrices[-1] -= missed
    return trial.with_model(model), _with_matrices(covariances, matrices)


def _explained_by_predictions(covariance: np.ndarray, lab_count: int) -> np.ndarray:
    """The part of a covariance matrix C that regression on the spectral predictions s explains: C·ₛ Cₛₛ⁻¹ Cₛ·."""
    with_predictions = covariance[:, lab_count:]
    precision = np.linalg.pinv(covariance[lab_count:, lab_count:], hermitian=True)
    return np.asarray(with_predictions @ precision @ with_predictions.T)


def _with_matrices(covariances: Covariances, matrices: np.ndarray) -> Covariances:
    """The ``covariances`` with new ``matrices`` (random terms, traits, traits).

    A random term is marked as present for a trait if that trait's new variance in the term is positive.
    """
    return Covariances(matrices, np.einsum("kii->ki", matrices) > 0, covariances.correlations)
