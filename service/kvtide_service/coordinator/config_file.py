"""--follow-config: what a running service does when its --config file changes."""

import asyncio
import logging
from functools import partial

from kvtide.errors import InputError
from kvtide_service.coordinator.api.tenants import Tenants
from kvtide_service.net.credentials import read_server_tls
from kvtide_service.settings.config import Settings
from kvtide_service.settings.reload import Reloaded

log = logging.getLogger(__name__)

GUARDS = "tokens_file", "tls_cert", "tls_client_ca"  # a change of the file cannot turn these off


class ConfigFile:
    """A new `nodes` applies at once. Any other change stops the service, for `kvtide serve` to start it again."""

    def __init__(self, settings: Settings) -> None:
        self._running = settings
        self._serving: asyncio.Task[object] | None = None
        self._next: Settings | None = None
        self.settings = Reloaded("config", [settings.followed_file], partial(_read, settings))
        self.settings.on_change = self._changed

    def cancel_on_change(self) -> None:
        """Have a change that needs a restart cancel the current task."""
        self._serving = asyncio.current_task()
        self._changed(self.settings.value)  # it may have changed while this process started

    @property
    def restarts(self) -> bool:
        """Whether the service has stopped for a change, and no signal has told it to stop for good."""
        return bool(self._next and self._serving and self._serving.cancelling() == 1)

    @property
    def keeps_actors(self) -> bool:
        """Whether the next coordinator will find the ranks and the host tiers, and take them over."""
        old, new = self._running, self._next
        if not (new and self.restarts and old.ray_address) or old.listen.endswith(":0"):
            return False
        return (old.ray_address, old.listen, old.for_actors()) == (new.ray_address, new.listen, new.for_actors())

    def _changed(self, new: Settings) -> None:
        names = [name for name, value in new if value != getattr(self._running, name) and name != "nodes"]
        if names and self._serving and not self._serving.cancelling():
            log.info("restarting, since these settings have changed: %s", ", ".join(names))
            self._next = new
            self._serving.cancel()


def _read(running: Settings) -> Settings:
    if not running.followed_file:
        return running
    new = running.read_again()
    for name in GUARDS:
        if getattr(running, name) and not getattr(new, name):
            raise InputError(f"{running.followed_file} no longer sets {name}. To turn that off, restart the service.")
    if new.tokens_file != running.tokens_file:  # the next coordinator would not start with a broken one
        Tenants(new.tokens_file)
    tls = new.tls_cert, new.tls_key, new.tls_client_ca
    if new.tls_cert and new.tls_key and tls != (running.tls_cert, running.tls_key, running.tls_client_ca):
        read_server_tls(new.tls_cert, new.tls_key, new.tls_client_ca)
    return new
