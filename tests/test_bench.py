"""What `kgen bench` makes of a build's results."""

from kgen.bench import run
from kgen.sources import load_text

SPEC = """
kernel k {
  x: f32[n]
  a: f32 = 1
  b: f32 = 1
  out y: f32[n] = a * x + b * old(y)
  size n=8, a=2
  size n=8, a=3 repeat 5
  size n=8, b=0
  size n=9
}
"""


def test_equal_problems_are_raced_once_and_a_disagreement_fails(monkeypatch):
    def build(library, settings, track, measure):
        def row(problem):
            peer = {"name": "PyTorch", "agrees": problem.sizes["n"] == 8, "difference": 0.5}
            return {"name": problem.name, "status": "passed", "runs": [{"peers": [peer]}]}

        return {"problems": list(map(row, library.problems))}

    monkeypatch.setattr(run, "build", build)
    rows = run.bench(load_text(SPEC), None, None, compiled=False)["problems"]
    assert [(row["name"], row["repeat"], row["same_as"], row["status"]) for row in rows] == [
        ("k[n=8,a=2]", 1, None, "passed"),
        ("k[n=8,a=3]", 5, "k[n=8,a=2]", "passed"),
        ("k[n=8,b=0]", 1, None, "passed"),
        ("k[n=9]", 1, None, "failed"),
    ]
    assert "kgen and PyTorch disagree" in rows[-1]["reason"]
