"""Runs each of the C unit tests, which the unit_tests target builds."""

import subprocess

import pytest

from support import BUILD, ROOT


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("tests/unit/test_*.c")))
def test_unit(name, tmp_path):
    if "CMOCKA_LIBRARY-NOTFOUND" in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip("cmocka is not installed")
    result = subprocess.run(
        [BUILD / "unit" / name], capture_output=True, text=True, errors="replace", cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout + result.stderr
