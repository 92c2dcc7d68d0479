"""Kernel ridge regression with a Gaussian (RBF) kernel."""

from hsinet.models.base import ModelModule
from hsinet.solvers.kernel_ridge import KernelRidgeModel


class KernelRidge(ModelModule):
    """Kernel ridge regression with the Gaussian kernel ``exp(-gamma * squared distance)``.

    Args:
        preprocess: The preprocessing of the spectra. None centres and scales each band.
        alpha: The ridge penalty. None chooses it for each target on inner grouped folds.
        gamma: A number, ``auto`` for 1 / bands, or None to choose it on inner grouped folds.
        landmarks: With over twice this many training rows, the kernel is approximated from this many rows.

    Example:
        >>> KernelRidge(alpha=0.5, gamma="auto").alpha
        0.5
    """

    torch_class = KernelRidgeModel
