"""The Lightning module that wraps a torch model, and the base class of a user's own closed-form model.

In a user's Trainer, a model makes a single fit. It takes its shapes from the training rows or from a checkpoint. A
checkpoint has only plain values and tensors, so ``torch.load(weights_only=True)`` accepts it.
"""

import functools
import inspect
import multiprocessing
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from itertools import chain, takewhile
from typing import Any, ClassVar, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from hsinet.building import Constructor, named_arguments
from hsinet.datamodules.rows import (
    SampleRows,
    as_outputs,
    count_own_rows,
    require_task,
    split_batch,
    training_rows,
)
from hsinet.errors import InputError
from hsinet.evaluation.study import Task
from hsinet.formats.stored.saved_model import bands_from_json, bands_to_json
from hsinet.formats.stored.settings import CLASS, KIND, OWN
from hsinet.inference.checkpoint import CHECKPOINT_KEY, CHECKPOINT_VERSION, ONLY_FOR_TRAINING, TENSOR_PREFIX
from hsinet.inference.spec import MODEL_KINDS, bind_model
from hsinet.inference.training_record import TrainingRecord
from hsinet.numerics.arrays import centre_targets
from hsinet.numerics.execution import CPU, exact_float32
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.solvers.model import Pack, TorchModel
from hsinet.training.cross_validation import describe_training
from hsinet.training.monitoring import make_scores
from hsinet.training.packs import make_pack

__all__ = ["Model", "ModelModule", "Pack"]

_GRADIENT_CALLBACKS = (BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging, WeightAveraging)


def save_hyperparameters_of(construct: Constructor) -> Constructor:
    """Wrap a model's ``__init__`` so that it saves its arguments as plain values, and accepts them in that form.

    If the constructor passes ``**settings`` on to its parent, the parent's defaults are saved too. The wrapper also
    accepts and ignores the ``name`` of a config file.
    """
    signature = inspect.signature(construct)
    # A user's constructor needs its own arguments again, whatever they are called.
    needed = () if construct.__module__.startswith("hsinet.") else signature.parameters
    passes_settings_on = any(slot.kind is slot.VAR_KEYWORD for slot in signature.parameters.values())

    @functools.wraps(construct)
    def saving(self: Any, *args: Any, name: str = "", **settings: Any) -> None:
        missing = [key for key in ONLY_FOR_TRAINING if _is_code_placeholder(settings.get(key))]
        construct(
            self,
            *args,
            **{key: from_plain_values(key, value) for key, value in settings.items() if key not in missing},
        )
        self._missing_code = {key: settings[key] for key in missing}
        arguments = named_arguments(construct, *args, **settings)
        inherited = vars(self).get("_defaults", {}) if passes_settings_on else {}
        given = signature.bind(self, *args, **settings).arguments.keys() | settings.keys()
        self._defaults = {key: value for key, value in (inherited | arguments).items() if key not in given}
        if type(self).__init__ is saving:  # the outermost constructor
            unused = set(self.unused_settings).difference(needed)
            saved = (inherited | arguments).items()
            self.save_hyperparameters(
                {key: as_plain_values(value) for key, value in saved if key not in unused}
            )

    return cast(Constructor, saving)


class ModelModule(LightningModule):
    """The Lightning module that runs a torch model in a user's Trainer.

    A subclass names its ``torch_class``, and takes that class's arguments. The torch model's attributes, such as
    ``task`` and ``preprocess``, are available on this module too. The hooks here solve a closed-form model once,
    before the first batch. :class:`~hsinet.models.network.NetworkModule` trains by gradient descent instead.
    """

    torch_class: ClassVar[type[TorchModel]]
    torch_model: Any
    #: Arguments that have no effect in a user's Trainer, and so are left out of ``hparams``.
    unused_settings: ClassVar[tuple[str, ...]] = ()
    is_fitted = False
    #: Each target's standard deviation in the training rows: the unit of ``val_loss`` and ``test_loss``.
    loss_units: tuple[float, ...] = ()
    #: What the names of the torch model's tensors start with in ``state_dict()``.
    _prefix = TENSOR_PREFIX
    #: The summary of the training rows that a checkpoint holds, for ``predict`` and for fine-tuning.
    _training_arrays: Mapping[str, Tensor] = {}
    #: Whether that summary includes the rows of the latest fit.
    _is_training_described = True
    _torch_arguments: dict[str, Any]  # of the torch model's constructor, as plain values

    def __init_subclass__(cls) -> None:
        """Make a subclass's constructor save its hyperparameters, and connect it to its ``torch_class``."""
        super().__init_subclass__()
        if "torch_class" in vars(cls):
            _adopt_torch_class(cls)
        elif hasattr(cls, "torch_class"):
            _refuse_overrides(cls)
        if "__init__" in vars(cls):
            cls.__init__ = save_hyperparameters_of(cls.__init__)  # type: ignore[method-assign]

    def __init__(self) -> None:
        super().__init__()
        self.to("cpu")  # whatever the default device is: only a Trainer moves a model

    def __getattr__(self, name: str) -> Any:
        """Look up an attribute on the wrapped torch model, if only that model has it."""
        if self._is_torch_model_attribute(name):
            return getattr(self.torch_model, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute on the wrapped torch model if only that model has it, and else on this module."""
        if self._is_torch_model_attribute(name):
            setattr(self.torch_model, name, value)
        else:
            super().__setattr__(name, value)

    def _is_torch_model_attribute(self, name: str) -> bool:
        """Whether the attribute ``name`` belongs to the wrapped torch model and not to this module."""
        wrapped = vars(self).get("_modules", {}).get("torch_model")
        if wrapped is None or name == "torch_model" or name in vars(self) or hasattr(type(self), name):
            return False
        return hasattr(wrapped, name)

    def forward(self, spectra: Any) -> Tensor:
        """Predict (rows, outputs) from raw spectra (rows, bands), on their device. float32 stays float32."""
        x = spectra if isinstance(spectra, Tensor) else torch.tensor(np.asarray(spectra), device="cpu")
        outputs = self._predict(x)
        return outputs.to(x.dtype) if x.dtype == torch.float32 else outputs

    def configure_model(self) -> None:
        """Before a fit, read the Trainer's training rows and give the model its shapes.

        A network that is already fitted keeps its weights, and training continues from them.
        """
        if not self._is_in_fit():
            return
        self._check_trainer()
        # A checkpoint cannot hold the user's code, such as a loss function. Training needs it, so this raises.
        for name, value in self._missing_code.items():
            from_plain_values(name, value)
        model = self.torch_model
        trainer = self.trainer
        with CPU:  # Lightning has made its own device the default
            # Not ``fit_loop.setup_data()``, which would start the loader before a checkpoint has set its place.
            loader = trainer.fit_loop._data_source.dataloader()
            self._samples, member = training_rows(loader, model.preprocess, trainer.world_size)
            if model.iterative:
                member = replace(member, seed=trainer.strategy.broadcast(int(torch.randint(2**31, ()))))
            # A member is one fit: its training rows and its seed. In a user's Trainer there is only one.
            model.members = [member]
            self._is_training_described = False
            if model.iterative and self.is_fitted:
                require_task(model.task, self._samples.task)
                return
            self._training_arrays = {}
            bind_model(model, self._samples.task, {})
            pack = self._make_pack()
            variance = centre_targets(pack.y, pack.train)[2][0]
            self.loss_units = tuple(torch.where(variance > 0, variance.sqrt(), 1).tolist())
            self._initialise(pack)

    def _initialise(self, pack: Pack) -> None:
        """Prepare for training, once the data (``pack``) are known. A closed-form model uses manual optimisation."""
        # Not earlier, or a closed form would be refused by a Trainer that clips or accumulates gradients.
        self.automatic_optimization = False
        if isinstance(self.trainer.strategy, DDPStrategy):  # DDP refuses a module without parameters
            self.ddp_placeholder = nn.Parameter(torch.zeros(1))

    def on_fit_start(self) -> None:
        """Solve a closed-form model on all training rows, and mark the model as fitted."""
        if hasattr(self, "ddp_placeholder"):
            del self.ddp_placeholder
        if not self.torch_model.iterative:
            with torch.no_grad(), exact_float32:
                self.torch_model.solve(self._make_pack())
        self.is_fitted = True

    def on_fit_end(self) -> None:
        """In a spawned DDP process, make ``state_dict`` include the model's bands, targets and description.

        Only the ``state_dict`` returns to the main process, which needs them to rebuild the model.
        """
        if isinstance(self.trainer.strategy, DDPStrategy) and multiprocessing.parent_process():
            self.register_state_dict_post_hook(lambda module, state, *_: module.on_save_checkpoint(state))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load a state as torch does. If it is from a spawned DDP process, first restore its bands and targets."""
        if CHECKPOINT_KEY in state_dict:
            state_dict = dict(state_dict)
            self.on_load_checkpoint(
                {CHECKPOINT_KEY: state_dict.pop(CHECKPOINT_KEY), "state_dict": state_dict}
            )
        return super().load_state_dict(state_dict, strict, assign)

    def train_dataloader(self) -> Any:
        """Raise InputError. Lightning calls this only if ``fit`` was given no data."""
        raise InputError(
            "trainer.fit needs a datamodule or a dataloader, such as hsinet.datamodules.TableDataModule."
        )

    def configure_optimizers(self) -> Any:
        """Return None, since a closed-form model needs no optimiser."""
        return None

    def training_step(self, batch: Any, batch_idx: int = 0) -> Any:
        """Count one step, so that Lightning saves a checkpoint, and stop. The closed form is already solved."""
        cast(LightningOptimizer, self.optimizers()).step()
        self.trainer.should_stop = (self.current_epoch + 1) % (self.trainer.check_val_every_n_epoch or 1) == 0

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Log the ``val_*`` metrics of a batch."""
        self._log_scores("val", self.trainer.val_dataloaders, batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Log the ``test_*`` metrics of a batch."""
        self._log_scores("test", self.trainer.test_dataloaders, batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return the predictions (batch, outputs) for a batch of spectra, with or without targets."""
        x = batch if isinstance(batch, Tensor) else batch[0]
        return self._predict(x).to(x.dtype)

    def on_validation_start(self) -> None:
        self._check_loaders_match_task(self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        self._check_loaders_match_task(self.trainer.test_dataloaders)

    def on_predict_start(self) -> None:
        self._check_loaders_match_task(self.trainer.predict_dataloaders)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the bands, the targets, the model's description and a summary of its training rows to a checkpoint."""
        task = self.torch_model.task
        names = {"targets": task.targets, "classes": task.classes, **bands_to_json(task.bands)}
        seed = self.torch_model.members[0].seed
        checkpoint[CHECKPOINT_KEY] = as_plain_values(
            {"version": CHECKPOINT_VERSION, "loss_units": self.loss_units, "seed": seed, **names}
        )
        checkpoint[CHECKPOINT_KEY]["model"] = self._describe_model()
        if not self._is_training_described:
            self._training_arrays = self._describe_training()
            self._is_training_described = True
        if self._training_arrays:
            checkpoint[CHECKPOINT_KEY]["training"] = dict(self._training_arrays)

    def _describe_model(self) -> dict[str, Any]:
        """Return the model's kind (a stable name, such as ``pls``) and arguments as plain values, for a checkpoint.

        A user's subclass that does not override ``forward`` is described as the hsinet model that it extends.
        """
        public = next((base for base in type(self).__mro__ if "torch_class" in vars(base)), type(self))
        kind = MODEL_KINDS.kind_of(public)
        if kind and type(self).forward is ModelModule.forward:
            arguments = self._torch_arguments.items()
            return {KIND: kind} | {
                name: value for name, value in arguments if name not in self.unused_settings
            }
        preprocess = self.torch_model.preprocess  # which may be a default that only the user's class knows
        is_plain = type(preprocess) is Preprocess and "preprocess" in self.hparams
        description = as_plain_values(type(self)) | as_plain_values(self.hparams)
        if is_plain:
            description["preprocess"] = as_plain_values(preprocess)
        return description

    def _describe_training(self) -> dict[str, Tensor]:
        """Return a summary of the training rows as tensors, for a checkpoint.

        ``intake/*`` is what ``predict`` needs to check new spectra. ``record/*`` identifies the rows that this fit and
        any earlier fit were trained on.
        """
        model = self.torch_model
        trained_on = replace(
            self._samples, y=np.where(model.members[0].train[:, None], self._samples.y, np.nan)
        )
        earlier = {
            name.partition("/")[2]: tensor.numpy()
            for name, tensor in self._training_arrays.items()
            if "record/" in name
        }
        init_from = None if earlier else getattr(model, "init_from", None)
        check, record = describe_training(trained_on, model, init_from, trained_on.ids, None)
        earlier_record = TrainingRecord.from_arrays(earlier)
        if earlier_record:
            used = check.bands[check.used]
            record = record.merge_with_earlier(earlier_record, used, used)
        parts = {"intake": check.arrays(), "record": record.arrays()}
        return {
            f"{part}/{name}": torch.from_numpy(array.copy())
            for part, arrays in parts.items()
            for name, array in arrays.items()
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the bands and targets from a checkpoint, and create the tensors that Lightning then fills.

        Raise InputError if the checkpoint is not hsinet's, is too new, or does not match the model's present data.
        """
        model = self.torch_model
        stored = checkpoint.get(CHECKPOINT_KEY, {})
        if stored.get("version") not in (1, CHECKPOINT_VERSION):
            raise InputError(
                "This checkpoint is not of an hsinet model, or is from a newer hsinet. Check the file, or upgrade."
            )
        task = Task(bands_from_json(stored), tuple(stored["targets"]), tuple(stored["classes"]))
        keeps_tensors = model.iterative and self.is_fitted  # an optimiser may hold them
        if keeps_tensors or (self._is_in_fit() and hasattr(self, "_samples")):
            require_task(task, model.task)
        if not keeps_tensors:
            bind_model(model, task, {})
        if stored["version"] == 1:
            self._upgrade(checkpoint)
        if not keeps_tensors:
            training = self.training
            self._restore(checkpoint["state_dict"])
            self.train(training)
        if model.iterative:
            model.members = [replace(model.members[0], seed=stored.get("seed", 0))]
        self._training_arrays = {name: tensor.cpu() for name, tensor in stored.get("training", {}).items()}
        model.task = task
        self.loss_units = tuple(stored["loss_units"])
        self.is_fitted = True

    def _upgrade(self, checkpoint: dict[str, Any]) -> None:
        """Convert a checkpoint of format version 1 to the present format, in place."""
        checkpoint["state_dict"] = {self._prefix + name: t for name, t in checkpoint["state_dict"].items()}

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        """Give the torch model copies of its tensors from a checkpoint's ``state_dict``."""
        own = [name for name in state if name.startswith(self._prefix)]
        self.torch_model.restore({name.removeprefix(self._prefix): state[name].clone() for name in own})

    def _is_in_fit(self) -> bool:
        """Whether a Trainer is running ``fit`` on this module."""
        return self._trainer is not None and self.trainer.state.fn == "fit"

    def _make_pack(self) -> Pack:
        """Return the fit's spectra, targets and training mask as tensors (a ``Pack``) on this module's device."""
        return make_pack(self._samples, self.torch_model.members, self.device)

    def _check_trainer(self) -> None:
        """Raise InputError for a Trainer's precision or callback that cannot work with this model."""
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                f"precision={self.trainer.precision!r} would round the spectra and the preprocessing to 3 digits. "
                "Use 'bf16-mixed', which rounds only inside a network's layers."
            )
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, _GRADIENT_CALLBACKS) and not self.torch_model.iterative:
                raise InputError(
                    f"{type(self).__name__} is solved once, on all rows, so {type(callback).__name__} has no "
                    "training steps to work on. Leave it out."
                )
            if isinstance(callback, StochasticWeightAveraging) and not self.is_fitted:
                raise InputError(
                    "StochasticWeightAveraging cannot be used: it copies the model before hsinet has set the layers' "
                    "sizes from the data. Use WeightAveraging instead."
                )

    def _unpack_batch(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Return a batch's raw spectra (batch, bands) and targets (batch, outputs) in float64. Classes are one-hot."""
        x, y = split_batch(batch)
        return x.double(), as_outputs(y, self.torch_model.task)

    def _predict(self, x: Tensor) -> Tensor:
        """Return the fitted model's outputs (rows, outputs) for raw spectra (rows, bands), on the spectra's device."""
        self._require_fitted()
        model = self.torch_model
        if x.ndim != 2 or x.shape[1] != len(model.task.bands):
            raise InputError(
                f"{type(self).__name__} takes spectra of shape (rows, {len(model.task.bands)}), not {tuple(x.shape)}."
            )
        # Ask the tensors: `self.device` is wrong after a plain parent module has moved them.
        device = next(chain(self.parameters(), self.buffers()), x).device
        with exact_float32:
            return model.forward(x.to(device, torch.float64))[0].to(x.device)

    def _log_scores(self, stage: str, loaders: Any, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        """Update and log the metrics of one validation or test batch. ``stage`` is ``val`` or ``test``."""
        x, y = self._unpack_batch(batch)
        predicted = self._predict(x)
        holder = f"{stage}_scores_{dataloader_idx}"
        if batch_idx == 0:
            scores = make_scores(self.torch_model.task, self.loss_units or (1.0,) * y.shape[1])
            self._score_names = list(scores)
            self._rows_left = count_own_rows(_as_loader_list(loaders)[dataloader_idx])
            setattr(self, holder, nn.ModuleList(scores.values()).to(self.device))
        if self._rows_left is not None:  # hide DDP's padding rows: the metrics skip NaN targets
            y = y.clone()
            y[self._rows_left :] = torch.nan
            self._rows_left = max(0, self._rows_left - len(y))
        for place, (name, score) in enumerate(zip(self._score_names, getattr(self, holder), strict=True)):
            score.update(predicted, y)
            self.log(
                f"{stage}_{name}",
                score,
                prog_bar=name == "loss",
                batch_size=len(x),
                metric_attribute=f"{holder}.{place}",
            )

    def _require_fitted(self) -> None:
        if not self.is_fitted:
            raise InputError(
                f"This {type(self).__name__} has not been fitted. Call trainer.fit, or load a checkpoint."
            )

    def _check_loaders_match_task(self, loaders: Any) -> None:
        """Raise InputError unless the model is fitted, and hsinet's loaders have its bands and targets."""
        self._require_fitted()
        for loader in _as_loader_list(loaders):
            dataset = getattr(loader, "dataset", None)
            if isinstance(dataset, SampleRows):
                require_task(self.torch_model.task, dataset.samples.task)


class Model(TorchModel, ModelModule):
    """The base class of your own closed-form model. Implement ``solve`` and ``forward`` for many fits at once.

    It is a :class:`~hsinet.solvers.model.TorchModel` and its Lightning module in one class. ``forward`` returns
    (members, rows, outputs), with one member for each fit. Calling the model returns (rows, outputs), so its own code
    must call ``self.forward``.

    Args:
        preprocess: The preprocessing of the spectra. None centres and scales each band.
    """

    _prefix = ""
    device = LightningModule.device

    def __init__(self, preprocess: Preprocess | None = None) -> None:
        super().__init__(preprocess)

    @property
    def torch_model(self) -> Any:
        """The torch model, which for this class is the module itself."""
        return self

    def __call__(self, spectra: Any, *step_arguments: Any) -> Any:
        """Predict (rows, outputs) from raw spectra (rows, bands). ``forward`` has an extra first axis, for the fits."""
        if step_arguments:  # DDP sends each step of a Trainer through this call
            return super().__call__(spectra, *step_arguments)
        return ModelModule.forward(self, spectra)


def _adopt_torch_class(cls: Any) -> None:
    """Change a Lightning wrapper class so that its constructor builds its ``torch_class``, with the same arguments.

    The attributes ``iterative`` and ``chooses_treatments`` are copied from ``torch_class`` too.
    """
    torch_class = cls.torch_class
    owner = next(base for base in torch_class.__mro__ if "__init__" in vars(base))
    # A user's constructor may fix some of its parent's arguments, so their defaults cannot be saved for it.
    defaults = named_arguments(owner.__base__.__init__) if owner.__module__.startswith("hsinet.") else {}

    @functools.wraps(torch_class.__init__)
    def construct(self: Any, *args: Any, **settings: Any) -> None:
        ModelModule.__init__(self)
        self.torch_model = torch_class(*args, **settings)
        self._defaults = defaults
        self._torch_arguments = as_plain_values(
            defaults | named_arguments(torch_class.__init__, *args, **settings)
        )

    cls.__init__ = construct
    cls.iterative = torch_class.iterative
    cls.chooses_treatments = torch_class.chooses_treatments


def _refuse_overrides(cls: Any) -> None:
    """Raise TypeError if a subclass of a Lightning wrapper defines a method that belongs to the torch model.

    The torch model is a separate object, so it would never call that method.
    """
    own_classes = takewhile(lambda base: "torch_class" not in vars(base), cls.__mro__)
    for name in chain.from_iterable(map(vars, own_classes)):
        if not name.startswith("__") and hasattr(cls.torch_class, name) and not hasattr(ModelModule, name):
            raise TypeError(
                f"{cls.__name__}.{name} would have no effect. Override it in a subclass of "
                f"{cls.torch_class.__module__}.{cls.torch_class.__name__}, and name that as torch_class."
            )


def _as_loader_list(loaders: Any) -> list[Any]:
    """Return a Trainer's dataloaders as a list, whether it holds one, a sequence or a mapping."""
    if isinstance(loaders, Mapping):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]


def as_plain_values(value: Any) -> Any:
    """Convert a constructor's argument to numbers, text, lists and dicts. A user's code becomes its name."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_plain_values(entry) for key, entry in value.items()}
    if isinstance(value, Sequence):
        return [as_plain_values(entry) for entry in value]
    if kind := MODEL_KINDS.kind_of(type(value)):
        if is_dataclass(value):
            arguments = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
            return {KIND: kind, **as_plain_values(arguments)}
        if hasattr(value, "arguments"):
            return {KIND: kind, **as_plain_values(value.arguments)}
    code = value.func if isinstance(value, functools.partial) else value
    code = code if hasattr(code, "__qualname__") else type(code)
    settings = as_plain_values(value.keywords) if isinstance(value, functools.partial) else {}
    return {KIND: OWN, CLASS: f"{code.__module__}.{code.__qualname__}", **settings}


def from_plain_values(name: str, value: Any) -> Any:
    """Rebuild the constructor's argument ``name`` from :func:`as_plain_values`. Other values pass unchanged.

    Raises:
        InputError: If the argument was a user's own code, which a checkpoint cannot hold.
    """
    if type(value) is list:
        return [from_plain_values(name, entry) for entry in value]
    if not (isinstance(value, Mapping) and KIND in value):
        return value
    kind = MODEL_KINDS.kind_at(str(value.get(CLASS)))
    if kind and kind in MODEL_KINDS.classes:  # one of hsinet's architectures, given as a class
        settings = {key: value[key] for key in value if key not in (KIND, CLASS)}
        return functools.partial(MODEL_KINDS.class_of(kind), **settings)
    if value[KIND] not in MODEL_KINDS.classes:
        raise InputError(
            f"A checkpoint holds no code, and this model's {name} was {value.get(CLASS, value[KIND])}. "
            f"Give it again: load_from_checkpoint(path, {name}=...)."
        )
    return MODEL_KINDS.class_of(value[KIND])(
        **{key: from_plain_values(name, value[key]) for key in value if key != KIND}
    )


def _is_code_placeholder(value: Any) -> bool:
    """Whether a saved argument is only the name of a user's own class or function."""
    return isinstance(value, Mapping) and value.get(KIND) == OWN
