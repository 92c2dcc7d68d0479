"""The closed list of the classes that a saved model may name."""

from hsinet.kinds import Kinds
from hsinet.models import LDA, MLP, PLS, Auto, Conv1D, Forest, KernelRidge, MLPBlend, OwnModule, RankHead
from hsinet.nn.rank_head import LowRankHead
from hsinet.preprocessing.augmentation import Augment
from hsinet.preprocessing.pipeline import Preprocess

_CLASSES: dict[str, type] = {
    "auto": Auto,
    "conv1d": Conv1D,
    "forest": Forest,
    "kernel_ridge": KernelRidge,
    "lda": LDA,
    "mlp": MLP,
    "mlp_blend": MLPBlend,
    "module": OwnModule,
    "pls": PLS,
    "rank_head": RankHead,
    "low_rank_head": LowRankHead,
    "preprocess": Preprocess,
    "augment": Augment,
}
MODEL_KINDS = Kinds(_CLASSES, ("model", "preprocess", "training"))
