"""Refuse the idle ones among a user's overrides. :mod:`hsinet.idle` says how a class or a command declares rules.

``RULES`` holds the rules that their classes do not declare themselves, grouped by class.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from hsinet.config.compose import typed
from hsinet.idle import IdleRule, Use, refuse_idle_settings
from hsinet.tuning.dimensions import shown

_CORRECTIONS = ("snv", "msc", "emsc")


def refuse_idle(overrides: Sequence[str] | None, uses: Iterable[Use]) -> None:
    """Refuse the first of the user's overrides that has an effect in none of the uses."""
    settings = [(key, shown(value)) for key, value in typed(overrides)]
    refuse_idle_settings(settings, [replace(use, rules=(*use.rules, *RULES)) for use in uses])


def _chooses_nothing(use: Use) -> bool:
    """Whether neither the model nor the command looks at inner folds."""
    if use.command == "select" or use.has("swept"):
        return False
    kernel_is_fixed = None not in (use["model.alpha"], use["model.gamma"]) and use.numbers_only
    budgeted = use["trainer.max_epochs"] is None
    stops = use["model.patience"] is not None and not (budgeted and use["model.patience"] == "auto")
    piloted = "auto" in (use["model.weight_decay"], use["model.augment.noise"])
    return (
        use.model_is("Forest")
        or (use.model_is("PLS") and use["model.components"] is not None)
        or (use.model_is("LDA") and use["model.shrinkage"] is not None)
        or (use.model_is("RankHead") and use["model.alpha"] is not None)
        or (use.model_is("KernelRidge") and kernel_is_fixed)
        or (use.model_is("MLP", "Conv1D", "OwnModule") and not (stops or piloted))
    )


# fmt: off
RULES = (
    # The folds: for evaluation.splits.Splitter
    IdleRule("split split.folds split.repeats split.rotate", lambda use: use.own_folds,
        "with --fold or --test, which say what is held out.",
        unless="split=kfold split.repeats=1 split.rotate=true"),
    IdleRule("split.repeats", lambda use: use["split.folds"] is None,
        "when each group is left out in turn, which can be done in only one way.", unless="split.repeats=1"),
    IdleRule("split.inner_folds", _chooses_nothing,
        "here, since the model chooses nothing on inner folds."),
    IdleRule("seed", lambda use: (use.own_folds or use["split.folds"] is None) and use.model_is("PLS", "LDA")
        and _chooses_nothing(use) and not use["data.design"], "here: neither the folds nor the model are random."),
    # The data: for datamodules.table.TableDataModule
    IdleRule("data.own_tissue",
        lambda use: bool(use.tasks) and not any(any(samples.task.bands.tissues) for samples in use.tasks),
        "without bands of several tissues, named like heartwood_1069.5."),
    IdleRule("data.tissues.*", lambda use: use["data.own_tissue"] is False,
        "when all tissues predict every target. Set data.own_tissue=true."),
    # Preprocessing: for preprocessing.pipeline.Preprocess
    IdleRule("preprocess.window preprocess.order", lambda use: use["preprocess.derivative"] is None,
        "without a Savitzky-Golay filter. Add preprocess.derivative=1, or 0 to smooth only."),
    # Auto and MLPBlend
    IdleRule("preprocess.scale preprocess=center", lambda use: use.model_is("Auto", "MLPBlend"),
        "with model=auto or mlp_blend, which scales the bands itself.", unless="preprocess.scale=true"),
    IdleRule("trainer.max_epochs", lambda use: use.model_is("MLPBlend"), "with model=mlp_blend. Set model.steps.",
        unless="trainer.max_epochs=null"),
    IdleRule("model.ranges", lambda use: bool(use.tasks) and all(len(task.x.T) < 32 for task in use.tasks),
        "on fewer than 32 bands, which are not cut into ranges.", unless="model.ranges=0"),
    # Forest
    IdleRule("preprocess.scale preprocess=center", lambda use: use.model_is("Forest"),
        "on trees, which do not depend on a band's scale."),
    # Models that are fitted in closed form: for their base class
    IdleRule("preprocess.components", lambda use: use.closed_form,
        "except on networks. Use model=mlp, or model.components for PLS.", unless="preprocess.components=null"),
    IdleRule("preprocess.max_bands", lambda use: use.closed_form,
        "except on networks, such as model=mlp.", unless="preprocess.max_bands=null"),
    IdleRule("augment augment.*", lambda use: use.closed_form,
        "except on model=mlp, model=conv1d and your own modules.", unless="augment=none"),
    IdleRule("trainer.max_epochs trainer.precision trainer.detect_anomaly trainer.benchmark logger logger.*",
        lambda use: use.closed_form, "except on networks, such as model=mlp.",
        unless="trainer.max_epochs=null trainer.precision=32-true logger=null"),
    IdleRule("trainer.cuda_graphs trainer.gradient_clip_val",
        lambda use: use.closed_form and not (use.model_is("MLPBlend") and use.key == "trainer.cuda_graphs"),
        "except on networks, such as model=mlp.",
        unless="trainer.cuda_graphs=true trainer.gradient_clip_val=null"),
    IdleRule("callbacks callbacks.*", lambda use: use.closed_form, "except on networks, such as model=mlp.",
        unless="callbacks=null"),
    # Augmentation: for the class in preprocessing.augmentation
    IdleRule("augment=offset augment.offset", lambda use: bool(use["preprocess.derivative"])
        or use["preprocess.scatter"] in _CORRECTIONS or use["preprocess.detrend"] is not None,
        "since the preprocessing removes any offset. Add preprocess=autoscale.", unless="augment.offset=0"),
    IdleRule("augment=slope augment.slope", lambda use: use["preprocess.scatter"] == "emsc"
        or (not use["preprocess.scatter"] and (use["preprocess.detrend"] or (use["preprocess.derivative"] or 0) > 1)),
        "since the preprocessing removes any slope. Add preprocess=autoscale.", unless="augment.slope=0"),
    IdleRule("augment=scatter augment.scatter", lambda use: use["preprocess.scatter"] in _CORRECTIONS,
        "since the preprocessing removes any gain. Add preprocess=autoscale.", unless="augment.scatter=0"),
    # Networks
    IdleRule("model.steps", lambda use: not use.closed_form and use["trainer.max_epochs"] is not None,
        "while trainer.max_epochs sets the length of training. Leave one out, or set trainer.max_epochs=null."),
    IdleRule("model.activation", lambda use: use.model_is("MLP") and use["model.hidden"] == [],
        "without hidden layers."),
    IdleRule("model.lr model.weight_decay",
        lambda use: use[use.key.replace("model.", "model.optimizer.")] is not None,
        "when model.optimizer has its own. Change that one."),
    IdleRule("model.head.loss model.head.temperature", lambda use: use["model.head.eta"] == 0,
        "while the pair loss has no weight. Raise model.head.eta."),
    IdleRule("model.head.temperature", lambda use: use["model.head.loss"] == "squared",
        "on the squared loss. Add model.head.loss=logistic."),
    # PLS
    IdleRule("model.max_components model.choose_by",
        lambda use: use.model_is("PLS") and use["model.components"] is not None,
        "when the count of components is fixed. Leave it out, or set model.components=null."),
    IdleRule("model.choose_by",
        lambda use: bool(use.tasks) and len(set(use.tasks[0].groups)) == len(use.tasks[0].groups),
        "when each row is a group of its own. Add --group.", unless="model.choose_by=rows"),
    # RankHead
    IdleRule("model.loss model.temperature", lambda use: use.model_is("RankHead") and use["model.eta"] == 0,
        "while the pair loss has no weight. Raise model.eta."),
    IdleRule("model.temperature", lambda use: use.model_is("RankHead") and use["model.loss"] == "squared",
        "on the squared loss. Add model.loss=logistic."),
    # Any model: for the base class of all
    IdleRule("model.class_weight", lambda use: use.numbers_only or use.command == "select",
        "on numbers. Leave it out, or add task=classification if they are class codes.",
        unless="model.class_weight=null"),
    IdleRule("model.joint", lambda use: use.single_traits,
        "without several numeric targets that share their bands.", unless="model.joint=false"),
    IdleRule("model.rank model.head.rank head.ranks", lambda use: use.single_traits,
        "without several numeric targets that share their bands.",
        unless="model.rank=1 model.rank=null model.head.rank=1 model.head.rank=null"),
    # The logger, which belongs to the commands that train
    IdleRule("logger logger.*", lambda use: use.lacks("out"),
        "without a run folder to log to. Give out=.", unless="logger=null"),
    # Launchers: for the functions in parallel.launcher
    IdleRule("launcher.workers", lambda use: use.command != "extract" and use["launcher.job"] is None,
        "here, since models are fitted on all cores at once. Add launcher=dask, or set OMP_NUM_THREADS."),
    IdleRule("launcher.workers", lambda use: bool(use["launcher.address"]),
        "on a running scheduler, which has its own."),
    IdleRule("launcher.gpu launcher.job.*", lambda use: not use["launcher.jobqueue"],
        "without a queue. Add launcher.jobqueue=slurm or pbs."),
    # Searches: for tuning.settings.SweepSettings, which config.space must then hand in
    IdleRule("sweep.search sweep.trials sweep.halving sweep.judging_folds sweep.classes_by",
        lambda use: use.lacks("swept"),
        "when nothing is swept. Give a setting several values, as in model.lr=0.01,0.001."),
    IdleRule("sweep.trials", lambda use: use["sweep.search"] in ("auto", "grid") and use.lacks("interval"),
        "on a grid, which tries every setting. Add sweep.search=random or tpe."),
    IdleRule("sweep.halving", lambda use: use.closed_form,
        "except on networks, such as model=mlp.", unless="sweep.halving=null"),
    IdleRule("sweep.classes_by", lambda use: use.numbers_only, "on numbers."),
    # Seedlings
    IdleRule("roi.clusters", lambda use: use.has("centroids"), "with --centroids, since none are learnt."),
    IdleRule("roi.plants", lambda use: use.lacks("centroids"),
        "without a file of centroids. Add --centroids.", unless="roi.plants=null"),
)
# fmt: on
