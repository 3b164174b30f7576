"""Implements `interface.Driver` over libdcmi. docs/reference/dcmi.md lists its traps."""

import ipaddress
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import Structure, byref, c_int, c_uint, create_string_buffer, pythonapi, sizeof
from typing import Any, TypeVar

from ftbus.codes import UBOE_PORT_DOWN
from ftbus_agents.npu.driver import abi, hccn
from ftbus_agents.npu.driver.abi import ReturnCode
from ftbus_agents.npu.driver.config import RealChips
from ftbus_agents.npu.driver.environment import (
    HOW_TO_BE_PRIVILEGED,
    UNPRIVILEGED,
    ProcessEnvironment,
)
from ftbus_agents.npu.driver.families import BOARDS_WITHOUT_HCCS, FAMILIES, family_of
from ftbus_agents.npu.driver.interface import (
    ChipAbsent,
    ChipAddress,
    ChipInfo,
    DriverError,
    FatalDriverError,
    FaultEvent,
    HccsPort,
    HealthStatus,
)
from ftbus_agents.npu.driver.library import DcmiLibrary

_UNSUPPORTED = (ReturnCode.NOT_SUPPORT, ReturnCode.CONFIG_INFO_NOT_EXIST)
_HBM_ECC_CODES = (0x80E01801, 0x80E18401, 0x80E18402)
_SETTLE_BEFORE_RESCAN_S = 3
_NO_CHIP = ChipAddress(-1, -1, -1)

T = TypeVar("T")


class DcmiDriver:
    """Drives real chips. It runs in the worker process, and `Driver` documents its methods."""

    def __init__(self, config: RealChips, announce: Callable[[str], None]) -> None:
        self._environment = ProcessEnvironment.read()
        if (why := self._environment.why_unprivileged()) and not config.may_claim:
            harm = "Opening the chips would take them from the jobs' containers, so none was opened"
            raise FatalDriverError("open", f"{why}. {harm}. {HOW_TO_BE_PRIVILEGED}")
        self._call = DcmiLibrary(config.library, announce).call
        self._is_v2 = False  # these are Ascend 950 chips, which answer only the dcmiv2 calls
        self._chips: list[ChipAddress] = []
        # DCMI has no way to unsubscribe, so a callback must never be garbage-collected.
        self._handlers: list[object] = []

    def open(self) -> list[ChipAddress]:
        try:
            self._call("dcmi_init")
        except DriverError as error:
            if error.code != ReturnCode.NOT_SUPPORT:
                raise
            return self._open_v2(error)
        count, cards = c_int(), (c_int * abi.MAX_CARDS)()
        self._call("dcmi_get_card_list", count, cards, len(cards))
        for card in cards[: count.value]:
            with suppress(DriverError):  # a lost card must not hide the others
                self._chips += self._chips_in_card(card)
        return self._chips

    def _open_v2(self, refusal: DriverError) -> list[ChipAddress]:
        """List Ascend 950 chips. They have no card ids, so each counts as a card of its own."""
        try:
            self._call("dcmiv2_init")
        except DriverError as error:
            if error.code != ReturnCode.NOT_SUPPORT:
                raise
            reason = f"the driver supports these chips by neither interface ({refusal}; {error})"
            raise FatalDriverError(error.call, reason) from None
        self._is_v2 = True
        count, logic_ids = c_int(), (c_int * abi.MAX_CARDS)()
        self._call("dcmiv2_get_device_list", logic_ids, count, len(logic_ids))
        return [ChipAddress(logic_id, 0, logic_id) for logic_id in logic_ids[: count.value]]

    def _chips_in_card(self, card: int) -> list[ChipAddress]:
        count, logic_id, chips = c_int(), c_int(), []
        self._call("dcmi_get_device_num_in_card", card, count)
        for index in range(count.value):
            with suppress(DriverError):
                self._call("dcmi_get_device_logic_id", logic_id, card, index)
                chips.append(ChipAddress(card, index, logic_id.value))
        return chips

    def count(self) -> int | None:
        count = c_int()
        call = "dcmiv2_get_all_device_count" if self._is_v2 else "dcmi_get_all_device_count"
        try:
            self._call(call, count)
        except DriverError:  # the call is not permitted in a container
            return None
        return count.value

    def physical_id(self, chip: ChipAddress) -> int:
        device = c_uint()
        if self._is_v2:
            self._call("dcmiv2_get_chip_phy_id_by_dev_id", chip.logic_id, device)
        else:
            self._call("dcmi_get_device_phyid_from_logicid", chip.logic_id, device)
        return device.value

    def describe(self, chip: ChipAddress) -> ChipInfo:
        model, board_id = self._model(chip), _if_supported(self._board_id, chip)
        if not (family := family_of(model, board_id)):
            raise FatalDriverError(
                "dcmi_get_device_chip_info",
                f"the chip model {model!r} is not supported; ftbus knows {', '.join(FAMILIES)}",
            )
        info = ChipInfo(family=family, model=model, board_id=board_id)
        info["cannot_reset"] = self._environment.why_no_reset(
            family, board_id, self._is_host_root()
        )
        with suppress(DriverError):
            info["product"] = _if_supported(self._product, chip)
        with suppress(DriverError):
            info["die_id"] = _if_supported(self._die_id, chip)
        with suppress(DriverError):
            info["ip"] = self._ip(chip)
        with suppress(DriverError):
            info["pci_address"] = _if_supported(self._pci_address, chip)
        with suppress(DriverError):
            info["vnpus"] = _if_supported(self._vnpus, chip) or {}
        if family == "910B" and board_id in BOARDS_WITHOUT_HCCS:
            info["has_hccs"] = any(self._are_linked(chip, other) for other in self._chips)
        if family == "950":
            with suppress(DriverError):
                info["ub_linked"] = self._ub_is_linked(chip)
        if family in ("910A3", "950"):
            with suppress(DriverError):
                pod = self._query(chip, abi.SUPER_POD_QUERY, abi.dcmi_spod_info())
                info["super_pod"] = _none_if(abi.NO_SUPER_POD, pod.super_pod_id)
                info["sdid"] = _none_if(abi.NO_SUPER_POD, pod.sdid)
        if family == "910A3":
            with suppress(DriverError):
                partner = self._get("dcmi_get_netdev_brother_device", chip, c_int())
                info["partner_card"] = _none_if(-1, partner.value)
        return info

    def _is_host_root(self) -> bool:
        """Ask libdcmi whether it takes us for root on a physical host. No call tells that outright.

        This query checks its caller before its arguments, and for a chip that does not exist it
        does nothing else.
        """
        try:
            self._get("dcmi_get_device_outband_channel_state", _NO_CHIP, c_int())
        except DriverError as error:
            return error.code != ReturnCode.OPER_NOT_PERMITTED
        return True

    def _are_linked(self, chip: ChipAddress, other: ChipAddress) -> bool:
        """Say whether the driver knows of an HCCS link between two chips."""
        link = c_int()
        with suppress(DriverError):
            call = "dcmi_get_topo_info_by_device_id"
            self._call_on(call, chip, other.card, other.index_in_card, link)
        return link.value in abi.HCCS_LINKS

    def _ub_is_linked(self, chip: ChipAddress) -> bool:
        status = abi.UbLinkStatus()
        self._call("dcmiv2_get_ub_port_link_status", chip.logic_id, status)
        return bool(status.ub_link_status == abi.UB_ALL_LINKED)

    def _model(self, chip: ChipAddress) -> str:
        info: Structure
        try:
            info = self._get("dcmi_get_device_chip_info_v2", chip, abi.dcmi_chip_info_v2())
        except DriverError:
            if self._is_v2:
                raise
            info = self._get("dcmi_get_device_chip_info", chip, abi.dcmi_chip_info())
        return _text(info.chip_name)

    def _board_id(self, chip: ChipAddress) -> int:
        return int(self._get("dcmi_get_device_board_info", chip, abi.dcmi_board_info()).board_id)

    def _product(self, chip: ChipAddress) -> str:
        name = create_string_buffer(64)
        self._call_on("dcmi_get_product_type", chip, name, len(name))
        return _text(name.value)

    def _die_id(self, chip: ChipAddress) -> str:
        die = abi.dcmi_die_id()
        self._call_on("dcmi_get_device_die_v2", chip, abi.DDIE if self._is_v2 else abi.VDIE, die)
        return "-".join(f"{word:08X}" for word in die.soc_die)

    def _pci_address(self, chip: ChipAddress) -> str | None:
        pci = self._get("dcmi_get_device_pcie_info_v2", chip, abi.dcmi_pcie_info_all())
        if not (pci.domain or pci.bdf_busid or pci.bdf_deviceid):
            return None  # the driver filled in nothing, and this address is the host bridge's
        return f"{pci.domain:04x}:{pci.bdf_busid:02x}:{pci.bdf_deviceid:02x}.{pci.bdf_funcid:x}"

    def _ip(self, chip: ChipAddress) -> str | None:
        """Return the address of the chip's RoCE port, or None if it has no usable one."""
        failure = None
        for ip_type, length in enumerate((4, 16)):  # IPv4 first, then IPv6
            ip, mask = abi.dcmi_ip_addr(ip_type=ip_type), abi.dcmi_ip_addr(ip_type=ip_type)
            try:
                self._call_on("dcmi_get_device_ip", chip, abi.ROCE_PORT, 0, ip, mask)
            except DriverError as error:
                if error.code not in _UNSUPPORTED:
                    failure = error
                continue
            address = ipaddress.ip_address(bytes(ip.u_addr)[:length])
            if not (address.is_link_local or address.is_unspecified):
                return str(address)
        if failure:
            raise failure
        return None

    def _vnpus(self, chip: ChipAddress) -> dict[int, str]:
        """Return the template name of each vNPU on the chip, by vNPU id."""
        listed = self._query(chip, abi.VNPU_LIST_QUERY, abi.dcmi_soc_total_resource())
        answers = {
            vnpu: self._query(chip, abi.VNPU_QUERY, abi.dcmi_vdev_query_stru(vdev_id=vnpu))
            for vnpu in listed.vdev_id[: listed.vdev_num]
        }
        return {vnpu: _text(answer.query_info.name) for vnpu, answer in answers.items()}

    def read(self, chip: ChipAddress) -> HealthStatus | ChipAbsent:
        health = self._health(chip)
        if isinstance(health, ChipAbsent):
            return health
        count, codes = c_int(), (c_uint * abi.MAX_CODES)()
        try:
            self._call_on("dcmi_get_device_errorcode_v2", chip, count, codes, len(codes))
        except DriverError:
            # This call hides every cause behind INNER_ERR. Health tells the real one.
            if isinstance(cause := self._health(chip), ChipAbsent):
                return cause
            raise
        described = {code: self._describe_code(chip, code) for code in codes[: count.value]}
        has_dead_port = self._is_v2 and UBOE_PORT_DOWN in described
        ports_down = hccn.bonded_ports_down(chip.logic_id) if has_dead_port else None
        with suppress(DriverError):
            return HealthStatus(health, described, self._die_id(chip), ports_down)
        return HealthStatus(health, described, None, ports_down)

    def _health(self, chip: ChipAddress) -> int | ChipAbsent:
        call = "dcmi_get_device_health"
        try:
            health = self._get(call, chip, c_uint()).value
        except DriverError as error:
            if error.code == ReturnCode.NOT_REDAY:
                return ChipAbsent(str(error))
            raise
        call = abi.V2_TWINS[call] if self._is_v2 else call
        if health == abi.HEALTH_ABSENT:
            return ChipAbsent(f"{call}: the chip has left the driver's list")
        if health > abi.HEALTH_CRITICAL:
            raise DriverError(call, f"gave the health {health}, which means not known")
        return health

    def _describe_code(self, chip: ChipAddress, code: int) -> str:
        """Return the driver's text for a code, with the ECC counters if it is an HBM fault."""
        text = ""
        with suppress(DriverError):
            buffer = create_string_buffer(256)
            self._call_on("dcmi_get_device_errorcode_string", chip, code, buffer, len(buffer))
            text = _text(buffer.value)
        if code in _HBM_ECC_CODES:
            with suppress(DriverError):
                ecc = abi.PaddedEccInfo()
                self._call_on("dcmi_get_device_ecc_info", chip, abi.HBM, byref(ecc))
                if errors := ecc.total_double_bit_error_cnt:
                    pages = ecc.double_bit_isolated_pages_cnt
                    text += f" (HBM: {errors} multi-bit errors in all, {pages} pages isolated)"
        return text.strip()

    def subscribe(self, handler: Callable[[FaultEvent], None]) -> bool:
        pinned = threading.local()

        def on_event(pointer: Any) -> None:
            if not vars(pinned):
                # Keep this thread's Python state alive. Otherwise ctypes would build and free
                # one for each callback of a flood.
                pinned.state = pythonapi.PyGILState_Ensure()
            # The driver reuses this buffer, so copy from it now. The event's own time is not
            # used, because a recovery carries the time of the original fault.
            raw = pointer[0].event_t
            name = _text(raw.event_name).removeprefix(f"deviceid={raw.deviceid}, ")
            handler(FaultEvent(raw.deviceid, raw.event_id, raw.assertion, raw.severity, name))

        self._handlers.append(callback := abi.FaultHandler(on_event))
        # Here the ids -1 mean every chip, and an empty filter means every event.
        try:
            self._call_on("dcmi_subscribe_fault_event", _NO_CHIP, abi.dcmi_event_filter(), callback)
        except DriverError as error:
            if error.code == ReturnCode.NOT_SUPPORT:
                return False
            raise
        return True

    def processes(self, chips: list[ChipAddress]) -> list[list[int] | DriverError]:
        return [self._processes_on(chip) for chip in chips]

    def _processes_on(self, chip: ChipAddress) -> list[int] | DriverError:
        if self._environment.why_unprivileged():  # the list would lack every job's processes
            return DriverError("dcmi_get_device_resource_info", UNPRIVILEGED)
        count, entries = c_int(), (abi.dcmi_proc_mem_info * abi.MAX_PROCESSES)()
        try:
            self._call_on("dcmi_get_device_resource_info", chip, entries, count)
        except DriverError as error:
            return error
        return [entry.proc_id for entry in entries[: count.value]]

    def boot_status(self, chip: ChipAddress) -> int:
        return self._get("dcmi_get_device_boot_status", chip, c_int()).value

    def network_trouble(self, chip: ChipAddress, was_connected: bool) -> str | None:
        if self._is_v2:
            is_up = not was_connected or self._ub_is_linked(chip)
            return None if is_up else "not all of its UB ports have come back"
        with suppress(DriverError):
            if self._ip(chip) is None:
                return "its IP address has not come back" if was_connected else None
        state = _if_supported(self._get, "dcmi_get_device_network_health", chip, c_int())
        if state is None or state.value in abi.NETWORK_GOOD:
            return None
        return abi.NETWORK_TROUBLE.get(state.value, f"state {state.value}")

    def hccs_ports(self, chip: ChipAddress) -> list[HccsPort]:
        lanes = _if_supported(self._query, chip, abi.HCCS_LANES_QUERY, abi.HccsLanes())
        if lanes is None:
            return []
        counters = _if_supported(self._query, chip, abi.HCCS_COUNTERS_QUERY, abi.HccsCounters())
        ports = [n for n in range(abi.MAX_HCCS_PORTS) if lanes.hccs_port_pcs_bitmap >> n & 1]
        return [
            HccsPort(port, _lanes_in_use(state), counters.crc_err_cnt[port] if counters else None)
            for port, state in zip(ports, lanes.pcs_lane_bitmap, strict=False)
        ]

    def reset(self, chip: ChipAddress) -> None:
        self._call_on("dcmi_set_device_reset", chip, abi.IN_BAND)

    def reset_out_of_band(self, chip: ChipAddress) -> None:
        call = "dcmi_get_device_outband_channel_state"
        if self._get(call, chip, c_int()).value != 1:
            raise DriverError(call, "the out-of-band channel is not usable")
        try:
            self._call_on("dcmi_pre_reset_soc", chip)
            self._call_on("dcmi_set_device_reset", chip, abi.OUT_OF_BAND)
        except DriverError:
            with suppress(DriverError):  # the first step took the chips off the bus
                self._call_on("dcmi_rescan_soc", chip)
            raise
        time.sleep(_SETTLE_BEFORE_RESCAN_S)
        self._call_on("dcmi_rescan_soc", chip)

    def _call_on(self, call: str, chip: ChipAddress, *arguments: object) -> None:
        """Call a function that starts with the chip's card and index, or else its dcmiv2 twin."""
        if not self._is_v2:
            self._call(call, chip.card, chip.index_in_card, *arguments)
        elif twin := abi.V2_TWINS.get(call):
            self._call(twin, chip.logic_id, *arguments)
        else:
            raise DriverError(call, "an Ascend 950 has no such call", ReturnCode.NOT_SUPPORT.value)

    def _get(self, call: str, chip: ChipAddress, answer: T) -> T:
        """Call a function that fills in one output argument, and return that argument."""
        self._call_on(call, chip, answer)
        return answer

    def _query(self, chip: ChipAddress, command: tuple[int, int], answer: Structure) -> Structure:
        """Fill in `answer` through DCMI's general query, with a main command and subcommand."""
        self._call_on("dcmi_get_device_info", chip, *command, byref(answer), c_uint(sizeof(answer)))
        return answer


def _if_supported(ask: Callable[..., T], *arguments: object) -> T | None:
    """Return what `ask` returns, or None if the product or the driver has no such thing."""
    try:
        return ask(*arguments)
    except DriverError as error:
        if error.code in _UNSUPPORTED:
            return None
        raise


def _lanes_in_use(state: int) -> int | None:
    """Read an HCCS port's state: bit 0 says that it is valid, and bits 1 to 8 are its lanes."""
    return (state >> 1 & 0xFF).bit_count() if state & 1 else None


def _none_if(sentinel: int, value: int) -> int | None:
    return None if value == sentinel else value


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")
