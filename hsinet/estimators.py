"""scikit-learn estimators that wrap the models which ``hsinet train`` fits."""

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
from hsinet.config.compose import HYDRA_LOCK, compose_settings, parse_overrides, refuse_idle
from hsinet.config.given_modules import ModelChoice, add_model_override
from hsinet.data.samples import RepeatFinder, merge_groups_sharing_samples
from hsinet.errors import InputError, first_few
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.formats.headers import classify_columns
from hsinet.formats.tables.labels import as_text
from hsinet.idle import ConfigContext
from hsinet.numerics.execution import as_tensor
from hsinet.training.cross_validation import refuse_diverged
from hsinet.training.dispatch import Dispatcher
from hsinet.training.settings import FitSettings
from hsinet.tuning.dimensions import format_value

_SINGLE_FIT_SETTING = re.compile(
    r"[+~]*((model|preprocess|augment|trainer|experiment)\b|split\.inner_folds=)"
)
_ADVICE_BY_SECTION = {
    "seed": "Use random_state=, as in random_state=1.",
    "task": "Use SpectralRegressor to predict numbers, or SpectralClassifier to predict classes.",
    "split": "The estimator makes one fit. Give the folds to scikit-learn's cross-validation, as in cv=GroupKFold(5).",
}


class _SpectralEstimator(BaseEstimator):
    """The parameters, fitting and prediction that the regressor and the classifier share."""

    def __init__(
        self,
        model: ModelChoice = "auto",
        overrides: Sequence[str] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        wavelengths: ArrayLike | None = None,
    ) -> None:
        """Store the parameters unchanged. :class:`SpectralRegressor` describes them."""
        self.model = model
        self.overrides = overrides
        self.random_state = random_state
        self.wavelengths = wavelengths

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. With ``deep``, add each setting in ``overrides`` under a name like ``model__lr``."""
        params = super().get_params(deep)
        overrides = self.overrides
        if deep and isinstance(overrides, list | tuple) and all(isinstance(line, str) for line in overrides):
            with suppress(InputError):  # fit reports a faulty override
                params |= {
                    key.replace(".", "__"): value for key, value in parse_overrides(overrides) if "." in key
                }
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters or hsinet's settings, such as ``model__components=8`` or ``preprocess="snv"``.

        Two underscores stand for the dot in a setting's key. Settings are stored in ``overrides``.
        """
        keys = [key for key in params if "__" in key or key in ("preprocess", "augment")]
        values = {key.replace("__", "."): params.pop(key) for key in keys}
        super().set_params(**params)
        if values:
            lines = {
                line.lstrip("+").partition("=")[0]: line for line in add_model_override(None, self.overrides)
            }
            for key, value in values.items():
                added = key.startswith("model.module.") or lines.get(key, "").startswith("+")
                prefix = "++" if added else ""
                lines[key] = f"{prefix}{key}={format_value(_to_builtin(value))}"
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
        """Fit the model on all rows, and store it as ``model_``.

        Args:
            x: Spectra (rows, bands).
            headers: The column names of ``x``. Empty for an array.
            y: Targets (rows, targets), or one-hot classes (rows, classes).
            groups: (rows,) the labels of groups that inner folds keep whole.
            classes: The class names. Empty for regression.
        """
        check_consistent_length(x, y, groups)
        config = self._compose_settings()
        bands, self._columns = self._find_bands(headers, config)
        targets = ("y",) if classes or y.shape[1] == 1 else tuple(f"y{n}" for n in range(y.shape[1]))
        codes = _inner_groups(x, y, groups, bool(classes))
        task = Task(bands, targets, tuple(classes))
        inner_folds = build(config["split"]).inner_folds
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        samples = Samples(task, x[:, self._columns], y, codes, inner_folds)
        all_rows = Member(np.ones(len(x), bool), seed)
        refuse_idle(
            self.overrides, [ConfigContext("train", config, tasks=[samples], rules=FitSettings.idle_rules)]
        )
        fit = FitSettings.from_config(config)
        state = Dispatcher().fit_members(fit, samples, [all_rows], keep=[0]).states[0]
        model = fit.spec.build(task, state)
        if model.iterative:
            refuse_diverged(fit.spec.name, state, [model.predict(as_tensor(samples.x)).double().numpy()])
        self.model_ = model
        return self

    def _predict_outputs(self, X: ArrayLike) -> np.ndarray:
        """Return the model's predictions or class probabilities (rows, outputs) for spectra X."""
        check_is_fitted(self, "model_")
        x = validate_data(self, X, reset=False, dtype=np.float64)
        # scikit-learn compares the columns' names only if they are text.
        headers = _column_names(X)
        if self._band_headers and headers and headers != self._band_headers:
            raise InputError("X's columns must be the wavelengths that fit was given, in the same order.")
        return self.model_.predict(as_tensor(x[:, self._columns]))[0].double().numpy()

    def _compose_settings(self) -> Config:
        """Compose the config of ``train``, and refuse overrides that cannot affect a single fit."""
        given = add_model_override(None, self.overrides)
        for override in given:
            if "=" in override and not _SINGLE_FIT_SETTING.match(override):
                advice = _ADVICE_BY_SECTION.get(
                    re.split(r"[.=]", override.lstrip("+~"))[0],
                    "The estimator takes only model.*, preprocess.*, augment.*, trainer.* and split.inner_folds.",
                )
                raise InputError(f"{override} has no effect in {type(self).__name__}. {advice}")
        model_in_overrides = self.model == "auto" and any(override.startswith("model=") for override in given)
        with HYDRA_LOCK:  # another thread may register a class of the same name
            return compose_settings(
                "train", add_model_override(None if model_in_overrides else self.model, given)
            )

    def _find_bands(self, headers: list[str], config: Config) -> tuple[Bands, np.ndarray | slice]:
        """Return the bands of X, and the index that sorts X's columns by wavelength.

        Wavelengths come from ``wavelengths=`` or from the column names. Without either, bands are numbered from 1.

        If all column names are wavelengths, they are stored in ``_band_headers``, so that ``predict`` can check them.
        """
        named = classify_columns(headers, "X")
        self._band_headers = headers if len(named.bands) == self.n_features_in_ else []
        if self.wavelengths is not None:
            nm = np.asarray(self.wavelengths, dtype=float)
            usable = np.unique(nm[np.isfinite(nm) & (nm > 0)])
            if not nm.shape == usable.shape == (self.n_features_in_,):
                raise InputError(
                    f"wavelengths= needs a different positive number, in nm, for each of X's "
                    f"{self.n_features_in_} columns. Of the {nm.size} values given, {len(usable)} can be used."
                )
            if not self._band_headers:
                return Bands.from_wavelengths(usable), np.argsort(nm)
            if not np.allclose(nm[named.spectrum], named.bands.wavelengths):
                raise InputError("wavelengths= and X's column names give different wavelengths. Keep one.")
        if self._band_headers:
            return named.bands, named.spectrum
        for name in ("keep", "drop"):
            if config["preprocess"].get(name):
                others = first_few(headers[i] for i in named.facts) if len(named.bands) else "X's columns"
                raise InputError(
                    f"preprocess.{name} is in nm, but no wavelength is known for {others}. "
                    "Give wavelengths=, or a DataFrame whose column names are all wavelengths."
                )
        return Bands.from_wavelengths(np.arange(self.n_features_in_) + 1.0), slice(None)


def _inner_groups(x: np.ndarray, y: np.ndarray, groups: ArrayLike | None, has_classes: bool) -> np.ndarray:
    """Return a code (rows,) for each set of rows that must stay in one inner fold.

    Such a set is a group, or the repeat scans of one sample. Groups that share a sample get the same code. With
    ``has_classes``, ``y`` is one-hot.
    """
    rows = RepeatFinder(x, [y.argmax(1).astype(object)] if has_classes else list(y.T.astype(float)))
    if groups is None:
        return rows.samples()
    codes = np.unique(column_or_1d(groups), return_inverse=True)[1]
    return merge_groups_sharing_samples(codes, rows.samples(codes))


def _to_builtin(value: Any) -> Any:
    """Convert NumPy scalars to Python numbers, and arrays and tuples to lists."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_to_builtin(item) for item in value] if isinstance(value, list | tuple) else value


def _column_names(X: ArrayLike) -> list[str]:
    """Return a DataFrame's column names as text, or an empty list for an array."""
    return [as_text(name) for name in getattr(X, "columns", ())]


class SpectralRegressor(MultiOutputMixin, RegressorMixin, _SpectralEstimator):
    """A scikit-learn regressor that predicts one or several traits from raw spectra.

    Args:
        model: A name that ``hsinet train`` takes after ``model=``, such as ``pls``, or your own ``torch.nn.Module``
            class.
        overrides: Further settings, such as ``["model.components=8", "preprocess=snv"]``.
        random_state: The seed of the inner folds and of the model.
        wavelengths: The wavelength in nm of each column of X, if the column names do not give them.
            ``preprocess.keep`` and ``preprocess.drop`` need wavelengths.

    Attributes:
        model_: The fitted torch model, with its preprocessing.

    Example:
        >>> spectra = np.random.default_rng(0).random((40, 5))
        >>> regressor = SpectralRegressor("pls").fit(spectra, 3 * spectra[:, 2], groups=np.arange(40) // 4)
        >>> regressor.score(spectra, 3 * spectra[:, 2]) > 0.99
        True
    """

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the model, and return the estimator.

        Args:
            X: Raw spectra (rows, bands), as an array or a DataFrame.
            y: Trait values (rows,) or (rows, targets). A NaN leaves that row out for that target only.
            groups: (rows,) labels such as families. The inner folds, on which the model chooses its own settings,
                never split a group or the repeat scans of a sample.
        """
        x_checks: dict[str, Any] = {"dtype": np.float64, "ensure_min_samples": 2}
        y_checks = x_checks | {"ensure_2d": False, "ensure_all_finite": "allow-nan"}
        x, values = validate_data(self, X, y, validate_separately=(x_checks, y_checks))
        if np.isnan(values).all(0).any():
            raise InputError("A target in y is NaN in every row. Remove that column from y.")
        self._is_y_1d = values.ndim == 1
        return self._fit(x, _column_names(X), values.reshape(len(values), -1), groups)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the traits predicted from spectra X: (rows,) if ``y`` had one dimension, else (rows, targets)."""
        outputs = self._predict_outputs(X)
        return outputs[:, 0] if self._is_y_1d else outputs


class SpectralClassifier(ClassifierMixin, _SpectralEstimator):
    """A scikit-learn classifier that predicts a class from raw spectra.

    Args:
        model: A name that ``hsinet train`` takes after ``model=``, such as ``lda``, or your own ``torch.nn.Module``
            class.
        overrides: Further settings, such as ``["model.shrinkage=0.1", "preprocess=snv"]``.
        random_state: The seed of the inner folds and of the model.
        wavelengths: The wavelength in nm of each column of X, if the column names do not give them.
            ``preprocess.keep`` and ``preprocess.drop`` need wavelengths.

    Attributes:
        classes_: The sorted class labels.
        model_: The fitted torch model, with its preprocessing.

    Example:
        >>> spectra = np.random.default_rng(0).random((40, 5)) + np.repeat([[0], [3]], 20, axis=0)
        >>> classifier = SpectralClassifier("lda").fit(spectra, ["north"] * 20 + ["south"] * 20)
        >>> classifier.predict(spectra[[0, -1]]).tolist()
        ['north', 'south']
    """

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the model, and return the estimator.

        Args:
            X: Raw spectra (rows, bands), as an array or a DataFrame.
            y: (rows,) class labels.
            groups: (rows,) labels such as families. The inner folds, on which the model chooses its own settings,
                never split a group or the repeat scans of a sample.
        """
        x, labels = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has one class, and a classifier needs at least two.")
        return self._fit(
            x, _column_names(X), np.eye(len(self.classes_))[codes], groups, list(map(str, self.classes_))
        )

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the class probabilities (rows, classes) of spectra X, in the order of ``classes_``."""
        return self._predict_outputs(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable class (rows,) of each spectrum in X."""
        best = self._predict_outputs(X).argmax(1)
        return self.classes_[best]
