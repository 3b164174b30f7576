"""What `ftbus libftb install` gives a build: FTB 0.6.2's layouts, numbers and nine symbols."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import program

pytestmark = [pytest.mark.cc, pytest.mark.xdist_group("libftb")]

# The struct's tag, its size, and its fields at their offsets.
LAYOUTS = {
    "FTB_client_t": "FTB_client 140 client_schema_ver@0 event_space@8 client_name@72 "
    "client_jobid@88 client_subscription_style@104 client_polling_queue_len@136",
    "FTB_event_info_t": "FTB_event_info 48 event_name@0 severity@32",
    "FTB_event_properties_t": "FTB_event_properties 369 event_type@0 event_payload@1",
    "FTB_location_id_t": "FTB_location_id 100 hostname@0 pid_starttime@64 pid@96",
    "FTB_receive_event_t": "FTB_receive_event_info 620 event_space@0 event_name@64 severity@96 "
    "client_jobid@112 client_name@128 client_extension@144 seqnum@146 incoming_src@148 "
    "event_type@248 event_payload@249",
    "FTB_client_id_t": "FTB_client_id 209 region@0 comp_cat@64 comp@128 client_name@192 ext@208",
    "FTB_client_handle_t": "FTB_client_handle 210 valid@0 client_id@1",
    "FTB_id_t": "FTB_id 312 location_id@0 client_id@100",
    "FTB_event_t": "FTB_event 708 region@0 comp_cat@64 comp@128 event_name@192 severity@224 "
    "client_jobid@240 client_name@256 hostname@272 seqnum@336 event_type@338 event_payload@339",
    "FTB_subscribe_handle_t": "FTB_subscribe_handle 920 client_handle@0 subscription_event@210 "
    "subscription_type@918 valid@919",
    "FTB_event_handle_t": "FTB_event_handle 360 event_name@0 severity@32 client_id@48 seqnum@258 "
    "location_id@260",
}
# From 0 downwards.
CODES = """SUCCESS ERR_GENERAL ERR_EVENTSPACE_FORMAT ERR_SUBSCRIPTION_STYLE ERR_INVALID_VALUE
    ERR_DUP_CALL ERR_NULL_POINTER ERR_NOT_SUPPORTED ERR_INVALID_FIELD ERR_INVALID_HANDLE
    ERR_DUP_EVENT ERR_INVALID_SCHEMA_FILE ERR_INVALID_EVENT_NAME ERR_INVALID_EVENT_TYPE
    ERR_SUBSCRIPTION_STR ERR_FILTER_ATTR ERR_FILTER_VALUE GOT_NO_EVENT FAILURE
    ERR_INVALID_PARAMETER ERR_NETWORK_GENERAL ERR_NETWORK_NO_ROUTE"""
CONSTANTS = """MAX_CLIENTSCHEMA_VER=8 MAX_EVENTSPACE=64 MAX_CLIENT_NAME=16 MAX_CLIENT_JOBID=16
    MAX_EVENT_NAME=32 MAX_SEVERITY=16 MAX_HOST_ADDR=64 MAX_PID_TIME=32 MAX_SUBSCRIPTION_STYLE=32
    MAX_PAYLOAD_DATA=368 DEFAULT_POLLING_Q_LEN=64 EVENT_SIZE=720 SUBSCRIPTION_NONE=0
    SUBSCRIPTION_POLLING=1 SUBSCRIPTION_NOTIFY=2 ERR_HANDLE_NONE=0 ERR_HANDLE_NOTIFICATION=1
    ERR_HANDLE_RECOVER=2"""
FUNCTIONS = """Connect Declare_publishable_events Publish Subscribe Unsubscribe Poll_event
    Disconnect Get_event_handle Compare_event_handles"""


def abi_check():
    facts = [f"FTB_{name} == {-place}" for place, name in enumerate(CODES.split())]
    facts += [f"FTB_{each.replace('=', ' == ')}" for each in CONSTANTS.split()]
    for name, layout in LAYOUTS.items():
        tag, size, *fields = layout.split()
        facts += [f"sizeof({name}) == {size}", f"sizeof(struct {tag}) == {size}"]
        facts += [f"offsetof({name}, {each.replace('@', ') == ')}" for each in fields]
    return "\n".join(
        [
            "#include <libftb.h>",
            "#include <stddef.h>",
            "enum { FTB_EVENT_NORMAL, FTB_EVENT_RESPONSE, FTB_MAX_SUBSCRIPTION_STR };",
            *(f"typedef char fact{i}[{fact} ? 1 : -1];" for i, fact in enumerate(facts)),
            "int main(void) { return FTB_Unsubscribe(NULL) != FTB_ERR_NULL_POINTER; }\n",
        ]
    )


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install(prefix, **variables):
    command = [sys.executable, "-m", "ftbus", "libftb", "install", "--prefix", prefix, "--json"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("libftb") / "my ftb"
    done = install(prefix, CC=program("gcc"), CFLAGS="-O0")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.parametrize("compiler", ["gcc -xc -std=c89", "g++ -xc++ -std=c++98"])
def test_a_program_builds_through_pkg_config_and_finds_the_originals_abi(
    installed, compiler, tmp_path
):
    name, *language = compiler.split()
    search = {"PKG_CONFIG_PATH": str(Path(installed["pkg_config"]).parent)}
    flags = output_of(program("pkg-config"), "--cflags", "--libs", "libftb", env=search)
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    command = [program(name), *language, *strict, "-", *shlex.split(flags), "-o", tmp_path / "abi"]
    output_of(*command, input=abi_check())
    assert subprocess.run([tmp_path / "abi"]).returncode == 0


def test_the_library_exports_nine_functions_and_needs_only_libc(installed):
    symbols = output_of(program("nm"), "-D", "--defined-only", installed["library"])
    assert {line.split()[-1] for line in symbols.splitlines()} == {
        f"FTB_{name}" for name in FUNCTIONS.split()
    }
    dynamic = output_of(program("readelf"), "-d", installed["library"])
    needed = re.findall(r"NEEDED.*\[(?:lib)?(\w+)", dynamic)
    assert "c" in needed and set(needed) <= {"c", "pthread", "ld"}


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"CC": "no-such-cc"}, "there is no C compiler 'no-such-cc'"),
        ({"CFLAGS": "--no-such-flag"}, "could not build libftb: .*no-such-flag"),
        ({"CFLAGS": "'"}, "cannot read CFLAGS"),
    ],
)
def test_a_failed_build_says_why_and_installs_nothing(variables, complaint, tmp_path):
    done = install(tmp_path, **{"CC": program("gcc"), **variables})
    assert done.returncode and re.search(complaint, done.stderr)
    assert not list(tmp_path.iterdir())
