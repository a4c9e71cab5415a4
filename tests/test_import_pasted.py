"""A command reads alike wherever it was pasted from, and whichever program it runs."""

import warnings

import pytest
from importing import load, summary

import kgen
from kgen.sources import load_paths

# Each in two halves, between which a line may break.
COMMANDS = [
    ("./benchdnn --matmul --dt=f16", "--wtag=ba 8x24:24x12"),
    ("./bin/MIOpenDriver convfp16 -n 1 -c 8", "-k 4 -F 1"),
    ("bin/ckProfiler grouped_conv_fwd 1 1 0 1 2 0 1", "1 1 2 16 8 3 9 1 1 1 1"),
]
FORMS = [
    "$ OMP_NUM_THREADS=1 numactl -N 0 {} {}",
    "me@box:~/build$ {} {} 2>&1 | tee out",
    "box:~/build # {} {}",
    "root@box:~/build# {} {}",
    "(venv) [root@box build] # {} {}  # the slow one",
    "#7 1.52 {} {}",
    "\x1b[1;32m{} {}\x1b[0m",
    "It's slow: run `{} {}` to see.",
    "```sh\n{} {}\n```",
    "| stem | `{} {}` | 1.5 ms |",
    'stem,"{} {}",1.5',
    "out=$({} {})",
    "for i in 1; do {} {}; done",
    "{} \\\n  {}",
    "$ {} \\\n> {}",
    "{} \\\n  {}  # see MIOpenDriver or benchdnn",
    "PS C:\\build> {} `\n>> {}",
    "{} ^\n  {}",
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("halves", COMMANDS, ids=lambda halves: halves[0].split()[0])
def test_every_form_reads_alike(tmp_path, halves):
    expected = summary(load(tmp_path, " ".join(halves)))
    assert len(expected) == 1
    wrapped = ["{}\n{}"] * halves[1].startswith("-")
    for form in [*FORMS, *wrapped]:
        assert summary(load(tmp_path, form.format(*halves))) == expected, form
    program, arguments = " ".join(halves).split(" ", 1)
    for text in (f"{program} \\\n  {arguments}", f'"C:\\My Tools\\{program}.exe" {arguments}'):
        assert summary(load(tmp_path, text)) == expected, text


@pytest.mark.parametrize("command", [" ".join(halves) for halves in COMMANDS])
def test_a_command_in_a_comment_is_named(tmp_path, command):
    with pytest.warns(UserWarning, match=r"sample.txt:2: .* comment .*\(also lines 3, 4\)"):
        assert len(load(tmp_path, f"{command}\n# {command}\n#{command}\necho hi # {command}").problems) == 1
    with pytest.warns(UserWarning, match="sample.txt:1: .* root's prompt"), pytest.raises(kgen.Error, match="holds no"):
        load(tmp_path, f"# {command}")


@pytest.mark.parametrize(
    ("name", "lines", "warned"),
    [
        *((name, [1], []) for name in ("benchdnn-own-output.txt", "pasted-with-prompt.txt", "backticks.txt")),
        *((name, [1], []) for name in ("onednn-2.2.log", "miopen-run-only-flag.txt", "ckprofiler-tf32.txt")),
        ("root-prompt.txt", [1, 3], ["2"]),
        ("miopen-search-counted.txt", [2], []),
        ("benchdnn-grouped-tag.txt", [1, 2], []),
        ("option-after-last-shape.txt", [1], ["1"]),
    ],
)
def test_files_that_were_once_misread(shared, name, lines, warned):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        library = load_paths([shared / "inputs/faults" / name])
    assert [item.at.line for item in (*library.problems, *library.skipped)] == lines
    assert [str(warning.message).split(":")[1] for warning in caught] == warned
