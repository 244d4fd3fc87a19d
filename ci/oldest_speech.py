"""Compares the installed omnihal's speech with the goldens. oldest.sh runs this in its own environment."""

import importlib
import pkgutil
import runpy
import sys
from pathlib import Path

import numpy as np

import omnihal


def main() -> None:
    if not Path(omnihal.__file__).is_relative_to(sys.prefix):
        sys.exit(f"{omnihal.__file__} is not the installed copy")
    for package in ("cli", "models", "runtime"):
        folder = Path(omnihal.__file__).parent / package
        for module in pkgutil.walk_packages([str(folder)], f"omnihal.{package}."):
            if ".via_transformers." not in module.name:  # transformers is optional, and is absent here.
                importlib.import_module(module.name)
    # By its path, since the checkout must stay off `sys.path`.
    cases = runpy.run_path(str(Path(__file__).parent.parent / "tests" / "speech_cases.py"))
    tolerance = cases["TOLERANCES"]["waveform"]
    with omnihal.load(cases["CUSTOM_VOICE"], device="cpu", dtype="float32", strict=True) as model:
        for name, case in cases["CASES"].items():
            golden, options = cases["golden"](case), cases["options"](case)
            speech = model.speak(**options)
            streamed = np.concatenate([chunk.audio for chunk in model.stream_speech(**options)])
            np.testing.assert_array_equal(speech.codes, golden["codes"])
            np.testing.assert_allclose(speech.audio, golden["waveform"], rtol=0, atol=tolerance)
            np.testing.assert_allclose(streamed, golden["waveform"], rtol=0, atol=tolerance)
            print(f"{name}: equal to its golden, whole and streamed")


if __name__ == "__main__":
    main()
