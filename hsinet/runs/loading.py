"""``hsinet.load``: open the model that ``train``, ``sweep``, ``benchmark`` or ``select`` saved."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hsinet.config.given_modules import with_class
from hsinet.errors import InputError
from hsinet.formats.stored.saved_model import SavedModel, damaged
from hsinet.inference.saving import load_predictor
from hsinet.inference.spec import MODEL_KINDS
from hsinet.selection.model import load_selection

_LOADERS = {"predictor": load_predictor, "selection": load_selection}


def load(
    run: Path | str, config_dir: Path | str | None = None, model: Callable[..., Any] | None = None
) -> Any:
    """The model saved in a run folder. Its ``predict`` takes a table and gives a DataFrame.

    Args:
        run: A run folder, or its ``model`` folder.
        config_dir: Your own configs. A model may name only hsinet's kinds, and the classes that these name.
        model: The class that the run was trained with, if that was handed over in Python.

    Example:
        >>> import tempfile, hsinet, numpy as np, pandas as pd
        >>> table = pd.DataFrame(np.random.default_rng(0).random((30, 3)), columns=["900", "910", "920"])
        >>> table["lignin"] = 2 * table["910"]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run = hsinet.train(table, "lignin", group="none", overrides=["model=pls"], out=f"{folder}/run")
        ...     model = hsinet.load(f"{folder}/run")
        >>> len(model.predict(table))
        30
    """
    saved = SavedModel.read(Path(run))
    if model is not None:
        saved = replace(saved, description=with_class(saved.description, model))
    kinds = MODEL_KINDS.trusting(config_dir)
    try:
        if (kind := saved.description["kind"]) not in _LOADERS:
            raise ValueError(f"there is no kind {kind!r}")
        return _LOADERS[kind](saved, kinds)
    except InputError:
        raise
    except Exception as error:
        raise damaged(Path(run), error) from error
