"""The Wireshark dissector, under tshark: on captures of the testbed, and on packets that were spoilt."""

import json
import re
import struct
from collections import Counter

import pytest

from harness import mpi, stats
from harness.capture import LAST_PORT, capturing
from harness.paths import ROOT, STAGE
from harness.process import run

SEGMENT, HELLO, CLOSE = "0", "3", "4"
FRAGMENT, GET, OFFER = "0", "3", "10"
CHUNK, GREETING, WELCOME = "0", "1", "2"
VERSION = 7
PREFERENCES = ["udp.try_heuristic_first", "tcp.try_heuristic_first", "tcp.reassemble_out_of_order"]


def dissect(file, *fields, options=()):
    """Each packet's values of these fields. Nothing but the dissector under test is loaded from a home folder."""
    script = ["-X", f"lua_script:{STAGE}/lib/wireshark/plugins/seqlane.lua", *(f"-o{it}:TRUE" for it in PREFERENCES)]
    names = ["_ws.lua.error", *(name if name.startswith(("_ws", "ip.")) else f"seqlane.{name}" for name in fields)]
    query = [
        "-Y",
        f"udp.dstport != {LAST_PORT} || tcp.len > 0",
        "-T",
        "json",
        *(word for name in names for word in ("-e", name)),
    ]
    result = run("tshark", "-n", "-r", file, *script, *options, *query, env={"HOME": str(file.parent)})
    rows = [row["_source"]["layers"] for row in json.loads(result.stdout)]
    assert "Lua" not in result.stderr
    assert not [row for row in rows if "_ws.lua.error" in row]
    return [{name.removeprefix("seqlane."): values for name, values in row.items()} for row in rows]


def values(rows, field):
    return [value for row in rows for value in row.get(field, [])]


@pytest.mark.links("udp")
def test_merged_runs_agree_with_the_senders_counters(testbed, tmp_path):
    bed, file = testbed(profile="offload"), tmp_path / "capture"
    with capturing(bed, "h1", file):
        result = mpi.run(bed, mpi.seqlane(checksum="on"), "traffic", "star", 1 << 19, 1)
    fields = ["ip.src", "kind", "chunk.length", "bulk_offset", "checksum", "bad_checksum", "malformed", "frame"]
    rows = dissect(
        file,
        *fields,
        "address.release",
        "address.ipv4",
        "address.udp",
        "address.tcp",
        "sender",
        "receiver",
        options=["-2"],
    )
    assert all("kind" in row for row in rows)
    assert len(values(rows, "checksum")) == len(values(rows, "kind"))
    assert values(rows, "malformed") == values(rows, "bad_checksum") == []
    assert max(len(row.get("bulk_offset", [])) for row in rows) > 10
    assert {SEGMENT, HELLO, CLOSE} <= set(values(rows, "kind"))
    assert {FRAGMENT, GET, OFFER} <= set(values(rows, "frame"))
    for hello in (row for row in rows if HELLO in row["kind"]):
        assert (hello["address.udp"], hello["address.tcp"]) in [(["1"], ["0"]), (["True"], ["False"])]
        assert hello["ip.src"][0] in hello["address.ipv4"]
        assert hello["address.release"] == [re.search(r"[\d.]+", run(STAGE / "bin/seqlane", "--version").stdout)[0]]

    sent = [row for row in rows if row["ip.src"] == ["10.77.0.1"]]
    lengths, counters = values(sent, "chunk.length"), stats.totals(result)[0]
    assert (len(lengths), sum(map(int, lengths))) == (counters["segments_sent"], counters["bytes_sent"])
    answers = [row for row in rows if row not in sent]
    # Only a Hello names a process, and one that is greeted first may send none.
    first, second = (
        {*values(own, "sender"), *values(other, "receiver")} for own, other in [(sent, answers), (answers, sent)]
    )
    assert first <= {"rank 0 on h1"}
    assert second <= {"rank 1 on h2"}
    assert first or second


@pytest.mark.parametrize(
    ("profile", "checksum"),
    [
        pytest.param("offload", "off", marks=pytest.mark.links("auto"), id="both_links"),
        pytest.param("wire", "on", marks=pytest.mark.links("tcp"), id="tcp_alone"),
    ],
)
def test_records_agree_with_the_senders_counters(testbed, tmp_path, links, profile, checksum):
    bed, file, size, count = testbed(profile=profile), tmp_path / "capture", 20_000, 100
    with capturing(bed, "h1", file):
        result = mpi.run(bed, mpi.seqlane(checksum=checksum), "traffic", "star", size, count)
    fields = ["ip.src", "record", "chunk.length", "frame.length", "bad_checksum", "malformed", "other_version"]
    rows = dissect(file, *fields, "address.tcp", "address.ipv4", "sender", "receiver", options=["-2"])
    assert values(rows, "malformed") == values(rows, "bad_checksum") == values(rows, "other_version") == []
    assert {CHUNK, GREETING, WELCOME} <= set(values(rows, "record"))
    for hello in (row for row in rows if GREETING in row.get("record", [])):
        assert hello["ip.src"][0] in hello["address.ipv4"]
        assert hello["address.tcp"] in (["1"], ["True"])

    sent = [row for row in rows if row["ip.src"] == ["10.77.0.1"]]
    records, counters = [row for row in sent if "record" in row], stats.totals(result)[0]
    assert sum(map(int, values(records, "chunk.length"))) == counters["tcp_bytes_sent"] > 0
    assert sum(map(int, values(sent, "chunk.length"))) == counters["bytes_sent"]
    names = set(values(records, "sender")), set(values(records, "receiver"))
    assert names[0] <= {"rank 0 on h1"}
    assert names[1] <= {"rank 1 on h2"}
    assert any(names)
    # The stream is followed from one link to the other. A few frame headers are cut in two, or sent twice.
    messages = [length for length in values(sent, "frame.length") if size < int(length) < size + 64]
    assert len(messages) >= 0.9 * count
    assert links != "tcp" or len(messages) <= count


@pytest.mark.links("udp")
def test_frames_are_followed_through_loss(testbed, tmp_path):
    bed, file, size, count = testbed(), tmp_path / "capture", 3000, 150
    with capturing(bed, "h2", file):
        bed("loss", 5)
        mpi.run(bed, mpi.seqlane(), "traffic", "star", size, count)
        bed("mend")
    assert bed.struck("loss") > 10
    fields = ["ip.src", "frame.length", "malformed", "late", "gap", "ack.missing"]
    rows = dissect(file, *fields, options=["-2"])
    assert values(rows, "malformed") == []
    assert values(rows, "late")
    assert values(rows, "gap")
    assert any(int(missing) > 0 for missing in values(rows, "ack.missing"))
    # Each message is a fragment with a header of Open MPI's. A few frame headers are cut in two, or sent twice.
    arrived = [row for row in rows if row["ip.src"] == ["10.77.0.1"]]
    [(length, seen)] = Counter(int(length) for length in values(arrived, "frame.length") if int(length) > size).items()
    assert length < size + 64
    assert seen == pytest.approx(count, rel=0.1)


def packet(body=b"", kind=0, flags=0, offset=0, version=VERSION, excess=0):
    return struct.pack("<BBHIQQH", version << 4 | kind, flags, 0, 7, 99, offset, 26 + len(body) + excess) + body


def write_capture(file, datagrams):
    """A pcap file of raw IPv4, all to one port."""
    records = [struct.pack("<IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 101)]
    for data in datagrams:
        ip = struct.pack(">BBHIBBH8B", 0x45, 0, 28 + len(data), 0, 64, 17, 0, 10, 77, 0, 1, 10, 77, 0, 2)
        whole = ip + struct.pack(">4H", 50001, 50002, 8 + len(data), 0) + data
        records.append(struct.pack("<4I", 0, 0, len(whole), len(whole)) + whole)
    file.write_bytes(b"".join(records))
    return file


@pytest.mark.bears_load
def test_each_flaw_is_named(tmp_path):
    ack = struct.pack("<IHIIQIIHBB", 20, 0, 0, 0, 0, 0, 0, 0, 0, 2) + struct.pack("<4H", 0, 3, 2, 5)
    cases = [
        (b"not seqlane's, and longer than its header", None),
        (packet(version=4), "Wire version 4, and this dissector reads 7"),
        (packet(ack, kind=1, flags=0x10), "The ACK shows a gap"),
        (packet(ack[:-1], kind=1, flags=0x10), "Malformed packet: it ends inside the field ack.count"),
        (packet(excess=1), "Malformed packet: it has 26 bytes, and says 27"),
        (packet(kind=7), "Malformed packet: it is of the unknown kind 7"),
        (packet()[:9], "Malformed packet: it ends inside the field key"),
        (packet(bytes(4), flags=0x80), "Wrong checksum"),
        (packet(b"\x0f"), "Malformed packet: a frame is of the unknown kind 15"),
    ]
    rows = dissect(write_capture(tmp_path / "capture", [data for data, _ in cases]), "version", "_ws.expert.message")
    assert [row.get("_ws.expert.message", [None]) for row in rows] == [[message] for _, message in cases]
    assert ["version" in row for row in rows] == [message is not None for _, message in cases]


def record(body=b"", kind=0, flags=0, offset=0, extra=b"", version=VERSION):
    header = struct.pack("<BBHIQQQIII", version << 4 | kind, flags, len(extra), len(body), offset, 5, 0, 6, 0, 0)
    return header + extra + body


def dissect_connection(tmp_path, segments, *fields):
    """One direction of a connection, after its Welcome."""
    dump = "".join(f"0 {data.hex(' ')}\n" for data in [record(bytes(8), kind=2), *segments])
    (tmp_path / "dump").write_text(dump)
    run("text2pcap", "-T", "50001,50002", tmp_path / "dump", tmp_path / "capture")
    return dissect(tmp_path / "capture", *fields)[1:]


@pytest.mark.bears_load
def test_records_are_read_however_tcp_cuts_them(tmp_path):
    ack = b"\x21" + struct.pack("<IHIIQIIHBB", 20, 0, 0, 0, 0, 0, 0, 0, 0, 0)
    fragment = struct.pack("<BBH", 0, 7, 100) + bytes(100)
    stream = record(fragment, flags=16, extra=ack + bytes(5)) + record(bytes(50), offset=1 << 63 | 9, extra=bytes(148))
    stream += record(flags=2) + record(kind=4)
    fields = ["record", "frame.tag", "bulk_offset", "chunk.length", "ack.largest", "record.senders_rail", "malformed"]
    for step in 7, 100, len(stream):
        rows = dissect_connection(tmp_path, [stream[at : at + step] for at in range(0, len(stream), step)], *fields)
        expected = [["0", "0", "0", "4"], ["7"], ["9"], ["104", "50"], ["20"], ["2"], []]
        assert [values(rows, field) for field in fields] == expected


@pytest.mark.bears_load
def test_each_flaw_of_a_record_is_named(tmp_path):
    cases = [
        (record(version=4), "Wire version 4, and this dissector reads 7"),
        (record(kind=9), "Malformed packet: it is a record of the unknown kind 9"),
        (record(bytes(4), kind=1), "Malformed packet: it ends inside the field key"),
        (record(bytes(40), flags=16, extra=bytes(3)), "Malformed packet: it ends inside the field ack.largest"),
        (record(extra=bytes(300)), "Malformed packet: it is a record that is too long"),
        (record(flags=8), "Wrong checksum"),
    ]
    rows = dissect_connection(tmp_path, [data for data, _ in cases], "_ws.expert.message")
    assert values(rows, "_ws.expert.message") == [message for _, message in cases]


@pytest.mark.bears_load
def test_a_frame_is_found_behind_a_cut_header_and_a_late_chunk(tmp_path):
    stream = b"".join(struct.pack("<BBH", 0, tag, 10) + bytes(10) for tag in (1, 2, 3, 4))
    chunks = [packet(stream[start:stop], offset=start) for start, stop in [(0, 16), (30, 56), (16, 30)]]
    rows = dissect(write_capture(tmp_path / "capture", chunks), "frame", "frame.tag", options=["-2"])
    assert [row.get("frame.tag") for row in rows] == [["1"], ["4"], None]
    assert [len(row["frame"]) for row in rows] == [2, 1, 1]


@pytest.mark.parametrize("link", [pytest.param(link, marks=pytest.mark.links(link)) for link in ("udp", "tcp")])
def test_no_truncation_or_flipped_bit_breaks_the_dissector(testbed, tmp_path, link):
    bed, file = testbed(), tmp_path / "capture"
    with capturing(bed, "h1", file):
        mpi.run(bed, mpi.seqlane(), "traffic", "star", 100_000, 1)
    for index, damage in enumerate([("-E", 0.02, "--seed", 1, "-o", 42), ("-s", 75), ("-s", 130)]):
        damaged = tmp_path / f"damaged{index}"
        run("editcap", *damage, file, damaged)
        rows = dissect(damaged, "malformed", "cut_short")
        # A damaged connection may never be recognised, or lose its place. `dissect` has looked for Lua's errors.
        if link == "udp":
            assert values(rows, "malformed" if index == 0 else "cut_short")
            assert index == 0 or not values(rows, "malformed")
        elif index == 2:
            assert values(rows, "cut_short")


def test_update_is_read_to_its_end(tmp_path):
    update, done = struct.pack("<3B4Q", 4, 5, 130, 1, 2, 3, 4), struct.pack("<BQ", 6, 9)
    (row,) = dissect(write_capture(tmp_path / "capture", [packet(update + done)]), "frame", "frame.value")
    assert [row["frame"], row["frame.value"]] == [["4", "6"], ["3", "9"]]


@pytest.mark.repeat
@pytest.mark.parametrize("link", [pytest.param(link, marks=pytest.mark.links(link)) for link in ("udp", "tcp")])
def test_all_of_a_job_with_a_key_is_shown_as_sealed(testbed, tmp_path, key_file, link):
    bed, file = testbed(profile="offload"), tmp_path / "capture"
    with capturing(bed, "h1", file):
        result = mpi.run(bed, mpi.seqlane(key_file=key_file), "traffic", "star", 300_000, 1)
    fields = ["ip.src", "sealed", "sealed.length", "kind", "chunk", "frame"]
    rows = dissect(file, *fields, "malformed", "bad_checksum", options=["-2"])
    assert values(rows, "chunk") == values(rows, "frame") == []
    assert values(rows, "malformed") == values(rows, "bad_checksum") == []
    sent = sum(map(int, values([row for row in rows if row["ip.src"] == ["10.77.0.1"]], "sealed.length")))
    assert 1 <= sent / stats.totals(result)[0]["bytes_sent"] < 1.2
    if link == "udp":
        assert len(values(rows, "sealed")) == len(values(rows, "kind")) >= len(rows)
        assert {SEGMENT, HELLO, CLOSE} <= set(values(rows, "kind"))


@pytest.mark.bears_load
def test_the_manuals_sealed_vectors_are_read(tmp_path):
    vectors = dict(re.findall(r"^\| ([^|]+) \| `(\w+)` \|$", (ROOT / "docs/internals/encryption.md").read_text(), re.M))
    second, call = (bytes.fromhex(vectors[name]) for name in ("sealed as its second", "call"))
    fields = ["sealed.key_number", "sealed.count", "sealed.length", "_ws.expert.message"]
    rows = dissect(write_capture(tmp_path / "packets", [second, packet(bytes(23), kind=8)]), *fields)
    assert [values(rows, field) for field in fields[:3]] == [["5", "0"], ["1", "0"], ["4"]]
    assert values(rows, fields[3]) == ["Malformed packet: it is too short to be sealed"]
    rows = dissect_connection(tmp_path, [call[:9], call[9:] + call, call[:12] + b"\x07" + call[13:]], *fields)
    assert [values(rows, field) for field in fields] == [["6", "6", "7"], [], ["4", "4"], ["Wrong checksum"]]
