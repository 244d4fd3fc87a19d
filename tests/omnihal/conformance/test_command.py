"""`omnihal check` as a vendor's CI runs it, on a plugin whose kernels crash, hang and spoil the device."""

import json
import os
import re
import select
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from omnihal.cli import run
from omnihal.conformance import reports
from omnihal.conformance.patterns import apply_expectations, read_expectations
from omnihal.conformance.patterns import select as select_checks
from omnihal.conformance.results import Device, Entry, Report, Result, Status
from omnihal.runtime.errors import InvalidRequest
from tests.omnihal.conformance.test_checkpoint import CHECKPOINTS
from tests.platforms.simulated import Children

PLUGIN = """
    import ctypes, dataclasses, os, pathlib
    from omnihal.platforms import Kernel, Platform, Plugin
    from omnihal.platforms.ops.projection import swiglu

    HERE = pathlib.Path(__file__).parent

    def crash(x):
        print("bad address", flush=True)
        os.abort()

    def hang(x):
        pipe = open(HERE / "pipe", "w")  # It stays open for as long as this process lives.
        print(os.getpid(), file=pipe, flush=True)
        ctypes.PyDLL(None).sleep(600)  # As a driver's call would, this keeps the interpreter's lock.

    def spoil(x):
        Faulty.spoiled = True
        return swiglu(x)

    class Faulty(Platform):
        spoiled = False

        def kernels(self, op):
            runs = {"first": swiglu, "crash": crash, "hang": hang, "spoil": spoil, "last": swiglu}
            return [Kernel(name, run) for name, run in runs.items()] if op == "swiglu" else []

        def synchronize(self):
            if self.spoiled:
                raise RuntimeError("illegal memory access")

    class Dead(Platform):
        def __init__(self, index):
            os.abort()

    class Compiling(Platform):
        @property
        def info(self):
            return dataclasses.replace(super().info, defaults=("memory",))

        def kernels(self, op):
            return [Kernel("native", crash_once, native=True)] if op == "swiglu" else []

    def crash_once(x):
        try:
            (HERE / "crashed").touch(exist_ok=False)
        except FileExistsError:
            return swiglu(x)
        os.abort()

    FAULTY, DEAD, COMPILING = (Plugin(each, interface=1, priority=None) for each in (Faulty, Dead, Compiling))
"""


@pytest.fixture
def pipe(tmp_path, monkeypatch):
    """Installs the plugins. The hanging kernel writes to the pipe, which ends when its process does."""
    files = Children(tmp_path)
    files.write("faulty.py", PLUGIN)
    for name in ("faulty", "dead", "compiling"):
        files.entry_point("omnihal.platforms", name, f"faulty:{name.upper()}")
    monkeypatch.syspath_prepend(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    descriptor = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    yield descriptor
    os.close(descriptor)


def read(pipe):
    assert select.select([pipe], [], [], 120)[0]
    return os.read(pipe, 100)


@pytest.mark.slow
def test_a_crash_a_hang_and_a_spoiled_device_cost_one_check_each(pipe, capsys):
    flags = ["--only", "kernel/*/float32", "--timeout", "6", "--jobs", "2", "--json"]
    assert run(["check", "--device", "faulty", *flags]) == 1
    report = json.loads(capsys.readouterr().out)
    checks = {check["name"].split("/")[2]: check for check in report["results"]}
    assert [name for name, check in checks.items() if check["status"] == "passed"] == ["first", "last"]
    assert all(word in checks["crash"]["detail"] for word in ("crashes", "faulty.py:", "bad address"))
    assert "hangs" in checks["hang"]["detail"]
    assert "leaves the device unusable" in checks["spoil"]["detail"]
    assert all(checks[name]["remedy"] for name in ("crash", "hang", "spoil"))
    assert not report["conforms"] and not report["simulated"]
    assert read(pipe) and not read(pipe)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a child when its parent dies")
@pytest.mark.slow
def test_a_hung_child_dies_with_a_command_that_is_killed(pipe):
    command = [sys.executable, "-m", "omnihal", "check", "--device", "faulty", "--only", "*/hang/float32"]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}) as parent:
        try:
            assert read(pipe)
        finally:
            parent.kill()
    assert not read(pipe)


def test_a_platform_that_crashes_as_it_opens_does_not_conform(pipe, capsys):
    assert run(["check", "--device", "dead"]) == 1
    assert "FAILED: platform/open" in capsys.readouterr().out


@pytest.mark.slow
def test_a_warm_up_is_no_check_even_when_it_crashes(pipe, tmp_path, capsys):
    flags = ["--only", "model/text/float32/alone", "--jobs", "2", "--json"]
    assert run(["check", "--device", "compiling", *flags]) == 0
    assert [check["status"] for check in json.loads(capsys.readouterr().out)["results"]] == ["passed"]
    assert (tmp_path / "crashed").exists()


def test_expected_failures_pass_the_run_and_simulation_is_always_said(tmp_path, capsys):
    pytest.importorskip("torch", minversion="2.11")
    expected, junit = tmp_path / "known.txt", tmp_path / "reports" / "check.xml"
    expected.write_bytes("\ufeff# Known\r\nkernel/rms_norm/torch_musa/*  # refusé\r\ngone/check\r\n".encode())
    device = ["--device", "musa", "--simulate-options", "arch=2.1,float32_rms_norm=off"]
    files = ["--expected-failures", str(expected), "--junit", str(junit), "--jobs", "1"]
    assert run(["check", *device, "--only", "kernel/rms_norm", "--only", "*/new-inputs", *files]) == 0
    table = capsys.readouterr().out
    for line in (
        "expected failure: kernel/rms_norm/torch_musa/float32",
        "unexpected pass: kernel/rms_norm/torch_musa/float16",
        "unsupported: the device has no graphs",
        "unsupported: the device has no bfloat16",
        "unsupported: not simulated",
        "gone/check names no check",
        "musa (simulated) passes the selected checks, apart from the expected failures",
    ):
        assert line in table
    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("11", "0", "10")
    assert suite.find("properties/property[@name='simulated']").get("value") == "true"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "abacus"], "unknown device 'abacus'"),
        (["--device", "cuda:x"], "unknown device 'cuda:x'"),
        (["--expected-failures", "absent.txt"], "cannot read absent.txt"),
        (["--expected-failures", "/dev/zero"], "larger than 256 KiB"),
        (["--junit", "."], "cannot write ."),
        (["--report", "."], "cannot write ."),
        (["--model", "./absent"], "absent"),
        (["--model", "tiny-text"], "tiny-text has no weights"),
        (["--model", "a/b", "--compile-for", "sm_90"], "leave out"),
        (["--timeout", "0"], "--timeout"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(flags, message, capsys):
    assert run(["check", *flags]) == 2
    output = capsys.readouterr()
    assert not output.out and message in output.err and output.err.count("\n") == 1


def test_the_report_never_replaces_the_expected_failures(tmp_path, capsys):
    known, link = tmp_path / "known.txt", tmp_path / "link.xml"
    known.write_text("aten/*")
    link.symlink_to(known)
    assert run(["check", "--expected-failures", str(known), "--junit", str(link)]) == 2
    assert "would replace the input" in capsys.readouterr().err and known.read_text() == "aten/*"


def test_two_reports_cannot_share_a_file(tmp_path, capsys):
    assert run(["check", "--junit", str(tmp_path / "out"), "--report", str(tmp_path / "out")]) == 2
    assert "the same file" in capsys.readouterr().err


@pytest.mark.slow
def test_a_checkpoint_is_compared_after_the_other_checks_and_the_report_is_written(tmp_path):
    model, path = CHECKPOINTS / "qwen3-tts/checkpoints/custom-voice", tmp_path / "new" / "report.md"
    only = ["--only", "checkpoint/float16", "--only", "kernel/attention/*/float16", "--jobs", "1"]
    assert run(["check", "--device", "cpu", "--model", str(model), *only, "--report", str(path)]) == 0
    text = path.read_text()
    assert "- Model: custom-voice\n" in text and "% of the tolerance" in text and "2 passed" in text


def test_the_report_to_send_names_nobody(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr("socket.gethostname", lambda: "lab-7.acme.example")
    detail = "no luck " * 12 + "Bearer sesame for ada on lab-7 (at /home/ada/secret/acme/kernels.py:3)"
    failed = Result("torch/views", Status.FAILED, detail, "Share memory.", 0)
    text = reports.as_markdown(Report(Device("acme", "a card in lab-7", True, {}), (failed,)), None)
    assert not re.search("ada|lab-7|home|secret/|sesame", text)
    for fact in (
        "kernels.py:3",
        "a card",
        "Python 3",
        "does not conform",
        "nothing here ran on its hardware",
    ):
        assert fact in text


def test_only_takes_prefixes_and_globs_and_each_must_match():
    entries = [Entry(name, "") for name in ("aten/sin/float32", "aten/add/int64", "kernel/embed/x/float32")]
    assert select_checks(entries, ["aten"]) == entries[:2]
    assert select_checks(entries, ["*/float32", "kernel/"]) == entries[::2]
    for pattern in ("kernels", ""):
        with pytest.raises(InvalidRequest, match="matches no check; here they start with: aten/, kernel/"):
            select_checks(entries, ["aten", pattern])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_an_expected_failures_file_is_read_as_people_save_it(encoding, tmp_path):
    (tmp_path / "known").write_bytes("aten/sort/*\r\n\r\n  # café\r\n torch/int64 \t# later".encode(encoding))
    assert read_expectations(tmp_path / "known") == ["aten/sort/*", "torch/int64"]


def test_an_expected_failure_is_a_whole_name_and_no_prefix():
    failed = [Result(name, Status.FAILED, "", "", 0) for name in ("platform/stream", "platform/streams")]
    statuses = [result.status for result in apply_expectations(failed, ["platform/stream"])]
    assert statuses == [Status.EXPECTED_FAILURE, Status.FAILED]


def test_every_format_carries_a_failure_with_its_remedy_and_the_table_stays_short():
    passed = [Result(f"aten/op{index}/float32", Status.PASSED, "", "", 0) for index in range(200)]
    failed = Result("torch/views", Status.FAILED, "<bad> \x1b[31m\x00 & worse", "Share memory.", 0)
    report = Report(Device("acme", "a card", True, {"torch": "2"}), (*passed, failed))
    table = reports.as_table(report, 80)
    assert "Remedy: Share memory." in table and "acme (simulated) does not conform" in table
    assert len(table.splitlines()) < 20
    failure = ElementTree.fromstring(reports.as_junit(report)).find(
        ".//testcase[@name='torch/views']/failure"
    )
    assert failure.text.startswith("<bad>") and failure.text.endswith("Share memory.")
    data = json.loads(reports.as_json(report))
    assert data["simulated"] and data["counts"]["failed"] == 1 and data["results"][-1]["remedy"]
