"""The files of a new library of kernels, for `kgen init`."""

import base64
import hashlib
import importlib.metadata
import io
import re
import zipfile
from pathlib import Path

from kgen.emit.templates import render
from kgen.errors import Error
from kgen.installation import address
from kgen.resources import PACKAGE, data_dir

REQUIREMENTS = "requirements.txt"
_TEMPLATES = {
    "specs/kernels.kgen": "kernels.kgen",
    REQUIREMENTS: "requirements.txt",
    ".github/workflows/kernels.yml": "workflow.yml",
    ".gitignore": "gitignore",
}
DATA = ("grammar", "templates", "specs/tuning")  # what a wheel holds beside the package
_WHEEL = "Wheel-Version: 1.0\nGenerator: kgen\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def is_local(requirement: str) -> bool:
    """Whether it names a place that only this machine has."""
    return bool(re.search(r"\bfile:|(^|\s)[/~]", requirement))


def starter_files(requirement: str | None, vendor: bool) -> dict[str, bytes]:
    """With no requirement, kgen's own address serves. If CI cannot reach that, `vendor` adds kgen as a wheel."""
    wheels = {}
    if not requirement and (url := address()) and not is_local(url):
        requirement = f"kgen @ {url}"
    elif not requirement and vendor:
        name, content = _wheel()
        requirement, wheels = f"./vendor/{name}", {f"vendor/{name}": content}
    texts = {file: render(f"init/{template}", requirement=requirement) for file, template in _TEMPLATES.items()}
    return wheels | {file: text.encode() for file, text in texts.items()}


def _wheel() -> tuple[str, bytes]:
    """The running kgen, and its file's name. `pip wheel` would need a checkout and the network."""
    try:
        installed = importlib.metadata.distribution("kgen")
    except importlib.metadata.PackageNotFoundError:
        hint = "say where CI gets it: --requirement 'kgen @ git+URL'"
        raise Error("kgen is not installed as a package, so it cannot be copied", hint=hint) from None
    stem = f"kgen-{installed.version}"
    info, files = f"{stem}.dist-info", _files(PACKAGE, "kgen")
    for name in DATA:
        files |= _files(data_dir(name), f"kgen/_data/{name}")
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = _WHEEL.encode()
    files = dict(sorted(files.items(), key=lambda item: (item[0].startswith(info), item[0])))
    record = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # with no date, so it is repeatable
    return f"{stem}-py3-none-any.whl", packed.getvalue()


def _files(folder: Path, prefix: str) -> dict[str, bytes]:
    paths = (path for path in sorted(folder.rglob("[!.]*")) if path.is_file() and path.suffix != ".pyc")
    return {f"{prefix}/{path.relative_to(folder).as_posix()}": path.read_bytes() for path in paths}


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
