"""One oneDNN matmul, in oneDNN's terms. Batch files and verbose logs both come down to these."""

from dataclasses import dataclass

Shape = tuple[int, ...]
# Bit i says that an operand varies along axis i, from the left. What a policy's name means depends on the rank.
Mask = int | str


@dataclass(frozen=True)
class Quantity:
    """A scale or a zero point: a single value, or a table."""

    argument: str  # src, wei or dst
    mask: Mask
    dtype: str
    value: float | None = None
    groups: Shape = ()
    computed: str | None = None  # mx or dynamic_fp: the rule by which the matmul works out this scale of dst itself


@dataclass(frozen=True)
class Extra:
    """A post-op's own input, which has the axes of dst."""

    dtype: str
    mask: Mask
    tag: str = "any"
    strides: Shape = ()


@dataclass(frozen=True)
class Sum:
    scale: float = 1
    zero_point: int = 0
    dtype: str | None = None


@dataclass(frozen=True)
class Eltwise:
    algorithm: str
    alpha: float = 0
    beta: float = 0


@dataclass(frozen=True)
class Binary:
    algorithm: str
    operand: Extra
    condition: Extra | None = None  # of `select`


PostOp = Sum | Eltwise | Binary


@dataclass(frozen=True)
class Grouped:
    axis: int  # of src
    count: int
    sizes: Shape = ()
    profile: str = ""  # that stands for the sizes
    hot_percent: int = 0


@dataclass(frozen=True)
class Case:
    src: Shape
    wei: Shape
    dtypes: tuple[str, str, str] = ("f32", "f32", "f32")
    src_tag: str = "any"
    wei_tag: str = "any"
    dst_tag: str = "any"
    strides: tuple[Shape, Shape, Shape] = ((), (), ())
    runtime_masks: tuple[int, int] = (0, 0)
    bias_dtype: str | None = None
    bias_mask: int = 2
    scales: tuple[Quantity, ...] = ()
    zero_points: tuple[Quantity, ...] = ()
    output_scale: Quantity | None = None  # oneDNN 2's
    post_ops: tuple[PostOp, ...] = ()
    fpmath: tuple[str, bool] = ("strict", False)  # the mode, and whether it extends to integers
    accumulation: str = "strict"
    grouped: Grouped | None = None

    @property
    def rank(self) -> int:
        return len(self.src)

    @property
    def dst(self) -> Shape:
        if self.grouped:
            return (*[self.grouped.count] * self.grouped.axis, self.src[-2], self.wei[-1])
        batch = (b if a == 1 else a for a, b in zip(self.src[:-2], self.wei[:-2], strict=True))
        return (*batch, self.src[-2], self.wei[-1])

    @property
    def shapes(self) -> dict[str, Shape]:
        return {"src": self.src, "wei": self.wei, "dst": self.dst}

    @property
    def tags(self) -> tuple[str, str, str]:
        return self.src_tag, self.wei_tag, self.dst_tag
