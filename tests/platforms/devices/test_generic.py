"""A torch backend with no plugin."""

from tests.platforms.backends import GENERATE, install_backend


def test_a_torch_whose_accelerator_has_no_graphs_still_gives_streams_and_memory(children):
    install_backend(children)
    script = """
    vars(torch.accelerator).pop("Graph", None)
    show("generic")
    """
    assert children.run(GENERATE + script, autoload=True) == ["generic () True False"]


def test_a_bare_backend_runs_under_its_own_name_with_a_pool_that_ignores_the_hosts_memory(children):
    install_backend(children, "streams=off,graphs=off,memory_figures=off,bfloat16=off")
    script = """
    from omnihal.platforms import interface

    show("acme")
    print(open_platform("acme").info.dtypes)
    pages = generate("acme")[1].total_pages
    interface.host_memory = lambda: (2**10, 2**10)
    print(generate("acme")[1].total_pages == pages)
    try:
        generate("acme", memory_fraction=0.5)
    except omnihal.Error as error:
        print(error)
    """
    assert children.run(GENERATE + script, autoload=True) == [
        "acme ('streams', 'events', 'pinning', 'memory') True False",
        "(torch.float32, torch.float16)",
        "True",
        "acme reports no memory figures; set kv_tokens, not memory_fraction",
    ]
