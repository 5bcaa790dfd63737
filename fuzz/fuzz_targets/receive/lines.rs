//! A TCP link whose every connection has the fuzzer at its other end.

use std::cell::RefCell;
use std::rc::Rc;

use seqlane::link::{Call, Connector, Ending, NO_OWNER, NoDescriptor, Place, Ready, Room, Socket, Status};
use seqlane::protocol::Memory;
use seqlane::wire::{Record, RecordKind};

use crate::Span;

#[derive(Default)]
pub struct Line {
    pub input: Vec<u8>,
    pub ending: Option<Ending>,
    /// How many more bytes it takes.
    pub room: usize,
    pub status: Status,
    /// `None` before it is accepted, and after it is closed.
    owner: Option<u64>,
    awaits_room: bool,
    /// The start of a record that the transport is writing, and how much of a chunk it has yet to write.
    output: Vec<u8>,
    streamed: usize,
}

#[derive(Default)]
pub struct Exchange {
    lines: Vec<Line>,
    unaccepted: Vec<usize>,
    /// 0 is none, and 3 no descriptor at all.
    pub shortage: u8,
    is_paused: bool,
    /// How far the records that were written go, in the stream and in bulk.
    pub posted: [u64; 2],
}

impl Exchange {
    fn add(&mut self, line: Line) -> usize {
        self.lines.push(Line { room: 1 << 16, ..line });
        self.lines.len() - 1
    }

    pub fn call(&mut self, input: Vec<u8>) {
        let index = self.add(Line { input, ..Line::default() });
        self.unaccepted.push(index);
    }

    /// Counts back from the latest, among those that are open.
    pub fn line(&mut self, age: u8) -> Option<&mut Line> {
        self.lines.iter_mut().rev().filter(|line| line.owner.is_some()).nth(usize::from(age % 3))
    }
}

#[derive(Clone, Default)]
pub struct Lines(pub Rc<RefCell<Exchange>>);

pub struct Plug(Lines, usize);

impl Connector<Span> for Lines {
    type Socket = Plug;

    fn room(&mut self) -> Room {
        [Room::Ample, Room::Scarce, Room::None, Room::None][usize::from(self.0.borrow().shortage)]
    }

    fn connect(&mut self, Call { owner, .. }: Call) -> Result<Plug, Ending> {
        let mut exchange = self.0.borrow_mut();
        if exchange.shortage == 3 {
            return Err(Ending::Failed(24));
        }
        Ok(Plug(self.clone(), exchange.add(Line { owner: Some(owner), ..Line::default() })))
    }

    fn accept(&mut self) -> Result<Option<(Plug, usize)>, NoDescriptor> {
        let mut exchange = self.0.borrow_mut();
        exchange.is_paused = exchange.shortage == 3;
        if exchange.is_paused {
            return Err(NoDescriptor);
        }
        let Some(index) = exchange.unaccepted.pop() else { return Ok(None) };
        exchange.lines[index].owner = Some(NO_OWNER);
        Ok(Some((Plug(self.clone(), index), index % 2)))
    }

    fn poll(&mut self, ready: &mut Vec<Ready>) {
        let exchange = self.0.borrow();
        if !exchange.unaccepted.is_empty() && !exchange.is_paused {
            ready.push(Ready { owner: NO_OWNER, can_read: true, can_write: false });
        }
        ready.extend(exchange.lines.iter().filter_map(|line| {
            let can_read = !line.input.is_empty() || line.ending.is_some();
            let can_write = line.awaits_room && line.room > 0;
            (can_read || can_write).then_some(Ready { owner: line.owner?, can_read, can_write })
        }));
    }
}

impl Socket<Span> for Plug {
    fn set_owner(&mut self, owner: u64) {
        self.0.0.borrow_mut().lines[self.1].owner = Some(owner);
    }

    /// All that is written must be sound records.
    fn write(&mut self, parts: &[&[u8]]) -> Result<usize, Ending> {
        let Exchange { lines, posted, .. } = &mut *self.0.0.borrow_mut();
        let (line, bytes) = (&mut lines[self.1], parts.concat());
        line.ending.map_or(Ok(()), Err)?;
        let written = bytes.len().min(line.room);
        (line.room, line.awaits_room) = (line.room - written, written < bytes.len());
        line.output.extend(&bytes[..written]);
        loop {
            line.streamed -= line.output.drain(..line.streamed.min(line.output.len())).len();
            let needed = Record::needed(&line.output).unwrap();
            let Some(bytes) = line.output.get(..needed) else { return Ok(written) };
            let Record { header, body, streamed_len, .. } = Record::parse(bytes).unwrap();
            if header.kind == RecordKind::Chunk {
                let posted = &mut posted[usize::from(header.offset.is_bulk())];
                *posted = (header.offset.0 + body.len() as u64 + u64::from(streamed_len)).max(*posted);
            }
            line.streamed = needed + streamed_len as usize;
        }
    }

    fn read(&mut self, place: Option<Place<'_, Span>>, rest: &mut [u8]) -> Result<usize, Ending> {
        let (line, room) = (&mut self.0.0.borrow_mut().lines[self.1], place.as_ref().map_or(0, Place::size));
        if line.input.is_empty() {
            return line.ending.map_or(Ok(0), Err);
        }
        let len = line.input.len().min(room + rest.len());
        let (placed, beyond) = line.input[..len].split_at(len.min(room));
        match place {
            // The kernel may write to all of a place, so all of it must be allowed.
            Some(Place::Memory(memory, range)) => memory.write(range.start, &vec![0; room]),
            Some(Place::Bytes(place)) => place[..placed.len()].copy_from_slice(placed),
            Some(Place::Append(place, _)) => {
                assert!(place.capacity() - place.len() >= room);
                place.extend_from_slice(placed);
            }
            None => {}
        }
        rest[..beyond.len()].copy_from_slice(beyond);
        Ok(line.input.drain(..len).len())
    }

    fn status(&self) -> Status {
        self.0.0.borrow().lines[self.1].status
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        self.0.0.borrow_mut().lines[self.1] = Line::default();
    }
}
