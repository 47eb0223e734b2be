"""What pytest loads by itself. It has a short name, so `-p no:kernopt` switches the plugin off."""

import pytest

import pytest_kernopt.plugin as plugin


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    # Under its module's name, `-p` can block it, and `pytest_plugins` does not add it again.
    if not pluginmanager.is_registered(plugin):
        pluginmanager.register(plugin, plugin.__name__)
