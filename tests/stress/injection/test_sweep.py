"""A few of the points that `python -m ci.injection` tries."""


def test_a_text_run_survives_a_fault_of_each_kind_and_a_leak_or_a_hidden_cause_is_found(children):
    *table, status, _, careless, _, complaints = children.run("""
        import contextlib, io
        from ci.injection import main
        from tests.stress.injection.points import Injector

        print(main(["text", "--middle", "--jobs", "1"]))
        kept, inject = [], Injector.__call__

        def careless(self, what):
            try:
                inject(self, what)
            except RuntimeError:
                kept.append(torch.ones(1, device="sim"))
                raise RuntimeError("no") from None

        Injector.__call__ = careless
        with contextlib.redirect_stderr(io.StringIO()) as complaints:
            assert main(["text", "--kind", "pinned", "--middle"]) == 1
        print(repr(complaints.getvalue()))
    """)
    tried, *outcomes, wrong = map(int, table[-1].split()[2:])
    assert (status, tried, wrong) == ("0", 10, 0) and all(outcomes)
    assert careless.split()[-5:] == ["1", "0", "0", "0", "1"]
    assert "leaves 4 bytes" in complaints and "hides the cause" in complaints
