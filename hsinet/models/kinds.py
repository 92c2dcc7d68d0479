"""The closed list of the classes that a saved model may name."""

from hsinet.kinds import Kinds
from hsinet.models.auto import Auto
from hsinet.models.conv1d import Conv1D
from hsinet.models.forests import Forest
from hsinet.models.kernel_ridge import KernelRidge
from hsinet.models.lda import LDA
from hsinet.models.mlp import MLP
from hsinet.models.own_module import OwnModule
from hsinet.models.pls import PLS
from hsinet.models.rank_head import RankHead
from hsinet.nn.rank_head import LowRankHead
from hsinet.preprocessing.pipeline import Preprocess

_CLASSES: dict[str, type] = {
    "auto": Auto,
    "conv1d": Conv1D,
    "forest": Forest,
    "kernel_ridge": KernelRidge,
    "lda": LDA,
    "mlp": MLP,
    "module": OwnModule,
    "pls": PLS,
    "rank_head": RankHead,
    "low_rank_head": LowRankHead,
    "preprocess": Preprocess,
}
MODEL_KINDS = Kinds(_CLASSES, ("model", "preprocess", "training"))
