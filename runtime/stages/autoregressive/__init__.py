"""One output after another: the scheduler, prefill and decode, extra outputs and grammars."""
