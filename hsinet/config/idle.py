"""Refuse a setting that the user typed and that would change nothing.

A setting that only sometimes has an effect gets a line in ``RULES``. Defaults and experiments are never refused.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pydoc import locate
from typing import TYPE_CHECKING, Any

from hsinet.building import Config
from hsinet.config.compose import typed
from hsinet.errors import InputError
from hsinet.tuning.dimensions import shown

if TYPE_CHECKING:
    from hsinet.evaluation.study import Samples


@dataclass(frozen=True, eq=False)
class Use:
    """One use of a config: by a command, by one trial of a sweep, or by one of ``select``'s learners.

    ``use["split.folds"]`` is a setting, and None if the config lacks it. ``facts`` holds the command's flags
    and whatever else a rule asks about.
    """

    command: str
    config: Config
    facts: Mapping[str, Any] = field(default_factory=dict)
    tasks: Sequence["Samples"] = ()
    key: str = ""  # the setting in question

    def __getitem__(self, key: str) -> Any:
        node: Any = self.config
        for name in key.split("."):
            node = node.get(name) if isinstance(node, Mapping) else None
        return node

    def has(self, fact: str) -> bool:
        return bool(self.facts.get(fact))

    def lacks(self, fact: str) -> bool:
        """Whether the command knows this fact, and it is false or empty."""
        return fact in self.facts and not self.facts[fact]

    def model_is(self, *classes: str) -> bool:
        package, _, name = str(self["model._target_"]).rpartition(".")
        return package.startswith("hsinet.") and name in classes

    @property
    def closed_form(self) -> bool:
        target = self["model._target_"]  # select's family-spectrum learner has none
        return target is None or not getattr(locate(str(target)), "iterative", True)

    @property
    def numbers_only(self) -> bool:
        return bool(self.tasks) and not any(samples.task.classes for samples in self.tasks)

    @property
    def single_traits(self) -> bool:
        """Whether no two numeric targets are ever fitted together."""
        return self.lacks("several_traits") or (
            bool(self.tasks) and all(len(samples.task.targets) == 1 for samples in self.tasks)
        )

    @property
    def own_folds(self) -> bool:
        return self.has("fold") or self.has("test")

    @property
    def chooses_nothing(self) -> bool:
        """Whether neither the model nor the command looks at inner folds."""
        if self.command == "select" or self.has("swept"):
            return False
        kernel_is_fixed = None not in (self["model.alpha"], self["model.gamma"]) and self.numbers_only
        budgeted = self["trainer.max_epochs"] is None
        stops = self["model.patience"] is not None and not (budgeted and self["model.patience"] == "auto")
        piloted = "auto" in (self["model.weight_decay"], self["model.augment.noise"])
        return (
            self.model_is("Forest")
            or (self.model_is("PLS") and self["model.components"] is not None)
            or (self.model_is("LDA") and self["model.shrinkage"] is not None)
            or (self.model_is("RankHead") and self["model.alpha"] is not None)
            or (self.model_is("KernelRidge") and kernel_is_fixed)
            or (self.model_is("MLP", "Conv1D", "OwnModule") and not (stops or piloted))
        )


@dataclass(frozen=True)
class IdleRule:
    """A rule that some settings are idle, and have no effect, ``when`` a condition holds.

    Attributes:
        settings: Patterns of ``key`` or ``key=value``, with spaces between them.
        reason: It follows "KEY has no effect", and names the cure unless that is to leave the setting out.
        unless: Those ``key=value`` that pass all the same, because they say just what will happen.
    """

    settings: str
    when: Callable[[Use], bool]
    reason: str
    unless: str = ""

    def covers(self, key: str, value: Any) -> bool:
        spellings = key, f"{key}={shown(value)}"
        return any(fnmatchcase(text, pattern) for pattern in self.settings.split() for text in spellings)


_CORRECTIONS = ("snv", "msc", "emsc")

# fmt: off
RULES = (
    # select without spectra
    IdleRule("model model.* preprocess preprocess.* head.* gate.* blups stack library comparators learners.* data.* "
        "trainer.* launcher launcher.* split.inner_folds split.repeats", lambda use: use.lacks("spectra"),
        "without spectra.", unless="split.repeats=1 library=[] comparators=[] launcher=local"),
    IdleRule("split split.folds split.rotate", lambda use: use.lacks("folds"),
        "without spectra or related groups to validate."),
    # Data and folds
    IdleRule("split split.folds split.repeats split.rotate", lambda use: use.own_folds,
        "with --fold or --test, which say what is held out.",
        unless="split=kfold split.repeats=1 split.rotate=true"),
    IdleRule("split.repeats", lambda use: use["split.folds"] is None,
        "when each group is left out in turn, which can be done in only one way.", unless="split.repeats=1"),
    IdleRule("split.inner_folds", lambda use: use.chooses_nothing,
        "here, since the model chooses nothing on inner folds."),
    IdleRule("seed", lambda use: (use.own_folds or use["split.folds"] is None) and use.model_is("PLS", "LDA")
        and use.chooses_nothing and not use["data.design"], "here: neither the folds nor the model are random."),
    IdleRule("data.own_tissue",
        lambda use: bool(use.tasks) and not any(any(samples.task.bands.tissues) for samples in use.tasks),
        "without bands of several tissues, named like heartwood_1069.5."),
    IdleRule("data.tissues.*", lambda use: use["data.own_tissue"] is False,
        "when all tissues predict every target. Set data.own_tissue=true."),
    # select's learners
    IdleRule("learners.*", lambda use: use.key.split(".")[1] != use.facts.get("learner"),
        "for a learner that is not used. Name it in library or comparators."),
    IdleRule("model.* preprocess.*", lambda use: use.key in use.facts.get("pinned", ()),
        "since every learner has its own value. Change it under learners."),
    # Preprocessing
    IdleRule("preprocess.window preprocess.order", lambda use: use["preprocess.derivative"] is None,
        "without a Savitzky-Golay filter. Add preprocess.derivative=1, or 0 to smooth only."),
    IdleRule("preprocess.scale preprocess=center", lambda use: use.model_is("Auto", "MLPBlend"),
        "with model=auto or mlp_blend, which scales the bands itself.", unless="preprocess.scale=true"),
    IdleRule("preprocess.scale preprocess=center", lambda use: use.model_is("Forest"),
        "on trees, which do not depend on a band's scale."),
    IdleRule("preprocess.components", lambda use: use.closed_form,
        "except on networks. Use model=mlp, or model.components for PLS.", unless="preprocess.components=null"),
    IdleRule("preprocess.max_bands", lambda use: use.closed_form,
        "except on networks, such as model=mlp.", unless="preprocess.max_bands=null"),
    IdleRule("augment augment.*", lambda use: use.closed_form,
        "except on model=mlp, model=conv1d and your own modules.", unless="augment=none"),
    IdleRule("augment=offset augment.offset", lambda use: bool(use["preprocess.derivative"])
        or use["preprocess.scatter"] in _CORRECTIONS or use["preprocess.detrend"] is not None,
        "since the preprocessing removes any offset. Add preprocess=autoscale.", unless="augment.offset=0"),
    IdleRule("augment=slope augment.slope", lambda use: use["preprocess.scatter"] == "emsc"
        or (not use["preprocess.scatter"] and (use["preprocess.detrend"] or (use["preprocess.derivative"] or 0) > 1)),
        "since the preprocessing removes any slope. Add preprocess=autoscale.", unless="augment.slope=0"),
    IdleRule("augment=scatter augment.scatter", lambda use: use["preprocess.scatter"] in _CORRECTIONS,
        "since the preprocessing removes any gain. Add preprocess=autoscale.", unless="augment.scatter=0"),
    # Models
    IdleRule("trainer.max_epochs", lambda use: use.model_is("MLPBlend"), "with model=mlp_blend. Set model.steps.",
        unless="trainer.max_epochs=null"),
    IdleRule("model.steps", lambda use: not use.closed_form and use["trainer.max_epochs"] is not None,
        "while trainer.max_epochs sets the length of training. Leave one out, or set trainer.max_epochs=null."),
    IdleRule("model.ranges", lambda use: bool(use.tasks) and all(len(task.x.T) < 32 for task in use.tasks),
        "on fewer than 32 bands, which are not cut into ranges.", unless="model.ranges=0"),
    IdleRule("model.max_components model.choose_by",
        lambda use: use.model_is("PLS") and use["model.components"] is not None,
        "when the count of components is fixed. Leave it out, or set model.components=null."),
    IdleRule("model.choose_by",
        lambda use: bool(use.tasks) and len(set(use.tasks[0].groups)) == len(use.tasks[0].groups),
        "when each row is a group of its own. Add --group.", unless="model.choose_by=rows"),
    IdleRule("model.class_weight", lambda use: use.numbers_only or use.command == "select",
        "on numbers. Leave it out, or add task=classification if they are class codes.",
        unless="model.class_weight=null"),
    IdleRule("model.joint", lambda use: use.single_traits,
        "without several numeric targets that share their bands.", unless="model.joint=false"),
    IdleRule("model.rank model.head.rank head.ranks", lambda use: use.single_traits,
        "without several numeric targets that share their bands.",
        unless="model.rank=1 model.rank=null model.head.rank=1 model.head.rank=null"),
    IdleRule("model.activation", lambda use: use.model_is("MLP") and use["model.hidden"] == [],
        "without hidden layers."),
    IdleRule("model.loss model.temperature", lambda use: use.model_is("RankHead") and use["model.eta"] == 0,
        "while the pair loss has no weight. Raise model.eta."),
    IdleRule("model.temperature", lambda use: use.model_is("RankHead") and use["model.loss"] == "squared",
        "on the squared loss. Add model.loss=logistic."),
    IdleRule("model.head.loss model.head.temperature", lambda use: use["model.head.eta"] == 0,
        "while the pair loss has no weight. Raise model.head.eta."),
    IdleRule("model.head.temperature", lambda use: use["model.head.loss"] == "squared",
        "on the squared loss. Add model.head.loss=logistic."),
    # Training, and where it runs
    IdleRule("trainer.max_epochs trainer.precision trainer.detect_anomaly trainer.benchmark logger logger.*",
        lambda use: use.closed_form, "except on networks, such as model=mlp.",
        unless="trainer.max_epochs=null trainer.precision=32-true logger=null"),
    IdleRule("trainer.cuda_graphs trainer.gradient_clip_val",
        lambda use: use.closed_form and not (use.model_is("MLPBlend") and use.key == "trainer.cuda_graphs"),
        "except on networks, such as model=mlp.",
        unless="trainer.cuda_graphs=true trainer.gradient_clip_val=null"),
    IdleRule("model.lr model.weight_decay",
        lambda use: use[use.key.replace("model.", "model.optimizer.")] is not None,
        "when model.optimizer has its own. Change that one."),
    IdleRule("logger logger.*", lambda use: use.lacks("out"),
        "without a run folder to log to. Give out=.", unless="logger=null"),
    IdleRule("callbacks callbacks.*", lambda use: use.closed_form, "except on networks, such as model=mlp.",
        unless="callbacks=null"),
    IdleRule("launcher.workers", lambda use: use.command != "extract" and use["launcher.job"] is None,
        "here, since models are fitted on all cores at once. Add launcher=dask, or set OMP_NUM_THREADS."),
    IdleRule("launcher.workers", lambda use: bool(use["launcher.address"]),
        "on a running scheduler, which has its own."),
    IdleRule("launcher.gpu launcher.job.*", lambda use: not use["launcher.jobqueue"],
        "without a queue. Add launcher.jobqueue=slurm or pbs."),
    IdleRule("launcher launcher.*", lambda use: use.has("maps"),
        "on maps, which are drawn one by one.", unless="launcher=local"),
    # Sweeps and benchmarks
    IdleRule("sweep.search sweep.trials sweep.halving sweep.judging_folds sweep.classes_by",
        lambda use: use.lacks("swept"),
        "when nothing is swept. Give a setting several values, as in model.lr=0.01,0.001."),
    IdleRule("sweep.trials", lambda use: use["sweep.search"] in ("auto", "grid") and use.lacks("interval"),
        "on a grid, which tries every setting. Add sweep.search=random or tpe."),
    IdleRule("sweep.halving", lambda use: use.closed_form,
        "except on networks, such as model=mlp.", unless="sweep.halving=null"),
    IdleRule("sweep.classes_by", lambda use: use.numbers_only, "on numbers."),
    IdleRule("benchmark.models", lambda use: use.has("model"), "when --model or model= names the models."),
    # blup and select
    IdleRule("heritability.draws", lambda use: use["heritability.interval"] == "profile",
        "on the profile interval. Add heritability.interval=within_families."),
    IdleRule("plots", lambda use: use.lacks("block"), "without --block.", unless="plots=false"),
    IdleRule("tissues",
        lambda use: use.lacks("tissue_pairs"), "since no two targets differ only in one of these prefixes.",
        unless="tissues=[]"),
    IdleRule("seed", lambda use: use["heritability.interval"] == "profile" and use.lacks("tissue_pairs")
        and (use.command == "blup" or use.lacks("folds") or (use.lacks("spectra") and use.own_folds)),
        "here, since nothing is drawn at random."),
    IdleRule("max_per_family", lambda use: use["unit"] == "families",
        "when whole families are kept. Add unit=individuals.", unless="max_per_family=null"),
    IdleRule("index_sd", lambda use: use.has("economic"), "with --economic, whose weights are per unit."),
    IdleRule("head.* gate.trust gate.improved gate.gain", lambda use: use["gate.most"] == 0,
        "while the head has no weight. Raise gate.most."),
    IdleRule("head.loss head.temperature", lambda use: use["head.etas"] == [0],
        "while the pair loss has no weight. Add 'head.etas=[0,0.5]'."),
    IdleRule("head.temperature", lambda use: use["head.loss"] == "squared",
        "on the squared loss. Add head.loss=logistic."),
    # Scans
    IdleRule("roi roi.* pixels", lambda use: use.lacks("images"),
        "on spectrometer files, which have no pixels.", unless="roi=auto roi=whole pixels=null"),
    IdleRule("pixels", lambda use: use.has("maps"), "on maps, which have every pixel.", unless="pixels=null"),
    IdleRule("scale saturation", lambda use: use.lacks("cubes"),
        "except on cubes.", unless="scale=null saturation=null"),
    IdleRule("scale", lambda use: use.lacks("uncalibrated"),
        "on scans that have a white reference.", unless="scale=null"),
    IdleRule("splice joins", lambda use: use.lacks("spectrometer"),
        "except on spectrometer files.", unless="splice=false joins=null"),
    IdleRule("splice=false", lambda use: use["joins"] is not None, "with joins, which implies splice=true."),
    IdleRule("seed", lambda use: use.command == "extract" and (use.has("centroids") or use["roi.clusters"] is None)
        and use["pixels"] is None, "unless roi=seedlings learns its centroids, or pixels= draws some."),
    IdleRule("roi.clusters", lambda use: use.has("centroids"), "with --centroids, since none are learnt."),
    IdleRule("roi.plants", lambda use: use.lacks("centroids"),
        "without a file of centroids. Add --centroids.", unless="roi.plants=null"),
)
# fmt: on


def reason_idle(key: str, value: Any, use: Use, strict: bool = False) -> str:
    """Why the setting would change nothing in this use; empty if it would. ``strict`` ignores ``unless``."""
    if (learner := use.facts.get("learner")) and key.startswith(f"learners.{learner}."):
        use = replace(use, facts={**use.facts, "pinned": ()})
        key = key.replace(f"learners.{learner}.settings.", "model.")
        key = key.replace(f"learners.{learner}.preprocess.", "preprocess.")
    for rule in RULES:
        harmless = not strict and f"{key}={shown(value)}" in rule.unless.split()
        if rule.covers(key, value) and not harmless and rule.when(replace(use, key=key)):
            return rule.reason
    return ""


def refuse_idle(overrides: Sequence[str] | None, uses: Iterable[Use]) -> None:
    """Refuse the first of the user's overrides that has an effect in none of the uses."""
    uses = list(uses)
    for key, value in typed(overrides):
        if all(reasons := [reason_idle(key, value, use) for use in uses]):
            raise idle_error(f"{key}={shown(value)}", min(reasons, key=reasons.count))  # the least general


def idle_error(override: str, reason: str) -> InputError:
    return InputError(f"{override} has no effect {reason}" + ("" if ". " in reason else " Leave it out."))
