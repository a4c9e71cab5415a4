"""`kgen report`, on made-up results, and its page in a real browser."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from commands import kgen

from kgen.build.results import InstanceResult, RunResult, summarised

MARKUP = "</script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"


def problem(name, instance, time_us=None, status="passed", file="specs/a.kgen", kind="matmul", **fields):
    run = RunResult(status, instance, f"engine={instance}", time_us=time_us, floor_us=2.0, **fields)
    facts = {"name": name, "kernel": name, "repeat": 1, "source": f"{file}:1", "kind": kind}
    return facts | {"flops": 10**9 * (kind == "matmul"), "bytes": 10**6} | summarised([run])


def shard(index, problems):
    names = sorted({problem["instance"] for problem in problems})
    instances = [vars(InstanceResult(x, "mma", f"{x}.cu", "", False, 0.5, 64, 0)) | {"text": [0, 1]} for x in names]
    content = {"format": 1, "target": "sm_90a", "device": "H100", "specs": "abc", "shard": {"index": index, "count": 2}}
    return content | {"problems": problems, "instances": instances, "paragraphs": [f"// shard {index}", MARKUP]}


SHARDS = [
    shard(1, [problem("both", "a", 100.0), problem("quick", "a", 2.0, peer="cuBLASLt", peer_us=8.0)]),
    shard(
        2,
        [
            problem("both", "b", 90.0, peer="cuBLASLt", peer_us=90.0),
            problem("copy", "c", 10.0, kind="map"),
            problem(MARKUP, "b", status="failed", file=MARKUP, reason=MARKUP),
        ],
    ),
]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(parts, *more):
    for index, part in enumerate(parts):
        Path(f"{index}.json").write_text(part if isinstance(part, str) else json.dumps(part))
    return kgen("report", *(f"{index}.json" for index in range(len(parts))), *more)


def test_a_problem_in_two_shards_is_joined():
    outcome = report(SHARDS, "--json", "results.json")
    assert outcome.status == 1
    assert "4 problems: 3 passed, 1 failed" in outcome.output
    both = next(row for row in outcome.results["problems"] if row["name"] == "both")
    assert (both["instance"], both["time_us"], [run["time_us"] for run in both["runs"]]) == ("b", 90, [100, 90])
    assert ["both", "90.0", "us", "11.1", "TFLOP/s", "2%"] in [line.split()[:6] for line in outcome.output.split("\n")]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (None, "missing shard: 2/2"),
        (SHARDS[0], "are both shard 1/2"),
        (SHARDS[1] | {"specs": "other"}, "from other specs"),
        (SHARDS[1] | {"target": "sm_80"}, "is for the target sm_80"),
        (SHARDS[1] | {"shard": {"index": 2, "count": 3}}, "one of 3 shards"),
        (SHARDS[1] | {"format": 2}, "is of format 2"),
        (
            SHARDS[1] | {"problems": [problem("p", "a", 1.0) | {"time_us": "1"}]},
            'the time_us of problem 1 cannot be "1"',
        ),
        (SHARDS[1] | {"paragraphs": []}, "names a paragraph"),
        (json.dumps(SHARDS[1])[:99], "1.json:1:"),
        ("[]", "is not an object"),
    ],
)
def test_results_that_do_not_belong_together_are_refused(second, message):
    outcome = report([SHARDS[0], *([second] if second else [])], "--html", "page.html")
    assert (outcome.status, message in outcome.output, Path("page.html").exists()) == (2, True, False), outcome.output


@pytest.mark.parametrize(
    ("now", "message"),
    [
        (problem("copy", "c", 10.9), None),
        (problem("copy", "c", 5.0), None),
        (problem("quick", "c", 2.25), None),
        (problem("copy", "c", 12.0), "copy: slower by 20%: was 10.0 us, now 12.0 us"),
        (problem("copy", "c", status="failed", reason="wrong"), "copy: was passed, now failed: wrong"),
        (problem("new", "c", status="unsupported", reason="no"), "new: was absent, now unsupported: no"),
    ],
)
def test_a_baseline_shows_what_broke_or_slowed(now, message):
    report(SHARDS, "--json", "old.json")
    new = copy.deepcopy(SHARDS)
    for part in new:
        part["problems"] = [row for row in part["problems"] if row["name"] != now["name"]]
    new[1]["problems"].append(now)
    outcome = report(new, "--baseline", "old.json")
    assert (outcome.status, (message or "0 regressions") in outcome.output) == (int(bool(message)), True)


def test_times_from_another_device_are_not_compared():
    report(SHARDS, "--json", "old.json")
    slower = [shard(1, [problem("quick", "a", 50.0)]), shard(2, [])]
    outcome = report([part | {"device": "A100"} for part in slower], "--baseline", "old.json")
    assert (outcome.status, "Times were not compared" in outcome.output) == (0, True)


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser.new_page()
        browser.close()


def test_the_page_in_a_browser(page):
    report(SHARDS, "--html", "page.html")
    events, address = [], Path("page.html").absolute().as_uri()
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", events.append)
    page.goto(address)

    def names():
        return page.locator("#problems tbody tr:visible td:first-child").all_inner_texts()

    assert page.locator("section").first.get_attribute("id") == "failures"
    assert page.locator("#failures pre").inner_text() == MARKUP
    assert [plot.locator("circle").count() for plot in page.locator(".plot").all()] == [2, 1]
    assert page.locator("#classes td b").all_inner_texts() == ["2.00"]
    assert page.locator("#families tbody tr").count() == 2
    page.click("th >> text=/^time$/")
    assert names() == ["quick", "copy", "both", MARKUP]
    page.click("th >> text=/^time$/")
    assert names() == ["both", "copy", "quick", MARKUP]
    page.fill("#filter", "FAILED script")
    assert names() == [MARKUP]
    page.click("#problems td button:visible")
    assert page.locator("dialog summary code").inner_text() == "engine=b"
    assert page.locator("dialog pre").inner_text() == f"// shard 2\n\n{MARKUP}"
    assert (page.title(), page.locator("img").count(), page.locator("script").count()) == ("kgen: sm_90a", 0, 2)
    assert events == [address]
