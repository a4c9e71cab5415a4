"""Fits the engines' cost model to measurements, and rewrites `weights.py`.

    kgen tune specs/onednn --again --candidates 24 --out scratch --json timings.json
    python tools/fit_cost_model.py specs/onednn --timings timings.json

The terms are counted afresh from the specs, so a change to them needs no new measurement.
"""

import argparse
import json
import pprint
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from kgen.engines import weights
from kgen.engines.cost import DEFAULT_SHARPNESS
from kgen.engines.schedule import Candidate
from kgen.engines.select import signature
from kgen.engines.tuning import Entry
from kgen.errors import Location
from kgen.partition.search import Search
from kgen.sources import load_paths
from kgen.tables.targets import target_named

# What matters is the order of one problem's schedules, so most of an error that they share is forgiven.
FORGIVEN = 0.7
PULL = 0.06  # keeps a weight that the data say little about near what it was, or near the engine's own guess
FOLDS = 3
H200_BYTES_PER_US = 4.3e6  # it is an H100 with quicker memory


@dataclass(frozen=True)
class Sample:
    problem: int
    candidate: Candidate
    time_us: float


def read_samples(paths: list[Path], files: list[Path]) -> list[Sample]:
    problems = {problem.name: problem for problem in load_paths(paths).problems}
    samples = []
    for content in (json.loads(file.read_text()) for file in files):
        target = target_named(content["target"])
        if "H200" in content["device"]:
            target = replace(target, bytes_per_us=H200_BYTES_PER_US)
        for record in content["tuned"]:
            problem, index = (
                problems[record["name"].partition(", region ")[0]],
                samples[-1].problem + 1 if samples else 0,
            )
            search = Search(problem.program, problem.sizes, target)
            regions = {signature(region, problem.sizes): region for region in search.cover({}).regions}
            for timing in record["timings"] if record["signature"] in regions else ():
                knobs = Entry("", 0, timing["schedule"], Location(record["name"])).knobs
                found = search.survey(regions[record["signature"]], knobs).candidates
                samples += [Sample(index, x, timing["time_us"]) for _, x in found[:1] if x.model]
    return samples


class Model:
    """`cost.estimate_us` for all samples at once, over the logarithms of the weights."""

    def __init__(self, samples: list[Sample]) -> None:
        self.keys = sorted({(s.candidate.model, name) for s in samples for name in (*s.candidate.terms, "sharpness")})
        column = {key: index for index, key in enumerate(self.keys)}
        self.terms = np.zeros((len(samples), len(self.keys)))
        for row, sample in enumerate(samples):
            for name, count in sample.candidate.terms.items():
                self.terms[row, column[sample.candidate.model, name]] = count
        self.is_bound = np.array([name.endswith("_bound") for _, name in self.keys])
        self.sharpness = np.array([column[s.candidate.model, "sharpness"] for s in samples])
        self.guess = np.array([np.log(DEFAULT_SHARPNESS) * (name == "sharpness") for _, name in self.keys])
        known = (weights.WEIGHTS.get(model, {}).get(name) for model, name in self.keys)
        self.start = np.array([np.log(x) if x else guess for x, guess in zip(known, self.guess, strict=True)])
        self.times = np.array([s.time_us for s in samples])
        self.problems = np.array([s.problem for s in samples])
        self.best = np.full(self.problems.max() + 1, np.inf)
        np.minimum.at(self.best, self.problems, self.times)

    def estimates(self, logs: np.ndarray) -> np.ndarray:
        scaled, sharpness = self.terms * np.exp(logs), np.exp(logs)[self.sharpness]
        bounds = (scaled[:, self.is_bound] ** sharpness[:, None]).sum(1) ** (1 / sharpness)
        return scaled[:, ~self.is_bound].sum(1) + bounds

    def fit(self, used: np.ndarray) -> np.ndarray:
        care = used * self.best[self.problems] / self.times

        def residuals(logs: np.ndarray) -> np.ndarray:
            errors = np.log(self.estimates(logs) / self.times)
            shared = np.bincount(self.problems, errors * care) / np.maximum(np.bincount(self.problems, care), 1e-9)
            return np.r_[(errors - FORGIVEN * shared[self.problems]) * care, PULL * (logs - self.start)]

        limits = (self.guess - 7.1, self.guess + np.where(self.guess > 0, 1.6, 4.1))
        return least_squares(residuals, self.start, bounds=limits, loss="soft_l1", f_scale=0.05, max_nfev=30).x

    def regrets(self, estimates: np.ndarray) -> np.ndarray:
        """For each problem, the time of the schedule with the least estimate over the least time."""
        rows = [np.flatnonzero(self.problems == index) for index in np.unique(self.problems)]
        return np.array([self.times[own[estimates[own].argmin()]] / self.times[own].min() for own in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--timings", nargs="+", type=Path, required=True)
    options = parser.parse_args()
    model = Model(read_samples(options.paths, options.timings))
    held_out = np.zeros_like(model.times)
    for fold in range(FOLDS):
        left_out = model.problems % FOLDS == fold
        held_out[left_out] = model.estimates(model.fit(~left_out))[left_out]
    logs = model.fit(np.ones_like(model.times))
    for label, estimates in (("fitted", model.estimates(logs)), ("held-out", held_out)):
        regrets = model.regrets(estimates)
        print(f"{label} problems: {np.exp(np.log(regrets).mean()):.3f} times the best time; worst {regrets.max():.2f}")
    fitted: dict[str, dict[str, float]] = {}
    for (engine, name), weight in zip(model.keys, np.exp(logs), strict=True):
        fitted.setdefault(engine, {})[name] = float(f"{weight:.3g}")
    table = pprint.pformat(
        weights.WEIGHTS | {name: weights.WEIGHTS.get(name, {}) | own for name, own in fitted.items()}
    )
    Path(weights.__file__).write_text(f'"""{weights.__doc__}"""\n\nWEIGHTS: dict[str, dict[str, float]] = {table}\n')
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", weights.__file__], check=True)


if __name__ == "__main__":
    main()
