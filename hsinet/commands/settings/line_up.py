"""The models that a benchmark compares."""

from collections.abc import Sequence

from hsinet.commands.settings.compose import settings
from hsinet.commands.settings.space import Space
from hsinet.errors import InputError, suggest
from hsinet.models.data.study import Study
from hsinet.tuning.scheduler import Setting


def model_names(space: Space, given: str | Sequence[str], reference: str | None) -> list[str]:
    """The given models and the reference, each once. Unknown models and settings are refused."""
    listed = [*(given if isinstance(given, list) else [given]), *([reference] if reference else [])]
    names = list(dict.fromkeys(name.strip() for entry in listed for name in str(entry).split(",")))
    for name in names:
        if name not in (known := space.options("model")):
            raise InputError(f"There is no model {name!r}. {suggest(name, known)}")
    if not names:
        raise InputError("Name the models to compare with --model.")
    space.check(names)
    return names


def suited_models(space: Space, names: Sequence[str], study: Study) -> list[str]:
    """Those of the default models that can take these targets."""
    reasons = {name: _unsuited(space, name, study) for name in names}
    for name in filter(reasons.get, names):
        study.table.note(f"{name} is left out. {reasons[name]}")
    return [name for name in names if not reasons[name]]


def _unsuited(space: Space, name: str, study: Study) -> str:
    """Why the model fails even without the user's settings, if it does."""
    if not Setting.of({}, space.config(name, {}), study.tasks).fault:
        return ""
    return Setting.of({}, settings("train", [f"model={name}"], space.config_dir), study.tasks).fault
