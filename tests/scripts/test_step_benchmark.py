"""The host's profile names the runtime's methods, so a renamed one must fail here."""

import pytest
from launch import run_python


@pytest.mark.slow
def test_every_stage_of_the_profile_exists():
    status, output = run_python("benchmarks/step.py", "profile", "--rounds", "1")
    assert status == 0 and "| checks for edited parameters |" in output, output
