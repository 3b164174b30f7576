"""The fuzz targets: sound inputs to start from, and the rules that hold for any input.

A Python target takes bytes. A C target, in libftb.c, describes what it made of the bytes, and its
judge here compares that with Python's reading. Each returns whether the input was accepted.
"""

import io
import math
import platform
import subprocess
from pathlib import Path

import msgpack

import ftbus
from ftbus.events.filters import BadFilter, parse_filter, quote
from ftbus.wire import events, zmtp
from tests.support.needs import ROOT, program
from tests.support.raw import body

_MAX_FRAME_BYTES = 1000
_MAX_DEPTH = 32  # as in libftb.c
_EVENT = events.from_draft(ftbus.Draft("a.b.c", "X", job="j", ranks=[1]), "id", "client", 0)[0]

_VALUES = [None, True, 0, -1, -33, 200, -200, 2**16, -(2**31), 2**64 - 1, 1.5, "é" * 20, b"\0", {}]
_FROM_C = {"pid": 7, "started": "12", "seqnum": 3, "severity": "INFO", "type": 2, "data": "AAEC"}
_BODIES = [
    body(time=1.0, seq=5, job="j", ranks=[1, 2], node="n1", payload={"a": _VALUES, "b c": '"\n'}),
    body(time=1.0, id="ftb-0123456789abcdef-1", payload={"text": "t", "ftb": _FROM_C}),
    body(time=1.0, payload={"text": "一" * 130}),
    msgpack.packb([[0.25], dict.fromkeys("abcdefghijklmnopq", 1)], use_single_float=True),
]
_MESSAGES = [
    {"t": "node", "node": "n1", "ping": 5.0},
    {"t": "welcome", "ping": 1, "time": 1.0},
    {"t": "subscribed", "id": 1, "log": "l"},
    {"t": "events", "id": 1, "events": _BODIES[:1]},
    {"t": "refused", "reason": "no"},
]
_STREAMS = [
    zmtp.handshake(b"ROUTER")
    + zmtp.encode_frame(msgpack.packb([message]))
    + zmtp.ZmtpCommand(zmtp.PING, b"\0\0x").encode()
    + b"\x00\x01\x90"
    for message in _MESSAGES
]
_FILTERS = [
    b"event_space=ftb.all.agent, severity=Error,event_name=EV_A",
    "jobid=J1,host_name=一.example,client_name=all".encode(),
    b'severity>=warning,space=ftb.*.*|a.b.c,job="a,\\"b\\u00e9"|j,rank=1|22',
    b"client_name=a|b,event_name=*",
]
_PAYLOADS = [b"[id: {kvs_1_0:{0,2-5}}]", b"pgid:0 ranks:1,3-9 x", b"a\0\xff"]


def _decode(data, step):
    decoder, items = zmtp.ZmtpDecoder(_MAX_FRAME_BYTES), []
    try:
        for start in range(0, len(data), step):
            decoder.unread += data[start : start + step]
            items += iter(decoder.take, None)
            assert len(decoder.unread) < _MAX_FRAME_BYTES + 9
    except zmtp.ProtocolError as error:
        items.append(str(error))
    return items


def python_zmtp(data):
    """Bytes give frames or a ProtocolError, however they are cut up, and few are held."""
    items = _decode(data, len(data) + 1)
    assert items == _decode(data, 1 + len(data) % 23)
    frames = [each for each in items if isinstance(each, bytes)]
    again = zmtp.handshake(b"DEALER") + b"".join(map(zmtp.encode_frame, frames))
    assert _decode(again, len(again))[1:] == frames
    return bool(frames)


def python_filter(data):
    """Text gives a filter that can be sent and used, or BadFilter. Any name can be quoted."""
    text = data.decode(errors="surrogateescape")
    if (name := text[:255]).isprintable() and name:
        assert parse_filter(f"job={quote(name)}").texts == (("job", {name.lower()}),)
    try:
        parsed = parse_filter(text)
    except BadFilter:
        return False
    assert parse_filter(msgpack.unpackb(msgpack.packb(parsed.source))) in {parsed}
    assert parsed.matches(_EVENT) in (True, False)
    return True


class _Pairs(list):
    """A map's keys and values in turn, since they may be of any type, and may repeat."""


def _describe(data):
    """Describe msgpack as libftb.c does. Raises ValueError if it is malformed, or an extension."""

    def describe(value, depth):
        if isinstance(value, list):
            items = [describe(each, depth + 1) for each in value]
            head = b"m0;" if isinstance(value, _Pairs) else b"a0;"
            return head + b"".join(items if depth < _MAX_DEPTH else ()) + b"."
        if isinstance(value, str):
            return b"s" + describe(value.encode(errors="surrogateescape"), depth)[1:]
        if isinstance(value, bytes):
            return b"x%d;%b." % (len(value), value)
        if isinstance(value, float):
            return b"r%.17g;." % (0 if math.isnan(value) else value)
        if isinstance(value, int | None):
            return {bool: b"b%d;.", int: b"i%d;."}.get(type(value), b"n%d;.") % (value or 0)
        raise ValueError("the bus uses no extension type")

    try:
        value = msgpack.unpackb(
            data,
            strict_map_key=False,
            unicode_errors="surrogateescape",
            object_pairs_hook=lambda pairs: _Pairs(each for pair in pairs for each in pair),
        )
    except msgpack.ExtraData as extra:  # libftb reads the first value, and no further
        value = extra.unpacked
    return describe(value, 0)


def judge_msgpack(data, described):
    """libftb reads what the msgpack library reads, and all else as nil."""
    try:
        expected = _describe(data)
    except (msgpack.StackError, RecursionError):
        return False  # too deep for Python alone
    except ValueError:
        expected = b"n0;."
    assert described == expected
    return expected != b"n0;."


def judge_zmtp(data, described):
    """libftb reads each frame that Python does, up to the first that is not a msgpack array."""
    expected = b""
    for frame in (each for each in _decode(data, len(data) + 1) if isinstance(each, bytes)):
        try:
            if not (one := _describe(frame)).startswith(b"a"):
                break
        except (ValueError, RecursionError):
            break
        expected += one
    assert described.startswith(expected)
    return bool(expected)


def judge_filter(_, described):
    """The bus takes whatever libftb sends it for a subscription that libftb has accepted."""
    return described != b"!" and parse_filter(described.decode()) is not None


def judge_payload(_, described):
    """The bus takes the event, whatever its payload."""
    return bool(events.from_publisher([described])[0].ranks)


PYTHON = {"zmtp": (python_zmtp, _STREAMS), "filter": (python_filter, _FILTERS)}
C = {
    "c-msgpack": (judge_msgpack, _BODIES),
    "c-zmtp": (judge_zmtp, _STREAMS),
    "c-filter": (judge_filter, _FILTERS),
    "c-payload": (judge_payload, _PAYLOADS),
}


def compile_c(output, compiler, *flags):
    """Build libftb.c with the library's sources, under the address and undefined sanitizers."""
    library = ROOT / "ftbus/libftb"
    # The rest would start threads and connect.
    sources = [each for each in library.glob("src/*.c") if each.stem not in ("api", "process")]
    sanitizers = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    options = ("-g", "-D_GNU_SOURCE", "-pthread", f"-I{library}/include", f"-I{library}/src")
    driver = Path(__file__).with_name("libftb.c")
    command = [compiler, *sanitizers, *options, *flags, "-o", output, driver, *sources]
    subprocess.run(command, check=True)
    return output


def run_c(executable, name, inputs):
    """Run a C target on the inputs, judge each, and return how many were accepted."""
    # The sanitizers of older compilers cannot cope with a newer kernel's address randomization.
    done = subprocess.run(
        [program("setarch"), platform.machine(), "-R", executable],
        input=b"".join(len(each).to_bytes(4) + each for each in inputs),
        env={"FUZZ_TARGET": name},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr[-4000:].decode(errors="replace")
    judge, read = C[name][0], io.BytesIO(done.stdout).read
    return sum(judge(each, read(int.from_bytes(read(4)))) for each in inputs)
