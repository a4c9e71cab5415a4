"""Input past a stated limit is refused, with the limit."""

import pytest
from importing import load

import kgen

COPY = "x: f32[n]; out y: f32[n] = "
TEN = ", ".join("abcdefghij")
TYPES = ",".join(["f32"] * 50)
ALIASES = "".join(f"k{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12))
CASES = {
    "spec size": ("a.kgen", lambda: "#" * (9 << 20), "larger than 8 MiB"),
    "brackets": ("a.kgen", lambda: f"kernel k {{ {COPY}{'(' * 10**5}x }}", "nest more than 64"),
    "long sum": ("a.kgen", lambda: f"kernel k {{ {COPY}x{' + x' * 1000} }}", "more than 150 operations"),
    "statement": ("a.kgen", lambda: f"kernel k {{ {COPY}{'-' * 10**6}x }}", "more than 20,000"),
    "lets": (
        "a.kgen",
        lambda: (
            f"kernel k {{ {COPY}v999; let v0 = x\n" + "".join(f"let v{i + 1} = v{i} * v{i}\n" for i in range(999)) + "}"
        ),
        "more than 150 operations",
    ),
    "families": (
        "a.kgen",
        lambda: f"kernel k {' '.join(f'for T{i} in {TEN}' for i in range(20))} {{ {COPY}x }}",
        "more than 100,000 problems",
    ),
    "families with sizes": (
        "a.kgen",
        lambda: f"kernel k {' '.join(f'for T{i} in {TEN}' for i in range(4))} {{ {COPY}x{'; size n=1' * 11} }}",
        "more than 100,000 problems",
    ),
    "sizes": ("a.kgen", lambda: f"kernel k {{ {COPY}x\n" + "size n=1\n" * 100_001 + "}", "more than 100,000 problems"),
    "yaml nesting": ("a.yaml", lambda: "kernels: " + "[" * 100, "nests more than 64"),
    "yaml aliases": ("a.yaml", lambda: "k0: &a0 x\n" + ALIASES, "more than 200,000 values"),
    "lists": (
        "batch",
        lambda: f"--dt={TYPES} --bia-dt={TYPES} --stag={',' * 50} 1x1:1x1",
        "more than 100,000 problems",
    ),
    "descriptors": ("batch", lambda: "1x1:1x1\n" * 100_001, "more than 100,000 problems"),
    "rank": ("batch", lambda: f"{'1x' * 12}1:{'1x' * 12}1", "rank is more than 12"),
    "post-ops": ("batch", lambda: f"--attr-post-ops={'relu+' * 32}relu 1x1:1x1", "more than 32 post-ops"),
    "pattern": ("batch", lambda: f"--match=(a+)+b 1x1:1x1n{'a' * 50}", "too long to match"),
    "table rank": ("table", lambda: f"Tensor<[{'1,' * 24}1]>, dims: [0]", "rank is more than 24"),
    "table rows": ("table", lambda: "Tensor<[1]>, dims: [0]\n" * 100_001, "more than 100,000 problems"),
    "table line": ("table", lambda: "Tensor<[1]>" + " " * 10**6, "longer than 10,000"),
}


@pytest.mark.parametrize("case", CASES)
def test_limit(tmp_path, case):
    name, text, message = CASES[case]
    with pytest.raises(kgen.Error, match=message):
        load(tmp_path, text(), name)


@pytest.mark.parametrize(("depth", "copies", "message"), [(40, 1, "nest more than 32"), (20, 2, "more than 10,000")])
def test_includes(tmp_path, depth, copies, message):
    for level in range(depth):
        (tmp_path / f"level{level}").write_text(f"--batch=level{level + 1} " * copies * (level < depth - 1))
    with pytest.raises(kgen.Error, match=message):
        load(tmp_path, "--batch=level0")


def test_the_longest_chain_of_post_ops_is_within_the_language_limits(tmp_path):
    chain = "+".join(["pow:2:2", "linear:1:1", "ge:f32", "sum:2:1"] * 8)
    assert load(tmp_path, f"--attr-post-ops={chain} 1x1:1x1").problems
