"""What can be shown here of Windows and macOS: nothing needs a name that only Linux or Unix has."""

WITHOUT_UNIX = """
    import os, pkgutil, signal, socket

    import numpy, psutil, transformers.modeling_utils, uvicorn

    sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
    for module, names in {
        os: "O_NOFOLLOW O_NONBLOCK killpg pread sched_getaffinity",
        signal: "SIGHUP SIGKILL SIGPROF pause setitimer",
        socket: "MSG_DONTWAIT TCP_USER_TIMEOUT recv_fds send_fds",
    }.items():
        for name in names.split():
            vars(module).pop(name, None)

    import omnihal

    for found in pkgutil.walk_packages(omnihal.__path__, "omnihal."):
        if not any(part in found.name for part in ("__main__", ".triton.", ".cluster", ".cross_compile.")):
            __import__(found.name)
    plain = {"random_weights": True, "kernels": "reference", "graphs": False}
    with omnihal.load("tiny-text", device="cpu", worker="process", **plain) as model:
        print(len(model.generate("Hello", max_tokens=2, ignore_eos=True).token_ids))
"""


def test_every_module_imports_and_a_worker_process_starts_without_the_names_of_unix(children):
    assert children.run(WITHOUT_UNIX) == ["2"]
