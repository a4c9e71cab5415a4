import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kgen
from kgen.lang.parser import parse
from kgen.lang.printer import print_kernels
from kgen.sources import check_kernels, import_file

LAYER = "MIOpenDriver convfp16 -n 2 -c 8 -H 9 -W 7 -k 12 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -g 2"
PROFILER = "ckProfiler grouped_conv_fwd 1 1 0 1 2 0 1  2 3 4 5 6  3 2  11 9  2 1  1 2  1 0  0 1"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("commands") / "commands.txt"

    def read(text):
        path.write_bytes(text.encode())
        imported = import_file(path)
        assert parse(print_kernels(imported.kernels), "printed") == imported.kernels
        return check_kernels(imported.kernels, imported.skipped)

    return read


def shapes(problem):
    return {name: tuple(x(problem.sizes) for x in tensor.shape) for name, tensor in problem.program.tensors.items()}


def test_channels_count_all_groups(load):
    (problem,) = load(f"{LAYER} -F 1").problems
    assert shapes(problem) == {"x": (2, 8, 9, 7), "w": (12, 4, 3, 2), "y": (2, 12, 5, 6)}


@pytest.mark.parametrize(
    ("flags", "outputs"),
    [("", "y dx dw"), ("-F 0", "y dx dw"), ("-F 2", "dx"), ("-F 5", "y dw"), ("-F 4 -b 1", "dw dbias")],
)
def test_directions(load, flags, outputs):
    assert sorted(p.program.outputs[0].name for p in load(f"{LAYER} {flags}").problems) == sorted(outputs.split())


def test_defaults_long_flags_and_layouts(load):
    (problem,) = load("./bin/MIOpenDriver.exe convint8 --forw 1 --in_layout NHWC --bias 1").problems
    assert shapes(problem) == {"x": (100, 32, 32, 3), "w": (32, 3, 3, 3), "bias": (32,), "y": (100, 32, 30, 30)}
    assert problem.program.outputs[0].dtype.name == "s32"


@pytest.mark.parametrize("extra", [0, 1])
def test_transposed_shapes_are_pytorchs(load, extra):
    torch = pytest.importorskip("torch")
    (problem,) = load(f"{LAYER} -F 1 -m trans -Y {extra}").problems
    x, w = (torch.from_numpy(np.zeros(shapes(problem)[name])) for name in "xw")
    y = torch.nn.functional.conv_transpose2d(x, w, stride=(2, 1), padding=(1, 0), output_padding=(extra, 0), groups=2)
    assert (x.shape, y.shape) == ((2, 8, 9, 7), shapes(problem)["y"])


def test_a_log_counts_equal_calls_and_a_list_keeps_its_lines(load):
    logged = f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{LAYER} -F 1\nMIOpen(HIP): Info [Find] done\n"
    assert [problem.repeat for problem in load(logged * 3).problems] == [3]
    assert [problem.repeat for problem in load(f"{LAYER} -F 1\n" * 2).problems] == [1, 1]


def logged(command, tag="LogCmdConvolution"):
    return f"MIOpen(HIP): Command [{tag}] ./bin/{command} -t 1\n"


def test_a_search_is_no_call_and_a_run_counts_once(load):
    command, other = f"{LAYER} -F 1", f"{LAYER} -F 2"
    run = f"$ ./bin/{command}\n{command}\n"
    log = logged(command, "LogCmdFindConvolution") + logged(command) * 2 + logged(other, "LogCmdFindConvolution")
    assert [problem.repeat for problem in load(run).problems] == [1]
    assert {p.program.outputs[0].name: p.repeat for p in load(run + log).problems} == {"y": 2, "dx": 1}


@pytest.mark.parametrize(("k", "groups"), [(16, 4), (1, 64)])
def test_a_logged_transposed_convolution_gives_one_groups_channels(load, k, groups):
    command = f"MIOpenDriver conv -n 1 -c 64 -H 5 -W 5 -k {k} -y 4 -x 4 -p 1 -q 1 -u 2 -v 2 -m trans -g {groups} -F 1"
    with pytest.warns(UserWarning, match=":1: MIOpen does not log .* output padding"):
        (problem,) = load(logged(command)).problems
    assert shapes(problem) == {"x": (1, 64, 5, 5), "w": (64, k, 4, 4), "y": (1, 64, 10, 10)}


@pytest.mark.parametrize(
    ("command", "modes"),
    [
        ("MIOpenDriver conv -F 1 -M 0", {"tf32"}),
        ("MIOpenDriver conv -F 4 -M 0 -U fp16", {"tf32"}),
        ("MIOpenDriver conv -F 1 --math_type 1", set()),
        ("MIOpenDriver convfp16 -F 1 -M 0", set()),
        (PROFILER.replace("fwd 1", "fwd 8"), {"tf32"}),
        (PROFILER.replace("fwd 1 1 0", "bwd_data 3 1"), {"tf32"}),
        (PROFILER.replace("fwd 1 1 0", "bwd_weight 6 1") + " 1", {"tf32"}),
        (PROFILER.replace("fwd 1", "fwd 0"), set()),
    ],
)
def test_tf32(load, command, modes):
    (program,) = load(command).programs
    assert (program.math, program.outputs[0].dtype.name) == (modes, "f16" if "convfp16" in command else "f32")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (f"{LAYER} --gpubuffer_check 1 -~ 2 -N 1 -& 3 --use_hip_graph 1 -J 1", LAYER),
        (LAYER.replace("Driver", "Driver:"), LAYER),
        (LAYER.replace("MIOpenDriver", '"${DRIVER}"'), LAYER),
        (LAYER.removeprefix("MIOpenDriver "), LAYER),
        (f"MIOpenDriver convolutions of ResNet\n{LAYER}", LAYER),
        (PROFILER.replace("fwd 1 1 0", "fwd 1 1"), PROFILER),
        (f"{PROFILER} --instance 3 --list-instances", PROFILER),
        (PROFILER.replace("ckProfiler", "$CK"), PROFILER),
    ],
)
def test_spellings_of_one_command(load, text, clean):
    assert load(text).programs[0].kernel == load(clean).programs[0].kernel


@pytest.mark.parametrize(
    "other", ["./run conv -n 1 -c 2", "[LogCmdConvolution] ./bin/MIOpenDr", "MIOpenDriver bnorm -n 1", "-k 4 -y 3 -x 3"]
)
def test_what_looks_like_a_command_is_named(load, other):
    with pytest.warns(UserWarning, match="commands.txt:3: .* left out"):
        assert len(load(f"{LAYER} -F 1\n\n{other}").problems) == 1


def test_ck_profiler_puts_k_before_c_and_the_filter_before_the_image(load):
    (problem,) = load(PROFILER).problems
    assert shapes(problem) == {"x": (4, 11, 9, 3, 6), "w": (3, 5, 3, 2, 6), "y": (4, 5, 8, 3, 5)}


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffResNet, café\r\n\r\n{LAYER}\r\n",
        LAYER.replace(" ", "\t"),
        LAYER.replace(" -k", " \\\n  -k") + " > out.txt",
        LAYER.replace("MIOpenDriver convfp16", "miopendriver CONVFP16") + "  # -n 99",
    ],
)
def test_files_as_people_save_them(load, text):
    assert [p.name for p in load(text).problems] == [p.name for p in load(LAYER).problems]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{LAYER} --batchsiz 2", "did you mean --batchsize"),
        (f"{LAYER} -n", "-n has no value"),
        (f"{LAYER} -g 3", "do not divide into 3 groups"),
        (f"{LAYER} -y 40", "does not fit"),
        (f"{LAYER} -n $batch", "only the shell knows the value of .batch"),
        ("MIOpenDriver $op -n 1", "only the shell knows the value of .op"),
        (logged(LAYER).removesuffix(" -t 1\n"), "cut short"),
        (PROFILER[:-2], "a 2-D shape has 17 numbers"),
    ],
)
def test_mistakes_name_their_line(load, text, message):
    with pytest.raises(kgen.Error, match=rf"(?s)commands.txt:2:\d+: .*{message}"):
        load(f"{LAYER}\n{text}")


def test_vectorised_layouts_are_unsupported_and_the_rest_loads(load):
    library = load(f"{LAYER} -F 1\n{LAYER} -Z 1")
    assert (len(library.problems), len(library.skipped)) == (1, 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.sampled_from([LAYER, PROFILER]), st.integers(0, 90), st.integers(0, 4), st.text("-0 19xF#\\\n'²", max_size=4))
def test_damaged_commands_raise_only_kgen_errors(load, command, start, cut, inserted):
    try:
        library = load(command[:start] + inserted + command[start + cut :])
    except kgen.Error:
        return
    assert library.problems or library.skipped


def test_the_list_of_network_layers(load, shared):
    text = (shared / "inputs" / "conv-shapes.txt").read_text()
    library = load(text)
    assert len(library.problems) == text.count("\nMIOpenDriver") + 2 * text.count("-F 0 ")
    assert not library.skipped
