"""The work that CK fuses with a convolution.

In the texts, `{v}` is the convolution's sum, `{full}` the result's layout, `{channel}` one value for each channel,
`{T}` the result's type and `{D}` that of a residual. CK's `relu` and `clamp` drop NaN, as `fmax` and `fmin` do.
"""

from dataclasses import dataclass

from kgen.tables.dtypes import F32


@dataclass(frozen=True)
class Fusion:
    value: str = "{v}"
    statements: tuple[str, ...] = ()
    comment: str = ""
    settings: tuple[str, ...] = ()  # one problem for each
    scales_operands: bool = False

    @property
    def broadcasts(self) -> bool:
        """Whether CK takes its tensors either for each channel or in full."""
        return any("{either}" in statement for statement in self.statements)


def _scalars(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}: f32 = 1" for name in names)


_BOUNDS = ("lo: f32 = 0", f"hi: f32 = {F32.largest:.8g}")
_SCALES = _scalars("in_scale", "wei_scale", "out_scale")
_BIAS = "bias: {T}{channel}"
# Each with the parameters whose defaults are not the kernel's.
_ACTIVATIONS = {
    "v": "",
    "fmax(v, 0)": "",
    "abs(v)": "",
    "sigmoid(v)": "",
    "tanh(v)": "",
    "alpha / (1 + alpha * exp(-v))": "",
    "swish(v, beta)": "",
    "soft_relu(v, alpha)": "",
    "pow(alpha + beta * v, gamma)": ", alpha=0",
    "fmin(beta, fmax(alpha, v))": ", alpha=0",
    "where(v >= 0, v, alpha * v)": ", alpha=0.01",
    "elu(v, alpha)": "",
}

# By the tokens in an object's name.
FUSIONS = {
    "": Fusion(),
    "bias_relu": Fusion("fmax({v} + bias, 0)", (_BIAS,)),
    "bias_relu_add": Fusion("fmax({v} + bias, 0) + residual", (_BIAS, "residual: {T}{full}")),
    "clamp": Fusion("fmin(fmax({v}, lo), hi)", _BOUNDS),
    "bias_clamp": Fusion("fmin(fmax({v} + bias, lo), hi)", ("bias: {T}{either}", *_BOUNDS)),
    "bias_bnorm_clamp": Fusion(
        "fmin(fmax(({v} + bias - mean) * rsqrt(var + eps) * gamma + beta, lo), hi)",
        (*(f"{x}: {{T}}{{either}}" for x in ("bias", "mean", "var", "gamma", "beta")), *_BOUNDS, "eps: f32 = 1e-4"),
    ),
    "scale": Fusion("alpha * {v}", _scalars("alpha")),
    "bilinear": Fusion("alpha * {v} + beta * addend", ("addend: {T}{full}", *_scalars("alpha", "beta"))),
    "scaleadd_ab": Fusion(statements=_scalars("x_scale", "w_scale"), scales_operands=True),
    "scaleadd_scaleadd_relu": Fusion(
        "fmax(alpha1 * {v} + alpha2 * d0 + d1, 0)", ("d0: {D}{full}", "d1: {D}{channel}", *_scalars("alpha1", "alpha2"))
    ),
    "convscale": Fusion("{v} * in_scale * wei_scale * out_scale", _SCALES),
    "convscale_relu": Fusion("fmax({v} * in_scale * wei_scale, 0) * out_scale", _SCALES),
    "convscale_add": Fusion("({v} * in_scale * wei_scale + addend) * out_scale", ("addend: f32{full}", *_SCALES)),
    "convinvscale": Fusion("{v} / in_scale / wei_scale / out_scale", _SCALES),
    "combconvscale": Fusion("{v} * scale0 * scale1", _scalars("scale0", "scale1")),
    "combconvscale_relu": Fusion("fmax({v} * scale0 * scale1, 0)", _scalars("scale0", "scale1")),
    "dynamic_op": Fusion(
        f"choose(op, {', '.join(_ACTIVATIONS)})",
        ("op: s32 = 0", *_scalars("alpha", "beta"), "gamma: f32 = 2", "let v = {v}"),
        "op, from 0: PassThrough, Relu, UnaryAbs, Sigmoid, TanH, Logistic, Swish, SoftRelu, Power, ClippedRelu,\n"
        "LeakyRelu, Elu.",
        tuple(f"op={op}{parameters}" for op, parameters in enumerate(_ACTIVATIONS.values())),
    ),
}


def quantisations(bias: bool, per_channel: bool) -> dict[str, Fusion]:
    """The variants that one object holds, by the ending of their names. Its scales have no defaults."""
    operands = (*["bias: s32{channel}"] * bias, "scale: f32{channel}" if per_channel else "scale: f32")
    total, scale = "({v} + bias)" if bias else "{v}", [] if per_channel else ["scale=0.001"]
    variants = {
        "": Fusion(f"scale * {total}", operands, settings=tuple(scale)),
        "_relu": Fusion(f"scale * relu({total})", operands, settings=tuple(scale)),
    }
    if bias:
        settings = (", ".join([*scale, "out_scale=127"]),)
        variants["_tanh"] = Fusion(f"out_scale * tanh(scale * {total})", (*operands, "out_scale: f32"), "", settings)
    return variants
