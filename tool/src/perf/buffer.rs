//! Memory that the engine's threads use behind the borrow checker's back, and the payload pattern.

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};
use seqlane::system::Span;

const WORD: usize = size_of::<u64>();

/// Pattern `seed + 1` is pattern `seed` without its first word.
fn words(seed: u64) -> impl Iterator<Item = [u8; WORD]> {
    (seed + 1..).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).to_le_bytes())
}

pub fn fill(bytes: &mut [u8], seed: u64) {
    bytes.chunks_mut(WORD).zip(words(seed)).for_each(|(to, word)| to.copy_from_slice(&word[..to.len()]));
}

pub fn holds(bytes: &[u8], seed: u64) -> bool {
    bytes.chunks(WORD).zip(words(seed)).all(|(found, word)| word.starts_with(found))
}

/// Where pattern `seed` starts in a new [`Buffer`].
pub fn offset_of(seed: u64) -> usize {
    seed as usize * WORD
}

pub struct Buffer(MmapRaw);

impl Buffer {
    /// Holds pattern 0, so that each page is real before the clock starts.
    pub fn new(len: usize) -> Result<Buffer> {
        let mut memory = MmapOptions::new().len(len).map_anon().context("no memory for the buffers")?;
        fill(&mut memory, 0);
        Ok(Buffer(memory.into()))
    }

    fn start(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at + len <= self.0.len());
        self.0.as_mut_ptr().wrapping_add(at)
    }

    /// # Safety
    /// The buffer outlives the engine that is given the span.
    pub unsafe fn span(&self, at: usize, len: usize) -> Span {
        // SAFETY: in bounds, writable, and alive by the caller's promise.
        unsafe { Span::new(self.start(at, len), len) }
    }

    /// # Safety
    /// No operation in flight uses these bytes.
    pub unsafe fn bytes(&mut self, at: usize, len: usize) -> &mut [u8] {
        // SAFETY: in bounds, and ours alone by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start(at, len), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_or_another_seed_shows() {
        let mut bytes = [0; 21];
        fill(&mut bytes, 5);
        assert!(holds(&bytes, 5) && !holds(&bytes, 6) && holds(&bytes[offset_of(1)..], 6));
        for at in 0..bytes.len() {
            let mut damaged = bytes;
            damaged[at] ^= 1;
            assert!(!holds(&damaged, 5));
        }
    }
}
