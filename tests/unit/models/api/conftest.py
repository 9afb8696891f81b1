"""Fixtures for tests against a mock API server."""

import time
from types import SimpleNamespace

import pytest
from servers import FakeAPIServer

from bias_lab.models.api import connection


@pytest.fixture
def server():
    with FakeAPIServer() as mock_server:
        yield mock_server
        mock_server.shutdown()


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """Record the delays between retries instead of sleeping."""
    recorded = []
    monkeypatch.setattr(connection, "time", SimpleNamespace(sleep=recorded.append, time=time.time))
    return recorded
