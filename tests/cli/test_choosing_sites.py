"""`--only`, `--skip`, `--keep-verified`, and `rewrite(verify=True)`."""

import gc
import json

import numpy as np
import onnx
import pytest
from verify.handmade import model

import onnx_stable
from onnx_stable import InputError, _engine
from onnx_stable._cli import main
from onnx_stable._engine import _collecting_seldom

TWO = {"inputs": "float[N, 6] x, float[N, 6] z"}
BODY = "p = Sigmoid(x) head_a = Log(p) q = Softmax(z) head_b = Log(q) y = Add(head_a, head_b)"
ROW = np.array([[-200, -1, 0, 1, 2, 3]], np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(BODY, **TWO), "m.onnx")
    np.savez("in.npz", x=ROW, z=ROW)


@pytest.fixture
def wrong_rule(monkeypatch):
    """The log-sigmoid form comes out with a sign lost."""
    rewrite_model = _engine.rewrite_model

    def faulty(original, rules, **options):
        outcome = rewrite_model(original, rules, **options)
        for node in outcome.model.graph.node:
            if node.output[0] == "head_a" and node.op_type == "Sub":
                node.op_type = "Add"
        return outcome

    monkeypatch.setattr(_engine, "rewrite_model", faulty)


@pytest.mark.parametrize(
    ("options", "rewritten"),
    [
        ({"only": ["head_a"]}, ["head_a"]),
        ({"only": "head_*"}, ["head_a", "head_b"]),
        ({"skip": ["head_a"]}, ["head_b"]),
        ({"only": ["head_?"], "skip": ["*b"]}, ["head_a"]),
    ],
)
def test_sites_are_chosen_by_name_or_glob_and_the_rest_reported(options, rewritten):
    result = onnx_stable.rewrite("m.onnx", **options)
    assert [site.output for site in result.sites] == rewritten
    assert {site.output for site in result.skipped} == {"head_a", "head_b"} - {*rewritten}
    logs = [node.output[0] for node in result.model.graph.node if node.op_type == "Log"]
    assert all(site.output in logs and site.by_choice for site in result.skipped)


def test_the_parts_of_a_skipped_site_stay_too():
    naive = model("e = Exp(x) f = Exp(z) s = Add(e, f) r = Div(e, s) y = Log(r)", **TWO)
    assert onnx_stable.rewrite(naive, skip=["y"]).model == naive


def test_a_name_that_is_no_site(capsys):
    assert main(["rewrite", "m.onnx", "-o", "out.onnx", "--skip", "haed_a"]) == 2
    assert "the sites are head_a, head_b" in capsys.readouterr().err
    assert "names no site" in onnx_stable.rewrite("m.onnx", skip=["p"]).warnings[0]


def test_rewrite_verifies_in_python_and_leaves_the_collector_on():
    threshold = gc.get_threshold()
    result = onnx_stable.rewrite("m.onnx", verify=True, inputs="in.npz")
    assert [site.verdict for site in result.verification.sites] == ["passed"] * 2
    assert result.verification.model.outputs[0].non_finite_after == 0
    assert onnx_stable.rewrite("m.onnx").verification is None
    assert not onnx_stable.check("m.onnx", inputs="in.npz").passed
    assert (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()) == (True, threshold, 0)


def test_rewrites_that_overlap_leave_the_collector_as_it_was():
    threshold, first, second = gc.get_threshold(), _collecting_seldom(), _collecting_seldom()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == threshold


def test_a_result_that_failed_cannot_be_saved(wrong_rule, tmp_path):
    result = onnx_stable.rewrite("m.onnx", verify=True)
    with pytest.raises(InputError, match="failed verification"):
        result.save("out.onnx")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("inputs", [[], ["--inputs", "in.npz"]])
def test_keep_verified_writes_the_sites_that_pass(wrong_rule, capsys, inputs):
    assert main(["rewrite", "m.onnx", "-o", "out.onnx", "--keep-verified", "--json", *inputs]) == 1
    (job,) = json.loads(capsys.readouterr().out)["models"]
    assert (job["status"], job["output"]) == ("partial", "out.onnx")
    assert [site["output"] for site in job["sites"]] == ["head_b"]
    assert "a value that was right is now wrong" in job["skipped"][0]["reason"]
    assert [finding.output for finding in onnx_stable.check("out.onnx").findings] == ["head_a"]


def test_keep_verified_exits_with_0_when_nothing_is_left():
    assert main(["rewrite", "m.onnx", "-o", "out.onnx", "--keep-verified"]) == 0
    assert onnx_stable.check("out.onnx").passed


def test_a_rewrite_that_stays_infinite_on_the_inputs_is_not_written(tmp_path):
    arguments = ["rewrite", "m.onnx", "-o", "out.onnx", "--verify", "--inputs", "in.npz"]
    assert main([*arguments, "--skip", "head_a"]) == 1
    assert not (tmp_path / "out.onnx").exists()
    assert main(arguments) == 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("-o out.onnx --inputs in.npz", "add --verify"),
        ("-o in.npz --verify --inputs in.npz", "over"),
    ],
)
def test_bad_usage(capsys, arguments, said):
    assert main(["rewrite", "m.onnx", *arguments.split()]) == 2
    assert said in capsys.readouterr().err


def test_rules_and_info_as_json(capsys):
    assert main(["rules", "--json"]) == 0
    rules = {rule["name"]: rule for rule in json.loads(capsys.readouterr().out)["rules"]}
    assert (rules["log-sigmoid"]["default"], rules["sigmoid-tail"]["default"]) == (True, False)
    assert "-inf" in rules["log-sigmoid"]["breaks"]
    assert main(["info", "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["command"], info["onnx"]) == ("info", onnx.__version__)
    assert "CPUExecutionProvider" in info["providers"]
