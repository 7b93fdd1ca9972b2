"""What the plugin decides without vLLM's help."""

import logging
from importlib import metadata
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from kvpack.integrations.vllm import plugin
from kvpack.planning.engines.vllm import Vllm


@pytest.fixture
def register(monkeypatch):
    """Returns the levels and the text of what was logged."""

    def register(version, install):
        monkeypatch.setattr(metadata, "version", lambda name: version)
        monkeypatch.setattr(plugin, "import_module", lambda name: SimpleNamespace(install=install))
        records = []
        monkeypatch.setattr(plugin.logger, "filters", [records.append])
        plugin.register()
        return [record.levelno for record in records], " ".join(record.getMessage() for record in records)

    return register


@pytest.mark.parametrize("version", [Vllm.version, "0.36.2+cpu", "0.36.1rc1"])
def test_the_tested_versions_load_in_silence(register, version):
    install = MagicMock()
    assert register(version, install) == ([], "")
    install.assert_called_once()


@pytest.mark.parametrize("version", ["0.35.9", "0.37.0", "0.360.0", "1.36.0", "dev"])
def test_another_version_is_left_alone_with_a_warning(register, version):
    install = MagicMock()
    levels, text = register(version, install)
    assert levels == [logging.WARNING] and version in text and ">=0.36.0,<0.37" in text
    install.assert_not_called()


def test_a_failure_to_load_is_a_warning(register):
    levels, text = register(Vllm.version, MagicMock(side_effect=AttributeError("no such hook")))
    assert levels == [logging.WARNING] and "no such hook" in text
