"""``hsinet.load``: open the model that ``train``, ``sweep``, ``benchmark`` or ``select`` saved."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hsinet.building import register_target, split_partial
from hsinet.errors import InputError
from hsinet.formats.stored.saved_model import damaged_model_error
from hsinet.formats.stored.settings import CLASS, Settings, map_settings
from hsinet.inference.checkpoint import read_saved_model
from hsinet.inference.saving import load_predictor
from hsinet.inference.spec import MODEL_KINDS


def load(
    run: Path | str, config_dir: Path | str | None = None, model: Callable[..., Any] | None = None
) -> Any:
    """Load a saved model. Its ``predict`` takes a table of spectra and returns a DataFrame.

    Args:
        run: A run folder, its ``model`` folder, or a checkpoint of an hsinet model from your own Trainer.
        config_dir: Your own config folder, if the model uses your code. For safety, a saved model is
            loaded only if its classes are hsinet's own or are listed in the YAML files of this folder.
        model: The class that the run was trained with, if you passed that class in Python.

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
    saved = read_saved_model(Path(run))
    if model is not None:
        saved = replace(saved, description=_substitute_class(saved.description, model))
    kinds = MODEL_KINDS.with_user_classes(config_dir)
    try:
        kind = saved.description["kind"]
        if kind == "predictor":
            return load_predictor(saved, kinds)
        if kind == "selection":
            from hsinet.selection.model import load_selection  # which imports the mixed models

            return load_selection(saved, kinds)
        raise ValueError(f"there is no kind {kind!r}")
    except InputError:
        raise
    except Exception as error:
        raise damaged_model_error(Path(run), error) from error


def _substitute_class(description: Mapping[str, Any], model: Callable[..., Any]) -> Settings:
    """Return a saved model's description with ``model`` in place of the user's class that has the same name."""
    path = register_target(split_partial(model)[0])
    found = []

    def substitute(settings: Settings) -> Settings:
        """Point these settings to the user's class, and add them to ``found``, if they name a class of that name."""
        if str(settings.get(CLASS)).rpartition(".")[2] != path.rpartition(".")[2]:
            return settings
        found.append(settings)
        return settings | {CLASS: path}

    rebuilt: Settings = map_settings(description, substitute)
    if not found:
        raise InputError(f"This run was not trained with a class called {path.rpartition('.')[2]}.")
    return rebuilt
