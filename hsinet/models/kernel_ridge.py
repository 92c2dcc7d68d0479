"""Kernel ridge regression with a Gaussian (RBF) kernel."""

from hsinet.models.base import ModelModule
from hsinet.solvers.kernel_ridge import KernelRidgeModel


class KernelRidge(ModelModule):
    """Kernel ridge regression of centred targets on ``exp(-gamma * squared distance)``.

    Args:
        preprocess: What the spectra go through first. None centres and scales each band.
        alpha: The ridge strength, or None to choose it per target on inner grouped folds.
        gamma: A number, ``auto`` for 1 / bands, or None to choose it likewise.
        landmarks: With over twice as many training rows, the kernel is taken against this many of them.

    Example:
        >>> KernelRidge(alpha=0.5, gamma="auto").alpha
        0.5
    """

    torch_class = KernelRidgeModel
