//! A sealed byte stream over a blocking socket, for what is said beside the transport: the command's own
//! conversations, and the counters' report.

use std::io::{self, ErrorKind, Read, Write};

use bytes::{Buf, BufMut};

use super::key_file::new_keyring;
use super::setup::random;
use crate::seal::{Keyring, RecordOpener, RecordSealer, Secret};
use crate::wire::{SealedRecord, pair_id};

/// Each end of a sealed channel first sends this, a new id, and the fingerprint for that id.
pub const SEALED_GREETING: &[u8; 8] = b"SLSEAL1\n";

/// It is the low bit of the end's id. So two of a server's own connections cannot be joined to each other.
#[derive(Clone, Copy)]
pub enum Role {
    Client = 0,
    Server = 1,
}

pub struct SealedChannel<S> {
    stream: S,
    keyring: Keyring,
    sealer: RecordSealer,
    opener: Option<RecordOpener>,
    /// What the other end's records must bear.
    pair_id: u64,
    unread: io::Cursor<Vec<u8>>,
}

impl<S: Read + Write> SealedChannel<S> {
    /// Both ends call this. Only a first read shows that the other end really has the secret.
    /// [`ErrorKind::PermissionDenied`] means that it has none, or another.
    pub fn open(mut stream: S, role: Role, secret: &Secret) -> io::Result<Self> {
        let denied = |why| Err(io::Error::new(ErrorKind::PermissionDenied, why));
        let us = random().map_err(io::Error::other)? << 1 | role as u64;
        let (secret, mut greeting) = (secret.for_channels(), SEALED_GREETING.to_vec());
        greeting.put_u64_le(us);
        greeting.put_u32_le(secret.fingerprint(us));
        stream.write_all(&greeting)?;
        let (start, rest) = greeting.split_at_mut(SEALED_GREETING.len());
        stream.read_exact(start)?;
        if start != SEALED_GREETING {
            return denied("the other end has no key, and this one sends nothing unencrypted");
        }
        stream.read_exact(rest)?;
        let mut rest = &*rest;
        let (them, fingerprint) = (rest.get_u64_le(), rest.get_u32_le());
        if them % 2 == us % 2 || fingerprint != secret.fingerprint(them) {
            return denied("the other end has another key");
        }
        let mut keyring = new_keyring(secret, us).map_err(io::Error::other)?;
        let (sealer, _) = keyring.call(them);
        Ok(SealedChannel {
            stream,
            keyring,
            sealer,
            opener: None,
            pair_id: pair_id(them, us),
            unread: Default::default(),
        })
    }

    pub fn stream(&self) -> &S {
        &self.stream
    }

    /// Whether a read would return without touching the stream.
    pub fn has_unread(&self) -> bool {
        self.unread.has_remaining()
    }

    /// Returns false at the stream's end. Anyone can forge that, so a conversation must mark its own.
    fn read_record(&mut self) -> io::Result<bool> {
        let invalid =
            |error| io::Error::new(ErrorKind::InvalidData, format!("a record was refused: {error}"));
        let mut record = vec![0; SealedRecord::HEAD_LEN];
        if self.stream.read(&mut record[..1])? == 0 {
            return Ok(false);
        }
        self.stream.read_exact(&mut record[1..])?;
        let head =
            SealedRecord::peek(&record).map_err(invalid)?.filter(|head| head.pair_id() == self.pair_id);
        record.resize(head.ok_or(crate::wire::Error::Unauthentic).map_err(invalid)?.len(), 0);
        self.stream.read_exact(&mut record[SealedRecord::HEAD_LEN..])?;
        let text = if let Some(opener) = &mut self.opener {
            let (texts, opened) = opener.open(&self.keyring, &mut record, 0);
            opened.map(|()| &record[texts[0].clone()]).map_err(invalid)?
        } else {
            let (text, _, opener) = self.keyring.answer(&mut record).map_err(invalid)?;
            self.opener = Some(opener);
            text
        };
        self.unread = io::Cursor::new(text.to_vec());
        Ok(true)
    }
}

/// After an error, a timeout included, the channel is of no further use, unless no byte of a record had come.
impl<S: Read + Write> Read for SealedChannel<S> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while !self.has_unread() && self.read_record()? {}
        self.unread.read(out)
    }
}

impl<S: Write> Write for SealedChannel<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (taken, records) = self.sealer.seal(&mut self.keyring, &[bytes], 4 * SealedRecord::LONGEST_TEXT);
        self.stream.write_all(records).map(|()| taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;

    fn talk(ours: u8, other: impl FnOnce(UnixStream) + Send) -> io::Result<Vec<u8>> {
        let (near, far) = UnixStream::pair()?;
        [&near, &far].iter().try_for_each(|end| end.set_read_timeout(Some(Duration::from_secs(10))))?;
        std::thread::scope(|scope| {
            scope.spawn(|| other(far));
            let (mut channel, mut heard) =
                (SealedChannel::open(near, Role::Server, &Secret::new(&[ours; 32]))?, Vec::new());
            channel.read_to_end(&mut heard).map(|_| heard)
        })
    }

    #[test]
    fn only_the_same_secret_is_heard() {
        let words: Vec<_> = (0..100_000).map(|index| index as u8).collect();
        let speak = |far| {
            drop(
                SealedChannel::open(far, Role::Client, &Secret::new(&[1; 32]))
                    .and_then(|mut it| it.write_all(&words)),
            )
        };
        assert_eq!(talk(1, speak).unwrap(), words);
        assert!(talk(2, speak).unwrap_err().to_string().contains("another key"));
        let plain = |mut far: UnixStream| drop((far.write_all(b"plain words"), far.read(&mut [0; 20])));
        assert!(talk(1, plain).unwrap_err().to_string().contains("no key"));
        let twin = |far| drop(SealedChannel::open(far, Role::Server, &Secret::new(&[1; 32])));
        assert_eq!(talk(1, twin).unwrap_err().kind(), ErrorKind::PermissionDenied);
        let mirror = |far: UnixStream| drop(io::copy(&mut &far, &mut &far));
        assert_eq!(talk(1, mirror).unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
}
