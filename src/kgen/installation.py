"""Where this kgen came from, and how to install it again. Never by its bare name: on PyPI that is another project."""

import importlib.metadata
import json
import shlex
from typing import Any
from urllib.parse import unquote, urlsplit

from kgen.resources import PACKAGE


def _origin() -> dict[str, Any]:
    """As pip recorded it (PEP 610). It records nothing for a package from an index."""
    try:
        return dict(json.loads(importlib.metadata.distribution("kgen").read_text("direct_url.json") or "{}"))
    except importlib.metadata.PackageNotFoundError:
        return {"url": PACKAGE.parents[1].as_uri(), "dir_info": {"editable": True}}


def address() -> str | None:
    """From which pip gets this very kgen, if that is known."""
    if not (origin := _origin()):
        return None
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else str(origin["url"])
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url


def install_command(extra: str = "") -> str:
    origin, extras = _origin(), f"[{extra}]" if extra else ""
    if not origin:
        return f"in a checkout of kgen, pip install {shlex.quote(f'.{extras}')}"
    if origin.get("dir_info", {}).get("editable"):
        return f"pip install -e {shlex.quote(unquote(urlsplit(origin['url']).path) + extras)}"
    return f"pip install {shlex.quote(f'kgen{extras} @ {address()}')}"
