import pytest

from hsdp_runtime.loss import chunks


@pytest.fixture(autouse=True)
def chunks_of_three_tokens(monkeypatch):
    monkeypatch.setattr(chunks, "MOST_TOKENS", 3)
