//! Prefetching for a long message that is copied a packet at a time. The processor's own prefetcher
//! stops at every page.

const DISTANCE: usize = 8 << 10;
const LONG_CHUNK: usize = 1024;
const CACHE_LINE: usize = 64;

/// Fetches a chunk's worth of memory some way past `chunk`, if that lies within `extent` bytes of it.
/// This is only a hint, so the addresses need not be valid.
#[inline]
pub(crate) fn prefetch_beyond(chunk: *const u8, len: usize, extent: usize) {
    if len < LONG_CHUNK {
        return;
    }
    for line in (DISTANCE..extent.min(DISTANCE + len)).step_by(CACHE_LINE).map(|at| chunk.wrapping_add(at)) {
        // SAFETY: a prefetch never faults, and changes nothing that a program can see.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}
