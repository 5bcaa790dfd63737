//! Tiny fragments that arrived together, kept as they came. One buffer and one event for all of them
//! cost far less than one for each.

use super::pool::Pool;
use crate::wire::Frame;

/// No fragment in a bundle is longer.
pub const LARGEST_BUNDLED: usize = 256;

#[derive(Default)]
pub struct Bundle {
    frames: Vec<u8>,
    read: usize,
}

impl Bundle {
    /// Takes the whole, tiny fragments at the start of `input`, if there are several.
    #[inline(always)]
    pub(super) fn take(input: &mut &[u8], pool: &mut Pool) -> Option<Bundle> {
        let mut rest = after_tiny(after_tiny(input)?)?;
        while let Some(next) = after_tiny(rest) {
            rest = next;
        }
        let taken = input.split_off(..input.len() - rest.len())?;
        let mut frames = pool.take(taken.len());
        frames.extend_from_slice(taken);
        Some(Bundle { frames, read: 0 })
    }

    /// The tag and the payload of the next fragment.
    #[inline(always)]
    pub fn next_fragment(&mut self) -> Option<(u8, &[u8])> {
        let mut rest = self.frames.get(self.read..)?;
        let fragment = Frame::take_short_fragment(&mut rest)?;
        self.read = self.frames.len() - rest.len();
        Some(fragment)
    }

    /// It counts against the window as a fragment's data does.
    pub fn buffer(&self) -> &Vec<u8> {
        &self.frames
    }

    pub fn into_buffer(self) -> Vec<u8> {
        self.frames
    }
}

#[inline(always)]
fn after_tiny(mut input: &[u8]) -> Option<&[u8]> {
    let (_, payload) = Frame::take_short_fragment(&mut input)?;
    (payload.len() <= LARGEST_BUNDLED).then_some(input)
}
