"""What a method's name stands for: a class, its settings and its plug-ins."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pydantic import create_model

from sril.errors import SrilError
from sril.methods.base import Method, MethodSettings
from sril.methods.plugin import Offer, Plugin, PluginSettings
from sril.networks.backbone import Backbone


@dataclass(frozen=True)
class MethodKind:
    """Call it with settings and a backbone to build the method."""

    host: type[Method]
    Settings: type[MethodSettings]
    summary: str
    plugins: tuple[type[Plugin], ...] = ()
    shares_table_with: str | None = None
    """Another method whose table in a recipe holds for this one too."""
    with_identity: str | None = None
    """The method that takes its place in a recipe with task identity."""
    without_identity: str | None = None
    """The method that takes its place where `task_identity = false` is asked for."""
    when_online: str | None = None
    """The method that takes its place in an online run."""
    with_lora: Callable[[Any, Backbone], Method] | None = None
    """What takes the host's place on a LoRA delta. On photos, a delta is then the default."""

    @classmethod
    def of(cls, host: type[Method], **relations: Any) -> MethodKind:
        return cls(host, host.Settings, host.summary, **relations)

    def __call__(self, settings: MethodSettings, backbone: Backbone) -> Method:
        settings.prepare(backbone)
        host = self.with_lora if getattr(settings, "lora_rank", 0) else None
        method: Any = (host or self.host)(settings, backbone)
        method.plugins = [plugin(method) for plugin in self.plugins]
        return method

    @property
    def needs_identity(self) -> bool:
        return self.host.needs_identity

    @property
    def trains_weights(self) -> bool:
        return self.host.trains_weights

    def has(self, plugin: type[Plugin]) -> bool:
        """Whether it was joined already, or the method holds the same part itself."""
        has_options = plugin.Options is not PluginSettings
        return plugin in self.plugins or (has_options and issubclass(self.Settings, plugin.Options))

    def takes(self, plugin: type[Plugin]) -> bool:
        # `finetune` and `joint` are reference points, which a plug-in would make something else.
        offers = Offer(0) if "memory" in self.Settings.fixed() else self.host.offers
        return bool(offers) and plugin.needs in offers and not self.has(plugin)

    def joined(self, plugin: type[Plugin]) -> MethodKind:
        for name in vars(plugin):
            if callable(getattr(self.host, name, None)) and not hasattr(Plugin, name):
                raise SrilError(
                    f"{plugin.__name__}.{name} would never run, since a plug-in does not override "
                    "its host's methods; the changelog shows how to upgrade it"
                )
        bases: Any = self.Settings, plugin.Options
        settings = self.Settings
        if not issubclass(*bases):
            settings = create_model(f"{settings.__name__}+{plugin.__name__}", __base__=bases)
        return replace(
            self,
            Settings=settings,
            plugins=(*self.plugins, plugin),
            with_lora=None,
            when_online=None,
        )
