"""Whatever a kernel, an operand or a file is called, the name stays text in source and in file names."""

import pytest
from importing import load
from support import check, choices

import kgen
from kgen.importers.writing import write_specs
from kgen.sources import import_file, load_paths

BODIES = {
    "product": "{a}: f16[{m}, {k}]; {b}: f16[{k}, {n}]; {z}: f32 = 2; out {y}: f16[{m}, {n}] = {z} * matmul({a}, {b})",
    "map": "{a}: f16[{m}, {k}]; {b}: f16[{n}]; {z}: f32 = 2; out {y}: f16[{k}, {n}, {m}] = {z} * {a} + {b}",
    "reduction": "{a}: f16[{m}, {k}]; {b}: f16[{n}]; {z}: f32; out {y}: f16[{m}, {n}] = sum({a} over {k}) + {z} * {b}",
}
NAMES = {
    "keywords": ["int", "float", "return", "while", "class", "const", "void", "asm"],
    "built in": ["main", "threadIdx", "__syncthreads", "NULL", "INLINE", "blockIdx", "T", "__LINE__"],
    "accents": ["größe" * 60, "é", "è", "漢", "_", "ñ", "ń", "n"],
}


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("shape", BODIES)
def test_any_name_builds(device, shape, names):
    kernel, *rest = NAMES[names]
    words = dict(zip("abzymnk", rest, strict=True))
    text = "kernel {0} {{ {1}; size {m}=5, {n}=6, {k}=7 }}".format(kernel, BODIES[shape].format(**words), **words)
    check(device, text, edges=False)
    ((_, choice),) = choices(text)
    assert choice.instance.name.isascii()
    assert len(choice.instance.name) < 200


@pytest.mark.parametrize("name", ["../k", "a b", "k;j", '"k"', "k*/", "1k"])
def test_what_is_no_name_is_refused(name):
    with pytest.raises(kgen.Error):
        kgen.loads(f"kernel {name} {{ out y: f32[] = 1 }}")


@pytest.mark.parametrize("file", ["2 größe.txt", "a\nkernel b {.txt", "漢", "-"])
def test_an_imported_file_and_its_problems_may_have_any_name(tmp_path, file):
    original = load(tmp_path, '1x1:1x1n"}\x1b[2J*/\\n../kernel*3"', file)
    (written,) = write_specs(import_file(tmp_path / file), tmp_path / file, tmp_path / "out")
    assert written.parent == tmp_path / "out"
    assert written.stem.isidentifier()
    assert "\x1b" not in written.read_text()
    assert [program.kernel for program in load_paths([written]).programs] == [original.programs[0].kernel]
