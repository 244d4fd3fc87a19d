"""Fixes in the platforms and their boundary."""

from ci.reversions.fix import Fix

_ENGINE = "tests/runtime/test_engine.py::"
_OPTIONAL = "tests/platforms/test_optional_packages.py::"

FIXES = (
    Fix(
        33,
        "staging memory comes from the platform",
        "runtime/snapshot_ring.py",
        "platform.allocate_pinned((count,), dtype)",
        "torch.empty(count, dtype=dtype, pin_memory=torch.cuda.is_available())",
        "tests/platforms/test_interface.py::test_the_runtime_reaches_hardware_only_through_the_platform",
    ),
    Fix(
        33,
        "a step that falls back to eager is reported",
        "runtime/graph_registry.py",
        "self._fallbacks.report(subject, describe(error))",
        "pass",
        _ENGINE + "test_a_failed_capture_runs_that_graph_alone_eagerly_and_says_so",
        "--device sim",
    ),
    Fix(
        34,
        "a kernel is tried in each dtype before it serves",
        "platforms/ops/selection.py",
        "verify(self._platform, op, kernel, spec, self._capture)",
        "verify(self._platform, op, kernel, spec._replace(dtype=kernel.dtypes[1]), self._capture)",
        "tests/platforms/test_selection.py::test_a_failure_in_one_dtype_leaves_the_others_fused",
    ),
    Fix(
        34,
        "a half-installed Triton is named",
        "platforms/triton/__init__.py",
        'warn_once(f"running without {PROVIDER}: {error}")',
        "pass",
        _OPTIONAL + "test_a_broken_triton_gives_way_to_the_references_with_one_warning",
    ),
    Fix(
        34,
        "an optional package is imported only where it is used",
        "omnihal/cli/bench_server.py",
        "if TYPE_CHECKING:",
        "if True:",
        _OPTIONAL + "test_text_and_speech_run_with_no_optional_package",
    ),
)
