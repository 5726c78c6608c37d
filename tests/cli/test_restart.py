"""The server starts again only if the second run would be lighter."""

from types import SimpleNamespace

import pytest

from inkstream_cli import restart


@pytest.mark.parametrize(
    ("gpu", "settings", "restarts"),
    [
        (False, {}, True),
        (True, {"device": "cpu"}, True),
        (True, {}, False),
        (False, {"chat_template": "/dev/null"}, False),
    ],
    ids=["no GPU", "GPU not asked for", "unusable GPU", "template that is no file"],
)
def test_a_start_that_brought_torch(gpu, settings, restarts, monkeypatch):
    python = SimpleNamespace(modules={}, argv=[__file__], orig_argv=["", "serve"], executable="py")
    commands = []

    def load(sources, **_):
        python.modules["torch"] = None
        return {name: SimpleNamespace(in_weight_cache=True) for name in sources}

    system = SimpleNamespace(environ={}, execve=lambda _, command, __: commands.append(command))
    stand_ins = {"sys": python, "os": system, "load_together": load, "gpu_present": lambda: gpu}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(restart, name, stand_in)
    restart.load_or_restart({"tiny": "tiny"}, **settings)
    assert commands == [["py", "serve"]] * restarts
