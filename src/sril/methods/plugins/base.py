"""What a plug-in is, and how it joins its host."""

from typing import Any, ClassVar

from sril.methods.base import Method
from sril.methods.incremental import Incremental
from sril.settings import Settings


class PluginSettings(Settings):
    """Joined to the host's, as are these tables of `MethodSettings`."""

    pretrained_defaults: ClassVar[dict[str, Any]] = {}
    benchmark_defaults: ClassVar[dict[str, Any]] = {}


class Plugin:
    """A mixin. It overrides what it changes, and `super()` reaches its host."""

    Options: ClassVar[type[PluginSettings]] = PluginSettings
    summary: ClassVar[str]
    host_kind: ClassVar[type[Method]] = Incremental

    @classmethod
    def suits(cls, host: type[Method]) -> bool:
        keeps_images = "memory" not in host.Settings.fixed()
        return issubclass(host, cls.host_kind) and not issubclass(host, cls) and keeps_images


def joined(host: type[Method], plugin: type[Plugin]) -> type[Method]:
    parts: Any = host.Settings, plugin.Options
    settings: Any = type(
        f"{host.__name__}{plugin.__name__}Settings", parts, {"__module__": __name__}
    )
    for table in ("pretrained_defaults", "benchmark_defaults"):
        setattr(settings, table, getattr(parts[0], table) | getattr(parts[1], table))
    return type(host.__name__ + plugin.__name__, (plugin, host), {"Settings": settings})
