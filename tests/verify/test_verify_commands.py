"""`verify`, `check` and `rewrite --verify` as commands, and their reports."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from verify.handmade import LOG_SIGMOID, LOG_SIGMOID_FIXED, model

from onnx_stable import _engine, _report
from onnx_stable._cli import main

AWKWARD = "<script>[bold]$x^$\x1b[2J"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bodies = {"naive": LOG_SIGMOID, "fixed": LOG_SIGMOID_FIXED, "wrong": "y = Softplus(x)"}
    for name, body in bodies.items():
        onnx.save(model(body), f"{name}.onnx")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ("verify naive.onnx fixed.onnx", 0, "naive.onnx: 1 site passed"),
        ("verify naive.onnx wrong.onnx", 1, "naive.onnx: 1 site failed"),
        ("verify naive.onnx absent.onnx", 2, "absent.onnx"),
        ("verify naive.onnx fixed.onnx --inputs absent.npz", 2, "absent.npz"),
        ("verify naive.onnx fixed.onnx --report naive.onnx", 2, "would overwrite"),
        ("verify naive.onnx fixed.onnx --report absent/page.html", 2, "folder that exists"),
        ("check fixed.onnx", 0, "no findings"),
        ("check naive.onnx fixed.onnx", 1, "1 passed, 1 with findings"),
        ("check absent.onnx naive.onnx", 2, "log-sigmoid"),
    ],
)
def test_exit_status(capsys, arguments, status, said):
    assert main(arguments.split()) == status
    assert said in "".join(capsys.readouterr())


def test_verify_as_json(capsys):
    assert main(["verify", "naive.onnx", "fixed.onnx", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    (site,) = document["sites"]
    assert (document["schema_version"], document["passed"], site["verdict"]) == (1, True, "passed")
    assert site["before"]["non_finite"] > 0 == site["after"]["non_finite"]
    assert site["breaks_at"]["before"] == "-inf"
    assert site["breaks_at"]["inputs"]["x"][0] < -15


def test_check_as_json(capsys):
    np.savez("in.npz", x=np.full((1, 6), -200, np.float32))
    assert main(["check", "naive.onnx", "absent.onnx", "--inputs", "in.npz", "--json"]) == 2
    naive, absent = json.loads(capsys.readouterr().out)["models"]
    assert [finding["rule"] for finding in naive["findings"]] == ["non-finite", "log-sigmoid"]
    assert naive["findings"][1]["inputs"] is None
    assert "absent.onnx" in absent["error"]


def test_rewrite_writes_nothing_when_its_own_rule_is_wrong(tmp_path, monkeypatch):
    rewrite_model = _engine.rewrite_model

    def faulty(original, rules, **options):
        outcome = rewrite_model(original, rules, **options)
        outcome.model = onnx.load("wrong.onnx") if outcome.sites else outcome.model
        return outcome

    monkeypatch.setattr(_engine, "rewrite_model", faulty)
    assert main(["rewrite", "naive.onnx", "-o", "out.onnx", "--verify"]) == 1
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("mode", ["standard", "custom"])
def test_rewrite_verifies_a_model_whose_weights_are_on_disk(mode):
    weights = np.random.default_rng(0).normal(size=(6, 600)).astype(np.float32)
    head = model("h = MatMul(x, w) p = Softmax(h) y = Log(p)", outputs="float[N, 600] y", w=weights)
    onnx.save(head, "head.onnx", save_as_external_data=True, location="head.data")
    assert main(["rewrite", "head.onnx", "-o", "out.onnx", "--verify", "--mode", mode]) == 0


@pytest.mark.parametrize("command", ["verify naive.onnx fixed.onnx", "check naive.onnx"])
def test_a_report_is_self_contained_and_names_stay_text(tmp_path, capsys, command):
    pytest.importorskip("matplotlib")
    for name in ("naive.onnx", "fixed.onnx"):
        renamed = onnx.load(name)
        renamed.graph.input[0].name = renamed.graph.node[0].input[0] = AWKWARD
        onnx.save(renamed, name)
    assert main([*command.split(), "--report", "page.html"]) != 2
    page = Page(tmp_path / "page.html")
    assert (page.tags.count("svg"), page.tags.count("img")) == (2, 1)
    assert all(link.startswith("data:image/png") for link in page.links)
    assert "script" not in page.tags
    for shown in (page.text, capsys.readouterr().out):
        assert "log(sigmoid(<script>[bold]$x^$\\x1b[2J))" in shown


def test_a_report_without_matplotlib_names_the_extra(monkeypatch, capsys):
    monkeypatch.setattr(_report, "find_spec", lambda name: None)
    assert main(["check", "naive.onnx", "--report", "page.html"]) == 2
    assert "[plot]" in capsys.readouterr().err


def test_check_alone_imports_neither_the_plotter_nor_the_runtime():
    script = "import sys; from onnx_stable._cli import main; main(['check', 'naive.onnx']); "
    script += "print({'matplotlib', 'onnxruntime'} & sys.modules.keys())"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert printed.endswith("set()\n")
