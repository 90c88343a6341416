"""Help, and arguments that make no sense."""

import re

import pytest

from support import ROOT, tenon

COMMANDS = re.findall(r"&(\w+)_command\b", (ROOT / "src/cli/main.c").read_text())


def test_version_is_the_headers():
    version = re.search(r'TN_VERSION "(.*)"', (ROOT / "include/tenon/tenon.h").read_text())[1]
    assert tenon("--version").stdout == f"tenon {version}\n"
    assert f"project(tenon VERSION {version} " in (ROOT / "CMakeLists.txt").read_text()


def test_help_lists_the_commands():
    listed = re.findall(r"^  (\w+) ", tenon("--help").stdout, re.MULTILINE)
    assert listed == COMMANDS
    assert set(listed) >= {"build", "run", "check", "bench", "inspect"}
    assert tenon(status=2).stderr == tenon("help").stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_manual(command):
    text = tenon(command, "--help").stdout
    assert text.startswith(f"usage: tenon {command} ")
    assert text == tenon("help", command).stdout
    assert max(map(len, text.splitlines())) <= 100
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert {flag for flag in re.findall(r"--[a-z][\w-]+", text) if flag not in manual} == set()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("compile m.onnx", "no command 'compile'"),
        ("run", "needs a MODEL"),
        ("check", "needs a CASE_DIR"),
        ("run a.onnx b.onnx", "takes one MODEL"),
        ("run m.onnx --input x.npz", "did you mean --inputs?"),
        ("run m.onnx --rtol=1", "no flag --rtol"),
        ("run m.onnx -vz", "no flag -vz"),
        ("run m.onnx --device", "--device needs a value"),
        ("run m.onnx --outputs --verbose", "--outputs needs a value"),
        ("run m.onnx --device tpu", "cuda, cpu or reference, not 'tpu'"),
        ("run m.onnx --precision=int3", "not 'int3'"),
        ("run m.onnx --threads 0", "1 or more"),
        ("run m.onnx --threads 99999999999999999999", "1 or more"),
        ("run m.onnx --arch hopper", "such as sm_90"),
        ("run m.onnx --verbose=yes", "takes no value"),
        ("run m.onnx --shape 1x128", "such as ids:1x128"),
        ("run m.onnx --shape x:1x", "such as ids:1x128"),
        ("run m.onnx --shape x:-1x3", "such as ids:1x128"),
        ("run m.onnx --max-shape x:8", "--seal"),
        ("check . --rtol nan", "a number"),
        ("build m.onnx", "-o model.tenon"),
        ("build m.onnx -o no/such/folder/m.tenon", "cannot write no/such/folder/m.tenon"),
        ("run -- --odd.onnx", "--odd.onnx"),
    ],
)
def test_bad_usage(arguments, message, tmp_path):
    result = tenon(*arguments.split(), status=2, cwd=tmp_path)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert result.stdout == ""
