"""Follows the porting guide in a throwaway environment, and holds the interface's tables to the code."""

import dataclasses
import inspect
import os
import re
import shlex
import site
import subprocess
import sysconfig
import venv
import wave
from pathlib import Path

import pytest

from omnihal.platforms import Kernel, Platform, PlatformInfo, simulation
from omnihal.platforms.ops import OPS

PAGES = Path(__file__).parents[3] / "docs/porting"
GUIDE = (PAGES / "guide.md").read_text(encoding="utf-8")
INTERFACE = (PAGES / "interface.md").read_text(encoding="utf-8")
# The whole kit has tests of its own, and takes long.
NARROWED_CHECK = ["--only", "kernel/rms_norm"]


class Reader:
    """Types the page's commands into an environment that sees this one's packages and changes none."""

    def __init__(self, root: Path) -> None:
        venv.create(root / "venv", symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": root / "venv"}))
        (packages / "outer.pth").write_text(
            "".join(f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages())
        )
        self.python, self.folder = root / "venv/bin/python", root
        self.transcript: list[tuple[str, str]] = []

    def type(self, line: str) -> None:
        words = shlex.split(line)
        if words[0] == "cd":
            self.folder /= words[1]
            return
        if words[0] == "pip":
            words += ["--no-index", "--no-build-isolation"]
        if words[:2] == ["omnihal", "check"] and "--only" not in words:
            words += NARROWED_CHECK
        done = subprocess.run(
            [self.python, "-m", *words],
            cwd=self.folder,
            env=os.environ | {"COLUMNS": "200"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, f"{line}\n{done.stdout}"
        self.transcript.append((line, done.stdout))

    def edit(self, block: str) -> None:
        instruction = re.match(r"# (Write|Add to) (\S+)\n", block)
        assert instruction, f"the block does not say where it goes:\n{block}"
        with (self.folder / instruction[2]).open("w" if instruction[1] == "Write" else "a") as file:
            file.write(block)

    def saw(self, command: str) -> str:
        return next(output for line, output in self.transcript if command in line)


@pytest.mark.skipif(bool(simulation.obstacle("acme")), reason="this torch is too old for the simulator")
@pytest.mark.slow
def test_the_page_works_from_top_to_bottom(tmp_path):
    reader = Reader(tmp_path)
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE):
        if language == "python":
            reader.edit(block)
        else:
            for line in block.splitlines():
                reader.type(line)

    assert "simulated" in reader.saw("omnihal check")
    assert "simulated acme" in reader.saw("omnihal speak")
    with wave.open(str(reader.folder / "hello.wav")) as audio:
        assert audio.getnframes() > 0
    assert re.search("graph replays: 0; eager decode steps: [1-9]", reader.saw("graphs=off"))
    assert "5 passed" in reader.saw("--only kernel/project/acme")  # Each dtype, long and scratch.
    assert "3 passed, 2 skipped" in reader.saw("pytest")
    assert not [line for line, output in reader.transcript if "falling back" in output]


def names_by_cell(heading: str) -> list[list[list[str]]]:
    rows = INTERFACE.split(f"\n| {heading} |")[1].split("\n\n")[0].splitlines()[2:]
    return [[re.findall("`(.*?)`", cell) for cell in row.split("|")[1:-1]] for row in rows]


def first_column(heading: str) -> list[str]:
    return [name for row in names_by_cell(heading) for name in row[0]]


def call(name, function, skip):
    return f"{name}({', '.join(list(inspect.signature(function).parameters)[skip:])})"


def test_the_table_of_members_is_the_platform():
    platform = Platform()
    members = {name: getattr(platform, name) for name in dir(platform) if not name.startswith("_")}
    expected = [call(name, member, 0) if callable(member) else name for name, member in members.items()]
    assert sorted(first_column("Member")) == sorted(expected)


def test_the_table_of_ops_has_their_signatures():
    assert first_column("Op") == [call(op.name, op.definition, int(op.fuses)) for op in OPS.values()]


@pytest.mark.parametrize("record", [Kernel, PlatformInfo])
def test_a_table_of_fields_is_complete(record):
    assert first_column(f"`{record.__name__}` field") == [field.name for field in dataclasses.fields(record)]


def test_the_table_of_specs_is_complete():
    listed = {op: ("dtype", *fields) for ops, fields in names_by_cell("Spec of") for op in ops}
    assert listed == {name: op.examples[0]._fields for name, op in OPS.items()}
