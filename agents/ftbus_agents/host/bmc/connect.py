"""Makes a Redfish client. Its HTTP library is an extra, so it is loaded only when needed."""

from typing import TYPE_CHECKING

from ftbus_agents.host.bmc.settings import BmcSettings
from ftbus_agents.host.source import CannotRead

if TYPE_CHECKING:
    from ftbus_agents.host.bmc.redfish import RedfishClient


def connect_redfish(settings: BmcSettings) -> "RedfishClient":
    try:
        from ftbus_agents.host.bmc.redfish import RedfishClient
    except ModuleNotFoundError as error:
        raise CannotRead(f"Redfish needs {error.name}: pip install 'ftbus[bmc]'") from None
    return RedfishClient(settings)
