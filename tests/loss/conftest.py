import pytest

from hsdp_runtime.loss import chunks, softmax


@pytest.fixture(autouse=True)
def chunks_of_three_tokens(monkeypatch):
    monkeypatch.setattr(chunks, "MOST_TOKENS", 3)
    monkeypatch.setattr(softmax, "_TILE", 2 * 67)
