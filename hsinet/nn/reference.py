"""Five well-known network architectures for spectra, as plain modules that a researcher can read and copy.

Each is made as ``Module(bands, outputs, **settings)`` and maps spectra (batch, bands) to (batch, outputs). hsinet
trains them as it trains a user's own module, with the settings of ``configs/training/reference.yaml``.

They differ from their papers in the same three ways:

- They are small, since a calibration set has hundreds of rows.
- Their first layer's stride follows from the number of bands, so that one size suits any spectrometer.
- They flatten their last features instead of averaging them, because a peak's position tells what absorbs there.

``torch.func.vmap`` can batch every operation here, so many of these networks train in one call. That is why attention
and the recurrent cell are written out: ``vmap`` cannot batch ``nn.MultiheadAttention`` or ``nn.GRU``.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hsinet.errors import InputError, check_integer

#: Multiplies the input. Neighbouring bands are correlated, so their large sums would saturate ELU and GRU gates.
INPUT_SCALE = 0.2


class WideCNN(nn.Module):
    """One convolution with wide kernels, which learns a pretreatment, and then three dense layers.

    After Cui and Fearn (2018), Chemometrics and Intelligent Laboratory Systems 182: 9-20, who use these dense layers
    and ELU, but one filter with a stride of 1. The several wide, strided filters follow Acquarelli et al. (2017),
    Analytica Chimica Acta 954: 22-31. The input is multiplied by ``INPUT_SCALE``.

    Args:
        filters: How many kernels the convolution has.
        positions: The largest number of positions along the spectrum at which the convolution is applied.
        span: The width of a kernel, in strides.
    """

    def __init__(
        self, bands: int, outputs: int, filters: int = 4, positions: int = 32, span: int = 4
    ) -> None:
        super().__init__()
        _check_sizes(filters=filters, positions=positions, span=span)
        self.convolution = StridedConvolution(bands, filters, positions, span)
        self.dense = nn.Sequential(
            nn.ELU(),
            nn.Flatten(),
            nn.Linear(filters * self.convolution.positions, 36),
            nn.ELU(),
            nn.Linear(36, 18),
            nn.ELU(),
            nn.Linear(18, 12),
            nn.ELU(),
            nn.Linear(12, outputs),
        )

    def forward(self, spectra: Tensor) -> Tensor:
        return self.dense(self.convolution(INPUT_SCALE * spectra))


class DeepSpectra(nn.Module):
    """A convolution, an Inception module of four parallel branches, and one dense layer.

    After Zhang, Lin, Xu, Luo and Ying (2019), Analytica Chimica Acta 1058: 48-57. Their batch norm and dropout around
    the dense layer are left out: input noise and weight decay regularise the network instead.

    Args:
        filters: The number of filters in the first convolution. Each branch has half as many.
        positions: The largest number of positions along the spectrum at which the first convolution is applied.
        hidden: The width of the dense layer.
    """

    def __init__(
        self, bands: int, outputs: int, filters: int = 8, positions: int = 32, hidden: int = 16
    ) -> None:
        super().__init__()
        _check_sizes(filters=filters, positions=positions, hidden=hidden)
        self.convolution = StridedConvolution(bands, filters, positions, span=2)
        narrow = math.ceil(filters / 2)
        self.branches = nn.ModuleList(
            [
                nn.Conv1d(filters, narrow, 1, stride=2),
                nn.Sequential(
                    nn.Conv1d(filters, narrow, 1),
                    nn.LeakyReLU(0.2),
                    nn.Conv1d(narrow, narrow, 3, 2, padding=1),
                ),
                nn.Sequential(
                    nn.Conv1d(filters, narrow, 1),
                    nn.LeakyReLU(0.2),
                    nn.Conv1d(narrow, narrow, 5, 2, padding=2),
                ),
                nn.Sequential(nn.MaxPool1d(2, ceil_mode=True), nn.Conv1d(filters, narrow, 1)),
            ]
        )
        self.dense = nn.Sequential(
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(4 * narrow * math.ceil(self.convolution.positions / 2), hidden),
            nn.LeakyReLU(0.2),
            nn.Linear(hidden, outputs),
        )

    def forward(self, spectra: Tensor) -> Tensor:
        x = self.convolution(spectra)
        return self.dense(torch.cat([branch(x) for branch in self.branches], dim=1))


class ResNet(nn.Module):
    """A convolution, residual blocks of two convolutions each, and a linear layer.

    After He, Zhang, Ren and Sun (2016), "Identity mappings in deep residual networks", ECCV, in one dimension. It has
    one stage, no batch norm, and SiLU in place of ReLU.

    Args:
        channels: The number of output channels of every convolution.
        positions: The largest number of positions along the spectrum at which the convolutions are applied.
        blocks: The number of residual blocks.
    """

    def __init__(
        self, bands: int, outputs: int, channels: int = 8, positions: int = 32, blocks: int = 2
    ) -> None:
        super().__init__()
        _check_sizes(channels=channels, positions=positions, blocks=blocks)
        self.convolution = StridedConvolution(bands, channels, positions, span=2)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.SiLU(),
                nn.Conv1d(channels, channels, 3, padding=1),
                nn.SiLU(),
                nn.Conv1d(channels, channels, 3, padding=1),
            )
            for _ in range(blocks)
        )
        self.last = nn.Linear(channels * self.convolution.positions, outputs)

    def forward(self, spectra: Tensor) -> Tensor:
        x = self.convolution(spectra)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x.flatten(1))


class Transformer(nn.Module):
    """An encoder whose tokens are patches of neighbouring bands, and a linear layer.

    After Vaswani et al. (2017), "Attention is all you need", NeurIPS, with the patches, learnt positions and norms of
    Dosovitskiy et al. (2021), "An image is worth 16x16 words", ICLR. It has no class token, dropout or final norm.

    Args:
        patches: The largest number of patches, or tokens, into which a spectrum is cut.
        width: The size of a token's embedding. It must be a multiple of ``heads``.
        heads: The number of attention heads.
        blocks: The number of encoder blocks.
    """

    def __init__(
        self, bands: int, outputs: int, patches: int = 8, width: int = 16, heads: int = 2, blocks: int = 1
    ) -> None:
        super().__init__()
        _check_sizes(patches=patches, width=width, heads=heads, blocks=blocks)
        if width % heads:
            raise InputError(f"model.module.width={width} must be a multiple of model.module.heads={heads}.")
        self.embedding = PatchEmbedding(bands, patches, width)
        self.position = nn.Parameter(0.02 * torch.randn(self.embedding.patches, width))
        self.blocks = nn.Sequential(*(EncoderBlock(width, heads) for _ in range(blocks)))
        self.last = nn.Linear(self.embedding.patches * width, outputs)

    def forward(self, spectra: Tensor) -> Tensor:
        tokens = self.embedding(spectra) + self.position
        return self.last(self.blocks(tokens).flatten(1))


class EncoderBlock(nn.Module):
    """A transformer block on (batch, tokens, width): self-attention, then two dense layers, each with a residual."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.dense = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        projected = self.query_key_value(self.norm(tokens)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()  # each (batch, heads, tokens, ·)
        attention = (query @ key.mT / math.sqrt(key.shape[-1])).softmax(-1)
        tokens = tokens + self.merge((attention @ value).transpose(1, 2).flatten(2))
        return tokens + self.dense(tokens)


class GRU(nn.Module):
    """A gated recurrent unit that reads the spectrum patch by patch, and a linear layer on all its states.

    After Cho et al. (2014), "Learning phrase representations using RNN encoder-decoder for statistical machine
    translation", EMNLP. As in ``nn.GRU``, the reset gate acts after the recurrent product. The input is
    multiplied by ``INPUT_SCALE``.

    Args:
        patches: The largest number of patches into which a spectrum is cut. Each patch is one recurrent step.
        width: The size of the hidden state.
    """

    def __init__(self, bands: int, outputs: int, patches: int = 8, width: int = 16) -> None:
        super().__init__()
        _check_sizes(patches=patches, width=width)
        self.width = width
        self.from_input = PatchEmbedding(bands, patches, 3 * width)  # for all steps at once
        self.from_state = nn.Linear(width, 3 * width)
        self.last = nn.Linear(self.from_input.patches * width, outputs)

    def forward(self, spectra: Tensor) -> Tensor:
        state = spectra.new_zeros(spectra.shape[0], self.width)
        states = []
        for patch in self.from_input(INPUT_SCALE * spectra).unbind(1):
            input_gates, input_proposal = patch.split([2 * self.width, self.width], dim=1)
            state_gates, state_proposal = self.from_state(state).split([2 * self.width, self.width], dim=1)
            reset, update = torch.sigmoid(input_gates + state_gates).chunk(2, dim=1)
            proposal = torch.tanh(input_proposal + reset * state_proposal)
            state = proposal + update * (state - proposal)
            states.append(state)
        return self.last(torch.cat(states, dim=1))


class StridedConvolution(nn.Conv1d):
    """A convolution from spectra (batch, bands) to (batch, filters, positions), whose stride suits the bands.

    The stride is the smallest that gives at most ``positions`` outputs. A kernel is about ``span`` strides wide, and
    the spectrum's ends are padded with zeros.
    """

    def __init__(self, bands: int, filters: int, positions: int, span: int) -> None:
        stride = math.ceil(bands / positions)
        half = span * stride // 2
        super().__init__(1, filters, 2 * half + 1, stride, padding=half)
        self.positions = math.ceil(bands / stride)

    def forward(self, spectra: Tensor) -> Tensor:
        return super().forward(spectra[:, None])


class PatchEmbedding(nn.Linear):
    """Cuts spectra (batch, bands) into at most ``patches`` equal patches, and maps each to ``width`` numbers.

    The map is linear. The result is (batch, patches, width). The last patch is padded with zeros.
    """

    def __init__(self, bands: int, patches: int, width: int) -> None:
        super().__init__(math.ceil(bands / patches), width)
        self.patches = math.ceil(bands / self.in_features)
        self.missing = self.patches * self.in_features - bands

    def forward(self, spectra: Tensor) -> Tensor:
        filled = functional.pad(spectra, (0, self.missing))
        return super().forward(filled.unflatten(1, (self.patches, self.in_features)))


def _check_sizes(**sizes: int) -> None:
    """Raise ``InputError`` unless each of these ``model.module`` settings is a whole number from 1 to 4096."""
    for name, size in sizes.items():
        check_integer(f"model.module.{name}", size, most=4096)
