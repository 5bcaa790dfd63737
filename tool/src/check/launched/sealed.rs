//! The connections between rank 0 and the other ranks. Each is sealed: with the user's key if both ends have it, and
//! otherwise with the invitation's secret. So even a rank with the wrong key says that in no plain text.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use seqlane::seal::Secret;
use seqlane::system::{Role, SealedChannel};

use crate::check::messages::Channel;

#[derive(Clone)]
pub struct Secrets {
    invitation: Secret,
    user: Option<Secret>,
}

impl Secrets {
    pub fn new(invitation: u128, user: Option<Secret>) -> Secrets {
        let invitation = Secret::new(&std::array::from_fn(|at| invitation.to_le_bytes()[at % 16]));
        Secrets { invitation, user }
    }

    pub fn has_users(&self) -> bool {
        self.user.is_some()
    }
}

/// A thread that reads and one that writes share this. They take turns, as the conversation does.
pub struct Connection {
    stream: TcpStream,
    sealed: OnceLock<Mutex<SealedChannel<TcpStream>>>,
    has_users_key: AtomicBool,
}

impl Connection {
    fn new(stream: TcpStream) -> io::Result<Arc<Connection>> {
        stream.set_nodelay(true)?;
        Ok(Arc::new(Connection { stream, sealed: OnceLock::new(), has_users_key: false.into() }))
    }

    /// It waits for rank 0's greeting for as long as `stream`'s timeout, and then lifts that.
    pub fn call(stream: TcpStream, secrets: &Secrets) -> io::Result<Channel> {
        let connection = Connection::new(stream)?;
        (&connection.stream).write_all(&[secrets.has_users().into()])?;
        connection.seal(Role::Client, secrets.user.as_ref().unwrap_or(&secrets.invitation))?;
        connection.stream.set_read_timeout(None)?;
        Ok(Channel::new(Inlet(connection.clone(), None), Outlet(connection)))
    }

    /// Does not wait: the channel's own thread greets the caller, who must speak first.
    pub fn answer(stream: TcpStream, secrets: &Secrets) -> io::Result<(Channel, Arc<Connection>)> {
        let connection = Connection::new(stream)?;
        let inlet = Inlet(connection.clone(), Some(secrets.clone()));
        Ok((Channel::new(inlet, Outlet(connection.clone())), connection))
    }

    /// Of a connection that was answered, once a message has come by it.
    pub fn has_users_key(&self) -> bool {
        self.has_users_key.load(Relaxed)
    }

    fn greet(&self, secrets: &Secrets) -> io::Result<()> {
        let mut wants_users = [0];
        (&self.stream).read_exact(&mut wants_users)?;
        let users = secrets.user.as_ref().filter(|_| wants_users == [1]);
        self.has_users_key.store(users.is_some(), Relaxed);
        self.seal(Role::Server, users.unwrap_or(&secrets.invitation))
    }

    fn seal(&self, role: Role, secret: &Secret) -> io::Result<()> {
        let sealed = SealedChannel::open(self.stream.try_clone()?, role, secret)?;
        self.sealed.get_or_init(|| Mutex::new(sealed));
        Ok(())
    }

    fn lock(&self) -> io::Result<MutexGuard<'_, SealedChannel<TcpStream>>> {
        self.sealed.get().and_then(|sealed| sealed.lock().ok()).ok_or(io::ErrorKind::NotConnected.into())
    }
}

/// It has secrets until it has greeted the caller.
struct Inlet(Arc<Connection>, Option<Secrets>);

impl Read for Inlet {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.1.take().map_or(Ok(()), |secrets| self.0.greet(&secrets))?;
        if !self.0.lock()?.has_unread() {
            self.0.stream.peek(&mut [0])?;
        }
        self.0.lock()?.read(out)
    }
}

/// The other end learns of its drop, although a thread still reads.
struct Outlet(Arc<Connection>);

impl Write for Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock()?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        let _ = self.0.stream.shutdown(Shutdown::Both);
    }
}
