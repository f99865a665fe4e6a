"""Go-to-definition and breakpoints inside torch, with the settings that editor-sources prints."""

import json
import subprocess

import jedi
import pytest

from support import build_once, pypi, wheels

pytestmark = pytest.mark.slow
PROGRAM = "import torch\ntorch.nn.Linear(1, 1)\n"
LINEAR_SOURCE = "sources/torch/nn/modules/linear.py"


@pytest.fixture
def project(installed, shared):
    """Return a user of the real torch, and the JSON settings that editor-sources has printed."""

    def export_sources(home):
        (home / "train.py").write_text(PROGRAM)
        (home / "printed").write_text(installed("real").create_user(home).sh("editor-sources sources").stdout)

    user = installed("real").create_user(build_once(shared / "editor", export_sources))
    paragraphs = (user.home / "printed").read_text().split("\n\n")[1:]
    return user, [json.loads(paragraph.partition("\n")[2]) for paragraph in paragraphs]


def test_jedi_resolves_definitions_to_the_exported_sources(project, monkeypatch):
    user, (vscode_settings, _, settings) = project
    assert vscode_settings["python.analysis.extraPaths"] == [str(user.home / "sources")]
    (user.home / ".jedi").mkdir(exist_ok=True)
    (user.home / ".jedi/project.json").write_text(json.dumps(settings))
    monkeypatch.setenv("HOME", str(user.home))
    monkeypatch.setenv("EBTORCH_IDLE_SECONDS", "1")
    # Newer releases take the Python only from the editor, and not from the file.
    editor_project = jedi.Project(**settings[1])
    assert editor_project.get_environment().executable == f"{user.root}/bin/python"
    for jedi_project in None, editor_project:
        script = jedi.Script(path=user.home / "train.py", project=jedi_project)
        (definition,) = script.infer(2, 11)
        assert definition.module_path == user.home / LINEAR_SOURCE
        assert "LazyLinear" in [item.name for item in script.complete(2, 10)]


class DebugClient:
    """The editor's side of the debug adapter protocol."""

    def __init__(self, adapter):
        self.adapter, self.request_count = adapter, 0

    def send(self, command, **arguments):
        self.request_count += 1
        body = json.dumps(
            {"seq": self.request_count, "type": "request", "command": command, "arguments": arguments}
        ).encode()
        self.adapter.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.adapter.stdin.flush()

    def read_until(self, name):
        while True:
            size = int(self.adapter.stdout.readline().split(b":")[1])
            message = json.loads(self.adapter.stdout.read(size + 2))
            assert message.get("success", True), message
            if name in (message.get("event"), message.get("command")):
                return message.get("body")
            assert message.get("event") != "terminated", f"the program ended before '{name}'"


def test_debugpy_stops_at_a_breakpoint_in_the_exported_sources(project):
    user, (_, launch, _) = project
    lines = (user.home / LINEAR_SOURCE).read_text().splitlines()
    start = lines.index("class Linear(Module):")
    line = next(number for number in range(start, len(lines)) if "self.in_features = " in lines[number]) + 1
    # An editor brings its own debugpy, and has no module loaded.
    command = ["python", pypi.install_packages("debugpy") / "debugpy/adapter"]
    with subprocess.Popen(command, env=user.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as adapter:
        editor = DebugClient(adapter)
        editor.send("initialize", adapterID="debugpy", pathFormat="path")
        editor.read_until("initialize")
        editor.send("launch", **launch | {"program": str(user.home / "train.py"), "console": "internalConsole"})
        editor.read_until("initialized")
        editor.send("setBreakpoints", source={"path": str(user.home / LINEAR_SOURCE)}, breakpoints=[{"line": line}])
        editor.send("configurationDone")
        editor.send("stackTrace", threadId=editor.read_until("stopped")["threadId"])
        frames = editor.read_until("stackTrace")["stackFrames"]
        editor.send("disconnect", terminateDebuggee=True)
    locations = [(frame["source"]["path"], frame["line"]) for frame in frames[:2]]
    assert locations == [(str(user.home / LINEAR_SOURCE), line), (str(user.home / "train.py"), 2)]


def test_sources_replace_only_an_earlier_export(user):
    assert user.get_output_lines("editor-sources s >&2; editor-sources s numpy >&2; ls s") == ["numpy"]
    assert "holds other files" in user.run_expecting_failure("editor-sources .")
    assert "you are in it" in user.run_expecting_failure("cd s/numpy; editor-sources ..")
    for change in "mv mine.py t", "echo >>t/numpy/late.py":
        script = f"rm -rf t; touch mine.py; editor-sources t numpy; {change}; editor-sources t"
        assert "holds other files" in user.run_expecting_failure(script) and (user.home / "t/numpy").exists()
    for name in "nope", "__main__":
        assert f"no package that is imported as {name}" in user.run_expecting_failure(f"editor-sources s {name}")
    assert "raise --max-files" in user.run_expecting_failure("editor-sources s --max-files 2")


def test_large_package_is_exported(user):
    wheels.write_wheel(
        user.home / "wheels", "large", "1.0", extra_files={f"large/m{number}.py": "" for number in range(5100)}
    )
    user.sh("pip -q install --no-compile large; editor-sources s large")
    assert len(list((user.home / "s/large").iterdir())) == 5102
