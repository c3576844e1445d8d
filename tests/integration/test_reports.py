"""Every report format, from real runs and from reports with awkward names and values."""

import dataclasses
import json
import math
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support import LLAMA, ROOT, read_runs, snap

from gradsnap.diagnosis.cause import Cause
from gradsnap.judge.results import Check, TensorResult
from gradsnap.reports import github, html_report, json_report, junit_report, markdown_report
from gradsnap.reports.report import Report

PLUGIN = """
def leaky(model, context):
    def leak(module, inputs, output):
        output = output.clone()
        output[:, 5:] *= 1.1
        return output

    model.model.layers[2].mlp.register_forward_hook(leak)
    return model
"""
CONFIG = f"""
[[matrix]]
goldens = "{LLAMA}"
backend = ["eager", "bug.py:leaky"]
device = "cpu"

[[tolerance]]
tensor = "loss"
factor = 2
reason = "summed in another order"
"""
MARKUP = "<script>alert(1)</script><img src=x>\"'`` | ``` [a](b) &amp; ]]>"
AWKWARD = MARKUP + "\n::error::x\x1b[31m\x00\ud800"
FORMATS = {"json": "json", "junit": "xml", "markdown": "md", "html": "html"}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


def markdown_page(reports):
    return Page(MarkdownIt("commonmark").enable("table").render(markdown_report.render(reports)))


# What a reader sees of each format.
VISIBLE = {
    "junit": lambda reports: "".join(ElementTree.fromstring(junit_report.render(reports)).itertext()),
    "markdown": lambda reports: markdown_page(reports).text,
    "html": lambda reports: Page(html_report.render(reports)).text,
    "annotations": lambda reports: "\n".join(github.annotations(reports)),
}


def make_report(verdict, name="grad/w", **fields):
    tensors = [
        TensorResult("loss", "not_given"),
        TensorResult("grad/faint", "weak", [Check("norm", 1, 2)]),
        TensorResult(
            name, "pass" if verdict == "pass" else "fail", [Check("norm", 3, 2, name)], [[1.0, 2.0]]
        ),
    ]
    return Report(**{"id": f"{verdict} run", "golden": "g", "verdict": verdict, "tensors": tensors} | fields)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """One passing and one failing run, made as a step of GitHub Actions would."""
    folder = tmp_path_factory.mktemp("reports")
    (folder / "bug.py").write_text(PLUGIN)
    (folder / "snap.toml").write_text(CONFIG)
    (folder / "summary.md").write_text("An earlier command's summary\n")
    flags = [word for name, suffix in FORMATS.items() for word in (f"--{name}", folder / f"report.{suffix}")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GITHUB_ACTIONS", "true")
        patch.setenv("GITHUB_STEP_SUMMARY", str(folder / "summary.md"))
        result = snap("verify", "--config", folder / "snap.toml", *flags)
    assert result.code == 1, result.output
    (folder / "output.txt").write_text(result.output)
    return folder


@pytest.mark.parametrize("name", ["report.xml", "report.md", "report.html", "summary.md", "output.txt"])
def test_a_real_failure_is_explained_everywhere(real, name):
    failed, text = read_runs(real / "report.json")[1], (real / name).read_text()
    for phrase in (failed["diagnosis"][0]["evidence"], failed["rerun"], "summed in another order"):
        assert phrase in text
    assert "model.layers.2" in text and "\x1b" not in text


def test_github_gets_an_annotation_and_an_appended_summary(real):
    commands = re.findall(r"^::(\w+) title=([^:,]*)::", (real / "output.txt").read_text(), re.MULTILINE)
    assert [level for level, _ in commands] == ["warning", "error"]
    assert "bug.py%3Aleaky" in commands[1][1]
    assert (real / "summary.md").read_text().startswith("An earlier command's summary\n## ❌")


def test_the_page_draws_every_tensor_and_needs_nothing_else(real):
    source, runs = (real / "report.html").read_text(), read_runs(real / "report.json")
    page = Page(source)
    assert [a["class"] for a in page.all("a")] == ["pass", "fail"]
    assert {a["href"][1:] for a in page.all("a")} == {div["id"] for div in page.all("div") if "id" in div}
    assert not re.search(r"<script|<link|src=|url\(|@import|https?:", source)
    assert [figure["class"] for figure in page.all("figure")] == ["depth", *["heat"] * 3, "tokens", "depth"]
    marks = page.all("circle")
    assert [mark["class"] for mark in marks] == [t["status"] for run in runs[::-1] for t in run["tensors"]]
    limit = next(float(line["y1"]) for line in page.all("line") if line["class"] == "limit")
    for mark in marks[: len(runs[1]["tensors"])]:
        assert float(mark["cy"]) <= limit if mark["class"] == "fail" else float(mark["cy"]) >= limit
    assert "from position 5 on" in page.text


def test_the_docs_list_every_field_of_the_json_report(real):
    report, docs = json.loads((real / "report.json").read_text()), (ROOT / "docs" / "reports.md").read_text()
    run = report["runs"][1]
    fields = [*report, *run, *run["tensors"][0], *run["checks"][0], *run["diagnosis"][0], *run["performance"]]
    assert [name for name in fields if f"`{name}`" not in docs] == []


@pytest.mark.parametrize("visible", VISIBLE)
@pytest.mark.parametrize("verdict", ["fail", "xfail"])
def test_every_format_shows_what_qualifies_a_verdict(visible, verdict):
    report = make_report(
        verdict, rule="elementwise", reason="the reason", overrides=["the override"], rerun="snap verify g",
        diagnosis=[Cause("scale", "a missing average")],
    )  # fmt: skip
    text = VISIBLE[visible]([report])
    expected = ("1 weak", "1 not given", "elementwise", "the reason", "the override", "a missing average")
    assert [phrase for phrase in (*expected, "snap verify g") if phrase not in text] == []


@pytest.mark.parametrize("visible", VISIBLE)
def test_a_pass_shows_its_overrides(visible):
    assert "the override" in VISIBLE[visible]([make_report("pass", overrides=["the override"])])


@pytest.mark.parametrize("visible", VISIBLE)
@pytest.mark.parametrize("fields", [{}, {"tensors": [], "verdict": "error", "reason": "It crashed."}])
def test_every_format_names_a_commands_guard(visible, fields):
    report = dataclasses.replace(
        make_report("fail", guard="landlock", options={"command": "train"}), **fields
    )
    assert "landlock" in VISIBLE[visible]([report])


def awkward_reports():
    texts = dict.fromkeys(("id", "golden", "strategy", "backend", "reason", "first_module", "rerun"), AWKWARD)
    lists = {name: [AWKWARD] for name in ("overrides", "notes", "environment_changes")}
    fields = texts | lists | {"diagnosis": [Cause(AWKWARD, AWKWARD)], "environment": {AWKWARD: AWKWARD}}
    return [make_report(verdict, AWKWARD, **fields) for verdict in ("fail", "xfail", "error", "pass")]


@pytest.mark.parametrize("visible", VISIBLE)
def test_names_stay_text(visible):
    text = VISIBLE[visible](awkward_reports())
    assert MARKUP in text and not re.search("[\x00\x1b\ud800]", text)


def test_names_make_no_elements_and_no_commands():
    reports = awkward_reports()
    for page in (markdown_page(reports), Page(html_report.render(reports))):
        assert not page.all("script") and not page.all("img")
        assert all(link["href"].startswith("#run-") for link in page.all("a"))
    assert markdown_page(reports).text.count(MARKUP + "\\n::error") >= 2 * len(reports)
    assert all(
        re.fullmatch(r"::\w+ title=[^:,\r\n]*::[^\r\n]*", line) for line in github.annotations(reports)
    )
    assert github.annotations([Report("a,b", "g", reason="5%0A\nnext")]) == [
        "::error title=ERROR a%2Cb::5%250A%0Anext"
    ]


@pytest.mark.parametrize("module", [json_report, junit_report, markdown_report, html_report])
def test_values_that_are_not_finite_still_render(module):
    values = [math.nan, math.inf, 0.0, 1e300]
    tensors = [
        TensorResult(f"grad/{i}", "fail", [Check("norm", v, i % 2)], [values]) for i, v in enumerate(values)
    ]
    text = module.render([make_report("fail", tensors=tensors, token_errors=[values, []])])
    assert "grad/3" in text and not re.search(r'="-?(nan|inf)"|NaN|Infinity', text)


def test_a_large_model_keeps_the_page_small_and_its_one_failure_visible():
    tensors = [
        TensorResult(f"grad/layers.{i // 400}.w{i}", "pass", [Check("norm", 1, 4)]) for i in range(20_000)
    ]
    tensors[12_345] = TensorResult("grad/layers.30.bad", "fail", [Check("norm", 5, 4)])
    source = html_report.render([make_report("fail", tensors=tensors, token_errors=[[0.01] * 32_768] * 4)])
    assert len(source) < 100_000
    assert [mark["class"] for mark in Page(source).all("circle")].count("fail") == 1


def test_junit_counts_each_verdict_and_keeps_runs_of_one_name_apart():
    reports = [make_report(verdict, id="run") for verdict in ("pass", "fail", "error", "skip", "xfail")]
    root = ElementTree.fromstring(junit_report.render(reports))
    for element in (root, root.find("testsuite")):
        assert [element.get(name) for name in ("tests", "failures", "errors", "skipped")] == list("5112")
    assert len({case.get("name") for case in root.iter("testcase")}) == 5


def test_skipping_everything_looks_like_a_success_nowhere():
    reports = [Report("run", "g", "skip", reason="no GPU")]
    assert ElementTree.fromstring(junit_report.render(reports)).get("errors") == "1"
    assert markdown_report.render(reports).startswith("## ⚠️")
    assert "could not run" in VISIBLE["html"](reports)
    assert github.annotations(reports)[-1].startswith("::error")


def test_nothing_is_published_outside_github_actions(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    github.publish([make_report("fail")])
    assert not capsys.readouterr().out and not list(tmp_path.iterdir())


def test_the_job_summary_fits_githubs_limit_and_never_stops_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    passing = make_report("pass")
    github.publish([*(dataclasses.replace(passing, id="x" * 500) for _ in range(3000)), make_report("fail")])
    text = (tmp_path / "summary.md").read_text()
    assert len(text.encode()) < 2**20 and "fail run" in text and "3001 runs" in text and "did not fit" in text
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "absent" / "summary.md"))
    github.publish([passing])
    assert "Cannot write the job summary" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_real_browser_lays_the_page_out(real, tmp_path):
    # The page forbids scripts, so a second page frames it and takes the measurements.
    shutil.copy(real / "report.html", tmp_path)
    (tmp_path / "awkward.html").write_text(html_report.render(awkward_reports()))
    (tmp_path / "probe.html").write_text("""
        <iframe src="report.html" width="1000" height="800"></iframe><iframe src="awkward.html"></iframe>
        <script>onload = () => {
          const [page, awkward] = [frames[0].document, frames[1].document];
          const colour = name => frames[0].getComputedStyle(page.querySelector(name)).backgroundColor;
          document.body.textContent = JSON.stringify({
            pictures: [...page.querySelectorAll("details[open] svg")].map(svg => svg.clientHeight),
            coloured: colour("a.pass") != colour("a.fail"),
            overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
            text: page.body.innerText,
            injected: awkward.querySelectorAll("script, img").length,
            names: awkward.body.innerText,
          });
        }</script>""")
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
        "--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]  # fmt: skip
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(Page(dom).text)
    assert len(seen["pictures"]) == 5 and min(seen["pictures"]) > 100
    assert seen["coloured"] and not seen["overflows"]
    assert "Something differs" in seen["text"] and "first in model.layers.2" in seen["text"]
    assert seen["injected"] == 0 and MARKUP in seen["names"]
