//! Spare buffers, so that a steady flow of messages allocates nothing.

const SMALLEST: usize = 64;
pub const LARGEST: usize = 1 << 20;
const CLASSES: usize = (LARGEST / SMALLEST).ilog2() as usize + 1;
const BYTES_IN_A_CLASS: usize = 2 << 20;
/// The lower end is a window of the largest, and the one being filled.
const BUFFERS_IN_A_CLASS: (usize, usize) = (6, 1024);

#[derive(Default)]
pub struct Pool {
    /// Stacks, so that the buffer handed out is the one most likely to be in the cache.
    classes: [Vec<Vec<u8>>; CLASSES],
}

impl AsMut<Pool> for Pool {
    fn as_mut(&mut self) -> &mut Pool {
        self
    }
}

impl Pool {
    /// An empty buffer with room for `len` bytes, or for `LARGEST` if that is less.
    #[inline]
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let class = (2 * ((len.clamp(1, LARGEST) - 1) / SMALLEST) + 1).ilog2() as usize;
        self.classes[class].pop().unwrap_or_else(|| Vec::with_capacity(SMALLEST << class))
    }

    #[inline]
    pub fn give(&mut self, mut buffer: Vec<u8>) {
        let capacity = buffer.capacity();
        if !(SMALLEST..=LARGEST).contains(&capacity) {
            return;
        }
        let class = &mut self.classes[(capacity / SMALLEST).ilog2() as usize];
        let (least, most) = BUFFERS_IN_A_CLASS;
        if class.len() < least || (class.len() < most && class.len() * capacity < BYTES_IN_A_CLASS) {
            buffer.clear();
            class.push(buffer);
        }
    }
}
