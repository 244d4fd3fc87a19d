from omnihal.platforms import host_memory


def test_a_containers_limit_bounds_the_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    (tmp_path / "memory.max").write_text("5000\n")
    assert host_memory.host_memory() == (4000, 5000)
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory.host_memory()[0] > 5000
