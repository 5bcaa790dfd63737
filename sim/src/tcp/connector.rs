//! A host's TCP, as the engine's second link.

use std::rc::Rc;

use seqlane::link::{Call, Connector, Ending, NoDescriptor, Place, Ready, Room, Socket, Status};
use seqlane::protocol::Memory;
use seqlane::time::Instant;

use super::EndId;
use super::kernel::End;
use crate::machine::Machine;
use crate::network::Network;
use crate::socket::port_at;

/// So many bytes of a call take the processor as long as one datagram does.
const BYTES_LIKE_A_PACKET: usize = 8 << 10;

pub struct TcpConnector(pub Rc<Machine>);

pub struct TcpSocket {
    machine: Rc<Machine>,
    id: EndId,
}

impl<M: Memory> Connector<M> for TcpConnector {
    type Socket = TcpSocket;

    fn room(&mut self) -> Room {
        self.0.kernel.borrow().room()
    }

    fn connect(&mut self, Call { rail, to, owner, is_narrow }: Call) -> Result<TcpSocket, Ending> {
        let id = self.0.in_kernel(|kernel, network, now| {
            kernel.connect(
                (self.0.ports[rail], port_at(to, network).expect("the peer is on the net")),
                is_narrow,
                now,
            )
        })?;
        let mut socket = TcpSocket { machine: self.0.clone(), id };
        Socket::<M>::set_owner(&mut socket, owner);
        Ok(socket)
    }

    fn accept(&mut self) -> Result<Option<(TcpSocket, usize)>, NoDescriptor> {
        let Some((id, port)) = self.0.in_kernel(|kernel, network, now| kernel.accept(network, now))? else {
            return Ok(None);
        };
        self.0.work_on(1, self.0.spec.receive_cost);
        let (_, rail) = self.0.network.borrow().ports[port].rail.expect("the port is a host's");
        Ok(Some((TcpSocket { machine: self.0.clone(), id }, rail)))
    }

    fn poll(&mut self, ready: &mut Vec<Ready>) {
        let found = self.0.in_kernel(|kernel, _, _| kernel.poll());
        ready.extend(&found);
        crate::meter::exempt(|| drop(found));
    }
}

impl TcpSocket {
    /// `None` once the process has gone, when nothing that its engine does has any effect.
    fn with<T>(&self, work: impl FnOnce(&mut End, &mut Network, Instant) -> T) -> Option<T> {
        self.machine.in_kernel(|kernel, network, now| {
            let id = Some(self.id).filter(|_| kernel.is_listening)?;
            kernel.with(id, network, now, |end, network| work(end, network, now))
        })
    }
}

impl<M: Memory> Socket<M> for TcpSocket {
    fn set_owner(&mut self, owner: u64) {
        self.with(|end, _, _| end.owner = owner);
    }

    fn write(&mut self, parts: &[&[u8]]) -> Result<usize, Ending> {
        let write = |end: &mut End, _: &mut Network, _| {
            let written = end.stream.write(parts)?;
            if let Some(sealing) = self.machine.spec.sealing {
                let bytes = parts.iter().copied().flatten().take(written);
                self.machine.nonces.borrow_mut().note_written(self.id, bytes, sealing.uses_of_a_key);
            }
            end.awaits_room = written < parts.iter().map(|part| part.len()).sum();
            Ok(written)
        };
        let written = self.with(write).unwrap_or(Ok(0))?;
        self.machine.work_on(written.div_ceil(BYTES_LIKE_A_PACKET), self.machine.spec.send_cost);
        Ok(written)
    }

    fn read(&mut self, place: Option<Place<'_, M>>, rest: &mut [u8]) -> Result<usize, Ending> {
        let room = place.as_ref().map_or(0, Place::size);
        let read = |end: &mut End, network: &mut Network, now| {
            let most = room + rest.len();
            assert!(most > 0, "Linux would take a read of nothing for the connection's end");
            let is_cut = self.machine.spec.cuts_reads && network.rng.bool();
            let most = if is_cut { most.min(1 << network.rng.u32(..16)) } else { most };
            end.stream.read(if is_cut { network.rng.usize(1..=most) } else { most }, network, now)
        };
        let bytes = self.with(read).unwrap_or(Ok(Vec::new()))?;
        let (placed, beyond) = bytes.split_at(room.min(bytes.len()));
        match place {
            Some(Place::Memory(memory, range)) => memory.write(range.start, placed),
            Some(Place::Bytes(place)) => place[..placed.len()].copy_from_slice(placed),
            Some(Place::Append(place, len)) => {
                assert!(place.capacity() - place.len() >= len, "the kernel would write past the vector");
                place.extend_from_slice(placed);
            }
            None => {}
        }
        rest[..beyond.len()].copy_from_slice(beyond);
        let len = bytes.len();
        self.machine.work_on(len.div_ceil(BYTES_LIKE_A_PACKET), self.machine.spec.receive_cost);
        crate::meter::exempt(|| drop(bytes));
        Ok(len)
    }

    fn status(&self) -> Status {
        self.with(|end, _, now| end.stream.status(now)).unwrap_or_default()
    }
}

impl Drop for TcpSocket {
    fn drop(&mut self) {
        self.machine.in_kernel(|kernel, network, now| kernel.close(self.id, network, now));
    }
}
