-- A Wireshark dissector for seqlane's packets and records, as in docs/internals/wire.md.
-- docs/wireshark.md is its manual.

local VERSION = 7
local HEADER_LEN, LENGTH_AT, CHECKSUM_LEN = 26, 24, 4
local HAS_ACK, HAS_CHECKSUM, HAS_BULK = 0x10, 0x80, 0x80
local HAS_RELEASE = 0x02
local SEGMENT, HELLO = 0, 3
local KINDS = { [0] = "Segment", "Ack", "Padding", "Hello", "Close" }
local RECORD_HEADER_LEN, LONGEST_EXTRA, LARGEST_WHOLE_BODY = 44, 299, 65536
local RECORD_HAS_CHECKSUMS, RECORD_HAS_ACK = 0x08, 0x10
local RECORD_CHUNK, RECORD_HELLO, RECORD_WELCOME = 0, 1, 2
local RECORDS = { [0] = "Chunk", "Hello", "Welcome", "Decline", "Close" }
-- Added to a packet's kind, and the kind of a sealed record. See docs/internals/encryption.md.
local SEALED, TAG_LEN, COUNT_BITS, SEALED_HEAD_LEN, LONGEST_SEALED_TEXT = 8, 16, 23, 24, 16384
local REASONS = { "unknown region", "forbidden", "out of bounds", "misaligned" }

-- A frame's name, and the fields after its first byte. The last of them may give the length of a payload.
local FRAMES = {
    [0] = { "fragment", { "tag", 1 }, { "length", 2 }, has_payload = true },
    { "long fragment", { "tag", 1 }, { "length", 8 }, has_payload = true },
    { "put", { "region", 8 }, { "offset", 8 }, { "length", 8 }, has_payload = true },
    { "get", { "region", 8 }, { "offset", 8 }, { "length", 8 } },
    { "update", { "type", 1 }, { "operator", 1 }, { "region", 8 }, { "offset", 8 }, { "value", 8 }, { "compare", 8 } },
    { "push", { "region", 8 }, { "length", 8 }, has_payload = true },
    { "done", { "value", 8 } },
    { "withheld", { "reason", 1 }, { "start", 8 }, { "end", 8 } },
    { "refused", { "reason", 1 } },
    { "read-ahead", { "region", 8 }, { "offset", 8 }, { "length", 8 } },
    { "offer", { "region", 8 }, { "length", 8 } },
    { "retract", { "region", 8 } },
    { "taken", { "region", 8 } },
}
local FRAME_NAMES = {}
for kind, frame in pairs(FRAMES) do
    FRAME_NAMES[kind], frame.header_len = frame[1], 1
    for index = 2, #frame do frame.header_len = frame.header_len + frame[index][2] end
end

-- ---- Fields ----

local seqlane = Proto("seqlane", "seqlane")
local fields = {}
for _, field in ipairs({
    { "version", "uint8", "Version", base.DEC, nil, 0xf0 },
    { "kind", "uint8", "Kind", base.DEC, KINDS, 0x07 },
    { "rail", "uint8", "Sender's rail", base.DEC, nil, 0x0f },
    { "has_ack", "bool", "Has an ACK", 8, nil, HAS_ACK },
    { "ack_now", "bool", "ACK now", 8, nil, 0x20 },
    { "backlog", "bool", "Backlog", 8, nil, 0x40 },
    { "has_checksum", "bool", "Has a checksum", 8, nil, HAS_CHECKSUM },
    { "behind", "uint16", "Behind" },
    { "number", "uint32", "Number" },
    { "key", "uint64", "Pair's key", base.HEX },
    { "sender", "string", "Sender" },
    { "receiver", "string", "Receiver" },
    { "offset", "uint64", "Stream offset" },
    { "bulk_offset", "uint64", "Bulk offset" },
    { "length", "uint16", "Length" },
    { "checksum", "uint32", "Checksum", base.HEX },
    { "chunk", "none", "Chunk" },
    { "chunk.length", "uint32", "Length" },
    { "padding", "none", "Padding" },
    { "sealed", "none", "Sealed" },
    { "sealed.key_number", "uint64", "Key number" },
    { "sealed.count", "uint32", "Packets sealed before with this key" },
    { "sealed.length", "uint16", "Length of the cipher text" },
    { "sealed.text", "bytes", "Cipher text" },
    { "sealed.tag", "bytes", "Tag" },
    { "record", "uint8", "Record", base.DEC, RECORDS, 0x0f },
    { "record.ack_now", "bool", "ACK now", 8, nil, 0x01 },
    { "record.ping", "bool", "Ping", 8, nil, 0x02 },
    { "record.pong", "bool", "Pong", 8, nil, 0x04 },
    { "record.has_checksums", "bool", "Has checksums", 8, nil, RECORD_HAS_CHECKSUMS },
    { "record.has_ack", "bool", "Has a path's ACK", 8, nil, RECORD_HAS_ACK },
    { "record.extra_length", "uint16", "Length of the ACK and the padding" },
    { "record.length", "uint32", "Length of the body" },
    { "record.generation", "uint64", "Generation" },
    { "record.received", "uint64", "Stream received" },
    { "record.bulk_received", "uint64", "Bulk data received" },
    { "record.window", "uint32", "Window" },
    { "record.header_checksum", "uint32", "Header's checksum", base.HEX },
    { "record.senders_rail", "uint8", "Sender's rail", base.DEC, nil, 0xf0 },
    { "record.receivers_rail", "uint8", "Receiver's rail", base.DEC, nil, 0x0f },
    { "record.answered", "bool", "The receiver has answered before", 8, nil, 0x01 },
    { "record.needed", "bool", "The connection is needed", 8, nil, 0x02 },
    { "ack", "none", "ACK" },
    { "ack.largest", "uint32", "Largest" },
    { "ack.latest_below", "uint16", "Latest arrival, below the largest" },
    { "ack.delay", "uint32", "Delay (ns)" },
    { "ack.arrived_at", "uint32", "Arrival time (ns)" },
    { "ack.received", "uint64", "Stream received" },
    { "ack.window", "uint32", "Window" },
    { "ack.credit", "uint32", "Credit" },
    { "ack.marks", "uint16", "ECN marks" },
    { "ack.reordered", "bool", "Reordered", 8, nil, 0x01 },
    { "ack.crowd", "uint8", "Crowd (log 2)", base.DEC, nil, 0xfe },
    { "ack.ranges", "uint8", "Ranges", base.DEC, nil, 0x7f },
    { "ack.bulk_received", "uint64", "Bulk data received" },
    { "ack.range", "none", "Range" },
    { "ack.missing", "uint16", "Missing above it" },
    { "ack.count", "uint16", "Received" },
    { "address", "none", "Address" },
    { "address.version", "uint8", "Version" },
    { "address.key", "uint64", "Key", base.HEX },
    { "address.host", "uint64", "Host", base.HEX },
    { "address.rank", "uint32", "Rank" },
    { "address.checksum", "bool", "Wants checksums", 8, nil, 0x01 },
    { "address.udp", "bool", "Uses UDP", 8, nil, 0x04 },
    { "address.tcp", "bool", "Uses TCP", 8, nil, 0x08 },
    { "address.release", "string", "Release" },
    { "address.label", "string", "Label" },
    { "address.rail", "none", "Rail" },
    { "address.interface", "uint8", "Interface" },
    { "address.max_datagram", "uint16", "Largest datagram" },
    { "address.ipv4", "ipv4", "IPv4 address" },
    { "address.ipv6", "ipv6", "IPv6 address" },
    { "address.port", "uint16", "Port" },
    { "address.name", "bytes", "Provider's name" },
    { "frame", "uint8", "Frame", base.DEC, FRAME_NAMES },
    { "frame.tag", "uint8", "Tag" },
    { "frame.length", "uint64", "Length" },
    { "frame.region", "uint64", "Region key", base.HEX },
    { "frame.offset", "uint64", "Offset" },
    { "frame.type", "uint8", "Type" },
    { "frame.operator", "uint8", "Operator", base.HEX },
    { "frame.compare", "uint64", "Compare" },
    { "frame.value", "uint64", "Value" },
    { "frame.reason", "uint8", "Reason", base.DEC, REASONS },
    { "frame.start", "uint64", "Start", base.HEX },
    { "frame.end", "uint64", "End", base.HEX },
    { "frame.payload", "bytes", "Payload" },
}) do
    fields[field[1]] = ProtoField[field[2]]("seqlane." .. field[1], field[3], field[4], field[5], field[6])
end
seqlane.fields = fields

local experts, titles = {}, {}
for name, note in pairs({
    malformed = { "Malformed packet", expert.group.MALFORMED, expert.severity.ERROR },
    bad_checksum = { "Wrong checksum", expert.group.CHECKSUM, expert.severity.ERROR },
    other_version = { "Another wire version", expert.group.UNDECODED, expert.severity.WARN },
    cut_short = { "The capture holds only the start of this packet", expert.group.UNDECODED, expert.severity.NOTE },
    late = { "Resent, or overtaken by a later chunk", expert.group.SEQUENCE, expert.severity.NOTE },
    gap = { "The ACK shows a gap", expert.group.SEQUENCE, expert.severity.NOTE },
}) do
    experts[name], titles[name] = ProtoExpert.new("seqlane." .. name, note[1], note[2], note[3]), note[1]
end
seqlane.experts = experts

-- ---- What is remembered between packets ----

-- By a pair's key, which differs for the two directions.
local streams, ends
-- By a process's key.
local labels
-- The first frame that went to each address and port.
local first_to
-- By one direction of a connection: its key, from the Hello or the Welcome.
local keys
-- By frame and place in it.
local late

function seqlane.init()
    streams, ends, labels, first_to, keys, late = {}, {}, {}, {}, {}, {}
end

-- Frames are found by following a stream from its start. Chunks that are ahead wait for those that were lost.
local Stream = {}
Stream.__index = Stream
local BLOCK, LONGEST_LEAD = 1024, 16 * 1024 * 1024

local function stream_of(key)
    streams[key] = streams[key] or setmetatable({ next_frame = 0, chunks = {}, starts = {}, highest = {} }, Stream)
    return streams[key]
end

local function block_of(offset)
    return math.floor(offset / BLOCK)
end

local function append(lists, index, item)
    lists[index] = lists[index] or {}
    table.insert(lists[index], item)
end

function Stream:byte(offset)
    for _, chunk in ipairs(self.chunks[block_of(offset)] or {}) do
        if offset >= chunk.offset and offset < chunk.offset + #chunk.bytes then
            return chunk.bytes:byte(offset - chunk.offset + 1)
        end
    end
end

-- The length of the next frame with its payload, if that can be told yet.
function Stream:next_frame_len()
    local frame, payload = FRAMES[self:byte(self.next_frame) or -1], 0
    if not frame then return end
    for back = 1, frame.has_payload and frame[#frame][2] or 0 do
        local byte = self:byte(self.next_frame + frame.header_len - back)
        if not byte then return end
        payload = payload * 256.0 + byte
    end
    return frame.header_len + payload
end

function Stream:add(offset, bytes)
    if offset + #bytes <= self.next_frame or offset > self.next_frame + LONGEST_LEAD then return end
    local chunk = { offset = offset, bytes = bytes }
    for block = block_of(math.max(offset, self.next_frame)), block_of(offset + #bytes - 1) do
        append(self.chunks, block, chunk)
    end
    for len in self.next_frame_len, self do
        local start = self.next_frame
        append(self.starts, block_of(start), start)
        self.next_frame = start + len
        local passed = start + math.min(len, 2 * LONGEST_LEAD)
        for block = block_of(start), block_of(passed) - 1 do self.chunks[block] = nil end
    end
end

function Stream:first_start(offset, len)
    for block = block_of(offset), block_of(offset + len) do
        for _, start in ipairs(self.starts[block] or {}) do
            if start >= offset then return start end
        end
    end
    return self.next_frame >= offset and self.next_frame or nil
end

-- ---- One packet ----

-- Reads a packet from front to back. Going past its end raises an error that names an expert item.
local Packet = {}
Packet.__index = Packet

local function malformed(why)
    error({ expert = "malformed", text = "Malformed packet: " .. why })
end

function Packet:take(len, what)
    if self.at + len > self.stop then malformed("it ends inside the field " .. what) end
    if self.at + len > self.tvb:len() then error({ expert = "cut_short" }) end
    self.at = self.at + len
    return self.tvb(self.at - len, len)
end

-- Adds the next `len` bytes to `tree`, as each of the named fields.
function Packet:show(tree, len, ...)
    local range = self:take(len, (...))
    for _, name in ipairs({ ... }) do tree:add_le(fields[name], range) end
    return range
end

-- What the capture has of the rest, or nil.
function Packet:rest()
    local len = math.min(self.stop, self.tvb:len()) - self.at
    return len > 0 and self.tvb(self.at, len) or nil
end

-- Shows a group of fields under one item.
function Packet:group(tree, name, show)
    local start, item = self.at, tree:add(fields[name], self.tvb(self.at, 0))
    show(self, item)
    item:set_len(self.at - start)
end

local function bulk_offset(offset)
    return UInt64(offset:lower(), offset:higher() % 0x80000000)
end

local function show_ack(packet, tree)
    local largest = packet:show(tree, 4, "ack.largest"):le_uint()
    for _, field in ipairs({
        { 2, "latest_below" }, { 4, "delay" }, { 4, "arrived_at" }, { 8, "received" },
        { 4, "window" }, { 4, "credit" }, { 2, "marks" },
    }) do
        packet:show(tree, field[1], "ack." .. field[2])
    end
    packet:show(tree, 1, "ack.reordered", "ack.crowd")
    local count, above = packet:show(tree, 1, "ack.ranges"):uint(), largest + 1
    if count >= HAS_BULK then
        local range = packet:take(8, "ack.bulk_received")
        tree:add(fields["ack.bulk_received"], range, bulk_offset(range:le_uint64()))
    end
    for _ = 1, count % HAS_BULK do
        packet:group(tree, "ack.range", function(_, item)
            local stop = above - packet:show(item, 2, "ack.missing"):le_uint()
            above = stop - packet:show(item, 2, "ack.count"):le_uint()
            item:append_text(string.format(": %.0f to %.0f", above % 2 ^ 32, (stop - 1) % 2 ^ 32))
        end)
    end
    if count % HAS_BULK > 1 then tree:add_proto_expert_info(experts.gap) end
    packet:say(string.format("ack=%.0f", largest))
end

local function show_rail(packet, tree)
    packet:show(tree, 1, "address.interface")
    packet:show(tree, 2, "address.max_datagram")
    local kind = packet:take(1, "address.rail"):uint()
    if kind == 4 or kind == 6 then
        tree:add(fields["address.ipv" .. kind], packet:take(kind == 4 and 4 or 16, "address.rail"))
        packet:show(tree, 2, "address.port")
    elseif kind == 0 then
        packet:show(tree, packet:take(1, "address.name"):uint(), "address.name")
    else
        malformed("a rail is of the unknown kind " .. kind)
    end
end

local function show_address(packet, tree)
    packet:show(tree, 1, "address.version")
    local sender = packet:show(tree, 8, "address.key"):le_uint64()
    packet:show(tree, 8, "address.host")
    packet:show(tree, 4, "address.rank")
    local flags = packet:show(tree, 1, "address.checksum", "address.udp", "address.tcp"):uint()
    local range = packet:take(packet:take(1, "address.label"):uint(), "address.label")
    local label = range:string(ENC_UTF_8)
    tree:add(fields["address.label"], range, label)
    if bit.band(flags, HAS_RELEASE) ~= 0 then
        range = packet:take(3, "address.release")
        tree:add(fields["address.release"], range, string.format("%d.%d.%d", range:raw():byte(1, 3)))
    end
    for _ = 1, packet:take(1, "address.rail"):uint() do packet:group(tree, "address.rail", show_rail) end
    packet:say("from " .. label)

    local receiver = packet.key:bxor(sender:rol(1))
    labels[sender:tohex()] = label
    ends[packet.key:tohex()] = { sender = sender:tohex(), receiver = receiver:tohex() }
    ends[sender:bxor(receiver:rol(1)):tohex()] = { sender = receiver:tohex(), receiver = sender:tohex() }
end

local function show_frames(packet, tree)
    while packet:rest() do
        local start, range = packet.at, packet:take(1, "frame")
        local frame, item = FRAMES[range:uint()], tree:add(fields.frame, range)
        if not frame then malformed("a frame is of the unknown kind " .. range:uint()) end
        packet.frames = packet.frames + 1
        if packet.frames <= 3 then packet:say("[" .. frame[1] .. "]") end
        -- The rest of the header is in the next chunk.
        if start + frame.header_len > packet.stop then return end
        for index = 2, #frame do range = packet:show(item, frame[index][2], "frame." .. frame[index][1]) end
        if frame.has_payload and packet:rest() then
            packet:show(item, math.min(range:le_uint64():tonumber(), packet:rest():len()), "frame.payload")
        end
        item:set_len(packet.at - start)
    end
end

local function direction(pinfo)
    return table.concat({ tostring(pinfo.src), pinfo.src_port, tostring(pinfo.dst), pinfo.dst_port }, " ")
end

local function show_chunk(packet, tree, offset, is_bulk)
    local len, bytes = packet.stop - packet.at, packet:rest()
    local stream = stream_of(packet.key and packet.key:tohex() or direction(packet.pinfo))
    local item = tree:add(fields.chunk, bytes or packet.tvb(0, 0))
    local place = string.format("%d:%d:%.0f", packet.pinfo.number, packet.at, offset)
    item:add(fields["chunk.length"], len):set_generated()
    packet:say(string.format("%s=%.0f len=%d", is_bulk and "bulk" or "offset", offset, len))
    if not packet.pinfo.visited and not packet.pinfo.in_error_pkt then
        local highest = stream.highest[is_bulk] or 0
        late[place], stream.highest[is_bulk] = offset < highest or nil, math.max(highest, offset + len)
        if bytes and not is_bulk then stream:add(offset, bytes:raw()) end
    end
    if late[place] then item:add_proto_expert_info(experts.late) end
    local start = not is_bulk and stream:first_start(offset, len)
    if start and start < offset + len then
        packet.at = packet.at + math.floor(start - offset)
        show_frames(packet, item)
    end
end

local CRC_TABLE = {}
for byte = 0, 255 do
    local crc = byte
    for _ = 1, 8 do crc = bit.bxor(bit.rshift(crc, 1), crc % 2 == 1 and 0x82f63b78 or 0) end
    CRC_TABLE[byte] = crc
end

local function crc32c(bytes)
    local crc = -1
    for index = 1, #bytes do
        crc = bit.bxor(CRC_TABLE[bit.band(bit.bxor(crc, bytes:byte(index)), 0xff)], bit.rshift(crc, 8))
    end
    return bit.bnot(crc) % 2 ^ 32
end

local function show_checksum(packet, tree)
    local header = packet.tvb:raw(packet.at - HEADER_LEN, HEADER_LEN)
    local stated = packet:show(tree, CHECKSUM_LEN, "checksum")
    local rest = packet:rest()
    if packet.stop <= packet.tvb:len() and stated:le_uint() ~= crc32c(header .. (rest and rest:raw() or "")) then
        error({ expert = "bad_checksum" })
    end
end

function Packet:say(text)
    table.insert(self.summary, text)
end

-- Returns the first byte, whose other half is the kind.
local function show_version(packet, tree)
    local first = packet:show(tree, 1, "version")
    if first:bitfield(0, 4) ~= VERSION then
        local text = string.format("Wire version %d, and this dissector reads %d", first:bitfield(0, 4), VERSION)
        error({ expert = "other_version", text = text })
    end
    return first
end

-- Returns a chunk's offset, and whether it is one of bulk data.
local function show_offset(packet, tree)
    local range = packet:take(8, "offset")
    local is_bulk, offset = range:le_uint64():higher() >= 0x80000000, bulk_offset(range:le_uint64())
    tree:add(is_bulk and fields.bulk_offset or fields.offset, range, offset)
    return offset:tonumber(), is_bulk
end

-- The rest of a sealed packet or record.
local function show_cipher_text(packet, tree)
    local len = packet.stop - packet.at - TAG_LEN
    if len < 0 then malformed("it is too short to be sealed") end
    tree:add(fields["sealed.length"], len):set_generated()
    packet:say("len=" .. len)
    if len > 0 then packet:show(tree, len, "sealed.text") end
    packet:show(tree, TAG_LEN, "sealed.tag")
end

local function show_sealed_packet(packet, tree)
    local range = packet:take(8, "sealed.key_number")
    tree:add(fields["sealed.key_number"], range, range:le_uint64():rshift(COUNT_BITS))
    tree:add(fields["sealed.count"], range, bit.band(range(0, 3):le_uint(), bit.lshift(1, COUNT_BITS) - 1))
    show_cipher_text(packet, tree)
end

function Packet:as_datagram(tree)
    local len = self.stop - self.at
    local first = show_version(self, tree)
    local kind, is_sealed = first:bitfield(5, 3), first:bitfield(4, 4) >= SEALED
    tree:add(fields.kind, first)
    if is_sealed then self:say("Sealed") end
    local flags = self:show(tree, 1, "rail", "has_ack", "ack_now", "backlog", "has_checksum"):uint()
    self:show(tree, 2, "behind")
    local number = self:show(tree, 4, "number"):le_uint()
    self.key = self:show(tree, 8, "key"):le_uint64()
    local offset, is_bulk = show_offset(self, tree)
    local stated_len = self:show(tree, 2, "length"):le_uint()
    if bit.band(flags, HAS_CHECKSUM) ~= 0 and not is_sealed then show_checksum(self, tree) end
    if stated_len ~= len then malformed(string.format("it has %d bytes, and says %d", len, stated_len)) end
    if not KINDS[kind] then malformed("it is of the unknown kind " .. kind) end

    self:say(KINDS[kind] == "Ack" and "Ack" or string.format("%s %.0f", KINDS[kind], number))
    if is_sealed then return self:group(tree, "sealed", show_sealed_packet) end
    if bit.band(flags, HAS_ACK) ~= 0 then self:group(tree, "ack", show_ack) end
    if kind == HELLO then
        self:group(tree, "address", show_address)
    elseif kind == SEGMENT and self.at < self.stop then
        show_chunk(self, tree, offset, is_bulk)
    elseif kind == SEGMENT then
        self:say("probe")
    elseif self:rest() then
        tree:add(fields.padding, self:rest())
    end
end

local function is_sealed_record(tvb, start)
    return tvb(start, 1):uint() == VERSION * 16 + SEALED
end

local function record_header_len(tvb, start)
    return is_sealed_record(tvb, start) and SEALED_HEAD_LEN or RECORD_HEADER_LEN
end

-- The length of the record whose header is at `start`, or nil if that is no sound header.
local function record_len(tvb, start)
    if is_sealed_record(tvb, start) then
        local len = tvb(start + 2, 2):le_uint()
        return len <= LONGEST_SEALED_TEXT and SEALED_HEAD_LEN + len + TAG_LEN or nil
    end
    local version, kind = tvb(start, 1):bitfield(0, 4), tvb(start, 1):bitfield(4, 4)
    local flags, extra_len, len = tvb(start + 1, 1):uint(), tvb(start + 2, 2):le_uint(), tvb(start + 4, 4):le_uint()
    local is_streamed = kind == RECORD_CHUNK and bit.band(flags, RECORD_HAS_CHECKSUMS) == 0
    local fits = extra_len <= LONGEST_EXTRA and (is_streamed or len <= LARGEST_WHOLE_BODY)
    return version == VERSION and RECORDS[kind] and fits and RECORD_HEADER_LEN + extra_len + len or nil
end

local function show_path_ack(packet, tree)
    packet:show(tree, 1, "record.senders_rail", "record.receivers_rail")
    show_ack(packet, tree)
end

local function show_greeting(packet, tree, kind)
    packet.key = packet:show(tree, 8, "key"):le_uint64()
    keys[direction(packet.pinfo)] = packet.key
    if kind == RECORD_HELLO then
        packet:show(tree, 1, "record.answered", "record.needed")
        packet:group(tree, "address", show_address)
    end
end

function Packet:as_sealed_record(tree)
    local start = self.at
    show_version(self, tree)
    self:say("Sealed record")
    self:group(tree, "sealed", function(_, item)
        self:take(3, "sealed.length")
        self:show(item, 8, "key")
        self:show(item, 8, "sealed.key_number")
        local stated = self:show(item, CHECKSUM_LEN, "record.header_checksum"):le_uint()
        if stated ~= crc32c(self.tvb:raw(start, SEALED_HEAD_LEN - CHECKSUM_LEN)) then
            error({ expert = "bad_checksum" })
        end
        if not record_len(self.tvb, start) then malformed("it is a record that is too long") end
        show_cipher_text(self, item)
    end)
end

function Packet:as_record(tree)
    self.key = keys[direction(self.pinfo)]
    local start, first = self.at, show_version(self, tree)
    local kind = first:bitfield(4, 4)
    tree:add(fields.record, first)
    local flags = self:show(tree, 1, "record.ack_now", "record.ping", "record.pong", "record.has_checksums",
        "record.has_ack"):uint()
    local extra_len = self:show(tree, 2, "record.extra_length"):le_uint()
    local len = self:show(tree, 4, "record.length"):le_uint()
    local offset, is_bulk
    if kind == RECORD_HELLO then
        self:show(tree, 8, "record.generation")
    else
        offset, is_bulk = show_offset(self, tree)
    end
    local received = self:show(tree, 8, "record.received"):le_uint64()
    local range = self:take(8, "record.bulk_received")
    tree:add(fields["record.bulk_received"], range, bulk_offset(range:le_uint64()))
    self:show(tree, 4, "record.window")
    local of_rest = self:show(tree, CHECKSUM_LEN, "checksum"):le_uint()
    local of_header = self:show(tree, CHECKSUM_LEN, "record.header_checksum"):le_uint()
    if bit.band(flags, RECORD_HAS_CHECKSUMS) ~= 0 then
        local rest = self:rest()
        if of_header ~= crc32c(self.tvb:raw(start, RECORD_HEADER_LEN - CHECKSUM_LEN))
            or self.stop <= self.tvb:len() and of_rest ~= crc32c(rest and rest:raw() or "") then
            error({ expert = "bad_checksum" })
        end
    end
    if not RECORDS[kind] then malformed("it is a record of the unknown kind " .. kind) end
    if not record_len(self.tvb, start) then malformed("it is a record that is too long") end

    self:say(string.format("%s received=%s", RECORDS[kind], tostring(received)))
    local stop = self.stop
    self.stop = self.at + extra_len
    if bit.band(flags, RECORD_HAS_ACK) ~= 0 then self:group(tree, "ack", show_path_ack) end
    if self.at < self.stop then tree:add(fields.padding, self:take(self.stop - self.at, "padding")) end
    self.stop = stop
    if kind == RECORD_HELLO or kind == RECORD_WELCOME then
        show_greeting(self, tree, kind)
    elseif kind == RECORD_CHUNK and len > 0 then
        show_chunk(self, tree, offset, is_bulk)
    end
end

-- `read` is one of the three above. Returns a summary for the Info column.
local function dissect_packet(read, tvb, pinfo, root, start, stop)
    local packet = setmetatable({ tvb = tvb, pinfo = pinfo, at = start, stop = stop, summary = {}, frames = 0 }, Packet)
    local tree = root:add(seqlane, tvb(start, math.min(stop, tvb:len()) - start))
    local is_sound, problem = pcall(read, packet, tree)
    if not is_sound then
        if type(problem) ~= "table" then error(problem) end
        local text = problem.text or titles[problem.expert]
        tree:add_proto_expert_info(experts[problem.expert], text)
        if problem.expert ~= "cut_short" then packet:say(text) end
    end
    for _, role in ipairs({ "sender", "receiver" }) do
        local label = packet.key and labels[(ends[packet.key:tohex()] or {})[role] or ""]
        if label then tree:add(fields[role], label):set_generated() end
    end
    local summary = table.concat(packet.summary, " ")
    tree:append_text(", " .. summary)
    return summary
end

-- ---- Datagrams ----

local function stated_len(tvb, start)
    return start + HEADER_LEN <= tvb:len() and tvb(start + LENGTH_AT, 2):le_uint() or nil
end

-- The length of each packet but the last, and whether the lengths that they state bear that out. Where the capture is
-- taken before segmentation offload or after receive offload, a datagram holds a run of packets.
local function packet_len(tvb)
    local len, total = stated_len(tvb, 0), tvb:reported_len()
    if not len or len < HEADER_LEN or len >= total then return total, len == total end
    local second = stated_len(tvb, len)
    if second == math.min(len, total - len) then return len, true end
    return not second and tvb:len() < total and len or total, false
end

local function dissect_datagram(tvb, pinfo, tree)
    local len, total, first = packet_len(tvb), tvb:reported_len(), nil
    if tvb:len() == 0 then return 0 end
    for start = 0, tvb:len() - 1, len do
        local summary = dissect_packet(Packet.as_datagram, tvb, pinfo, tree, start, math.min(start + len, total))
        first = first or summary
    end
    pinfo.cols.protocol = "seqlane"
    pinfo.cols.info = len < total and string.format("%d packets: %s, ...", math.ceil(total / len), first) or first
    return tvb:len()
end

-- Ports vary. A datagram is ours if its lengths fit, or if it follows such a one to the same port.
seqlane:register_heuristic("udp", function(tvb, pinfo, tree)
    local destination = tostring(pinfo.dst) .. " " .. pinfo.dst_port
    if select(2, packet_len(tvb)) and KINDS[tvb(0, 1):bitfield(5, 3)] and tvb(0, 1):bitfield(0, 4) > 0 then
        first_to[destination] = first_to[destination] or pinfo.number
    end
    return pinfo.number >= (first_to[destination] or math.huge) and dissect_datagram(tvb, pinfo, tree) > 0
end)

-- ---- Connections ----

local function dissect_records(tvb, pinfo, tree)
    local start, total, summaries = 0, tvb:reported_len(), {}
    while start < tvb:len() do
        local header_len = record_header_len(tvb, start)
        local has_header = start + header_len <= tvb:len()
        local len = has_header and record_len(tvb, start)
        if pinfo.can_desegment > 0 and tvb:len() == total and (not has_header or len and start + len > total) then
            pinfo.desegment_offset = start
            pinfo.desegment_len = len and math.min(start + len - total, 0x8000000) or DESEGMENT_ONE_MORE_SEGMENT
            break
        end
        local stop = len and start + len or math.max(total, start + header_len)
        local read = is_sealed_record(tvb, start) and Packet.as_sealed_record or Packet.as_record
        table.insert(summaries, dissect_packet(read, tvb, pinfo, tree, start, stop))
        start = stop
    end
    if #summaries > 0 then
        pinfo.cols.protocol = "seqlane"
        pinfo.cols.info = #summaries > 1 and string.format("%d records: %s, ...", #summaries, summaries[1])
            or summaries[1]
    end
    return tvb:len()
end

-- A connection is ours from the first segment that is exactly one record, as its Hello is.
seqlane:register_heuristic("tcp", function(tvb, pinfo, tree)
    if tvb:len() < RECORD_HEADER_LEN or record_len(tvb, 0) ~= tvb:reported_len() then return false end
    pinfo.conversation = seqlane
    return dissect_records(tvb, pinfo, tree) > 0
end)

function seqlane.dissector(tvb, pinfo, tree)
    local PORT_OF_TCP = 2
    return (pinfo.port_type == PORT_OF_TCP and dissect_records or dissect_datagram)(tvb, pinfo, tree)
end

DissectorTable.get("udp.port"):add_for_decode_as(seqlane)
DissectorTable.get("tcp.port"):add_for_decode_as(seqlane)
