"""benchdnn's options: which there are, and what each sets."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from kgen.errors import Error, Unsupported, suggest
from kgen.importers.benchdnn import attributes, groups, values
from kgen.importers.benchdnn.layouts import check_tag
from kgen.reading import check_problem_count


@dataclass(frozen=True)
class Option:
    field: str | None  # of a Case
    parse: Callable[[str], Any]
    keeps_case: bool = False


@dataclass(frozen=True)
class Choice:
    """One item of an option's list."""

    text: str = ""  # as benchdnn prints it; nothing for the default
    setting: tuple[str, Any] | None = None
    refusal: str | None = None


def _refuse(feature: str) -> Option:
    def parse(text: str) -> NoReturn:
        raise Unsupported(f"kgen has no {feature}")

    return Option(None, parse)


# In the order in which lists nest, outermost first.
OPTIONS = {
    "dt": Option("dtypes", values.dtypes),
    "encoding": Option(None, attributes.encoding),
    "grouped": Option("grouped", groups.grouped),
    "stag": Option("src_tag", check_tag, keeps_case=True),
    "wtag": Option("wei_tag", check_tag, keeps_case=True),
    "dtag": Option("dst_tag", check_tag, keeps_case=True),
    "strides": Option("strides", values.strides),
    "runtime_dims_masks": Option("runtime_masks", values.runtime_masks),
    "attr-oscale": Option("output_scale", attributes.output_scale),
    "attr-scales": Option("scales", attributes.scales),
    "attr-zero-points": Option("zero_points", attributes.zero_points),
    "attr-precomputed-reductions": _refuse("precomputed reductions"),
    "attr-post-ops": Option("post_ops", attributes.post_ops, keeps_case=True),
    "attr-scratchpad": Option(None, str),
    "attr-fpmath": Option("fpmath", attributes.fpmath),
    "attr-acc-mode": Option("accumulation", attributes.accumulation),
    "attr-deterministic": Option(None, str),
    "attr-dropout": _refuse("dropout"),
    "attr-rounding-mode": Option(None, attributes.rounding),
    "bia-dt": Option("bias_dtype", lambda text: None if text == "undef" else values.dtype(text)),
    "bia_mask": Option("bias_mask", lambda text: values.whole(text, "the bias mask")),
}
_FORMER = {"cfg": ("dt", Option("dtypes", values.configuration)), "bia_dt": ("bia-dt", OPTIONS["bia-dt"])}
# These say how benchdnn runs, and not what it computes.
_OF_THE_RUN = (
    *("allow-enum-tags-only", "attr-same-pd-check", "buffer-prefix", "canonical", "check-ref-impl", "cold-cache"),
    *("cpu-isa-hints", "ctx-exe", "ctx-init", "engine", "execution-mode", "fast-ref", "fast-ref-gpu"),
    *("fix-times-per-prb", "global-impl"),
    *("global-skip-impl", "impl", "matmul", "max-ms-per-prb", "mem-check", "memory-kind", "mode", "mode-modifier"),
    *("num-streams", "perf-template", "repeats-per-prb", "skip-impl", "start", "stream-kind", "summary", "verbose"),
)
_OTHER_DRIVERS = (
    *("binary", "bnorm", "brgemm", "concat", "conv", "deconv", "eltwise", "gnorm", "graph", "ip", "lnorm", "lrn"),
    *("pool", "prelu", "reduction", "reorder", "resampling", "rnn", "shuffle", "softmax", "sum", "zeropad"),
)


def choices(token: str) -> tuple[str, tuple[Choice, ...]] | None:
    """The option that a token sets, and its list. None if it has no bearing on the problems."""
    written, equals, text = token.removeprefix("--").partition("=")
    name = written.lower()
    if name in _OF_THE_RUN or re.fullmatch(r"-v[0-9]+", token):
        return None
    if name in _OTHER_DRIVERS:
        raise Error(f"these are problems for benchdnn's {name} driver", hint="kgen reads those of its matmul driver")
    if name not in OPTIONS and name not in _FORMER:
        known = (f"--{word}" for word in (*OPTIONS, *_OF_THE_RUN, "reset", "batch", "match"))
        raise Error(f"unknown option {token.partition('=')[0]}", hint=suggest(f"--{name.lstrip('-')}", known))
    if not equals:
        raise Error(f"--{name} has no value", hint=f"write --{name}=VALUE, without spaces")
    name, option = _FORMER.get(name) or (name, OPTIONS[name])
    items = text.split(",")
    check_problem_count(len(items))
    parsed = {item: _choice(f"--{written}={item}", option, item) for item in dict.fromkeys(items)}
    return name, tuple(parsed[item] for item in items)


def list_name(token: str) -> str | None:
    """The option that a token is meant to set, whatever its value."""
    name = token.removeprefix("--").partition("=")[0].lower()
    return _FORMER[name][0] if name in _FORMER else name if name in OPTIONS else None


def _choice(printed: str, option: Option, item: str) -> Choice:
    if not item:
        return Choice()
    try:
        value = option.parse(item if option.keeps_case else item.lower())
    except Unsupported as refusal:
        return Choice(printed, refusal=refusal.cause)
    return Choice(printed, None if option.field is None or value is None else (option.field, value))
