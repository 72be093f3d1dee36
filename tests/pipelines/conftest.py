import pytest
import torch


@pytest.fixture(autouse=True)
def _working_schedules():
    if torch.__version__ < "2.10":
        pytest.skip("torch 2.9's schedules send 8 bytes into a buffer of 4, on which gloo aborts")
