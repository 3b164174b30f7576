import json

import pytest

from ftbus.errors import InvalidInput
from ftbus_agents.npu.ranktable import own_entries, read_rank_table
from tests.npu.health.rig import chip
from tests.support.needs import outside_data


def server(name, *devices, **more):
    """Each device is (rank, device id) or (rank, device id, IP)."""
    keys = ("rank_id", "device_id", "device_ip")
    listed = [dict(zip(keys, map(str, device), strict=False)) for device in devices]
    return {"server_id": name, "device": listed, **more}


def servers(*listed, **more):
    return {"status": "completed", "version": "1.0", "server_list": list(listed), **more}


def groups(*instances):
    return {"status": "completed", "group_list": [{"instance_list": list(instances)}]}


def instance(name, *devices, **more):
    return {"server_id": name, "devices": [{"device_id": str(each)} for each in devices], **more}


def flat(*ranks):
    return {
        "version": "2.0",
        "status": "completed",
        "rank_list": [
            {"rank_id": rank, "device_id": device, "level_list": [{"rank_addr_list": addresses}]}
            for rank, device, ip in ranks
            for addresses in [[{"addr_type": "EID", "addr": "00df"}, {"addr": ip}]]
        ],
    }


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        path = tmp_path / "hccl.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_rank_table(path)

    return write_and_read


@pytest.fixture
def ranks(read):
    def find(content, name="alder", addresses=("127.0.0.1", "192.0.2.1"), ips=()):
        chips = [chip(device).model_copy(update={"ip": ip}) for device, ip in enumerate(ips)]
        found = own_entries(read(content), names=[name], addresses=addresses, chips=chips)
        return [entry.rank for entry in found]

    return find


def rows(table):
    return [(entry.rank, entry.server, entry.device) for entry in table.entries]


@pytest.mark.data
@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("v1.0-8p", 8, (7, "127.0.0.2", 7)),
        ("v1.0-16p-two-servers", 16, (15, "10.136.181.173", 7)),
        ("v1.0-device-port", 4, (3, "node_0", 3)),
        ("v1.1-offset-devices", 2, (1, "192.168.88.99", 5)),
        ("grouplist-pod", 8, (None, "127.0.0.1", 7)),
    ],
)
def test_public_tables(name, count, last):
    table = read_rank_table(outside_data(f"ascend/ranktables/{name}.json"))
    assert (len(rows(table)), rows(table)[-1]) == (count, last)


@pytest.mark.data
def test_a_published_table_that_is_not_json_is_refused_with_its_line():
    with pytest.raises(InvalidInput, match=r"INVALID-json\.json, line \d+, column"):
        read_rank_table(outside_data("ascend/ranktables/grouplist-INVALID-json.json"))


def test_an_initializing_table_has_no_ranks_even_if_half_written(read, ranks):
    assert not read({"status": "initializing"}).completed
    assert ranks(servers(server("alder", (0, 0)), status="initializing")) == []


def test_ranks_come_from_rank_ids_and_never_from_positions(read):
    pods = [{"super_pod_id": "7", "server_list": [{"server_id": "a"}, {"server_id": "b"}]}]
    listed = server("a", (2, 0)), server("b", (1, 4), (0, 5))
    table = read(servers(*listed, version="1.2", super_pod_list=pods))
    assert rows(table) == [(0, "b", 5), (1, "b", 4), (2, "a", 0)]
    assert (table.completed, table.notes) == (True, ())


def test_the_lab_form_has_its_ranks_on_the_instances(read, ranks):
    lab = groups(instance("0.0.0.0", 3, rank_id="1"), instance("0.0.0.0", 2, rank_id="0"))
    assert rows(read(lab)) == [(0, "0.0.0.0", 2), (1, "0.0.0.0", 3)]
    assert ranks(lab) == [1, 0]


@pytest.mark.parametrize(
    "content",
    [
        groups(instance("alder", 4, 5, pod_name="p")),
        {
            "version": "1.2",
            "prefill_device_list": [{"server_id": "alder", "device_id": "4", "cluster_id": "1"}],
            "decode_device_list": [{"server_id": "alder", "device_id": "5", "cluster_id": "2"}],
        },
    ],
)
def test_forms_without_ranks_give_the_chips_and_say_what_is_unknown(read, content):
    table = read(content)
    assert rows(table) == [(None, "alder", 4), (None, "alder", 5)]
    assert "no rank_id" in table.notes[0]


def test_the_flat_form_is_matched_by_device_ip_alone(read, ranks):
    content = flat((0, 0, "198.51.100.1"), (1, 0, "198.51.100.2"))
    assert rows(read(content)) == [(0, None, 0), (1, None, 0)]
    assert ranks(content, ips=["198.51.100.2"]) == [1]
    assert ranks(content, ips=["198.51.100.3"]) == []
    with pytest.raises(InvalidInput, match="it has no servers"):
        ranks(content)


def test_tables_as_people_save_them_read_the_same(read):
    text = json.dumps(servers(server("7", (0, 4, "2001:db8::a"), (1, 5))), indent=1)
    clean = read(text.encode())
    unquoted = text.replace('"4"', "4").replace('"0"', "0").replace('"7"', "7")
    for data in (
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        text.replace("\n", "\r\n").encode(),
        text.upper().encode(),
        unquoted.encode(),
    ):
        assert read(data) == clean


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([], "expected an object"),
        ({"status": "completed"}, "not a rank table"),
        (servers(status="done"), 'status is "done"'),
        (servers(), "lists no device"),
        (servers({"device": []}), r"server_list\[0\]: server_id is missing"),
        (servers({"server_id": "a", "device": {}}), "not a list"),
        (servers(server("a", (0,))), r"server_list\[0\].device\[0\]: device_id is missing"),
        (servers(server("a", ("x", 0))), 'rank_id is "x"'),
        (servers(server("a", (-1, 0))), 'rank_id is "-1"'),
        (servers(server("a", (0, 0)), server("b", (0, 0))), r"rank 0 is also at server_list\[0\]"),
        (servers(server("a", (0, 0))) | flat((0, 0, "")), "both server_list and rank_list"),
        (groups(instance("a", 0, 1, rank_id="0")), "one rank_id for 2 devices"),
        (groups(instance("a", 0, rank_id="0"), instance("b", 0)), "some have none"),
    ],
)
def test_a_broken_table_is_refused_with_its_place(read, content, words):
    with pytest.raises(InvalidInput, match=rf"hccl\.json.*{words}"):
        read(content)


def test_oddities_that_do_not_blur_a_rank_are_noted(read):
    table = read(servers(server("a", (0, 0, "10.*.*.*"), (2, 1)), server_count="2"))
    assert table.notes == (
        "rank 1 is missing",
        'server_count is "2", but server_list has 1',
        'server_list[0].device[0].device_ip is "10.*.*.*", not an IP address; 1 such ignored',
    )


@pytest.mark.parametrize(
    ("server_id", "name", "mine"),
    [
        ("alder", "alder", True),
        ("ALDER.example.", "alder", True),
        ("alder", "alder.example", True),
        ("192.0.2.1", "alder", True),
        ("::ffff:192.0.2.1", "alder", True),
        ("127.0.0.2", "127.0.0.2", True),
        ("alder.east", "alder.west", False),
        ("alder2", "alder", False),
        ("192.0.2.10", "192", False),
    ],
)
def test_a_node_finds_itself_by_name_or_address(ranks, server_id, name, mine):
    table = servers(server("birch", (0, 0)), server(server_id, (1, 0)))
    assert ranks(table, name) == ([1] if mine else [])


def test_host_ips_tell_apart_servers_that_share_an_id(ranks):
    first, second = (server("alder", (n, 0), host_ip=f"192.0.2.{n}") for n in (0, 1))
    assert ranks(servers(first, second)) == [1]


@pytest.mark.parametrize("other", ["10.*.*.*", "alder"])
def test_device_ips_outrank_names(ranks, other):
    table = servers(server(other, (0, 1, "10.0.0.1")), server("10.*.*.*", (1, 0, "2001:DB8::1")))
    assert ranks(table, ips=["2001:db8:0::1", "10.0.0.9"]) == [1]


def test_two_pods_on_one_node_are_both_found(ranks):
    table = servers(server("alder", (0, 0, "10.0.0.1")), server("alder", (1, 1)))
    assert ranks(table) == ranks(table, ips=["10.0.0.1"]) == [0, 1]


@pytest.mark.parametrize("server_id", ["127.0.0.1", "0.0.0.0", "::1", "localhost"])
def test_a_lone_server_that_says_here_is_this_node_unless_its_chips_differ(ranks, server_id):
    table = servers(server(server_id, (0, 0, "10.0.0.1")))
    assert ranks(table) == [0]
    with pytest.raises(InvalidInput, match="device IPs are not this node's"):
        ranks(table, ips=["10.0.0.2"])


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ([server("alder", (0, 0)), server("alder", (1, 0))], "both match this node"),
        ([server("a", (0, 0, "10.0.0.1")), server("b", (1, 0, "10.0.0.1"))], "both match"),
        ([server("127.0.0.1", (0, 0)), server("birch", (1, 0))], "could be any node"),
        ([server("10.*.*.*", (0, 0)), server("10.*.*.*", (1, 0))], "could be any node"),
        ([server("1", (0, 0))], "could be any node"),
        ([server("alder", (0, 3, "10.0.0.1"))], "on this node that is device 0"),
    ],
)
def test_doubt_about_which_server_is_this_node_is_an_error(ranks, listed, words):
    with pytest.raises(InvalidInput, match=f"ambiguous.*{words}"):
        ranks(servers(*listed), ips=["10.0.0.1"])
