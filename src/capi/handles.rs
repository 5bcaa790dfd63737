//! The table behind `seqlane_t *`. A handle is a number, never an address, so a stale one is
//! recognised without touching freed memory.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use parking_lot::RwLock;

use super::context::Context;
use super::status::{Fault, guard};
use crate::engine::Error;

const SLOTS: usize = 256;

/// C's `seqlane_t *`: a serial number times `SLOTS`, plus the slot.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(usize);

type Slot = RwLock<Option<(Handle, Box<Context>)>>;

/// Each call holds its slot's read lock, so closing waits for calls in progress.
static TABLE: [Slot; SLOTS] = [const { RwLock::new(None) }; SLOTS];
/// The contexts that are never closed during a call, which therefore needs no lock. That would be most of an idle poll.
static UNGUARDED: [(AtomicUsize, AtomicPtr<Context>); SLOTS] =
    [const { (AtomicUsize::new(0), AtomicPtr::new(std::ptr::null_mut())) }; SLOTS];
static SERIAL: AtomicUsize = AtomicUsize::new(1);

impl Handle {
    pub fn insert(context: Context, is_closed_alone: bool) -> Result<Handle, Fault> {
        let vacant = |(index, slot): (usize, &'static Slot)| {
            slot.try_write().filter(|slot| slot.is_none()).map(|slot| (index, slot))
        };
        let full = || Error::System(format!("a process may have only {SLOTS} contexts open"));
        let (index, mut slot) = TABLE.iter().enumerate().find_map(vacant).ok_or_else(full)?;
        let handle = Handle(SERIAL.fetch_add(1, Relaxed) * SLOTS + index);
        let (_, context) = slot.insert((handle, Box::new(context)));
        if is_closed_alone {
            UNGUARDED[index].1.store(&raw mut **context, Relaxed);
            UNGUARDED[index].0.store(handle.0, Release);
        }
        Ok(handle)
    }

    #[inline]
    fn with<T>(self, body: impl FnOnce(&Context) -> Result<T, Fault>) -> Result<T, Fault> {
        let (unguarded, guard) = (&UNGUARDED[self.0 % SLOTS], &mut None);
        let context = if unguarded.0.load(Acquire) == self.0 && self.0 != 0 {
            // SAFETY: `remove` takes the handle out of there first, and by the caller's promise not during this call.
            unsafe { &*unguarded.1.load(Relaxed) }
        } else {
            // Recursive, because callbacks call in again while a closer may be waiting.
            match &**guard.insert(TABLE[self.0 % SLOTS].read_recursive()) {
                Some((handle, context)) if *handle == self && !context.is_closing.load(Relaxed) => context,
                _ if self.0 == 0 => return Err(Fault::Null("context")),
                _ => return Err(Fault::Stale),
            }
        };
        body(context)
    }

    /// Runs the body of an entry point on the context.
    #[inline]
    pub fn enter(self, body: impl FnOnce(&Context) -> Result<c_int, Fault>) -> c_int {
        guard(|| self.with(body))
    }

    pub fn remove(self) -> Result<Box<Context>, Fault> {
        self.with(|context| {
            if context.engine.is_delivering() {
                return Err(Fault::Argument("a context cannot be closed from its own callback"));
            }
            // Turns new calls away at once, or busy threads could keep the lock from us for ever.
            context.is_closing.store(true, Relaxed);
            UNGUARDED[self.0 % SLOTS].0.store(0, Relaxed);
            // A waiting thread would keep it too. If this fails, the panic has woken them all.
            let _ = context.engine.wake();
            Ok(())
        })?;
        let taken = TABLE[self.0 % SLOTS].write().take_if(|(handle, _)| *handle == self);
        taken.map(|(_, context)| context).ok_or(Fault::Stale)
    }
}
