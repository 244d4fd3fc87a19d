"""Finding platforms, and opening them with and without the simulator."""

from importlib import metadata

import pytest
import torch

from omnihal.platforms import Platform, Plugin, Probe, open_platform, registry
from omnihal.platforms.errors import DeviceUnavailable

ACME = """
    from omnihal.platforms import Accelerator, Plugin

    class AcmePlatform(Accelerator):
        device_type = "acme"
        package = "torch_acme"

    PLUGIN = Plugin(AcmePlatform, interface=1, priority=1000)
    OWN = Plugin(AcmePlatform, interface=1, stand_in="acme_stand_in:install")
"""
REAL_BACKEND = """
    import torch

    def load():
        torch.utils.rename_privateuse1_backend("musa")
"""


class Unusable(Platform):
    @classmethod
    def probe(cls):
        return Probe(False, "no card; plug one in")


class Crashing(Platform):
    @classmethod
    def probe(cls):
        raise OSError("no driver")


USABLE = Plugin(Platform, interface=1, priority=1000)
UNUSABLE = Plugin(Unusable, interface=1, priority=2000)
CRASHING = Plugin(Crashing, interface=1, priority=2000)
NEWER = Plugin(Platform, interface=2, priority=2000)


@pytest.fixture
def plugins(monkeypatch):
    targets = {name.lower(): f"{__name__}:{name}" for name in ("USABLE", "UNUSABLE", "CRASHING", "NEWER")}
    targets |= {"missing": "no_such_module:PLUGIN", "other": "math:pi", "cpu": f"{__name__}:UNUSABLE"}
    entries = [
        metadata.EntryPoint(name, value, registry.ENTRY_POINT_GROUP) for name, value in targets.items()
    ]
    monkeypatch.setattr(metadata, "entry_points", lambda group: entries)


def test_auto_takes_the_best_plugin_that_works_and_none_replaces_a_built_in(plugins):
    assert registry.best_platform() == "usable"
    assert registry.probe("cpu").usable


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("unusable", "plug one in"),
        ("crashing", "OSError: no driver"),
        ("newer", "written for interface 2"),
        ("missing", "does not load: ModuleNotFoundError"),
        ("other", "must refer to"),
        ("tpu", "choose from: auto, cpu, cuda, "),
        ("cpu:", "write a name such as"),
        ("cpu:1", "there is no cpu:1"),
    ],
)
def test_a_device_that_cannot_open_says_why(plugins, device, message):
    with pytest.raises(DeviceUnavailable, match=message):
        open_platform(device)


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_only_an_accelerator_can_be_simulated(device):
    with pytest.raises(DeviceUnavailable, match=r"cannot simulate .*sim, rocm or a plugin"):
        open_platform(device, simulate=True)


def test_an_old_torch_cannot_simulate(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.1+cpu")
    assert "needs torch 2.11" in registry.probe("sim").reason
    with pytest.raises(DeviceUnavailable, match=r"needs torch 2\.11"):
        open_platform("musa", simulate=True)


def test_listing_probing_and_the_cpu_import_none_of_the_simulator(children):
    script = """
    usable = [name for name in registry.platform_names() if registry.probe(name).usable]
    print("sim" in usable, registry.probe("musa", True).usable, registry.needs_own_process("sim", False))
    print(open_platform("auto").info.simulated, open_platform("cpu").info.simulated)
    print([name for name in sys.modules if f"{name}.".startswith("omnihal.platforms.sim.")])
    """
    assert children.run(script) == ["True True False", "False False", "[]"]


def test_sim_installs_from_any_thread_and_then_holds_the_slot(children):
    script = """
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(4) as threads:
        platform, *_ = threads.map(open_platform, ["sim"] * 4)
    info = platform.info
    gibibytes = platform.memory().total / 2**30
    print(info.simulated, info.graphs, info.compiles, gibibytes, torch.ones(1, device="sim"))
    requests = [("sim", False), ("sim:0", "memory=8GiB"), ("sim", "memory=1GiB")]
    requests += [("musa", True), ("cpu", False)]
    print([registry.needs_own_process(*request) for request in requests], registry.best_platform() == "sim")
    print(refusal("musa", True))
    print(refusal("sim", "memory=1GiB"))
    print(refusal("sim", "arch=2.1"))
    """
    opened, needs, other_name, other_options, unknown = children.run(script)
    assert opened == "True True False 8.0 tensor([1.], device='sim:0')"
    assert needs == "[False, False, True, True, False] False"
    assert "already simulates sim; use a new process" in other_name
    assert "with other options" in other_options
    assert "unknown simulator option 'arch'" in unknown


def test_bad_options_install_nothing_and_good_ones_switch_the_rules(children):
    script = """
    for request in [("musa", "ach=2.1"), ("musa", "arch=9"), ("sim", "memory=lots"), ("sim", "graphs")]:
        print(refusal(*request))
    platform = open_platform("sim", "graphs=off, bfloat16=off,memory=1.5MiB,float64=on,host_trips=off")
    x = torch.ones(2, dtype=torch.float64, device="sim")
    print(platform.info.graphs, platform.info.dtypes, platform.memory().total, (x * (x > 0)).tolist())
    """
    unknown, arch, memory, switch, opened = children.run(script)
    assert "unknown simulator option 'ach'; choose from: arch, default_generator_only, " in unknown
    assert "choose from: 2.1, 2.2, 3.1" in arch and "2GiB" in memory and "choose from: on, off" in switch
    assert opened == "False (torch.float32, torch.float16) 1572864 [1.0, 1.0]"


def test_the_graph_quirks_can_be_switched_off(children):
    script = """
    platform = open_platform("sim", "rng_inference_tensor=off,default_generator_only=off")
    generator = torch.Generator("sim").manual_seed(3)
    with platform.execution_mode(), platform.capture() as graph:
        noise = torch.rand(2, device="sim", generator=generator)
    graph.replay()
    print(noise.tolist() == torch.rand(2, generator=torch.Generator().manual_seed(3)).tolist())
    """
    assert children.run(script) == ["True"]


def test_a_plugin_gets_a_generic_stand_in_that_never_passes_for_real(children):
    children.write("acme_plugin.py", ACME)
    children.write("torch_acme.py", "raise AssertionError('the real package was imported')")
    children.entry_point(registry.ENTRY_POINT_GROUP, "acme", "acme_plugin:PLUGIN")
    script = """
    platform = open_platform("acme", simulate=True)
    import torch_acme

    info = platform.info
    same = torch_acme.ACMEGraph is torch.acme.ACMEGraph
    print(type(platform).__name__, info.simulated, info.graphs, info.defaults, same)
    print(registry.best_platform() == "acme", registry.probe("acme").usable, refusal("acme"))
    """
    opened, unsimulated = children.run(script)
    assert opened == "AcmePlatform True True () True"
    assert unsimulated.startswith("False False acme is not usable: this process only simulates it")


def test_a_plugin_may_bring_its_own_stand_in_and_options(children):
    children.write("acme_plugin.py", ACME)
    children.entry_point(registry.ENTRY_POINT_GROUP, "acme", "acme_plugin:OWN")
    stand_in = """
    from omnihal.platforms import sim

    def install(simulation):
        card = simulation.options.choice("card", "big", ("big", "small"))
        rules = sim.Rules(refusals={"cumsum": lambda *args, **kwargs: "has no kernel"})
        acme = sim.install(simulation, rules)
        acme.get_device_name = lambda device=None: f"simulated {card} card"
    """
    children.write("acme_stand_in.py", stand_in)
    script = """
    print(open_platform("acme", "card=small").info.hardware, registry.needs_own_process("acme", True))
    try:
        torch.ones(2, device="acme").cumsum(0)
    except RuntimeError as error:
        print(error)
    """
    opened, refused = children.run(script)
    assert opened == "simulated small card True"
    assert "'refused op' broken at " in refused and refused.endswith("cumsum has no kernel")


@pytest.mark.parametrize("autoload", [True, False])
def test_a_real_backend_keeps_the_slot_only_once_it_has_loaded(children, autoload):
    children.write("torch_musa.py", REAL_BACKEND)
    children.entry_point("torch.backends", "torch_musa", "torch_musa:load")
    script = """
    if registry.needs_own_process("musa", True):
        print(refusal("sim"))
    else:
        print(open_platform("musa", True).info.hardware, refusal("musa"))
    """
    (line,) = children.run(script, autoload=autoload)
    expected = (
        "has loaded the real musa backend" if autoload else "S5000 musa is not usable: this process only"
    )
    assert expected in line


def test_a_stand_in_that_fails_halfway_is_never_used(children):
    children.write("acme_plugin.py", ACME)
    children.entry_point(registry.ENTRY_POINT_GROUP, "acme", "acme_plugin:OWN")
    stand_in = """
    from omnihal.platforms import sim

    def install(simulation):
        sim.install(simulation).misspelt
    """
    children.write("acme_stand_in.py", stand_in)
    first, second = children.run("    print(refusal('acme', True), refusal('acme', True), sep='\\n')")
    assert "does not install: AttributeError" in first and "failed halfway" in second
