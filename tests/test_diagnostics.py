"""One mistake each. `§` marks where the error must point."""

import re

import pytest

import kgen
from kgen.sources import load_paths, load_text

X = "x: f32[m, n]"
COPY = f"{X}; out y: f32[m, n] = x"
Y = f"{X}; out y: f32[m, n] ="
CONV = "x: f32[h]; f: f32[r]; out y: f32[p] = conv(x, f)"
PRODUCT = f"{X}; out y: f32[m, j] = matmul(x, x[j, n])"

BODIES = [
    (f"{Y} x §x", "did not expect 'x' here"),
    (f"{Y} x §@", "did not expect '@' here"),
    (f"{Y} x §@ x", "write a product as matmul(a, b)"),
    (f"{Y} x§.T", "nothing needs transposing"),
    (f"{Y} x *§* 2", "pow(x, y)"),
    (f"{Y} x // §note", "a comment starts with #"),
    (f"{Y} x > 0 §? x : 0", "where(c, x, y)"),
    (f"{Y} softmax(x, §dim=-1)", "after `over`"),
    (f"{Y} §softmax(x, n)", "write softmax(x over n)"),
    (f"{Y} elu(x, §a=2)", "by position"),
    (f"{Y} §gelu(x)", "did you mean gelu_erf or gelu_tanh?"),
    *((f"{Y} §{name}(x)", "hint: known: abs") for name in ("sort", "rand", "prod", "prelu", "atanh", "log10")),
    ("x: §f8e3m4[n]; out y: f32[n] = x", "hint: known: bf16"),
    (f"{X}; gain: f32[nn]; out §y: f32[m, n] = x * gain", "nn, from gain, and y does not"),
    (f"{X}; gain: f32[nn]; out §y: f32[m, n] = gain * x", "did you mean n?"),
    (f"{X}; out y §= x", "has a type and a layout"),
    ("x: f32§(n); out y: f32[n] = x", "square brackets"),
    (f"{COPY}; size m=4,§096, n=1", "no commas"),
    (f"{COPY}; size m=4 §| 8, n=1", "line of its own"),
    (f"{COPY}; size m=4, n=1, §repeat=3", "`repeat N`"),
    (f"{COPY}\nsizes §m=1", "did you mean size?"),
    (f"{COPY}; sizes §m=1", "did you mean size?"),
    (f"{X}; y: f32[m, n] §= x", "an output starts with `out`"),
    (f"{Y} relu§(x\n size m=1, n=1\n", "is never closed"),
    (f"{Y} x * §1e999", "too long or too large"),
    (f"{COPY}; size m=1, n=1 repeat §1.5", "not a whole number"),
    (f"{COPY}; size m=-§n", "-n is not a number"),
    ("x: f32[§64]; out y: f32[] = x", "an axis is a name, or 1"),
    ("x: §fp16[n]; out y: f32[n] = x", "did you mean f16?"),
    ("x: §F16[n]; out y: f32[n] = x", "did you mean f16?"),
    ("x: §float32[n]; out y: f32[n] = x", "did you mean f32?"),
    ("x: §int8[n]; out y: f32[n] = x", "did you mean s8?"),
    (f"{X}; out §y: s4[m, n] = x", "4-bit types are for inputs"),
    (f"{X}; §x: f16[n]; out y: f32[m, n] = x", "x is declared twice"),
    (f"§z: f32; {COPY}", "z is never used"),
    (f"let §v = x; {COPY}", "v is never used"),
    ("x: f32[n, §n]; out y: f32[n] = x", "has the dimension n twice"),
    (f"§x: f32[{', '.join(f'd{i}' for i in range(25))}]; out y: f32[] = x", "more than 24 dimensions"),
    (f"{X}; out §y: f32[m] = x", "sum(... over n)"),
    (f"{COPY}; math §tf23", "did you mean tf32?"),
    (f"{COPY}; math tf32, §fma", "forbids"),
    (f"§n: f32; {Y} x * n", "both a scalar and a size"),
    (f"§z: s8 = 300; {Y} x * z", "not a value of s8"),
    (f"§z: f32 = high; {Y} x * z", "must be a number"),
    (f"{Y} §y + x", "its previous value is old(y)"),
    (f"let v = §v; {Y} v + x", "defined in terms of itself"),
    (f"{Y} §xx", "did you mean x?"),
    (f"{Y} §gelu_tan(x)", "did you mean gelu_tanh?"),
    (f"{Y} §relu(x, 1)", "takes 1 argument, not 2"),
    (f"{Y} §clamp(x)", "write clamp(x, lo, hi)"),
    (f"{Y} §relu(x over n)", "takes no `over`"),
    (f"{Y} §relu(x to n)", "takes no `to`"),
    (f"{Y} §sum(x over n, n)", "named twice"),
    (f"{Y} §softmax(x)", "write softmax(x over n)"),
    (f"{Y} §sum(x over nn)", "did you mean n?"),
    (f"{Y} §x[m]", "takes 2 different names"),
    (f"let v = x; {Y} §v[n, m]", "only an input tensor's dimensions"),
    (f"{Y} §wrap(x)", "f32 is no integer"),
    (f"{Y} 1 + §wrap(x)", "no type to wrap to"),
    (f"{Y} §old(x)", "write old(y)"),
    (f"{Y} §choose(x, 1, 2)", "an integer scalar"),
    (f"{Y} §matmul(x, x)", "no dimension to sum"),
    (f"{Y} §matmul(x, x over k)", "both operands must have k"),
    (f"{Y} §conv(x, x)", "spatial dimensions"),
    (f"{Y} §conv(x, x to m)", "already belongs to an operand"),
    (f"{COPY}; size m=1, §nn=1", "did you mean n?"),
    (f"{COPY}; default §q=1", "no size or scalar called q"),
    (f"{COPY}; size m=1, §m=2", "m is set twice"),
    (f"{COPY}; §size m=1", "no size is given for n"),
    (f"{COPY}; §size m=1, n=-1", "n cannot be -1"),
    (f"{COPY}; §size m=1, n=1 repeat 0", "at least 1"),
    (f"{COPY}; §size m=100000000, n=100000000", "too large"),
    (f"{PRODUCT}; §size m=2, n=2, j=3", "j follows from the other sizes and is 2"),
    (f"{X}; out y: f32[m stride ld, n] = x; §size m=2, n=4, ld=3", "two elements in one place"),
    (f"{CONV}; §size h=2, r=3", "does not fit"),
    (f"{CONV}; §size h=4, r=3, stride=(1, 1)", "2 values for 1 spatial axes"),
    (f"{CONV}; §size h=4, r=3, pad=((1, 1, 1))", "padded on two sides"),
    (f"{PRODUCT}; schedule §stage=2", "did you mean stages?"),
    (f"{PRODUCT}; schedule stages=2, §stages=3", "separate alternatives with |"),
    (f"{PRODUCT}; schedule §stages=many", "stages cannot be many"),
    (f"{PRODUCT}; §schedule stages=2 on sm_91", "unknown target sm_91"),
]
SPECS = [
    *((f"kernel k {{ {body} }}", message) for body, message in BODIES),
    (f"kernel §k {{ {X} }}", "has no output"),
    (f"kernel my§-copy {{ {COPY} }}", "letters, digits and _"),
    (f"§Kernel k {{ {COPY} }}", "expected 'kernel'"),
    (f"kernel k §{{ {COPY}\n", "is never closed"),
    (f"kernel k §{{ {COPY}\nkernel j {{ {COPY} }}", "is never closed"),
    (f"kernel k {{ {COPY} }}\nkernel §k {{ {COPY} }}", "the other is at <text>:1:8"),
    (f"kernel §k for T in a, a {{ {COPY} }}", "`for` makes two kernels called k_a"),
    (f"kernel k for T in f16 §for T in f32 {{ {COPY} }}", "set by `for` twice"),
    (f"kernel k §for (A, B) in f16, f32 {{ {COPY} }}", "each entry must have 2 values"),
    ("kernel k for T in 3 { §x: T[n]; out y: f32[n] = x }", "T must be a name here"),
    (f"kernel k for L in [m] {{ {COPY}; size §m=L }}", "L is a layout, not a number"),
    ("kernel §k { x: f32[h]; f: f32[pad]; out y: f32[p] = conv(x, f) }", "part of the convolution's geometry"),
    ("§# nothing\n", "holds no kernel"),
]


def assert_error(marked, message):
    before = marked.partition("§")[0]
    place = f"<text>:{before.count(chr(10)) + 1}:{len(before.rpartition(chr(10))[2]) + 1}: "
    with pytest.raises(kgen.Error, match=f"(?s)^{place}.*{re.escape(message)}") as raised:
        load_text(marked.replace("§", ""))
    assert raised.value.hint


@pytest.mark.parametrize(("marked", "message"), SPECS, ids=[message for _, message in SPECS])
def test_diagnostic(marked, message):
    assert_error(marked, message)


KERNEL = "kernels:\n  - name: k\n    inputs: {x: 'f32[n]'}\n    outputs: {y: 'f32[n] = x'}\n"
YAML = [
    (KERNEL + "    §size: []", "did you mean sizes?"),
    (KERNEL + "    §name: j", "the first is on line 2"),
    (KERNEL + "§kernels: []", "the key kernels is repeated"),
    (KERNEL + "§version: 1", "unknown key version"),
    (KERNEL + "    sizes: [{n: 1, §n: 2}]", "the key n is repeated"),
    (KERNEL + "    sizes: [{§m: 1}]", "no size or scalar called m"),
    (KERNEL + "    sizes: §{n: 1}", "expected a list here, and found a mapping"),
    (KERNEL + "    sizes: [§{repeat: 2}]", "sets nothing"),
    (KERNEL + "    sizes: [{n: 1, §repeat: yes}]", "repeat cannot be yes"),
    (KERNEL + "    sizes: [{n: §[]}]", "this list is empty"),
    (KERNEL + "    sizes: [§*big]", "unknown alias *big"),
    (KERNEL + "    schedules: [§{target: sm_90a}]", "sets no knob"),
    (KERNEL + "    math: §!!python/name:abs ''", "no use for the tag"),
    (KERNEL + "§\tsizes: []", "indent with spaces"),
    (KERNEL + "§    math: \x01", "control character"),
    (KERNEL + "  - §inputs: {}", "has no name"),
    (KERNEL.replace("= x", "= §gelu_tan(x)"), "did you mean gelu_tanh?"),
    (KERNEL.replace("'f32[n]'", "'§fp32[n]'"), "did you mean f32?"),
    (KERNEL.replace("'f32[n]'", "f32§[n]"), "put quotes"),
    (KERNEL.replace("'f32[n]'", "'§'"), "a value is missing"),
    (KERNEL.replace("name: k", "name: §../k"), "'../k' is not a name"),
    (KERNEL.replace("{x:", "{'§x; abort()':"), "is not a name"),
    ("kernels:\n  - name: k\n    outputs:\n      y: §>\n        f32[] = 1 +\n          nothing\n", "unknown name"),
]


@pytest.mark.parametrize(("marked", "message"), YAML, ids=[message for _, message in YAML])
def test_yaml_diagnostic(marked, message):
    assert_error(marked, message)


def test_an_error_shows_the_line_and_a_caret():
    with pytest.raises(kgen.Error) as raised:
        load_text("kernel k {\n\tx: f32[n]\n\tout y: f32[n] = rleu(x)\n}")
    assert str(raised.value).splitlines() == [
        "<text>:3:18: unknown function rleu",
        "   out y: f32[n] = rleu(x)",
        "                   ^",
        "  hint: did you mean relu?",
    ]


def test_one_run_reports_the_errors_of_all_files_and_kernels(tmp_path):
    (tmp_path / "a.kgen").write_text("kernel {")
    (tmp_path / "b.kgen").write_text(f"kernel b {{ {Y} z }}\nkernel c {{ {COPY}\nsize m=1\nsize n=1 }}")
    (tmp_path / "c.yaml").write_text("kernel: []")
    (tmp_path / "d.kgen").write_bytes("kernel".encode("utf-16"))
    with pytest.raises(kgen.Error) as raised:
        load_paths([tmp_path])
    places = re.findall(r"(?m)^\S*/(\w\.\w+:\d+):", str(raised.value))
    assert sorted(places) == ["a.kgen:1", "b.kgen:1", "b.kgen:3", "b.kgen:4", "c.yaml:1", "d.kgen:1"]


def test_a_folder_is_read_without_its_hidden_files(tmp_path):
    folder = tmp_path / ".library"
    for name in ("a.kgen", "old.yaml/b.kgen", "._a.kgen", ".github/workflows/ci.yml"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("on: push" if name[0] == "." else f"kernel {name[-6]} {{ {COPY} }}")
    assert list(kgen.load(folder)) == ["a", "b"]


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_text_may_have_any_line_ends(end):
    assert list(kgen.loads(f"# a copy\nkernel k {{\n{X}\nout y: f32[m, n] = x\n}}".replace("\n", end))) == ["k"]


@pytest.mark.parametrize("read", [kgen.load, kgen.loads])
@pytest.mark.parametrize("given", [None, b"a.kgen", ["a.kgen"], "", "x" * 5000], ids=range(5))
def test_what_is_neither_a_path_nor_a_spec_is_an_error(read, given):
    with pytest.raises(kgen.Error) as raised:
        read(given)
    assert raised.value.hint
