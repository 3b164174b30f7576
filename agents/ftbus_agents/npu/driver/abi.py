"""Declares the part of libdcmi's binary interface that ftbus uses, under the driver's names."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_int,
    c_uint,
    c_uint8,
    c_uint16,
    c_uint64,
    c_ulong,
    c_void_p,
)
from enum import IntEnum
from typing import Any

MAX_CARDS = 64
MAX_CODES = 128
MAX_HCCS_PORTS = 16
MAX_PROCESSES = 64  # the call takes no length, and writes up to 64 where the manual says 32
HEALTH_ABSENT = 0xFFFFFFFF
HEALTH_CRITICAL = 3
NO_SUPER_POD = 0xFFFFFFFF
VDIE, DDIE = 1, 2  # the kinds of die id: an Ascend 950 has only the second
HCCS_LINKS = (3, 7)  # the kinds of link between two chips that are HCCS: direct, and switched
UB_ALL_LINKED = 1
ROCE_PORT = 1
HBM = 2
OUT_OF_BAND, IN_BAND = 0, 1  # the channels of a reset
# The main command and subcommand of dcmi_get_device_info.
SUPER_POD_QUERY = (12, 1)
HCCS_LANES_QUERY = (16, 1)
HCCS_COUNTERS_QUERY = (16, 3)
VNPU_QUERY = (52, 0)
VNPU_LIST_QUERY = (52, 1)

NETWORK_GOOD = (0, 6)  # 6 is "initialising", which Huawei's device plugin accepts too
NETWORK_TROUBLE = {
    1: "socket failure",
    2: "receive time-out",
    3: "unreachable",
    4: "send time exceeded",
    5: "send failure",
    7: "probe thread failure",
    8: "probe address being set",
}


class ReturnCode(IntEnum):
    """Names the errors that a DCMI call can return. The header prefixes DCMI_ERR_CODE_."""

    INVALID_PARAMETER = -8001
    OPER_NOT_PERMITTED = -8002
    MEM_OPERATE_FAIL = -8003
    SECURE_FUN_FAIL = -8004
    INNER_ERR = -8005
    TIME_OUT = -8006
    INVALID_DEVICE_ID = -8007
    DEVICE_NOT_EXIST = -8008
    IOCTL_FAIL = -8009
    SEND_MSG_FAIL = -8010
    RECV_MSG_FAIL = -8011
    NOT_REDAY = -8012  # the header spells it so
    NOT_SUPPORT_IN_CONTAINER = -8013
    FILE_OPERATE_FAIL = -8014
    RESET_FAIL = -8015
    ABORT_OPERATE = -8016
    IS_UPGRADING = -8017
    RESOURCE_OCCUPIED = -8020
    PARTITION_NOT_RIGHT = -8022
    CONFIG_INFO_NOT_EXIST = -8023
    NOT_SUPPORT = -8255


def name_of(code: int) -> str:
    """Spell a return code by number and by name, since people search for either."""
    try:
        return f"{code} (DCMI_ERR_CODE_{ReturnCode(code).name})"
    except ValueError:
        return f"{code} (an unknown return code)"


def _each(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    """Declare several struct fields of one type, given their names with spaces between."""
    return tuple((name, kind) for name in names.split())


_CHIP_INFO = (*_each(c_char * 32, "chip_type chip_name chip_ver"), ("aicore_cnt", c_uint))


class dcmi_chip_info(Structure):
    _fields_ = _CHIP_INFO


class dcmi_chip_info_v2(Structure):
    _fields_ = (*_CHIP_INFO, ("npu_name", c_char * 32))


class dcmi_board_info(Structure):
    _fields_ = _each(c_uint, "board_id pcb_id bom_id slot_id")


class dcmi_pcie_info_all(Structure):
    _fields_ = (
        *_each(c_uint, "venderid subvenderid deviceid subdeviceid"),
        ("domain", c_int),
        *_each(c_uint, "bdf_busid bdf_deviceid bdf_funcid"),
        ("reserve", c_uint8 * 32),
    )


class dcmi_die_id(Structure):
    _fields_ = (("soc_die", c_uint * 5),)


class dcmi_ecc_info(Structure):
    _fields_ = (
        ("enable_flag", c_int),
        *_each(c_uint, "single_bit_error_cnt double_bit_error_cnt"),
        *_each(c_uint, "total_single_bit_error_cnt total_double_bit_error_cnt"),
        *_each(c_uint, "single_bit_isolated_pages_cnt double_bit_isolated_pages_cnt"),
    )


class PaddedEccInfo(dcmi_ecc_info):
    """Leaves room for drivers that write 36 bytes. Only the first 28 mean the same in all."""

    _fields_ = (("spare", c_uint8 * 36),)


class dcmi_ip_addr(Structure):
    _fields_ = (("u_addr", c_uint8 * 16), ("ip_type", c_int))


class dcmi_proc_mem_info(Structure):
    _fields_ = (("proc_id", c_int), ("proc_mem_usage", c_ulong))


class dcmi_spod_info(Structure):
    _fields_ = (
        *_each(c_uint, "sdid super_pod_size super_pod_id server_index chassis_id super_pod_type"),
        ("reserve", c_uint * 6),
    )


class UbLinkStatus(Structure):
    """Mirrors the header's dcmi_ub_port_link_status: the state of all ports, and then of each."""

    _fields_ = (("ub_link_status", c_int), ("ub_port_status", c_int * 36))


class HccsLanes(Structure):
    """Mirrors the header's dcmi_hccs_lane_info, with an entry for each *set* bit of the bitmap."""

    _fields_ = (
        ("hccs_port_pcs_bitmap", c_uint),
        *_each(c_uint * MAX_HCCS_PORTS, "pcs_lane_bitmap reserve"),
    )


class HccsCounters(Structure):
    """Mirrors the header's dcmi_hccs_statistic_info. Its entries go by the port's number."""

    _fields_ = (
        *_each(c_uint * MAX_HCCS_PORTS, "tx_cnt rx_cnt crc_err_cnt retry_cnt"),
        ("reserved_field_cnt", c_uint * 64),
    )


class dcmi_event_filter(Structure):
    _fields_ = (
        ("filter_flag", c_uint64),
        ("event_id", c_uint),
        *_each(c_uint8, "severity node_type"),
        ("resv", c_uint8 * 32),
    )


class dcmi_dms_fault_event(Structure):
    _fields_ = (
        ("event_id", c_uint),
        ("deviceid", c_uint16),
        *_each(c_uint8, "node_type node_id sub_node_type sub_node_id severity assertion"),
        *_each(c_int, "event_serial_num notify_serial_num"),
        ("alarm_raised_time", c_uint64),
        ("event_name", c_char * 256),
        ("additional_info", c_uint8 * 32),
        *_each(c_uint8, "os_id resv_1"),
        *_each(c_uint16, "node_type_ex sub_node_type_ex"),
        ("resv_2", c_uint8 * 2),
        ("resv", c_uint8 * 24),
    )


class dcmi_event(Structure):
    _fields_ = (("type", c_int), ("event_t", dcmi_dms_fault_event))


# Three structs whose contents ftbus never reads, as blocks of their size and alignment.
_RESOURCES = (("base", c_uint64 * 8), ("computing", c_uint64 * 12), ("media", c_uint * 14))


class dcmi_vdev_query_info(Structure):
    _fields_ = (
        ("name", c_char * 16),
        *_each(c_uint, "status is_container_used vfid vfg_id"),
        ("container_id", c_uint64),
        *_RESOURCES,
    )


class dcmi_vdev_query_stru(Structure):
    _fields_ = (("vdev_id", c_uint), ("query_info", dcmi_vdev_query_info))


class dcmi_soc_total_resource(Structure):
    _fields_ = (
        ("vdev_num", c_uint),
        ("vdev_id", c_uint * 32),
        *_each(c_uint, "vfg_num vfg_bitmap"),
        *_RESOURCES,
    )


FaultHandler = CFUNCTYPE(None, POINTER(dcmi_event))

_CHIP = (c_int, c_int)  # card id, and device id within the card
_INT, _UINT = POINTER(c_int), POINTER(c_uint)

# The argument types of each call. Every libdcmi has all of these, or else dcmiv2_init.
REQUIRED: dict[str, tuple[Any, ...]] = {
    "dcmi_init": (),
    "dcmi_get_card_list": (_INT, _INT, c_int),
    "dcmi_get_device_num_in_card": (c_int, _INT),
    "dcmi_get_device_logic_id": (_INT, *_CHIP),
    "dcmi_get_device_phyid_from_logicid": (c_uint, _UINT),
    "dcmi_get_device_chip_info": (*_CHIP, POINTER(dcmi_chip_info)),
    "dcmi_get_device_health": (*_CHIP, _UINT),
    "dcmi_get_device_errorcode_v2": (*_CHIP, _INT, _UINT, c_uint),
}
# Older drivers lack some of these.
OPTIONAL: dict[str, tuple[Any, ...]] = {
    "dcmi_get_all_device_count": (_INT,),
    "dcmi_get_device_chip_info_v2": (*_CHIP, POINTER(dcmi_chip_info_v2)),
    "dcmi_get_device_board_info": (*_CHIP, POINTER(dcmi_board_info)),
    "dcmi_get_device_pcie_info_v2": (*_CHIP, POINTER(dcmi_pcie_info_all)),
    "dcmi_get_product_type": (*_CHIP, c_char_p, c_int),
    "dcmi_get_device_die_v2": (*_CHIP, c_int, POINTER(dcmi_die_id)),
    "dcmi_get_device_ip": (*_CHIP, c_int, c_int, POINTER(dcmi_ip_addr), POINTER(dcmi_ip_addr)),
    "dcmi_get_device_info": (*_CHIP, c_int, c_uint, c_void_p, _UINT),
    "dcmi_get_netdev_brother_device": (*_CHIP, _INT),
    "dcmi_get_topo_info_by_device_id": (*_CHIP, *_CHIP, _INT),
    "dcmi_get_device_errorcode_string": (*_CHIP, c_uint, c_char_p, c_int),
    "dcmi_get_device_ecc_info": (*_CHIP, c_int, POINTER(dcmi_ecc_info)),
    # The driver's header passes the filter by value. Other bindings get this wrong.
    "dcmi_subscribe_fault_event": (*_CHIP, dcmi_event_filter, FaultHandler),
    "dcmi_get_device_resource_info": (*_CHIP, POINTER(dcmi_proc_mem_info), _INT),
    "dcmi_get_device_boot_status": (*_CHIP, _INT),
    "dcmi_get_device_network_health": (*_CHIP, _INT),
    "dcmi_set_device_reset": (*_CHIP, c_int),
    "dcmi_get_device_outband_channel_state": (*_CHIP, _INT),
    "dcmi_pre_reset_soc": _CHIP,
    "dcmi_rescan_soc": _CHIP,
}

# An Ascend 950 answers only the dcmiv2 calls. Each of these twins takes a logic id in place of the
# card and device ids, and otherwise the same arguments. It has no other call about one chip.
V2_TWINS = {
    "dcmi_get_device_chip_info_v2": "dcmiv2_get_device_chip_info",
    "dcmi_get_device_board_info": "dcmiv2_get_device_board_info",
    "dcmi_get_device_pcie_info_v2": "dcmiv2_get_device_pcie_info",
    "dcmi_get_device_die_v2": "dcmiv2_get_device_die_id",
    "dcmi_get_device_info": "dcmiv2_get_device_info",
    "dcmi_get_device_health": "dcmiv2_get_device_health",
    "dcmi_get_device_errorcode_v2": "dcmiv2_get_device_error_code_list",
    "dcmi_get_device_errorcode_string": "dcmiv2_get_device_error_info",
    "dcmi_get_device_ecc_info": "dcmiv2_get_device_ecc_info",
    "dcmi_subscribe_fault_event": "dcmiv2_subscribe_fault_event",
    "dcmi_get_device_resource_info": "dcmiv2_get_device_proc_mem_info",
    "dcmi_get_device_boot_status": "dcmiv2_get_device_boot_status",
    "dcmi_set_device_reset": "dcmiv2_reset_device",
    "dcmi_get_device_outband_channel_state": "dcmiv2_get_device_outband_channel_state",
}
V2: dict[str, tuple[Any, ...]] = {
    "dcmiv2_init": (),
    "dcmiv2_get_device_list": (_INT, _INT, c_int),  # unlike the card list, the count comes second
    "dcmiv2_get_all_device_count": (_INT,),
    "dcmiv2_get_chip_phy_id_by_dev_id": (c_int, _UINT),
    "dcmiv2_get_ub_port_link_status": (c_int, POINTER(UbLinkStatus)),
    **{twin: (REQUIRED | OPTIONAL)[call][1:] for call, twin in V2_TWINS.items()},
}
