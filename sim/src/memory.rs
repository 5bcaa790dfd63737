//! The application's memory, as the simulated hosts lend it to the protocol.

use std::cell::{Cell, Ref, RefCell};
use std::ops::Range;
use std::rc::Rc;

use seqlane::protocol::Memory;

use crate::meter;

thread_local! {
    /// Random bytes, of which every payload is a slice, so that making one costs nothing.
    static NOISE: RefCell<Rc<[u8]>> = RefCell::default();
}

fn noise(len: usize) -> Rc<[u8]> {
    NOISE.with_borrow_mut(|noise| {
        if noise.len() < len {
            let mut bytes = vec![0; len.next_multiple_of(1 << 20)];
            fastrand::Rng::with_seed(1).fill(&mut bytes);
            *noise = bytes.into();
        }
        Rc::clone(noise)
    })
}

/// What a buffer shares with its clones and views.
#[derive(Default)]
struct Lease {
    is_poisoned: Cell<bool>,
    /// The present contents of a writable buffer.
    contents: Option<RefCell<Vec<u8>>>,
}

#[derive(Clone)]
pub struct Buffer {
    /// Fixed when the buffer or view is made. The protocol reads a region only through fresh views.
    snapshot: Rc<[u8]>,
    range: Range<usize>,
    lease: Rc<Lease>,
}

impl Buffer {
    /// Read-only bytes, the same for the same `serial` and `len`.
    pub fn payload(serial: u64, len: usize) -> Self {
        let start = (serial * 7919 % 65_521) as usize;
        Buffer { snapshot: noise(start + len), range: start..start + len, lease: Rc::default() }
    }

    pub fn writable(serial: u64, len: usize) -> Self {
        let first = Buffer::payload(serial, len);
        let lease = Lease { contents: Some(first.bytes().to_vec().into()), ..Lease::default() };
        Buffer { lease: lease.into(), ..first }
    }

    pub fn bytes(&self) -> &[u8] {
        self.lease();
        &self.snapshot[self.range.clone()]
    }

    pub fn contents(&self) -> Ref<'_, Vec<u8>> {
        self.lease.contents.as_ref().expect("the buffer is writable").borrow()
    }

    /// Takes the memory back, so that any later use panics. Returns whether the protocol had let go.
    pub fn poison(&self) -> bool {
        self.lease.is_poisoned.set(true);
        Rc::strong_count(&self.lease) == 1
    }

    fn lease(&self) -> &Lease {
        assert!(!self.lease.is_poisoned.get(), "the protocol used memory that it had given back");
        &self.lease
    }
}

impl Memory for Buffer {
    fn len(&self) -> usize {
        self.range.len()
    }

    fn read(&self, range: Range<usize>) -> &[u8] {
        &self.bytes()[range]
    }

    fn write(&mut self, at: usize, data: &[u8]) {
        let contents = self.lease().contents.as_ref().expect("the protocol wrote to a send's memory");
        contents.borrow_mut()[at..at + data.len()].copy_from_slice(data);
    }

    fn view(&self, range: Range<usize>) -> Self {
        assert!(range.end <= self.range.len(), "the protocol looked past the end of a buffer");
        let (snapshot, start) = match &self.lease().contents {
            Some(contents) => (meter::exempt(|| contents.borrow()[range.clone()].into()), 0),
            None => (Rc::clone(&self.snapshot), self.range.start + range.start),
        };
        Buffer { snapshot, range: start..start + range.len(), lease: Rc::clone(&self.lease) }
    }
}
