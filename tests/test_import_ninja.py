import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, choices

import kgen
from kgen.lang.parser import parse
from kgen.lang.printer import print_kernels
from kgen.sources import check_kernels, import_file

HEADER = "# ninja log v5\n"
FORWARD = "grouped_conv2d_fwd/grouped_conv2d_fwd_xdl_nhwgc_gkyxc_nhwgk_f16"
CLAMP = "grouped_conv2d_fwd_clamp/grouped_conv2d_fwd_clamp_xdl_nhwgc_gkyxc_nhwgk_fp32"
MAXIMUM = "reduce/reduce_instance_blockwise_f32_f32_f32_max"


def path_of(name):
    family, stem = name.split("/")
    return f"library/src/tensor_operation_instance/gpu/{family}/CMakeFiles/x.dir/device_{stem}_instance.cpp.o"


def log(*names):
    return HEADER + "".join(f"1\t20\t1777954408628393840\t{path_of(name)}\t8e3f1375cd7e85d7\n" for name in names)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("build") / ".ninja_log"

    def imported(text):
        path.write_bytes(text.encode())
        return import_file(path)

    return imported


def instances(imported, target):
    return [choice.instance for _, choice in choices(print_kernels(imported.kernels), target)]


def test_the_shipped_specs_are_what_the_log_imports_to(shared):
    imported = import_file(shared / "seeds" / "ck.ninja_log")
    shipped = {path.stem: tuple(parse(path.read_text(), path.name)) for path in (ROOT / "specs" / "ck").glob("*.kgen")}
    assert imported.specs == shipped
    objects = imported.report["objects"].values()
    assert sum(bool(entry["kernels"]) and entry["reason"] is None for entry in objects) == 1673
    assert sum(not entry["kernels"] and bool(entry["reason"]) for entry in objects) == 10
    named = {name for entry in objects for name in entry["kernels"]}
    assert named == {program.name for program in check_kernels(imported.kernels).programs}


def test_shards_parts_and_rebuilds_fold_together(read):
    imported = read(log(FORWARD, FORWARD, f"{FORWARD}_instances_shard_3", f"{FORWARD}_part2"))
    assert imported.kernels == read(log(FORWARD)).kernels
    kernels = [entry["kernels"] for entry in imported.report["objects"].values()]
    assert kernels == [["grouped_conv2d_fwd_nhwgc_gkyxc_nhwgk_f16"]] * 3


def test_the_order_of_entries_does_not_matter(read):
    names = (FORWARD, f"{FORWARD}_comp", FORWARD.replace("f16", "bf16"))
    assert len({print_kernels(read(log(*order)).kernels) for order in itertools.permutations(names)}) == 1


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_each_schedule_token_gives_another_instance(read, target):
    tokens = ("16x16", "comp", "comp_2x", "mem_intra", "irregular", "large_tensor", "merged_groups", "1x1p0", "oddc")
    found = instances(read(log(*(f"{FORWARD}_{token}" for token in tokens))), target)
    assert len({instance.name for instance in found}) == len(tokens)


def test_amd_gets_the_matrix_unit_that_the_name_says(read):
    imported = read(log(FORWARD, FORWARD.replace("xdl", "wmma")))
    assert [x.engine for target in ("gfx942", "gfx1201") for x in instances(imported, target)] == ["mfma", "wmma"]


def loaded(imported):
    return kgen.loads(print_kernels(imported.kernels))


def test_clamp_turns_nan_into_the_lower_bound(read):
    (kernel,) = loaded(read(log(CLAMP))).values()
    x = np.array([np.nan, -3, 2, 9], np.float32).reshape(1, 1, 4, 1, 1)
    y = kernel(x=x, w=np.ones((1, 1, 1, 1, 1), np.float32), lo=-1, hi=6)
    assert y.ravel().tolist() == [-1, -1, 2, 6]


def test_max_skips_nan_and_starts_from_the_lowest_finite_value(read):
    kernel = loaded(read(log(MAXIMUM)))["reduce2d_nanmax_f32_f32_f32_n_c"]
    y = kernel(x=np.array([[1, np.nan, 3], [np.nan] * 3], np.float32), y=np.full(2, np.nan, np.float32))
    assert y.tolist() == [3, np.finfo(np.float32).min]


def test_quantisation_truncates_and_saturates(read):
    (kernel,) = loaded(read(log("quantization/gemm_quantization_xdl_c_shuffle_i8_i8_i8_mk_nk_mn"))).values()
    c = kernel(a=np.array([[1], [-1], [100], [-100]], np.int8), b=np.array([[7]], np.int8), scale=0.25)
    assert c.ravel().tolist() == [1, -1, 127, -128]


@pytest.mark.parametrize(
    "vary",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "Nightly build, café\n" + text.replace("v5", "v7"),
        lambda text: text.replace("\t", "  "),
        lambda text: text.replace("\t", ";").replace("1777954408628393840", "1.77795E+18"),
        lambda text: text.replace("/", "\\").replace(".cpp.o", ".cpp.obj"),
        str.upper,
    ],
)
def test_logs_as_people_save_them(read, vary):
    assert read(vary(log(FORWARD, MAXIMUM))).kernels == read(log(FORWARD, MAXIMUM)).kernels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log(f"{FORWARD}_tf32"), ":2:.*tf32 means nothing"),
        (log(f"{FORWARD}_comp_mem_inter"), ":2:.*comp means nothing"),
        (log(FORWARD.replace("_f16", "")), ":2:.*lacks a data type"),
        (log(FORWARD.replace("nhwgk", "gnhwk")), ":2:.*lacks a layout"),
        (log(CLAMP.replace("clamp_xdl", "xdl")), ":2:.*lacks its family's fusion"),
        (log("pool3d_fwd/avg_pool3d_fwd_ndhwc_f16"), ":2:.*unknown family pool3d_fwd"),
        (log(FORWARD) + "1\t20\t17", ":3:.*not an entry"),
        (log(FORWARD, CLAMP).replace("\n1", "\n#N/A", 1), ":2:.*not an entry"),
        (log(FORWARD, CLAMP).replace(".o\t", ".o see 7 ", 1), ":2:.*more than a hash"),
        (log(FORWARD).replace("v5", "v4"), ":1:.*version 4"),
        (HEADER + "1\t2\t3\tlib/a.a\tff\n", "no instance"),
    ],
)
def test_what_cannot_be_read_is_an_error(read, text, message):
    with pytest.raises(kgen.Error, match=message):
        read(text)


def test_other_objects_are_left_out_with_a_warning(read):
    with pytest.warns(UserWarning, match="1 objects outside"):
        objects = read(log(FORWARD) + "1\t2\t3\tprofiler/main.cpp.o\tff\n").report["objects"]
    assert objects["profiler/main.cpp.o"]["kernels"] == []


WORDS = st.sampled_from(
    ["", "f8", "bf8", "i8", "i32", "f64", "comp", "wmma", "oddc", "pipev2", "scale", "avg", "{", "é"]
)


@given(st.sampled_from([FORWARD, CLAMP, MAXIMUM]), st.integers(1, 8), st.integers(0, 1), WORDS)
def test_changed_names_raise_only_kgen_errors(read, name, place, cut, word):
    family, stem = name.split("/")
    tokens = stem.split("_")
    tokens[place : place + cut] = [word]
    try:
        library = check_kernels(read(log(f"{family}/{'_'.join(tokens)}")).kernels)
    except kgen.Error:
        return
    assert library.problems
