"""A fault at any system call leaves the input whole, and the output either old or complete."""

import errno
import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys

import onnx
import pytest
from files.samples import assert_fixed, snapshot, weighted, write, write_external

import onnx_stable
from onnx_stable import InputError
from onnx_stable._files import blobs, saving, source

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and rlimits")

NEED_SPACE = {"open", "write", "flush", "truncate", "fsync", "mkdir", "link", "rename", "replace"}
CHANGE_THE_DISK = NEED_SPACE | {"copy_file_range", "close", "unlink", "fchmod"}


def in_place(folder, monkeypatch):
    path = write(weighted(), folder / "m.onnx")
    return path, path


def new_folder(folder, monkeypatch):
    original = write_external(weighted(), folder / "in" / "m.onnx", ("a.bin", "parts/b.bin"))
    return original, folder / "new" / "m.onnx"


def over_an_older_model(folder, monkeypatch):
    original = write_external(weighted(), folder / "in" / "m.onnx", ("a.bin", "b.bin"))
    return original, write_external(weighted(shift=1), folder / "m.onnx", ("b.bin", "a.bin"))


def growing_past_the_limit(folder, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 4096)
    return in_place(folder, monkeypatch)


@pytest.fixture(params=[in_place, new_folder, over_an_older_model, growing_past_the_limit])
def scenario(request, monkeypatch):
    monkeypatch.setattr(source, "SNAPSHOT_LIMIT", 0)
    monkeypatch.setattr(blobs, "BUFFER", 4096)
    monkeypatch.setattr(blobs, "KERNEL_STEP", 8192)
    return functools.partial(request.param, monkeypatch=monkeypatch)


@pytest.fixture(params=["native", "portable"])
def system(request, monkeypatch):
    """Also as on a system with no anonymous files, hard links or in-kernel copy."""
    if request.param == "portable":

        def unsupported(*args, **kwargs):
            raise OSError(errno.EPERM, "not supported")

        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        monkeypatch.delattr(os, "copy_file_range", raising=False)
        monkeypatch.setattr(os, "link", unsupported)


def with_fault(action, fault, event, calls, position):
    """Run the action, with the fault at that position among the calls. Was it reached?"""
    seen = 0

    def watch(frame, kind, function):
        nonlocal seen
        if kind == event and function.__name__ in calls:
            seen += 1
            if seen > position:
                sys.setprofile(None)
                fault()

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    return seen > position


def full_disk(action, position):
    def fault():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    try:
        return with_fault(action, fault, "c_call", NEED_SPACE, position)
    except InputError as error:
        assert "No space left" in str(error)
        return True


def ctrl_c(action, position):
    def fault():
        raise KeyboardInterrupt

    try:
        return with_fault(action, fault, "c_return", CHANGE_THE_DISK, position)
    except KeyboardInterrupt:
        return True


def kill(action, position):
    def fault():
        os.kill(os.getpid(), signal.SIGKILL)

    child = os.fork()
    if not child:
        try:
            with_fault(action, fault, "c_return", CHANGE_THE_DISK, position)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("strike", [full_disk, ctrl_c, kill])
@pytest.mark.slow
def test_a_fault_at_every_step(tmp_path, scenario, system, strike):
    original, target = scenario(tmp_path / "undisturbed")
    onnx_stable.rewrite(original).save(target)
    assert_fixed(target)
    complete = snapshot(tmp_path / "undisturbed")
    folder, outcomes = tmp_path / "work", set()
    for position in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        original, target = scenario(folder)
        before, name = snapshot(folder), target.relative_to(folder).as_posix()
        if not strike(functools.partial(onnx_stable.rewrite(original).save, target), position):
            break
        after = snapshot(folder)
        if after.get(name) != before.get(name):
            outcomes.add("new")
            assert after == complete
            continue
        outcomes.add("old")
        if strike is not kill:
            assert after == before
            continue
        # A kill may leave a temporary or a finished data file, and a second run uses the latter.
        assert after.items() >= before.items()
        onnx_stable.rewrite(original).save(target)
        assert {k: v for k, v in snapshot(folder).items() if not k.endswith(".tmp")} == complete
    assert outcomes == {"old", "new"}


def run_command(prelude, *arguments):
    code = f"import os, sys\n{prelude}\nfrom onnx_stable._cli import main\nsys.exit(main())"
    command = [sys.executable, "-c", code, "rewrite", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_command_when_the_kernel_refuses_more_bytes(tmp_path):
    path = write(weighted(), tmp_path / "m.onnx")
    before = snapshot(tmp_path)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))"
    run = run_command(f"sys.dont_write_bytecode = True; {limit}", path, "-o", path)
    assert run.returncode == 2
    assert run.stderr.count("\n") == 1 and "free some space" in run.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_on_a_signal_just_before_the_rename(tmp_path, number):
    original, target = over_an_older_model(tmp_path, None)
    before = snapshot(tmp_path)
    prelude = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"os.replace = lambda *_: signal.raise_signal({int(number)})"
    )
    run = run_command(prelude, original, "-o", target)
    assert (run.returncode, run.stderr) == (128 + number, "error: interrupted\n")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("victim", ["m.onnx", "weights.bin"])
def test_a_source_that_changes_meanwhile_is_not_copied(tmp_path, monkeypatch, victim):
    monkeypatch.setattr(source, "SNAPSHOT_LIMIT", 0)
    make = write if victim == "m.onnx" else write_external
    result = onnx_stable.rewrite(make(weighted(), tmp_path / "m.onnx"))
    onnx.save(weighted(shift=1), tmp_path / "newer")
    os.replace(tmp_path / "newer", tmp_path / victim)
    with pytest.raises(InputError, match="changed after it was opened"):
        result.save(tmp_path / "out" / "m.onnx")
    assert not (tmp_path / "out").exists()
