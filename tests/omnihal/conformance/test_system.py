"""A report names the packages that decide what a device does."""

from omnihal.conformance.system import describe_system


def test_a_vendors_build_of_triton_is_named(tmp_path, monkeypatch):
    (folder := tmp_path / "triton_rocm-3.6.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: triton-rocm\nVersion: 3.6.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "triton-rocm 3.6.0" in describe_system()
