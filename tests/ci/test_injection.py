"""A few of the points that `python -m ci.injection` tries."""


def test_a_text_run_survives_a_fault_of_each_kind_and_a_careless_engine_would_not(children):
    *table, status, _, careless, _, complaints = children.run("""
        import contextlib, io
        from ci.injection.__main__ import main
        from omnihal.runtime import engine, errors

        print(main(["text", "--middle", "--jobs", "1"]))
        kept = []
        engine.as_error = lambda error: kept.append(torch.ones(1, device="sim")) or errors.EngineError("no")
        with contextlib.redirect_stderr(io.StringIO()) as complaints:
            assert main(["text", "--kind", "pinned", "--middle"]) == 1
        print(repr(complaints.getvalue()))
    """)
    tried, *outcomes, wrong = map(int, table[-1].split()[2:])
    assert (status, tried, wrong) == ("0", 10, 0) and all(outcomes)
    assert careless.split()[-5:] == ["1", "0", "0", "0", "1"]
    assert "leaves 4 bytes" in complaints and "hides the cause" in complaints
