//! Peers' names in Open MPI's later sessions.
//!
//! A process that opens a session after it has finalized its last one has new endpoints. Open MPI publishes their names
//! under the same keys, which a PMIx server answers from its cache, so peers are given the old names. We publish what
//! became of each old name under a key that is new, and look it up when a name is inserted.

use std::ffi::{CStr, c_char, c_int, c_void};

use parking_lot::Mutex;

use super::name::RdmName;
use crate::ofi::domain::{NAME_LEN, OpaqueName};

/// The endpoints that took one place in their sessions' order of opening.
#[derive(Default)]
struct Lineage {
    ids: Vec<u64>,
    open: Option<RdmName>,
}

struct History {
    lineages: Vec<Lineage>,
    /// The ranks of a job start their sessions together, and so count alike.
    session: u32,
    /// Cleared once a peer has published nothing, to spare the others that wait.
    has_successors: bool,
}

static HISTORY: Mutex<History> =
    Mutex::new(History { lineages: Vec::new(), session: 0, has_successors: false });

/// An open endpoint's place in the history.
pub struct Place(usize);

impl Place {
    pub fn take(name: RdmName) -> Place {
        let History { lineages, session, has_successors } = &mut *HISTORY.lock();
        *session += u32::from(lineages.iter().all(|lineage| lineage.open.is_none()));
        let place = lineages.iter().position(|lineage| lineage.open.is_none()).unwrap_or_else(|| {
            lineages.push(Lineage::default());
            lineages.len() - 1
        });
        lineages[place].ids.push(name.address().id);
        lineages[place].open = Some(name);
        *has_successors = *session > 1 && pmix::put(*session, &successors(lineages)).is_some();
        Place(place)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        HISTORY.lock().lineages[self.0].open = None;
    }
}

/// Records of an endpoint's id, and the name of the one that has its place now.
fn successors(lineages: &[Lineage]) -> Vec<u8> {
    let mut records = Vec::new();
    for Lineage { ids, open } in lineages {
        let Some(name) = open else { continue };
        records.extend(ids.iter().flat_map(|id| [&id.to_le_bytes(), name.as_bytes()].concat()));
    }
    records
}

/// The name of the endpoint that has taken this one's place, if that is known.
pub fn successor(name: &[u8]) -> Option<OpaqueName> {
    let session = Some(HISTORY.lock()).filter(|history| history.has_successors)?.session;
    let address = RdmName::parse(name)?.address();
    let Some(records) = pmix::get(session, address.rank) else {
        HISTORY.lock().has_successors = false;
        return None;
    };
    let id = address.id.to_le_bytes();
    records.chunks_exact(id.len() + NAME_LEN).find_map(|record| record.strip_prefix(&id)?.try_into().ok())
}

/// The little that we need of PMIx's standard ABI, from the library that Open MPI has loaded.
mod pmix {
    use super::*;

    use crate::rdm::loaded::function;

    const INT: u16 = 6;
    const BYTE_OBJECT: u16 = 27;
    const GLOBAL: u8 = 3;
    const LIBRARY: &CStr = c"libpmix.so.2";
    const PATIENCE_SECONDS: c_int = 10;

    #[repr(C)]
    struct Proc {
        namespace: [u8; 256],
        rank: u32,
    }

    #[repr(C)]
    struct Value {
        kind: u16,
        data: Data,
    }

    #[repr(C)]
    union Data {
        integer: c_int,
        /// Its bytes and their number. The third word fills the union.
        object: [usize; 3],
    }

    #[repr(C)]
    struct Info {
        key: [u8; 512],
        flags: u32,
        value: Value,
    }

    fn text<const N: usize>(text: &str) -> [u8; N] {
        std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at + 1 < N).unwrap_or(0))
    }

    fn key(session: u32) -> [u8; 64] {
        text(&format!("seqlane.session{session}"))
    }

    /// Open MPI commits it, along with the names.
    pub fn put(session: u32, bytes: &[u8]) -> Option<()> {
        type Put = unsafe extern "C" fn(u8, *const c_char, *const Value) -> c_int;
        let data = Data { object: [bytes.as_ptr().expose_provenance(), bytes.len(), 0] };
        let (key, value) = (key(session), Value { kind: BYTE_OBJECT, data });
        // SAFETY: that is its type. It copies the key and the value, or fails if PMIx is not initialized.
        (unsafe { function::<Put>(LIBRARY, c"PMIx_Put")?(GLOBAL, key.as_ptr().cast(), &value) } == 0)
            .then_some(())
    }

    pub fn get(session: u32, rank: u32) -> Option<Vec<u8>> {
        type Get =
            unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;
        let proc = Proc { namespace: text(&std::env::var("PMIX_NAMESPACE").ok()?), rank };
        let patience = Value { kind: INT, data: Data { integer: PATIENCE_SECONDS } };
        let limit = Info { key: text("pmix.timeout"), flags: 0, value: patience };
        let (key, mut value) = (key(session), std::ptr::null_mut());
        // SAFETY: that is its type. It gives us a value and its bytes from malloc, and only `put` writes that key.
        unsafe {
            let status =
                function::<Get>(LIBRARY, c"PMIx_Get")?(&proc, key.as_ptr().cast(), &limit, 1, &mut value);
            let Value { data, .. } =
                value.as_ref().filter(|value| status == 0 && value.kind == BYTE_OBJECT)?;
            let start = std::ptr::with_exposed_provenance_mut::<u8>(data.object[0]);
            let bytes = std::slice::from_raw_parts(start, data.object[1]).to_vec();
            libc::free(start.cast::<c_void>());
            libc::free(value.cast());
            Some(bytes)
        }
    }
}
