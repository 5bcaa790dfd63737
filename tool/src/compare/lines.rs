//! Cuts a job's output into lines.

/// A line that has grown to this is passed on unfinished.
const LONGEST_LINE: usize = 64 << 10;

#[derive(Default)]
pub struct Lines(Vec<u8>);

/// A progress meter ends its lines with a return.
fn is_end(byte: &u8) -> bool {
    b"\n\r".contains(byte)
}

impl Lines {
    pub fn feed(&mut self, piece: &[u8], take: impl FnMut(&[u8])) {
        self.0.extend(piece);
        let finished = self.0.iter().rposition(is_end).map_or(0, |at| at + 1);
        let end = if self.0.len() - finished >= LONGEST_LINE { self.0.len() } else { finished };
        self.0[..end].split_inclusive(is_end).for_each(take);
        self.0.drain(..end);
    }

    pub fn rest(&self) -> &[u8] {
        &self.0
    }
}
