"""Offers lightmeter's config groups to every Hydra app. Hydra imports this at each start."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class LightmeterSearchPath(SearchPathPlugin):
    """Adds `callbacks=lightmeter/...` and `logger=lightmeter/...`."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        """Append, so that an app's own files come first."""
        search_path.append("lightmeter", "pkg://lightmeter.configs")
