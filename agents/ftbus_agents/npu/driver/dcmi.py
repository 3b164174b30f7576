"""The real driver: `interface.Driver` over libdcmi. docs/dcmi.md lists the traps it avoids."""

import ipaddress
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import Structure, byref, c_int, c_uint, create_string_buffer, pythonapi, sizeof
from pathlib import Path
from typing import Any, TypeVar

from ftbus_agents.npu.driver import abi
from ftbus_agents.npu.driver.abi import Code
from ftbus_agents.npu.driver.families import FAMILIES, family_of
from ftbus_agents.npu.driver.interface import (
    Absent,
    AlarmHandler,
    DriverError,
    Facts,
    Slot,
    Status,
    Unusable,
)
from ftbus_agents.npu.driver.library import ASCEND_950, Library

_NO_SUCH_THING = (Code.NOT_SUPPORT, Code.CONFIG_INFO_NOT_EXIST)
_HBM_ECC_CODES = (0x80E01801, 0x80E18401, 0x80E18402)
_SETTLE_BEFORE_RESCAN_S = 3

T = TypeVar("T")


class Dcmi:
    def __init__(self, path: Path | None, announce: Callable[[str], None]) -> None:
        self._call = Library(path, announce).call
        self._handlers: list[object] = []  # there is no unsubscribe, so these must never be freed

    def open(self) -> list[Slot]:
        try:
            self._call("dcmi_init")
        except DriverError as error:
            if error.code == Code.NOT_SUPPORT:
                raise Unusable(error.call, f"{ASCEND_950} (dcmi_init {error.reason})") from None
            raise
        count, cards = c_int(), (c_int * abi.MAX_CARDS)()
        self._call("dcmi_get_card_list", count, cards, len(cards))
        slots = []
        for card in cards[: count.value]:
            with suppress(DriverError):  # a lost card must not hide the others
                slots += self._slots_in(card)
        return slots

    def _slots_in(self, card: int) -> list[Slot]:
        count, logic_id, slots = c_int(), c_int(), []
        self._call("dcmi_get_device_num_in_card", card, count)
        for index in range(count.value):
            with suppress(DriverError):
                self._call("dcmi_get_device_logic_id", logic_id, card, index)
                slots.append(Slot(card, index, logic_id.value))
        return slots

    def count(self) -> int | None:
        count = c_int()
        try:
            self._call("dcmi_get_all_device_count", count)
        except DriverError:  # as in any container
            return None
        return count.value

    def physical_id(self, slot: Slot) -> int:
        device = c_uint()
        self._call("dcmi_get_device_phyid_from_logicid", slot.logic_id, device)
        return device.value

    def describe(self, slot: Slot) -> Facts:
        model, board_id = self._model(slot), _if_any(self._board_id, slot)
        if not (family := family_of(model, board_id)):
            raise Unusable(
                "dcmi_get_device_chip_info",
                f"the chip model {model!r} is not supported; ftbus knows {', '.join(FAMILIES)}",
            )
        facts = Facts(family=family, model=model, board_id=board_id)
        with suppress(DriverError):
            facts["product"] = _if_any(self._product, slot)
        with suppress(DriverError):
            facts["die_id"] = _if_any(self._die_id, slot)
        with suppress(DriverError):
            facts["ip"] = self._ip(slot)
        with suppress(DriverError):
            facts["vnpus"] = _if_any(self._vnpus, slot) or {}
        if family == "910A3":
            with suppress(DriverError):
                pod = self._query(slot, abi.SUPER_POD_QUERY, abi.dcmi_spod_info())
                facts["super_pod"] = _unless(abi.NO_SUPER_POD, pod.super_pod_id)
                facts["sdid"] = _unless(abi.NO_SUPER_POD, pod.sdid)
            with suppress(DriverError):
                partner = self._get("dcmi_get_netdev_brother_device", slot, c_int())
                facts["partner_card"] = _unless(-1, partner.value)
        return facts

    def _model(self, slot: Slot) -> str:
        info: Structure
        try:
            info = self._get("dcmi_get_device_chip_info_v2", slot, abi.dcmi_chip_info_v2())
        except DriverError:
            info = self._get("dcmi_get_device_chip_info", slot, abi.dcmi_chip_info())
        return _text(info.chip_name)

    def _board_id(self, slot: Slot) -> int:
        return int(self._get("dcmi_get_device_board_info", slot, abi.dcmi_board_info()).board_id)

    def _product(self, slot: Slot) -> str:
        name = create_string_buffer(64)
        self._on("dcmi_get_product_type", slot, name, len(name))
        return _text(name.value)

    def _die_id(self, slot: Slot) -> str:
        die = abi.dcmi_die_id()
        self._on("dcmi_get_device_die_v2", slot, abi.VDIE, die)
        return "-".join(f"{word:08X}" for word in die.soc_die)

    def _ip(self, slot: Slot) -> str | None:
        failure = None
        for ip_type, length in enumerate((4, 16)):
            ip, mask = abi.dcmi_ip_addr(ip_type=ip_type), abi.dcmi_ip_addr(ip_type=ip_type)
            try:
                self._on("dcmi_get_device_ip", slot, abi.ROCE_PORT, 0, ip, mask)
            except DriverError as error:
                if error.code not in _NO_SUCH_THING:
                    failure = error
                continue
            address = ipaddress.ip_address(bytes(ip.u_addr)[:length])
            if not (address.is_link_local or address.is_unspecified):
                return str(address)
        if failure:
            raise failure
        return None

    def _vnpus(self, slot: Slot) -> dict[int, str]:
        listed = self._query(slot, abi.VNPU_LIST_QUERY, abi.dcmi_soc_total_resource())
        answers = {
            vnpu: self._query(slot, abi.VNPU_QUERY, abi.dcmi_vdev_query_stru(vdev_id=vnpu))
            for vnpu in listed.vdev_id[: listed.vdev_num]
        }
        return {vnpu: _text(answer.query_info.name) for vnpu, answer in answers.items()}

    def read(self, slot: Slot) -> Status | Absent:
        health = self._health(slot)
        if isinstance(health, Absent):
            return health
        count, codes = c_int(), (c_uint * abi.MAX_CODES)()
        try:
            self._on("dcmi_get_device_errorcode_v2", slot, count, codes, len(codes))
        except DriverError:
            # This call hides every cause behind INNER_ERR. Health tells the real one.
            if isinstance(cause := self._health(slot), Absent):
                return cause
            raise
        described = {code: self._explain(slot, code) for code in codes[: count.value]}
        try:
            return Status(health, described, self._die_id(slot))
        except DriverError:
            return Status(health, described, None)

    def _health(self, slot: Slot) -> int | Absent:
        call = "dcmi_get_device_health"
        try:
            health = self._get(call, slot, c_uint()).value
        except DriverError as error:
            if error.code == Code.NOT_REDAY:
                return Absent(str(error))
            raise
        if health == abi.HEALTH_ABSENT:
            return Absent(f"{call}: the chip has left the driver's list")
        if health > abi.HEALTH_CRITICAL:
            raise DriverError(call, f"gave the health {health}, which means not known")
        return health

    def _explain(self, slot: Slot, code: int) -> str:
        text = ""
        with suppress(DriverError):
            buffer = create_string_buffer(256)
            self._on("dcmi_get_device_errorcode_string", slot, code, buffer, len(buffer))
            text = _text(buffer.value)
        if code in _HBM_ECC_CODES:
            with suppress(DriverError):
                ecc = abi.RoomyEccInfo()
                self._on("dcmi_get_device_ecc_info", slot, abi.HBM, byref(ecc))
                if errors := ecc.total_double_bit_error_cnt:
                    pages = ecc.double_bit_isolated_pages_cnt
                    text += f" (HBM: {errors} multi-bit errors in all, {pages} pages isolated)"
        return text.strip()

    def subscribe(self, handler: AlarmHandler) -> bool:
        pinned = threading.local()

        def copy_out(pointer: Any) -> None:
            if not vars(pinned):
                # Else Python builds and frees a thread state for each callback of a flood.
                pinned.state = pythonapi.PyGILState_Ensure()
            # The driver reuses this buffer. Its time is left out: a recovery has the fault's.
            event = pointer[0].event_t
            name = _text(event.event_name).removeprefix(f"deviceid={event.deviceid}, ")
            handler(event.deviceid, event.event_id, event.assertion, event.severity, name)

        self._handlers.append(callback := abi.FaultHandler(copy_out))
        try:
            self._call("dcmi_subscribe_fault_event", -1, -1, abi.dcmi_event_filter(), callback)
        except DriverError as error:
            if error.code == Code.NOT_SUPPORT:
                return False
            raise
        return True

    def processes(self, slot: Slot) -> list[int]:
        count, entries = c_int(), (abi.dcmi_proc_mem_info * abi.MAX_PROCESSES)()
        self._on("dcmi_get_device_resource_info", slot, entries, count)
        return [entry.proc_id for entry in entries[: count.value]]

    def boot_status(self, slot: Slot) -> int:
        return self._get("dcmi_get_device_boot_status", slot, c_int()).value

    def network_trouble(self, slot: Slot, had_address: bool) -> str | None:
        with suppress(DriverError):
            if self._ip(slot) is None:
                return "its IP address has not come back" if had_address else None
        state = _if_any(self._get, "dcmi_get_device_network_health", slot, c_int())
        if state is None or state.value in abi.NETWORK_GOOD:
            return None
        return abi.NETWORK_TROUBLE.get(state.value, f"state {state.value}")

    def reset(self, slot: Slot) -> None:
        self._on("dcmi_set_device_reset", slot, abi.IN_BAND)

    def reset_out_of_band(self, slot: Slot) -> None:
        call = "dcmi_get_device_outband_channel_state"
        if self._get(call, slot, c_int()).value != 1:
            raise DriverError(call, "the out-of-band channel is not usable")
        try:
            self._on("dcmi_pre_reset_soc", slot)
            self._on("dcmi_set_device_reset", slot, abi.OUT_OF_BAND)
        except DriverError:
            with suppress(DriverError):  # the first step took the chips off the bus
                self._on("dcmi_rescan_soc", slot)
            raise
        time.sleep(_SETTLE_BEFORE_RESCAN_S)
        self._on("dcmi_rescan_soc", slot)

    def _on(self, call: str, slot: Slot, *arguments: object) -> None:
        self._call(call, slot.card, slot.index_in_card, *arguments)

    def _get(self, call: str, slot: Slot, answer: T) -> T:
        self._on(call, slot, answer)
        return answer

    def _query(self, slot: Slot, command: tuple[int, int], answer: Structure) -> Structure:
        self._on("dcmi_get_device_info", slot, *command, byref(answer), c_uint(sizeof(answer)))
        return answer


def _if_any(ask: Callable[..., T], *arguments: object) -> T | None:
    """None where the product or the driver has no such thing. Other failures are raised."""
    try:
        return ask(*arguments)
    except DriverError as error:
        if error.code in _NO_SUCH_THING:
            return None
        raise


def _unless(nothing: int, value: int) -> int | None:
    return None if value == nothing else value


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")
