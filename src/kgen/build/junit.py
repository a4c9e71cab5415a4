"""Results as the JUnit XML that CI servers read."""

import re
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from kgen.build.results import FORMAT
from kgen.files import write_file

# An unsupported problem makes the build's exit status 1, so a server must not show it as merely skipped.
_TAGS = {"failed": "failure", "unsupported": "error", "compiled": "skipped"}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_junit(path: Path, results: dict[str, Any]) -> None:
    problems = results["problems"]
    counts = Counter(problem["status"] for problem in problems)
    totals = {"tests": len(problems), "failures": counts["failed"], "errors": counts["unsupported"]}
    root = ElementTree.Element("testsuites", {name: str(count) for name, count in totals.items()})
    suite = _add(root, "testsuite", name=f"kgen {results['target']}", **totals, skipped=counts["compiled"])
    properties = _add(suite, "properties")
    for name, value in {"format": FORMAT, "target": results["target"], "device": results["device"] or "none"}.items():
        _add(properties, "property", name=name, value=value)
    for problem in problems:
        file, _, line = problem["source"].rpartition(":")
        case = _add(suite, "testcase", classname=problem["kernel"] or file, name=problem["name"], file=file, line=line)
        if tag := _TAGS.get(problem["status"]):
            reason = problem["reason"] or "compiled, and not run"
            _add(case, tag, message=reason.partition("\n")[0]).text = _NOT_IN_XML.sub("\ufffd", reason)
    ElementTree.indent(root)
    write_file(path, ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    spelled = {name: _NOT_IN_XML.sub("\ufffd", str(value)) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, spelled)
