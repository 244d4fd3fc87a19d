"""Writes the plugin package that a port starts from."""

import shutil
from importlib import resources
from pathlib import Path

from omnihal.platforms.device_names import reason_to_refuse
from omnihal.platforms.registry import BUILT_IN_NAMES, INTERFACE_VERSION
from omnihal.platforms.simulation import is_torchs_own
from omnihal.runtime.errors import InvalidRequest

_PLATFORM = "omnihal_@name@/__init__.py"
_TEMPLATES = {
    "pyproject.toml": "pyproject",
    "README.md": "readme",
    ".gitignore": "gitignore",
    ".github/workflows/ci.yml": "workflow",
    _PLATFORM: "platform",
    "omnihal_@name@/kernels.py": "kernels",
    "tests/test_@name@.py": "test",
}


def write_plugin(name: str, parent: Path) -> Path:
    """Makes `parent/omnihal-NAME`, whole or not at all."""
    if reason := reason_to_refuse(name):
        raise InvalidRequest(f"cannot name a device {name!r}: {reason}")
    folder, files = parent / f"omnihal-{name}", _render(name)
    try:
        folder.mkdir()
        try:
            for path, text in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except FileExistsError:
        raise InvalidRequest(f"{folder} already exists; move it away, or choose another name") from None
    except OSError as error:
        raise InvalidRequest(f"cannot write {folder}: {error.strerror}") from error
    return folder


def _render(name: str) -> dict[str, str]:
    values = {
        "@name@": name,
        "@Name@": name.title().replace("_", ""),
        "@NAME@": name.upper(),
        "@package@": "None" if is_torchs_own(name) else f'"torch_{name}"',
        "@interface@": str(INTERFACE_VERSION),
    }

    def fill(text: str) -> str:
        for placeholder, value in values.items():
            text = text.replace(placeholder, value)
        return text

    templates = resources.files(__name__) / "templates"
    chosen = _TEMPLATES | ({_PLATFORM: "extension"} if name in BUILT_IN_NAMES else {})
    return {
        fill(path): fill((templates / f"{template}.template").read_text(encoding="utf-8"))
        for path, template in chosen.items()
    }
