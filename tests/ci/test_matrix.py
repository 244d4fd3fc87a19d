import os
import subprocess
import sys

from ci import ROOT
from tests.platforms.simulated import Children


def test_an_installed_plugin_gets_its_jobs(tmp_path):
    for name in ("acme", "xpu"):
        Children(tmp_path).entry_point("omnihal.platforms", name, f"omnihal_{name}:PLUGIN")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "ci", "--list"]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    for name in ("acme", "xpu"):
        for job, flags in ((name, name), (f"{name}-simulated", f"{name} --simulate")):
            heading = f"{job} (make test-all)"
            assert lines.count(heading) == 1
            check, tests = lines[lines.index(heading) + 1 :][:2]
            assert check.endswith(f"--device {flags}") and f"-m device --device {flags}" in tests
            assert "tests/" not in tests
