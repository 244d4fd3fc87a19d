"""A torch backend that passes for a vendor's, since omnihal does not know that it is the simulator."""

_PACKAGE = """
    def load():
        from omnihal.platforms import sim, simulation

        sim.install(simulation.Simulation("acme", None, simulation.Options({options!r})), {rules})
        simulation.mark_running(None)
"""


def install_backend(children, options="", rules=None):
    """Run the script with `autoload`. `rules` is the source of a `sim.Rules`."""
    children.write("torch_acme.py", _PACKAGE.format(options=options, rules=rules))
    children.entry_point("torch.backends", "torch_acme", "torch_acme:load")


GENERATE = """
    import omnihal

    def generate(device, **settings):
        settings |= {"random_weights": True, "dtype": "float32", "strict": True}
        with omnihal.load("tiny-text", device=device, **settings) as model:
            return model.generate("Hello", temperature=0, max_tokens=8).token_ids, model.stats()

    def show(device):
        info, (ids, stats) = open_platform(device).info, generate(device)
        expected, _ = generate("cpu", kernels="reference", graphs=False)
        print(info.name, info.defaults, ids == expected, stats.graph_replays > 0)
"""
