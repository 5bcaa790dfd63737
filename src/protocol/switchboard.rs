//! The transport's side of the TCP link: finds the endpoint for each connection, and keeps their number in bounds.

use super::application::{Application, Peer};
use super::connection::{Caller, Need, SocketOf};
use super::transport::Transport;
use crate::link::{Connector, NO_OWNER, Ready};
use crate::time::{Instant, NEVER};
use crate::wire::{Greeting, Record, RecordKind, SealedRecord};

impl<A: Application> Transport<A> {
    pub fn connector(&self) -> Option<&A::Connector> {
        self.shared.tcp.as_ref().map(|link| &link.connector)
    }

    /// `None` without a TCP link.
    #[inline]
    pub fn connection_count(&self) -> Option<usize> {
        self.shared.tcp.as_ref().map(|link| link.peers.len())
    }

    /// Serves each socket that is ready. Returns whether any was.
    pub fn poll_connections(&mut self, now: Instant) -> bool {
        let Some(link) = &mut self.shared.tcp else { return false };
        let mut ready = std::mem::take(&mut link.ready);
        link.connector.poll(&mut ready);
        for &Ready { owner, can_read, can_write } in ready.iter().filter(|ready| ready.owner != NO_OWNER) {
            let Some(index) = self.index_of(Peer(owner)) else { continue };
            if can_write {
                self.endpoints[index].unblock_connection();
            }
            if can_read {
                self.endpoints[index].read_connection(now, &mut self.shared);
            }
            self.mark_dirty(index);
        }
        if ready.iter().any(|ready| ready.owner == NO_OWNER) {
            self.serve_lobby(now);
        }
        let has_any = !ready.is_empty();
        ready.clear();
        self.shared.tcp.iter_mut().for_each(|link| std::mem::swap(&mut link.ready, &mut ready));
        has_any
    }

    /// Reads the only connection, without first asking whether it is ready. Returns whether anything came, or
    /// `None` if that will not do.
    #[inline]
    pub fn read_only_connection(&mut self, now: Instant) -> Option<bool> {
        let &[(peer, _)] = &self.shared.tcp.as_ref()?.peers[..] else { return None };
        let index = self.index_of(peer).filter(|&index| self.endpoints[index].can_write())?;
        let has_read = self.endpoints[index].read_connection(now, &mut self.shared);
        if has_read {
            self.mark_dirty(index);
        }
        Some(has_read)
    }

    #[inline]
    pub(super) fn lobby_due_at(&self) -> Instant {
        self.shared.tcp.as_ref().map_or(NEVER, |link| link.lobby.due_at())
    }

    #[cold]
    pub(super) fn serve_lobby(&mut self, now: Instant) {
        let needed = if self.shared.keyring.is_some() { SealedRecord::needed } else { Record::needed };
        let (Some(link), rails) = (&mut self.shared.tcp, &mut self.shared.rails) else { return };
        let callers =
            link.lobby.serve(&mut link.connector, needed, now, |rail| rails[rail].counters.tcp_strays += 1);
        link.needs_room |= link.lobby.lacks_descriptors();
        self.make_room(now);
        for caller in callers {
            let rail = caller.rail;
            if self.admit(caller, now).is_none() {
                self.shared.rails[rail].counters.tcp_strays += 1;
            }
            self.make_room(now);
        }
    }

    /// `None` if the caller is a stranger. It is closed then, as is that of a peer that has ended.
    fn admit(&mut self, mut caller: Caller<SocketOf<A>>, now: Instant) -> Option<()> {
        self.open_hello(&mut caller)?;
        let hello = std::mem::take(&mut caller.hello);
        let is_hello = |record: &Record<'_>| {
            record.header.kind == RecordKind::Hello && (record.checksummed || !self.shared.address.checksum)
        };
        let record = Record::parse(&hello).ok().filter(is_hello)?;
        let Greeting { id, was_answered, is_needed, address } = Greeting::parse(record.body).ok()?;
        let index = self.find_or_meet(id, (!was_answered).then_some(address)).ok()?;
        let endpoint = &mut self.endpoints[index];
        // A peer that has just closed may still be repeating its Close.
        if endpoint.has_ended() {
            return Some(());
        }
        let need = if is_needed { Need::Needed } else { Need::Spare };
        endpoint.accept(caller, record.header.offset.0, need, now, &mut self.shared);
        endpoint.read_connection(now, &mut self.shared);
        self.mark_dirty(index);
        Some(())
    }

    /// Closes the connection that was used longest ago, if another is waiting for its descriptor.
    #[inline]
    pub(super) fn make_room(&mut self, now: Instant) {
        if self.shared.tcp.as_mut().is_some_and(|link| std::mem::take(&mut link.needs_room)) {
            self.close_least_used(now);
        }
    }

    #[cold]
    fn close_least_used(&mut self, now: Instant) {
        let peers = self.shared.tcp.iter().flat_map(|link| &link.peers);
        let ranked = peers.filter(|&&(_, yields_at)| now >= yields_at).filter_map(|&(peer, _)| {
            let index = self.index_of(peer)?;
            let connection = self.endpoints[index].connection()?;
            Some((!connection.is_settled(), connection.used_at, index))
        });
        if let Some((.., index)) = ranked.min() {
            self.endpoints[index].give_way(now, &mut self.shared);
            self.mark_dirty(index);
        }
    }
}
