//! `fi_info` lists, allocated and freed as libfabric's core does, but without it.

use std::alloc::{Layout, handle_alloc_error};
use std::{iter, mem, ptr};

use crate::{fi_domain_attr, fi_info, fi_progress};

/// Zeroed bytes after each block. Later versions append fields, and their core reads them.
const GROWTH: usize = 256;

/// An owned list of `fi_info`, each with all five attribute structs.
pub struct InfoList {
    head: *mut fi_info,
    free: unsafe extern "C" fn(*mut fi_info),
}

impl Default for InfoList {
    fn default() -> Self {
        InfoList { head: ptr::null_mut(), free: free_list }
    }
}

impl InfoList {
    /// Takes over a list from `fi_getinfo`. `free` is the core's `fi_freeinfo`, or `None` for a list
    /// that [`InfoList::into_raw`] gave.
    ///
    /// # Safety
    /// `head` is such a list, and nothing else frees it.
    pub unsafe fn from_raw(head: *mut fi_info, free: Option<unsafe extern "C" fn(*mut fi_info)>) -> Self {
        InfoList { head, free: free.unwrap_or(free_list) }
    }

    /// Puts a zeroed entry first, as `fi_allocinfo` makes one. Names and addresses stored in it
    /// must come from [`malloc_copy`].
    pub fn push_front(&mut self) -> *mut fi_info {
        let info = zeroed_block::<fi_info>(1);
        // SAFETY: the block is fresh, and all zeroes is a valid `fi_info`.
        let entry = unsafe { &mut *info };
        entry.next = mem::replace(&mut self.head, info);
        entry.tx_attr = zeroed_block(1);
        entry.rx_attr = zeroed_block(1);
        entry.ep_attr = zeroed_block(1);
        entry.domain_attr = zeroed_block(1);
        entry.fabric_attr = zeroed_block(1);
        info
    }

    pub fn iter(&self) -> impl Iterator<Item = &fi_info> {
        // SAFETY: each link is null or an entry that lives as long as the list.
        unsafe { iter::successors(self.head.as_ref(), |info| info.next.as_ref()) }
    }

    /// Gives the list away, to be freed by `fi_freeinfo`.
    pub fn into_raw(mut self) -> *mut fi_info {
        mem::replace(&mut self.head, ptr::null_mut())
    }
}

impl Drop for InfoList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and both functions accept null.
        unsafe { (self.free)(self.head) }
    }
}

/// Copies `bytes` to a block that `free` accepts. A zero follows them, so text becomes a C string.
pub fn malloc_copy<T>(bytes: &[u8]) -> *mut T {
    let block = zeroed_block::<u8>(bytes.len());
    // SAFETY: the block is fresh and longer than `bytes`.
    unsafe { block.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    block.cast()
}

/// The field `data_progress`, which the 2.x headers hide in an anonymous union.
pub fn data_progress(attr: *mut fi_domain_attr) -> *mut fi_progress {
    attr.wrapping_byte_add(mem::offset_of!(fi_domain_attr, control_progress))
        .cast::<fi_progress>()
        .wrapping_add(1)
}

fn zeroed_block<T>(count: usize) -> *mut T {
    // SAFETY: calloc has no preconditions.
    let block = unsafe { libc::calloc(1, count * size_of::<T>() + GROWTH) };
    if block.is_null() {
        handle_alloc_error(Layout::new::<T>());
    }
    block.cast()
}

unsafe extern "C" fn free_list(mut next: *mut fi_info) {
    while !next.is_null() {
        // SAFETY: `push_front` made the entry, and each pointer in it is null or its own block.
        unsafe {
            let info = *next;
            let blocks = [
                info.src_addr,
                info.dest_addr,
                (*info.domain_attr).name.cast(),
                (*info.fabric_attr).name.cast(),
                (*info.fabric_attr).prov_name.cast(),
                info.tx_attr.cast(),
                info.rx_attr.cast(),
                info.ep_attr.cast(),
                info.domain_attr.cast(),
                info.fabric_attr.cast(),
                next.cast(),
            ];
            blocks.into_iter().for_each(|block| libc::free(block));
            next = info.next;
        }
    }
}
