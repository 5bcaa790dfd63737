//! Opening and closing a context, its peers, and the dispatch of upcalls to C.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::AtomicBool;

use super::handlers::Handlers;
use super::handles::Handle;
use super::status::{self, Fault, OK, PENDING, guard};
use super::{output, span, text};
use crate::engine::{Error, Settings, Upcall};
use crate::protocol::{Failure, Peer};
use crate::system::{Identity, Runtime};
use crate::time::millis;

pub type DoneFn = unsafe extern "C" fn(*mut c_void, c_int);
type PeerEndFn = unsafe extern "C" fn(*mut c_void, u64, c_int, *const c_char);
type SilenceFn = unsafe extern "C" fn(*mut c_void, u64, u64);

/// A pointer that belongs to the caller, and only travels back to it.
pub struct Foreign<T>(pub *mut T);

impl<T> Clone for Foreign<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Foreign<T> {}

// SAFETY: the header says that callbacks run on whichever thread makes progress.
unsafe impl<T> Send for Foreign<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Foreign<T> {}

pub struct Completion {
    pub done: Option<DoneFn>,
    pub arg: Foreign<c_void>,
    /// Where an atomic's old value goes, or null.
    pub old: Foreign<u64>,
}

impl Completion {
    pub fn new(done: Option<DoneFn>, arg: *mut c_void) -> Self {
        Completion { done, arg: Foreign(arg), old: Foreign(std::ptr::null_mut()) }
    }
}

pub struct Callbacks {
    pub handlers: Handlers,
    on_peer_end: Option<(PeerEndFn, Foreign<c_void>)>,
    on_silence: Option<(SilenceFn, Foreign<c_void>)>,
}

pub struct Context {
    pub engine: Runtime<Completion>,
    pub callbacks: Callbacks,
    pub is_closing: AtomicBool,
}

impl Callbacks {
    /// Fails with the tag of a fragment that has no handler.
    #[inline(always)]
    pub fn run(&self, upcall: Upcall<'_, Completion>) -> Result<(), u8> {
        match upcall {
            Upcall::Fragment { peer, tag, data } => {
                let (handler, arg) = self.handlers.get(tag).ok_or(tag)?;
                // SAFETY: the caller's own function and argument; `data` outlives the call.
                unsafe { handler(arg.0, peer.0, tag, data.as_ptr().cast(), data.len()) };
            }
            Upcall::Completed { token: Completion { done, arg, old }, result } => {
                if let (Ok(value), false) = (result, old.0.is_null()) {
                    // SAFETY: the caller keeps `old` valid until its completion.
                    unsafe { old.0.write_unaligned(value) };
                }
                let status =
                    result.map_or_else(|failure| status::record(Error::from(failure).into()), |_| OK);
                if let Some(done) = done {
                    // SAFETY: the caller's own function and argument.
                    unsafe { done(arg.0, status) };
                }
            }
            Upcall::PeerEnded { peer, failure, report } => match self.on_peer_end {
                // SAFETY: the caller's own function and argument; the text outlives the call.
                Some((on_end, arg)) => unsafe {
                    on_end(arg.0, peer.0, status::failure_code(failure), status::c_string(report).as_ptr());
                },
                None if failure == Failure::PeerClosed => log::info!("{report}"),
                None => log::warn!("{report}"),
            },
            Upcall::Silent { peer, length } => {
                if let Some((on_silence, arg)) = self.on_silence {
                    // SAFETY: the caller's own function and argument.
                    unsafe { on_silence(arg.0, peer.0, length / millis(1)) };
                }
            }
        }
        Ok(())
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Options {
    pub size: usize,
    pub name: *const c_char,
    pub settings: *const *const c_char,
    pub on_peer_end: Option<PeerEndFn>,
    pub arg: *mut c_void,
    pub rank: u64,
    pub flags: u64,
    pub on_silence: Option<SilenceFn>,
}

pub const KEEP_SILENT_PEERS: u64 = 1;
pub const CLOSED_ALONE: u64 = 2;

impl Options {
    /// Takes the struct of an older or a newer header: missing fields are zero, and unknown ones must be.
    ///
    /// # Safety
    /// `given` is null, or points to as many bytes as its `size` says.
    unsafe fn read(given: *const Options) -> Result<Options, Fault> {
        // SAFETY: every field is an integer, a pointer or an optional function.
        let mut options: Options = unsafe { std::mem::zeroed() };
        if given.is_null() {
            return Ok(options);
        }
        // SAFETY: every version starts with `size`.
        let size = unsafe { given.cast::<usize>().read() };
        if !(size_of::<usize>()..=4096).contains(&size) || size % size_of::<usize>() != 0 {
            return Err(Fault::Argument("options->size must be sizeof(struct seqlane_options)"));
        }
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts(given.cast::<u8>(), size) };
        let (known, unknown) = bytes.split_at(size.min(size_of::<Options>()));
        if unknown.iter().any(|&byte| byte != 0) {
            return Err(Fault::Argument("the options use a field that this version of seqlane lacks"));
        }
        // SAFETY: `known` is no longer than the struct, and ends between fields.
        unsafe { (&raw mut options).cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len()) };
        Ok(options)
    }

    /// # Safety
    /// `settings` is null, or a null-terminated array of C strings.
    unsafe fn settings(&self) -> Result<Settings, Fault> {
        let (mut pairs, mut next) = (Vec::new(), self.settings);
        // SAFETY: each read stops at the terminator, in a name's place or a value's.
        unsafe {
            while !next.is_null() && !next.read().is_null() {
                pairs.push((
                    text(next.read(), "a setting's name")?,
                    text(next.add(1).read(), "a setting's value")?,
                ));
                next = next.add(2);
            }
        }
        Ok(Settings::gather(pairs)?)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_open(options: *const Options, context: *mut Handle) -> c_int {
    guard(|| {
        let context = output(context, "context")?;
        // SAFETY: the header's contract for `options`.
        let (options, name, settings) = unsafe {
            let options = Options::read(options)?;
            let name = if options.name.is_null() { None } else { Some(text(options.name, "name")?) };
            (options, name, options.settings()?)
        };
        if options.flags & !(KEEP_SILENT_PEERS | CLOSED_ALONE) != 0 {
            return Err(Fault::Argument("options->flags has a flag that this version of seqlane lacks"));
        }
        let keeps_silent_peers = options.flags & KEEP_SILENT_PEERS != 0;
        let engine =
            Runtime::open(Identity { name, rank: options.rank as u32, keeps_silent_peers }, settings)?;
        let on_peer_end = options.on_peer_end.map(|on_end| (on_end, Foreign(options.arg)));
        let on_silence = options.on_silence.map(|on_silence| (on_silence, Foreign(options.arg)));
        if on_silence.is_some() {
            engine.watch_silences()?;
        }
        let callbacks = Callbacks { handlers: Handlers::default(), on_peer_end, on_silence };
        let handle = Handle::insert(
            Context { engine, callbacks, is_closing: false.into() },
            options.flags & CLOSED_ALONE != 0,
        )?;
        // SAFETY: not null, so the caller's place for the result.
        unsafe { context.write(handle) };
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_has_key(options: *const Options) -> c_int {
    guard(|| {
        // SAFETY: the header's contract for `options`.
        let settings = unsafe { Options::read(options)?.settings()? };
        Ok(crate::system::load_secret(&settings)?.is_some().into())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_close(context: Handle) -> c_int {
    guard(|| {
        let Context { engine, callbacks, .. } = *context.remove()?;
        // Closing delivers no fragments, so no handler can be missing.
        engine.close(|upcall| callbacks.run(upcall).unwrap_or_default())?;
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_address(
    context: Handle,
    address: *mut *const c_void,
    length: *mut usize,
) -> c_int {
    context.enter(|context| {
        let (address, length, ours) =
            (output(address, "address")?, output(length, "length")?, context.engine.address());
        // SAFETY: not null, so the caller's places for the results.
        unsafe {
            address.write(ours.as_ptr().cast());
            length.write(ours.len());
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn seqlane_add_peer(
    context: Handle,
    address: *const c_void,
    length: usize,
    peer: *mut u64,
) -> c_int {
    context.enter(|context| {
        let peer = output(peer, "peer")?;
        // SAFETY: `address` is read only during the call, and `peer` is the caller's place for the result.
        unsafe { peer.write(context.engine.add_peer(span(address, length, "address")?.bytes())?.0) };
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_remove_peer(context: Handle, peer: u64) -> c_int {
    context.enter(|context| Ok(context.engine.remove_peer(Peer(peer)).map(|()| OK)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_give_up(context: Handle, peer: u64) -> c_int {
    context.enter(|context| Ok(context.engine.give_up(Peer(peer)).map(|()| OK)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_probe(context: Handle, peer: u64) -> c_int {
    context.enter(|context| Ok(if context.engine.probe(Peer(peer))? { OK } else { PENDING }))
}
