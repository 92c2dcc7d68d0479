"""scikit-learn estimators: thin covers over the models that ``hsinet train`` fits."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from hsinet.building import Config, build
from hsinet.config.compose import HYDRA_TURN, refuse_idle, settings, typed
from hsinet.config.given_modules import ModelChoice, with_model
from hsinet.data.samples import Rows, linked_groups
from hsinet.errors import InputError, some
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.formats.headers import sort_columns
from hsinet.formats.tables.labels import as_text
from hsinet.idle import Use
from hsinet.numerics.execution import as_tensor
from hsinet.training.cross_validation import refuse_diverged
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings
from hsinet.tuning.dimensions import shown

_OF_ONE_FIT = re.compile(r"[+~]*((model|preprocess|augment|trainer|experiment)\b|split\.inner_folds=)")
_INSTEAD = {
    "seed": "Use random_state=.",
    "task": "SpectralRegressor predicts numbers, and SpectralClassifier classes.",
    "split": "It makes one fit: give the folds to scikit-learn's cross-validation, as cv=.",
}


class _SpectralEstimator(BaseEstimator):
    def __init__(
        self,
        model: ModelChoice = "auto",
        overrides: Sequence[str] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        wavelengths: ArrayLike | None = None,
    ) -> None:
        self.model = model
        self.overrides = overrides
        self.random_state = random_state
        self.wavelengths = wavelengths

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With ``deep``, also each setting in ``overrides``, named as :meth:`set_params` takes it."""
        params = super().get_params(deep)
        if (
            deep
            and isinstance(self.overrides, list | tuple)
            and all(isinstance(line, str) for line in self.overrides)
        ):
            with suppress(InputError):  # fit reports it
                params |= {
                    key.replace(".", "__"): value for key, value in typed(self.overrides) if "." in key
                }
        return params

    def set_params(self, **params: Any) -> Self:
        """Also takes settings, with two underscores for a dot: ``model__components=8``, ``preprocess="snv"``."""
        keys = [key for key in params if "__" in key or key in ("preprocess", "augment")]
        values = {key.replace("__", "."): params.pop(key) for key in keys}
        super().set_params(**params)
        if values:
            lines = {line.lstrip("+").partition("=")[0]: line for line in with_model(None, self.overrides)}
            for key, value in values.items():
                added = key.startswith("model.module.") or lines.get(key, "").startswith("+")
                lines[key] = f"{'++' * added}{key}={shown(_plain(value))}"
            self.overrides = list(lines.values())
        return self

    def _fit(
        self,
        x: np.ndarray,
        headers: list[str],
        y: np.ndarray,
        groups: ArrayLike | None,
        classes: Sequence[str] = (),
    ) -> Self:
        check_consistent_length(x, y, groups)
        config = self._settings()
        bands, self._columns = self._bands(headers, config)
        targets = ("y",) if classes or y.shape[1] == 1 else tuple(f"y{n}" for n in range(y.shape[1]))
        codes = _inner_groups(x, y, groups, bool(classes))
        task, inner = Task(bands, targets, tuple(classes)), build(config["split"]).inner_folds
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        samples, everything = (
            Samples(task, x[:, self._columns], y, codes, inner),
            Member(np.ones(len(x), bool), seed),
        )
        refuse_idle(self.overrides, [Use("train", config, tasks=[samples], rules=FitSettings.idle_rules)])
        fit = FitSettings.of(config)
        state = Dispatcher().fit_members(fit, samples, [everything], keep=[0]).states[0]
        model = fit.spec.build(task, state)
        if model.iterative:
            refuse_diverged(fit.spec.name, state, [model.predict(as_tensor(samples.x)).double().numpy()])
        self.model_ = model
        return self

    def _outputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "model_")
        x = validate_data(self, X, reset=False, dtype=np.float64)
        # scikit-learn compares the columns' names only if they are text.
        if self._band_headers and (headers := _headers(X)) and headers != self._band_headers:
            raise InputError("X's columns must be the wavelengths that fit was given, in the same order.")
        return self.model_.predict(as_tensor(x[:, self._columns]))[0].double().numpy()

    def _settings(self) -> Config:
        """The settings of ``train``, of which only those that bear on a single fit may be given."""
        given = with_model(None, self.overrides)
        for override in given:
            if "=" in override and not _OF_ONE_FIT.match(override):
                cure = _INSTEAD.get(
                    re.split(r"[.=]", override.lstrip("+~"))[0],
                    "It takes the settings of model, preprocess, augment and trainer, and split.inner_folds.",
                )
                raise InputError(f"{override} has no effect in {type(self).__name__}. {cure}")
        named = self.model == "auto" and any(override.startswith("model=") for override in given)
        with HYDRA_TURN:  # another thread may hand over a class of the same name
            return settings("train", with_model(None if named else self.model, given))

    def _bands(self, headers: list[str], config: Config) -> tuple[Bands, np.ndarray | slice]:
        """The bands, and X's columns in their order. Without wavelengths, bands are numbered from 1."""
        named = sort_columns(headers, "X")
        self._band_headers = headers if len(named.bands) == self.n_features_in_ else []
        if self.wavelengths is not None:
            nm = np.asarray(self.wavelengths, dtype=float)
            usable = np.unique(nm[np.isfinite(nm) & (nm > 0)])
            if not nm.shape == usable.shape == (self.n_features_in_,):
                raise InputError(
                    f"wavelengths= needs a different positive number, in nm, for each of X's "
                    f"{self.n_features_in_} columns. It has {len(usable)} among {nm.size} values."
                )
            if not self._band_headers:
                return Bands.of(usable), np.argsort(nm)
            if not np.allclose(nm[named.spectrum], named.bands.wavelengths):
                raise InputError("wavelengths= and X's column names give different wavelengths. Keep one.")
        if self._band_headers:
            return named.bands, named.spectrum
        for name in ("keep", "drop"):
            if config["preprocess"].get(name):
                others = some(headers[i] for i in named.facts) if len(named.bands) else "X's columns"
                raise InputError(
                    f"preprocess.{name} is in nm, but no wavelength is known for {others}. "
                    "Give wavelengths=, or a DataFrame whose column names are all wavelengths."
                )
        return Bands.of(np.arange(self.n_features_in_) + 1.0), slice(None)


def _inner_groups(x: np.ndarray, y: np.ndarray, groups: ArrayLike | None, has_classes: bool) -> np.ndarray:
    """(rows,) codes of what no inner fold cuts: the ``groups``, and the repeat scans of a sample."""
    rows = Rows(x, [y.argmax(1).astype(object)] if has_classes else list(y.T.astype(float)))
    if groups is None:
        return rows.samples()
    codes = np.unique(column_or_1d(groups), return_inverse=True)[1]
    return linked_groups(codes, rows.samples(codes))


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays, and tuples, as Python's numbers and lists."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _headers(X: ArrayLike) -> list[str]:
    """A DataFrame's column names as text, also where they are numbers. An array has none."""
    return [as_text(name) for name in getattr(X, "columns", ())]


class SpectralRegressor(MultiOutputMixin, RegressorMixin, _SpectralEstimator):
    """Predict one or several traits from spectra as measured.

    Args:
        model: Any name that ``hsinet train`` takes after ``model=``, or your own ``torch.nn.Module`` class.
        overrides: Further settings, such as ``["model.components=8", "preprocess=snv"]``.
        random_state: Seeds the inner folds and the model.
        wavelengths: Of X's columns, in nm, where their names do not say. ``preprocess.keep`` needs them.

    Example:
        >>> spectra = np.random.default_rng(0).random((40, 5))
        >>> regressor = SpectralRegressor("pls").fit(spectra, 3 * spectra[:, 2], groups=np.arange(40) // 4)
        >>> regressor.score(spectra, 3 * spectra[:, 2]) > 0.99
        True
    """

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """NaN in ``y`` drops that row for that target. No inner fold cuts a group or repeat scans."""
        checks: dict[str, Any] = {"dtype": np.float64, "ensure_min_samples": 2}
        gaps = checks | {"ensure_2d": False, "ensure_all_finite": "allow-nan"}
        x, values = validate_data(self, X, y, validate_separately=(checks, gaps))
        if np.isnan(values).all(0).any():
            raise InputError("A target in y is NaN in every row.")
        self._flat = values.ndim == 1
        return self._fit(x, _headers(X), values.reshape(len(values), -1), groups)

    def predict(self, X: ArrayLike) -> np.ndarray:
        outputs = self._outputs(X)
        return outputs[:, 0] if self._flat else outputs


class SpectralClassifier(ClassifierMixin, _SpectralEstimator):
    """Tell classes apart by their spectra as measured.

    Args:
        model, overrides, random_state, wavelengths: As for :class:`SpectralRegressor`.

    Example:
        >>> spectra = np.random.default_rng(0).random((40, 5)) + np.repeat([[0], [3]], 20, axis=0)
        >>> classifier = SpectralClassifier("lda").fit(spectra, ["north"] * 20 + ["south"] * 20)
        >>> classifier.predict(spectra[[0, -1]]).tolist()
        ['north', 'south']
    """

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """No inner fold cuts a group or repeat scans."""
        x, labels = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has one class, and a classifier needs at least two.")
        return self._fit(
            x, _headers(X), np.eye(len(self.classes_))[codes], groups, list(map(str, self.classes_))
        )

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return self._outputs(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self._outputs(X).argmax(1)
        return self.classes_[best]
