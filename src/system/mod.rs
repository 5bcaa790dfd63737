//! The engine on a real machine: Linux's clock, a background thread, and rails on libfabric.
//! The C ABI, the tool and the tagged endpoint are all thin fronts on a [`Runtime`].

mod channel;
mod collector;
mod doorbell;
mod key_file;
pub mod launcher;
mod linux;
mod logger;
mod reach;
mod report;
mod settings;
mod setup;
mod span;
mod stack;
mod starvation;
mod thread;

use std::ops::Deref;
use std::os::fd::RawFd;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

pub use self::channel::{Role, SEALED_GREETING, SealedChannel};
use self::collector::Collector;
use self::doorbell::UringDoorbell;
pub use self::key_file::{create_key_file, key_path, load_secret, parse_key, usual_key_path};
pub use self::linux::Linux;
pub use self::logger::print_line;
pub use self::report::RailReport;
pub use self::settings::{Choice, Choices, FileError, is_absent, settings_files, user_folder};
pub use self::setup::{host_name, open_provider, select as select_rails};
pub use self::span::Span;
use self::thread::spawn_without_signals;
use crate::engine::{Engine, Error, Settings, Threads, Upcall, WaitFds};
use crate::fabric::FabricLink;
use crate::link::{Link, LinkKinds};
use crate::timer::Descriptor;
pub use crate::timer::clock;

/// Who this process is, and how it stands to its peers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity<'a> {
    /// Such as "rank 3". The host's name is added.
    pub name: Option<&'a str>,
    pub rank: u32,
    /// A silent peer to which nothing is owed gets one warning, and is not given up. This is for
    /// processes whose launcher watches over their peers.
    pub keeps_silent_peers: bool,
}

/// An engine and its background thread. `T` is the token that comes back with each completion.
/// Dropping it without `close` drains nothing, and leaves peers to time out.
pub struct Runtime<T> {
    thread: Option<JoinHandle<()>>,
    /// Made at its first use.
    descriptor: OnceLock<Descriptor>,
    engine: Arc<Engine<Linux<T>>>,
    /// For each rail.
    interfaces: Vec<String>,
    address: Vec<u8>,
    prints_stats: bool,
    collector: Option<Collector>,
}

impl<T> Deref for Runtime<T> {
    type Target = Engine<Linux<T>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.engine
    }
}

impl<T: Send + 'static> Runtime<T> {
    pub fn open(identity: Identity<'_>, settings: Settings) -> Result<Self, Error> {
        logger::install(settings.log);
        let (label, secret) = (setup::label(&identity), load_secret(&settings)?);
        let mut rails = setup::open_rails(&settings, &label)?;
        let connector = setup::connector(&mut rails, &settings)?;
        let links = LinkKinds { tcp: connector.is_some(), ..settings.links };
        let address = setup::address(&rails, links, label, identity.rank, secret.as_ref(), &settings)?;
        let collector = Collector::new(&settings, secret.as_ref());
        let keyring = secret.map(|secret| key_file::new_keyring(secret, address.id)).transpose()?;
        setup::announce(&rails, &address, &settings);

        let no_thread = |error| Error::System(format!("cannot start the background thread: {error}"));
        let (interfaces, links): (_, Vec<_>) =
            rails.into_iter().map(|rail| (rail.interface, rail.link)).unzip();
        let wait_fds: Vec<_> =
            links.iter().map(Link::wait_fd).chain(connector.as_ref().map(|it| Some(it.fd()))).collect();
        let fds = WaitFds {
            fds: wait_fds.iter().flatten().copied().collect(),
            must_poll: wait_fds.contains(&None),
            are_exact: links.iter().all(FabricLink::is_tunable),
        };
        // SAFETY: only the engine arms it, and the engine owns the links.
        let doorbell = unsafe { UringDoorbell::new(&wait_fds, settings.io_uring) };
        let (platform, bytes) = (Linux::new(fds, doorbell).map_err(no_thread)?, address.to_bytes());
        let engine = Arc::new(Engine::new(
            platform,
            links,
            connector,
            keyring,
            address,
            &settings,
            identity.keeps_silent_peers,
        ));
        let background = engine.clone();
        let thread =
            spawn_without_signals("seqlane", move || background.run_background()).map_err(no_thread)?;
        Ok(Runtime {
            thread: Some(thread),
            descriptor: OnceLock::new(),
            engine,
            interfaces,
            address: bytes,
            prints_stats: settings.stats,
            collector,
        })
    }
}

impl<T> Runtime<T> {
    /// What a peer passes to [`Engine::add_peer`].
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// Readable while the calling thread's [`Engine::look`] has work or news.
    pub fn descriptor(&self) -> Result<RawFd, Error> {
        let descriptor = match self.descriptor.get() {
            Some(descriptor) => descriptor,
            None => {
                let made = Descriptor::new(&self.platform().links().fds).map_err(Error::cannot_wait)?;
                self.descriptor.get_or_init(|| made)
            }
        };
        self.assign_descriptor(&descriptor.alarm).map(|()| descriptor.fd())
    }

    fn stop_thread(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.stop_background();
            let _ = thread.join();
        }
    }

    /// As [`Engine::close`]. It then reports what the process carried.
    pub fn close(mut self, upcall: impl FnMut(Upcall<'_, T>)) -> Result<(), Error> {
        self.close_in_place(upcall)
    }

    pub(crate) fn close_in_place(&mut self, upcall: impl FnMut(Upcall<'_, T>)) -> Result<(), Error> {
        self.stop_thread();
        let outcome = self.engine.close(upcall);
        log::logger().flush();
        if self.prints_stats {
            self.print_summary()?;
        }
        self.report_to_collector()?;
        outcome
    }
}

impl<T> Drop for Runtime<T> {
    fn drop(&mut self) {
        self.stop_thread();
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use nix::time::ClockId;

    use super::*;
    use crate::protocol::{Access, Target};

    fn on_loopback() -> Settings {
        Choices::from_iter([("if_include", "lo")]).settings().unwrap()
    }

    #[test]
    fn a_poisoned_lock_is_an_error_and_no_deadlock() {
        let settings = on_loopback();
        let runtime = Runtime::<()>::open(Identity::default(), settings).unwrap();
        let (finished, outcome) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let poison = || runtime.inspect(|_| panic!("a test of poisoning"));
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(poison)).unwrap_err();
            finished.send(runtime.progress(|_| {}))
        });
        assert!(matches!(outcome.recv_timeout(Duration::from_secs(10)), Ok(Err(Error::Poisoned))));
    }

    /// It runs again in a process of its own, so that its standard error can be read.
    #[test]
    fn closing_a_freed_region_sleeps_and_says_why() {
        const IS_CHILD: &str = "SEQLANE_TEST_CHILD";
        if std::env::var_os(IS_CHILD).is_none() {
            let mut child = std::process::Command::new(std::env::current_exe().unwrap());
            let output =
                child.args(["closing_a_freed_region", "--nocapture"]).env(IS_CHILD, "1").output().unwrap();
            let errors = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{errors}");
            assert_eq!(errors.matches("closing a memory region waits").count(), 1, "{errors}");
            return;
        }
        nix::unistd::alarm::set(30);
        let [owner, mut reader] =
            [(); 2].map(|()| Runtime::<()>::open(Identity::default(), on_loopback()).unwrap());
        // SAFETY: the memory is never freed.
        let memory = || unsafe { Span::new(vec![7u8; 4096].leak().as_mut_ptr(), 4096) };
        let key = owner.register(memory(), Access::GET).unwrap();
        let peer = reader.add_peer(owner.address()).unwrap();
        reader.get(Target { peer, key, offset: 0 }, memory(), ()).unwrap();
        while reader.progress(|_| {}).unwrap() == 0 {}
        // The second get leaves, and nobody acknowledges its answer for a while.
        reader.stop_thread();
        reader.get(Target { peer, key, offset: 0 }, memory(), ()).unwrap();
        std::thread::sleep(Duration::from_millis(200));

        let busy = || Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
        let (began, busy_before) = (Instant::now(), busy());
        let late_reader = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(2500));
            reader.close(|_| {}).unwrap();
        });
        owner.deregister_freed(key).unwrap();
        late_reader.join().unwrap();
        assert!(began.elapsed() > Duration::from_secs(2));
        assert!(busy() - busy_before < began.elapsed() / 10);
        owner.close(|_| {}).unwrap();
    }

    #[test]
    fn a_panic_wakes_those_who_wait() {
        let settings = on_loopback();
        let runtime = Arc::new(Runtime::<()>::open(Identity::default(), settings).unwrap());
        let (waiter, (finished, outcome)) = (runtime.clone(), std::sync::mpsc::channel());
        std::thread::spawn(move || finished.send(waiter.wait(crate::time::NEVER, |_| {})));
        std::thread::sleep(Duration::from_millis(50));
        let poison = || runtime.inspect(|_| panic!("a test of poisoning"));
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(poison)).unwrap_err();
        assert!(matches!(outcome.recv_timeout(Duration::from_secs(10)), Ok(Err(Error::Poisoned))));
    }
}
