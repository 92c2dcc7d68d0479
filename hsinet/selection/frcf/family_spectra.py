"""The slash pine paper's one base learner that sees families rather than trees."""

import numpy as np
import torch

from hsinet.errors import number, whole
from hsinet.numerics.pca import principal_components
from hsinet.numerics.scaling import standardised


class FamilySpectra:
    """Ridge regression of the BLUPs on the leading principal components of the families' mean spectra."""

    def __init__(self, components: int = 4, ridge: float = 10.0) -> None:
        self.components = whole("The family-spectrum learner's components", components)
        self.ridge = number("The family-spectrum learner's ridge", ridge, least=1e-10)

    def fit(self, spectra: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Intercepts above coefficients (1 + bands, traits), from mean spectra (families, bands) and BLUPs.

        The fit is linear, so the mean of its predictions for a family's trees is its prediction for the family.
        """
        z, _, gain = standardised(torch.tensor(spectra), ddof=0)
        axes = (principal_components(z, self.components)[0] * gain[:, None]).numpy()
        line = np.zeros((1 + len(axes), targets.shape[1]))
        for trait, y in enumerate(targets.T):
            if (known := ~np.isnan(y)).any():
                centre = spectra[known].mean(0)
                scores = (spectra[known] - centre) @ axes
                normal = scores.T @ scores + self.ridge * np.eye(axes.shape[1])
                line[1:, trait] = axes @ np.linalg.solve(normal, scores.T @ y[known])
                line[0, trait] = y[known].mean() - centre @ line[1:, trait]
        return line
