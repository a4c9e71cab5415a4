"""Finds what has become worse since an earlier build."""

from dataclasses import dataclass

from kgen.build.results import TROUBLED
from kgen.errors import Error
from kgen.report.reading import Results

# Very short kernels vary by a larger share than long ones do.
_LEAST_SLOWDOWN_US = 0.3


@dataclass(frozen=True)
class Regression:
    name: str
    what: str


@dataclass(frozen=True)
class Comparison:
    regressions: list[Regression]
    notes: list[str]  # what could not be compared


def compare(old: Results, new: Results, noise: float) -> Comparison:
    """`noise` is the share by which a time may grow."""
    before = {problem["name"]: problem for problem in old["problems"]}
    if before and new["problems"] and not any(problem["name"] in before for problem in new["problems"]):
        raise Error("the baseline has none of these problems", hint="give earlier results of the same specs")
    same_device = old["device"] == new["device"]
    broken, slowed = [], []
    for problem in new["problems"]:
        earlier, status = before.pop(problem["name"], None), problem["status"]
        was = earlier["status"] if earlier else "absent"
        then, now = earlier and earlier["time_us"], problem["time_us"]
        if status in TROUBLED and was not in (status, "failed"):
            reason = (problem["reason"] or "").partition("\n")[0]
            broken.append(Regression(problem["name"], f"was {was}, now {status}: {reason}"))
        elif same_device and then and now and now - then > max(noise * then, _LEAST_SLOWDOWN_US):
            what = f"slower by {now / then - 1:.0%}: was {then:.1f} us, now {now:.1f} us"
            slowed.append((now / then, Regression(problem["name"], what)))
    notes = []
    if not same_device:
        devices = (results["device"] or "no device" for results in (old, new))
        notes.append("Times were not compared: the baseline ran on {}, and this on {}.".format(*devices))
    if before:
        notes.append(f"{len(before):,} of the baseline's problems are gone, such as {next(iter(before))}.")
    return Comparison([*broken, *(item for _, item in sorted(slowed, key=lambda pair: -pair[0]))], notes)
