"""Architectures, and weights for them that can be had again to check an output."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property

import torch

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Size:
    """How large the inputs are, as a multiple of the usual, and whether their data are holes."""

    scale: float = 1.0
    is_sparse: bool = False

    def side(self, length: int, step: int = 256) -> int:
        """A matrix's side. It is the tensors that grow, and not their number."""
        return max(1, round(length * math.sqrt(self.scale) / step)) * step


@dataclass(frozen=True)
class Model:
    shapes: Shapes
    size: Size
    dtype: torch.dtype = torch.float32
    seed: int = 0

    @cached_property
    def _noise(self) -> torch.Tensor:
        count = max(map(math.prod, self.shapes.values())) + (1 << 20)
        return torch.randn(count, generator=torch.Generator().manual_seed(self.seed)).mul_(0.02).to(self.dtype)

    def weight(self, name: str) -> torch.Tensor:
        """A view of shared noise, from a place that the name picks. A sparse model's has no values."""
        shape = self.shapes[name]
        if self.size.is_sparse:
            return torch.empty(shape, dtype=self.dtype, device="meta")
        return self._noise[zlib.crc32(name.encode()) % (1 << 20) :][: math.prod(shape)].view(shape)

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: self.weight(name) for name in self.shapes}


def gpt(size: Size, layers: int) -> Model:
    """With 32 layers, 4.1 billion parameters; with 2, 1.8 GB of F32."""
    width, vocabulary = size.side(3200, step=64), size.side(32000)
    linears = {"qkv": (3 * width, width), "out": (width, width), "up": (4 * width, width), "down": (width, 4 * width)}
    block: Shapes = {}
    for name, shape in (linears | {"norm1": (width,), "norm2": (width,)}).items():
        block |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes: Shapes = {"embed.weight": (vocabulary, width)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    return Model(shapes | {"norm.weight": (width,), "head.weight": (vocabulary, width)}, size)


def llama(size: Size, layers: int, sides: tuple[int, int, int], dtype: torch.dtype = torch.float32) -> Model:
    """Under Meta's names. `sides` are the width, the feed-forward width and the vocabulary."""
    width, hidden, vocabulary = map(size.side, sides)
    block: Shapes = {f"attention.w{name}": (width, width) for name in "qkvo"}
    block |= {"feed_forward.w1": (hidden, width), "feed_forward.w2": (width, hidden)}
    block |= {"feed_forward.w3": (hidden, width), "attention_norm": (width,), "ffn_norm": (width,)}
    shapes: Shapes = {"tok_embeddings.weight": (vocabulary, width)}
    shapes |= {f"layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in block.items()}
    return Model(shapes | {"norm.weight": (width,), "output.weight": (vocabulary, width)}, size, dtype)


def crumbs(count: int) -> Model:
    """Many tensors of 16 values."""
    names = (f"layers.{at // 1000}.experts.{at % 1000}.weight" for at in range(count))
    return Model(dict.fromkeys(names, (4, 4)), Size())
