"""The interface of a preprocessing step, and the layout of the bands that passes from one step to the next."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hsinet.formats.bands import Bands

Learnt = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Layout:
    """What the columns of a block of spectra hold."""

    bands: Bands
    stretches: list[slice]  # unbroken runs of columns: no tissue's end, dropped range or hole lies within one

    @property
    def tissues(self) -> list[slice]:
        return list(self.bands.tissues.values())


class Step:
    """One treatment of spectra. A subclass implements :meth:`transform`, and the others where it needs them.

    Spectra are (1, rows, bands) while the members of a pack share them, and (members, rows, bands) once a step has
    learnt something. :class:`~hsinet.preprocessing.pipeline.Preprocess` keeps and saves what is learnt.

    >>> class Absorbance(Step):
    ...     def transform(self, x, learnt):
    ...         return -x.log10()
    >>> Absorbance().transform(torch.tensor([[[0.1, 0.01]]]), {})
    tensor([[[1., 2.]]])
    """

    #: Whether the output is a matrix times the input, so that PLS can export coefficients on raw spectra.
    linear = False

    def bind(self, layout: Layout) -> Layout:
        """Take note of the input's layout, or refuse it, and return the output's. Called before fitting or loading."""
        self.layout = layout
        return layout

    def fit(self, x: Tensor, train: Tensor) -> Learnt:
        """Learn from each member's training rows alone, marked in ``train`` (members, rows).

        Returns:
            Tensors with the member axis first. Saved models hold them by these names, which no other step may use.
        """
        return {}

    def transform(self, x: Tensor, learnt: Learnt) -> Tensor:
        """Treat each spectrum by itself, in the dtype of ``x`` and without changing ``x``."""
        raise NotImplementedError


def joined(parts: list[Tensor]) -> Tensor:
    """Tissues or stretches side by side again. A single one is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
