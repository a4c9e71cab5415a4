"""`MIOpenDriver <op> <flag value>...`"""

from collections.abc import Collection, Sequence

from kgen.errors import Error, Unsupported, suggest
from kgen.importers.conv_commands.calls import CONVOLVED, IMAGE, TAPS, Call, Direction, Kind, SpatialSize, Stored, whole
from kgen.importers.shell import Word

OPERATIONS = {
    "conv": "f32",
    "convfp16": "f16",
    "convbfp16": "bf16",
    "convint8": "s8",
    "convfp8": "f8e4m3",
    "convbfp8": "f8e5m2",
}
_CASTS = {"-1": None, "fp32": "f32", "fp16": "f16", "bf16": "bf16", "fp8": "f8e4m3", "bf8": "f8e5m2"}
_DIRECTIONS: dict[int, Direction] = {1: "fwd", 2: "bwd_data", 4: "bwd_weight"}


def _each_axis(stem: str, letters: str, default: str) -> dict[str, tuple[str, str]]:
    return {f"{stem}_{axis}": (letter, default) for axis, letter in zip(IMAGE, letters, strict=True)}


# Each long flag's letter and default.
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    **_each_axis("in", "!HW", "32"),
    **_each_axis("fil", "@yx", "3"),
    **_each_axis("pad", "$pq", "0"),
    **_each_axis("conv_stride", "#uv", "1"),
    **_each_axis("dilation", "^lj", "1"),
    **_each_axis("trans_output_pad", "%YX", "0"),
    "spatial_dim": ("_", "2"),
    "forw": ("F", "0"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "bias": ("b", "0"),
    "in_layout": ("I", ""),
    "fil_layout": ("f", ""),
    "out_layout": ("O", ""),
    "in_cast_type": ("U", "-1"),
    "wei_cast_type": ("R", "-1"),
    "out_cast_type": ("T", "-1"),
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "pad_val": ("r", "0"),
    "math_type": ("M", "-1"),
}
# These say how to run, or where data comes from. The problem is the same.
_RUN_FLAGS = {
    "t": "time",
    "V": "verify",
    "i": "iter",
    "w": "wall",
    "s": "search",
    "S": "solution",
    "P": "printconv",
    "o": "dump_output",
    "G": "gpualloc",
    "C": "verification_cache",
    "d": "in_data",
    "e": "weights",
    "a": "in_bias",
    "D": "dout_data",
    "~": "gpubuffer_check",
    "N": "init_output_nan",
    "&": "tuning_policy",
    "J": "use_hip_graph",
    "Q": "use_hip_graph",  # in some versions
}
_LONG_NAMES = {letter: name for name, (letter, _) in _FLAGS.items()} | _RUN_FLAGS
_SPELLINGS = {f"-{letter}": name for letter, name in _LONG_NAMES.items()} | {f"--{x}": x for x in _LONG_NAMES.values()}


class _Flags:
    """As in the driver, the last of a repeated flag counts."""

    def __init__(self, operation: Word, words: Sequence[Word]) -> None:
        self.words = {name: Word(default, operation.at) for name, (_, default) in _FLAGS.items()}
        for index in range(0, len(words), 2):
            flag, value = words[index], words[index + 1 : index + 2]
            # Only the letters tell -y from -Y.
            name = _SPELLINGS.get(flag.text.lower() if flag.text.startswith("--") else flag.text)
            if name is None:
                hint = suggest(flag.text, _SPELLINGS) if flag.text.startswith("--") else "write pairs such as -n 64"
                raise Error(f"{flag.text!r} is no flag of MIOpenDriver's convolutions", flag.at, hint)
            if not value or value[0].text in _SPELLINGS:
                raise Error(f"{flag.text} has no value", flag.at, "every flag takes one; is the line cut short?")
            self.words[name] = value[0]

    def whole(self, name: str, least: int = 0) -> int:
        return whole(self.words[name], f"--{name}", least)

    def one_of(self, name: str, known: Collection[str]) -> str:
        word = self.words[name]
        if word.text.lower() not in known:
            raise Error(f"--{name} cannot be {word.text!r}", word.at, f"it takes {', '.join(known)}")
        return word.text.lower()

    def per_group(self, name: str) -> int:
        channels, groups = self.whole(name, 1), self.whole("group_count", 1)
        if channels % groups:
            hint = "-c and -k count the channels of all groups"
            if self.words["mode"].text.lower() == "trans":
                hint += "; MIOpen logs the -k of one group, so keep a logged line's [LogCmdConvolution]"
            raise Error(f"{channels} channels do not divide into {groups} groups", self.words[name].at, hint)
        return channels // groups

    def layout(self, name: str, spatial: str) -> str:
        word, default = self.words[name], f"nc{spatial}"
        layout = word.text.lower() or default
        if sorted(layout) == sorted(f"{default}c"):
            raise Unsupported(f"{word.text} is a vectorised layout", word.at)
        if sorted(layout) != sorted(default):
            hint = f"with --spatial_dim {len(spatial)}, give {default.upper()} or N{spatial.upper()}C"
            raise Error(f"--{name} cannot be {word.text!r}", word.at, hint)
        return layout


def calls(words: Sequence[Word], is_logged: bool) -> list[Call]:
    operation = words[0]
    if operation.text.lower() not in OPERATIONS:
        raise Error(f"unknown operation {operation.text!r}", operation.at, suggest(operation.text, OPERATIONS))
    flags = _Flags(operation, words[1:])
    if is_logged and not any(word.text in ("-F", "--forw", "-t") for word in words):
        raise Error("this line is cut short", words[-1].at, "MIOpen logs a convolution's -F and -t after its sizes")
    spatial = IMAGE[-int(flags.one_of("spatial_dim", ("2", "3"))) :]
    transposed = flags.one_of("mode", ("conv", "trans")) == "trans"
    for name, what in (("tensor_vect", "vectorised tensors"), ("vector_length", "vectorised tensors")):
        if flags.whole(name) != int(_FLAGS[name][1]):
            raise Unsupported(f"--{name} asks for {what}", flags.words[name].at)
    if flags.words["pad_val"].text.strip("-0."):
        raise Unsupported("--pad_val asks for padding that is not 0", flags.words["pad_val"].at)
    mask = int(flags.one_of("forw", [str(bits) for bits in range(8)])) or 7
    directions = [direction for bit, direction in _DIRECTIONS.items() if mask & bit]
    # The driver follows either backward pass with the bias's gradient.
    if flags.whole("bias") and mask & 6:
        directions.append("bwd_bias")
    c = flags.per_group("in_channels")
    # The logger prints the filter's second extent, which is one group's. The driver would read it as all groups'.
    k = flags.whole("out_channels", 1) if is_logged and transposed else flags.per_group("out_channels")
    sizes = (flags.whole("batchsize", 1), flags.whole("group_count", 1), *((k, c) if transposed else (c, k)))
    axes = tuple(_transposed_axis(flags, axis) if transposed else _axis(flags, axis, spatial) for axis in spatial)
    dtype = OPERATIONS[operation.text.lower()]
    return [Call(_kind(flags, dtype, direction, spatial, transposed), *sizes, axes) for direction in directions]


def _given_axis(flags: _Flags, axis: str) -> SpatialSize:
    image, taps, stride, dilation = (flags.whole(f"{x}_{axis}", 1) for x in ("in", "fil", "conv_stride", "dilation"))
    pad = flags.whole(f"pad_{axis}")
    return SpatialSize(image, taps, stride, dilation, (pad, pad))


def _axis(flags: _Flags, axis: str, spatial: str) -> SpatialSize:
    given, mode = _given_axis(flags, axis), flags.one_of("pad_mode", ("default", "same", "valid"))
    dilated, pointwise = (
        any(flags.whole(f"dilation_{x}") > 1 for x in spatial),
        all(flags.whole(f"fil_{x}") == 1 for x in spatial),
    )
    if mode == "default" or (dilated and not pointwise):
        return given
    pad = max(given.taps - (given.image % given.stride or given.stride), 0) // 2 if mode == "same" else 0
    return SpatialSize(given.image, given.taps, given.stride, given.dilation, (pad, pad))


def _transposed_axis(flags: _Flags, axis: str) -> SpatialSize:
    """The axis of the ordinary convolution whose backward-data pass this is."""
    given, name = _given_axis(flags, axis), f"trans_output_pad_{axis}"
    extra, pad = flags.whole(name), given.pad[0]
    image = (given.image - 1) * given.stride - 2 * pad + given.dilation * (given.taps - 1) + 1 + extra
    if image < 1:
        raise Error("this padding leaves no output", flags.words[f"pad_{axis}"].at, "give less padding")
    # A whole stride of extra output would otherwise add one to the input's extent.
    after = pad - max(0, extra - given.stride + 1)
    if after < 0:
        raise Unsupported(f"--{name} reaches a whole stride past the padding", flags.words[name].at)
    return SpatialSize(image, given.taps, given.stride, given.dilation, (pad, after))


def _kind(flags: _Flags, dtype: str, direction: Direction, spatial: str, transposed: bool) -> Kind:
    image, convolved = ("n", "(g, c)", IMAGE), ("n", "(g, k)", CONVOLVED)
    roles = (convolved, ("(g, k)", "c", TAPS), image) if transposed else (image, ("(g, k)", "c", TAPS), convolved)
    layouts = [flags.layout(f"{name}_layout", spatial) for name in ("in", "fil", "out")]
    casts = [_CASTS[flags.one_of(f"{name}_cast_type", _CASTS)] for name in ("in", "wei", "out")]
    operands = []
    for layout, (first, second, axes), cast in zip(layouts, roles, casts, strict=True):
        names = {"n": first, "c": second, **dict(zip(IMAGE, axes, strict=True))}
        operands.append(Stored(dtype, tuple(names[letter] for letter in layout), cast))
    bias = direction == "fwd" and bool(flags.whole("bias"))
    # 0 is miopenMathDefault, which allows TF32.
    tf32 = flags.one_of("math_type", ("-1", "0", "1")) == "0" and dtype == "f32" and direction != "bwd_bias"
    name = [
        f"conv{'_transpose' * transposed}{len(spatial)}d_{direction}{'_bias' * bias}_{dtype}",
        *(layouts[:1] if len(set(layouts)) == 1 else layouts),
        *(f"{operand}_{cast}" for operand, cast in zip("xwy", casts, strict=True) if cast),
        *["tf32"] * tf32,
    ]
    x, w, y = operands
    return Kind("_".join(name), direction, x, w, y, "s32" if dtype == "s8" else None, transposed, bias, tf32=tf32)
