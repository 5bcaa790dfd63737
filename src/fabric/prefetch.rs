//! Prefetching for a long message that is copied a packet at a time. The processor's own prefetcher
//! stops at every page.

const DISTANCE: usize = 8 << 10;
const LONG_CHUNK: usize = 1024;
const CACHE_LINE: usize = 64;

/// Fetches a chunk's worth of memory some way past `chunk`. This is only a hint, so the addresses need not be valid.
#[inline]
pub fn prefetch_beyond(chunk: &[u8]) {
    if chunk.len() < LONG_CHUNK {
        return;
    }
    for line in (0..chunk.len()).step_by(CACHE_LINE).map(|at| chunk.as_ptr().wrapping_add(DISTANCE + at)) {
        // SAFETY: a prefetch never faults, and changes nothing that a program can see.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}
