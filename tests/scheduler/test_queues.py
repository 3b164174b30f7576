import bisect

import pytest

import ftbus.testing
from ftbus import InvalidInput, catalog
from ftbus_agents.scheduler.builtin.accounting import QueueAccounting
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import JobTable, SubmittedJob
from ftbus_agents.scheduler.builtin.queuefile import read_queues
from tests.scheduler.rig import Builtin

Queue = catalog.scheduling.Queue


def accounting_of(queues, chips):
    return QueueAccounting(
        queues, {"default": Amount(chips), "big": Amount(chips)}, JobTable({}, {}, {}, [])
    )


def job_of(user, queue):
    submitted = Builtin().create("job").model_copy(update={"user": user})
    return SubmittedJob("job", submitted, catalog.scheduling.Submission(queue=queue))


@pytest.mark.parametrize(("healthy", "shares"), [(200, [60, 40]), (80, [48, 32]), (0, [0, 0])])
def test_guarantees_shrink_in_proportion_when_chips_are_lost(healthy, shares):
    accounting = accounting_of({"a": Queue(guarantee=60), "b": Queue(guarantee=40)}, healthy)
    assert [accounting.limits("default", queue).guarantee.chips for queue in "ab"] == shares


def test_a_child_has_its_share_of_its_parent():
    queues = {"a": Queue(guarantee="50%", ceiling=60), "a/b": Queue(guarantee="20%", ceiling=90)}
    guarantee, ceiling = accounting_of(queues, 100).limits("default", "a/b")
    assert (guarantee.chips, ceiling.chips) == (10, 60)


def test_coordinator_limits_for_a_queue_and_each_of_its_users():
    queue = Queue(guarantee=200, minimum_user_percent=25, user_weights={"bob": 2})
    accounting = accounting_of({"a": queue, "b": Queue()}, 600)
    accounting.charge(job_of("eve", "b"), "used", Amount(100))
    for user in ("ann", "bob"):
        accounting.charge(job_of(user, "a"), "coordinator", Amount(1))
    limits = [
        accounting.coordinator_limit("default", "a", user).chips for user in (None, "ann", "bob")
    ]
    assert limits == [50, 10, 20]
    assert accounting.coordinator_limit("big", "a").chips == 20
    assert accounting.usage("default", "a").coordinator.chips == 2
    assert accounting.usage("default", "a", "ann").coordinator.chips == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_partition_overrides_only_what_it_names(tmp_path, encoding):
    text = '[a]\r\nguarantee = "60%"\r\nuser_limit_factor = 2\r\npartitions.big.ceiling = 8\r\n'
    (path := tmp_path / "queues.toml").write_bytes(text.encode(encoding))
    accounting = accounting_of(read_queues(path), 10)
    assert [[each.chips for each in accounting.limits(at, "a")] for at in ("default", "big")] == [
        [6, 10],
        [6, 8],
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no queue"),
        ("[a", "not valid TOML"),
        ("a = 1", "must be a table"),
        ("[a]\nguarantees = 1", "unknown setting 'guarantees'"),
        ("[a]\nguarantee = 0.6", "number of chips or a percentage"),
        ('[a]\npartitions.big.ceiling = "120%"', "number of chips or a percentage"),
        ("[a]\npartitions = 3", "partitions"),
        ('[a]\nstopped = "no"', "stopped"),
        ('["a/b"]', "has no parent"),
        ('["a/"]', "bad queue name"),
    ],
)
def test_a_bad_queue_file_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "queues.toml").write_text(text)
    with pytest.raises(InvalidInput, match=cause):
        read_queues(path)


async def test_the_largest_queue_file_that_is_accepted_can_be_published(tmp_path):
    path = tmp_path / "queues.toml"

    def is_refused(count):
        path.write_text("".join(f"[team{number}]\n" for number in range(count)))
        try:
            read_queues(path)
        except ftbus.InvalidInput as error:
            assert f"its {count:,} queues take" in str(error) and "limit is 63,488" in str(error)
            return True
        return False

    most = bisect.bisect(range(1, 1001), False, key=is_refused)
    assert 400 <= most < 1000 and not is_refused(most)
    payload = ftbus.catalog.scheduling.Queues(queues=read_queues(path))
    draft = ftbus.catalog.scheduling.QUEUES_CONFIGURED.draft(payload, condition="queues")
    async with (
        ftbus.testing.local_bus() as bus,
        ftbus.connect(bus.url, role="controller", name="n" * 255, timeout=None) as scheduler,
    ):
        assert len((await scheduler.send(draft)).payload["queues"]) == most
