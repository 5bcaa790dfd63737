//! The provider as any libfabric program sees it, on loopback.

use std::ffi::{CStr, c_int, c_void};
use std::net::{SocketAddr, UdpSocket};
use std::ptr::{null, null_mut, without_provenance_mut as context};
use std::time::{Duration, Instant};

use libc::iovec;
use libfabric_sys::*;

use crate::ofi::extension;
use crate::plugin::seqlane_fi_provider;

const PATIENCE_MS: c_int = 5000;

/// A completion's context, flags and length, or a failure's context, error number and overflow.
type Entry = Result<(usize, u64, usize), (usize, c_int, usize)>;

fn getinfo(node: &CStr, flags: u64, hint: impl FnOnce(&mut fi_info)) -> Result<InfoList, c_int> {
    let (mut owner, mut head) = (InfoList::default(), null_mut());
    // SAFETY: the calls are as fi_getinfo(3) asks.
    unsafe {
        let hints = &mut *owner.push_front();
        (*hints.ep_attr).type_ = FI_EP_DGRAM;
        (*hints.fabric_attr).prov_name = libc::strdup(c"seqlane".as_ptr());
        hint(hints);
        match (*seqlane_fi_provider()).getinfo.unwrap()(
            version(1, 17),
            node.as_ptr(),
            null(),
            flags,
            hints,
            &mut head,
        ) {
            0 => Ok(InfoList::from_raw(head, None)),
            error => Err(-error),
        }
    }
}

/// An enabled endpoint with one queue for both directions, whose address 0 is itself.
struct Looped {
    ep: *mut fid_ep,
    cq: *mut fid_cq,
    av: *mut fid_av,
    domain: *mut fid_domain,
    fabric: *mut fid_fabric,
    name: SocketName,
}

// SAFETY: only the test that asks for FI_THREAD_SAFE shares one.
unsafe impl Sync for Looped {}

impl Looped {
    fn open(threading: fi_threading, bind_flags: u64, min_multi_recv: usize) -> Looped {
        // SAFETY: each call gets the objects that the calls before it opened.
        unsafe {
            let list =
                getinfo(c"127.0.0.1", FI_SOURCE, |hints| (*hints.domain_attr).threading = threading).unwrap();
            let mut info = *list.iter().next().unwrap();
            let (mut fabric, mut domain, mut av, mut cq, mut ep) =
                (null_mut(), null_mut(), null_mut(), null_mut(), null_mut());
            let mut cq_attr =
                fi_cq_attr { format: FI_CQ_FORMAT_DATA, wait_obj: FI_WAIT_FD, ..Default::default() };
            assert_eq!(
                (*seqlane_fi_provider()).fabric.unwrap()(info.fabric_attr, &mut fabric, null_mut()),
                0
            );
            assert_eq!(fi_domain(fabric, &mut info, &mut domain, null_mut()), 0);
            assert_eq!(fi_av_open(domain, &mut fi_av_attr::default(), &mut av, null_mut()), 0);
            assert_eq!(fi_cq_open(domain, &mut cq_attr, &mut cq, null_mut()), 0);
            assert_eq!(fi_endpoint(domain, &mut info, &mut ep, null_mut()), 0);
            assert_eq!(fi_enable(ep), -(FI_ENOAV as c_int));
            assert_eq!(fi_ep_bind(ep, av.cast(), 0), 0);
            assert_eq!(fi_ep_bind(ep, cq.cast(), FI_SEND | FI_RECV | bind_flags), 0);
            let (level, option) = (FI_OPT_ENDPOINT as c_int, FI_OPT_MIN_MULTI_RECV as c_int);
            assert_eq!(
                fi_setopt(ep.cast(), level, option, (&raw const min_multi_recv).cast(), size_of::<usize>()),
                0
            );
            assert_eq!(fi_enable(ep), 0);
            let (mut name, mut len) = ([0u8; 16], 1);
            assert_eq!(fi_getname(ep.cast(), name.as_mut_ptr().cast(), &mut len), -(FI_ETOOSMALL as c_int));
            assert_eq!(fi_getname(ep.cast(), name.as_mut_ptr().cast(), &mut len), 0);
            assert_eq!(fi_av_insert(av, name.as_ptr().cast(), 1, null_mut(), 0, null_mut()), 1);
            Looped { ep, cq, av, domain, fabric, name: SocketName::parse(&name).unwrap() }
        }
    }

    fn plain() -> Looped {
        Looped::open(FI_THREAD_DOMAIN, 0, 1)
    }

    fn insert(&self, address: SocketAddr) -> fi_addr_t {
        let (name, mut index) = (SocketName::from(address), FI_ADDR_NOTAVAIL);
        // SAFETY: the name is whole.
        unsafe { fi_av_insert(self.av, name.as_bytes().as_ptr().cast(), 1, &mut index, 0, null_mut()) };
        index
    }

    fn send(&self, bytes: &'static [u8], to: fi_addr_t, id: usize, flags: u64) -> c_int {
        let part = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let message =
            fi_msg { msg_iov: &part, iov_count: 1, addr: to, context: context(id), ..Default::default() };
        // SAFETY: the bytes are static.
        -unsafe { fi_sendmsg(self.ep, &message, flags) } as c_int
    }

    fn inject(&self, bytes: &[u8]) {
        // SAFETY: the pointer and the length describe `bytes`.
        assert_eq!(unsafe { fi_inject(self.ep, bytes.as_ptr().cast(), bytes.len(), 0) }, 0);
    }

    /// Each test declares its buffers before its endpoint, so that they outlive it.
    fn post(&self, buffer: &mut [u8], id: usize, flags: u64) -> c_int {
        let part = iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let message = fi_msg { msg_iov: &part, iov_count: 1, context: context(id), ..Default::default() };
        // SAFETY: see above.
        -unsafe { fi_recvmsg(self.ep, &message, flags) } as c_int
    }

    fn next(&self, timeout_ms: c_int) -> Option<Entry> {
        let (mut entry, mut failure) = (fi_cq_data_entry::default(), fi_cq_err_entry::default());
        // SAFETY: both entries are of the queue's formats.
        unsafe {
            match -fi_cq_sread(self.cq, (&raw mut entry).cast(), 1, null(), timeout_ms) as c_int {
                -1 => Some(Ok((entry.op_context.addr(), entry.flags & !FI_MSG, entry.len))),
                FI_EAGAIN => None,
                other => {
                    assert_eq!((other as u32, fi_cq_readerr(self.cq, &mut failure, 0)), (FI_EAVAIL, 1));
                    Some(Err((failure.op_context.addr(), failure.err, failure.olen)))
                }
            }
        }
    }
}

impl Drop for Looped {
    fn drop(&mut self) {
        for object in [self.ep.cast(), self.cq.cast(), self.av.cast(), self.domain.cast(), self.fabric.cast()]
        {
            // SAFETY: the object is open.
            assert_eq!(unsafe { fi_close(object) }, 0);
        }
    }
}

#[test]
fn hints_that_cannot_be_met_find_nothing() {
    // SAFETY: the hints have every attribute struct.
    let unmet: [fn(&mut fi_info); 9] = unsafe {
        [
            |hints| hints.caps = FI_MSG | FI_RMA,
            |hints| hints.caps = FI_MSG | FI_SOURCE,
            |hints| hints.addr_format = FI_SOCKADDR_IN6,
            |hints| (*hints.ep_attr).type_ = FI_EP_MSG,
            |hints| (*hints.ep_attr).max_msg_size = 1 << 20,
            |hints| (*hints.tx_attr).msg_order = FI_ORDER_SAS,
            |hints| (*hints.tx_attr).op_flags = FI_DELIVERY_COMPLETE,
            |hints| (*hints.domain_attr).name = malloc_copy(b"nonesuch"),
            |hints| data_progress(hints.domain_attr).write(FI_PROGRESS_AUTO),
        ]
    };
    for (index, hint) in unmet.into_iter().enumerate() {
        assert_eq!(getinfo(c"127.0.0.1", FI_SOURCE, hint).err(), Some(FI_ENODATA), "hint {index}");
    }
    let from_ofi_rxd = 1 << 59;
    assert_eq!(getinfo(c"127.0.0.1", FI_SOURCE | from_ofi_rxd, |_| {}).err(), Some(FI_ENODATA));
}

#[test]
fn the_applications_choices_are_echoed() {
    // SAFETY: hints and answers have every attribute struct.
    let answer = unsafe {
        let list = getinfo(c"127.0.0.1", FI_SOURCE, |hints| {
            let asked = &mut *hints.domain_attr;
            (asked.threading, asked.control_progress, asked.av_type) =
                (FI_THREAD_SAFE, FI_PROGRESS_MANUAL, FI_AV_MAP);
        });
        *list.unwrap().iter().next().unwrap().domain_attr
    };
    assert_eq!(
        (answer.threading, answer.control_progress, answer.av_type),
        (FI_THREAD_SAFE, FI_PROGRESS_MANUAL, FI_AV_MAP)
    );
}

#[test]
fn a_destination_picks_the_source_that_reaches_it() {
    let list = getinfo(c"127.0.0.9", FI_NUMERICHOST, |_| {}).unwrap();
    // SAFETY: an entry's addresses are null or whole.
    let ip = |address: *mut c_void| unsafe { SocketName::read(address) }.unwrap().address().ip().to_string();
    let ends: Vec<_> = list.iter().map(|info| [ip(info.src_addr), ip(info.dest_addr)]).collect();
    assert_eq!(ends, [["127.0.0.1", "127.0.0.9"]]);
}

#[test]
fn plain_receives_fill_in_order_and_report_truncation_and_cancelling() {
    let mut buffers = [[0; 4]; 4];
    let looped = Looped::plain();
    buffers.iter_mut().enumerate().for_each(|(id, buffer)| assert_eq!(looped.post(buffer, id, 0), 0));
    [&b"ab"[..], b"toolong", b""].iter().for_each(|bytes| looped.inject(bytes));
    assert_eq!(looped.next(PATIENCE_MS), Some(Ok((0, FI_RECV, 2))));
    assert_eq!(looped.next(PATIENCE_MS), Some(Err((1, FI_ETRUNC as c_int, 3))));
    assert_eq!(looped.next(PATIENCE_MS), Some(Ok((2, FI_RECV, 0))));
    // SAFETY: the endpoint is open.
    assert_eq!(unsafe { fi_cancel(looped.ep.cast(), context(3)) }, 0);
    assert_eq!([looped.next(0), looped.next(0)], [Some(Err((3, FI_ECANCELED, 0))), None]);
    assert_eq!(buffers[..2], [*b"ab\0\0", *b"tool"]);
}

#[test]
fn a_multi_receive_buffer_is_packed_and_released_under_its_minimum() {
    let mut buffer = [0; 10];
    let looped = Looped::open(FI_THREAD_DOMAIN, 0, 4);
    assert_eq!(looped.post(&mut buffer, 7, FI_MULTI_RECV), 0);
    [b"abc", b"def", b"ghi", b"jkl"].iter().for_each(|bytes| looped.inject(*bytes));
    for flags in [FI_RECV, FI_RECV, FI_RECV | FI_MULTI_RECV] {
        assert_eq!(looped.next(PATIENCE_MS), Some(Ok((7, flags, 3))));
    }
    assert_eq!((looped.next(0), &buffer), (None, b"abcdefghi\0"));
}

#[test]
fn under_gro_a_buffer_that_could_lose_datagrams_is_refused() {
    let mut buffer = vec![0; extension::GRO_BUFFER];
    let looped = Looped::open(FI_THREAD_DOMAIN, 0, extension::GRO_BUFFER);
    assert_eq!(looped.post(&mut buffer, 0, 0), FI_EINVAL);
    assert_eq!(looped.post(&mut buffer[1..], 0, FI_MULTI_RECV), FI_EINVAL);
    assert_eq!(looped.post(&mut buffer, 0, FI_MULTI_RECV), 0);
}

#[test]
fn selective_completion_reports_what_was_asked_and_every_failure() {
    let looped = Looped::open(FI_THREAD_DOMAIN, FI_SELECTIVE_COMPLETION, 1);
    // The kernel refuses port 0.
    let refused = looped.insert(SocketAddr::from(([127, 0, 0, 1], 0)));
    let posts = [
        (0, FI_MORE),
        (0, FI_MORE | FI_COMPLETION),
        (refused, FI_MORE),
        (refused, FI_MORE),
        (0, FI_COMPLETION),
    ];
    posts
        .into_iter()
        .enumerate()
        .for_each(|(id, (to, flags))| assert_eq!(looped.send(b"x", to, id, flags), 0));
    let expected = [Ok((1, FI_SEND, 0)), Err((2, FI_EINVAL, 0)), Err((3, FI_EINVAL, 0)), Ok((4, FI_SEND, 0))];
    assert_eq!(std::iter::from_fn(|| looped.next(0)).collect::<Vec<_>>(), expected);
}

#[test]
fn a_batch_waits_for_its_last_post_an_error_or_a_poll() {
    let endings: [fn(&Looped); 3] = [
        |looped| looped.inject(b"last"),
        |looped| assert_eq!(looped.send(b"x", 99, 0, FI_MORE), FI_EINVAL),
        |looped| assert!(looped.next(0).is_some()),
    ];
    for end in endings {
        let (looped, peer) = (Looped::plain(), UdpSocket::bind("127.0.0.1:0").unwrap());
        assert_eq!(looped.insert(peer.local_addr().unwrap()), 1);
        assert_eq!(looped.send(b"held", 1, 0, FI_MORE), 0);
        peer.set_read_timeout(Some(Duration::from_millis(5))).unwrap();
        assert!(peer.recv(&mut [0; 8]).is_err());
        end(&looped);
        peer.set_read_timeout(Some(Duration::from_millis(PATIENCE_MS as u64))).unwrap();
        assert_eq!(peer.recv_from(&mut [0; 8]).unwrap(), (4, looped.name.address()));
    }
}

#[test]
fn unread_completions_hold_back_sends() {
    let looped = Looped::plain();
    let accepted = (0..5000).take_while(|&id| looped.send(b"x", 0, id, FI_MORE) == 0).count();
    assert_eq!(looped.send(b"x", 0, 0, 0), FI_EAGAIN);
    assert!(std::iter::from_fn(|| looped.next(0)).eq((0..accepted).map(|id| Ok((id, FI_SEND, 0)))));
    assert_eq!(looped.send(b"x", 0, 0, 0), 0);
}

#[test]
fn misuse_gets_an_error_code() {
    static TOO_LONG: [u8; 1 << 16] = [0; 1 << 16];
    let looped = Looped::plain();
    assert_eq!(looped.send(&TOO_LONG, 0, 0, 0), FI_EMSGSIZE);
    assert_eq!(looped.send(b"x", 0, 0, FI_DELIVERY_COMPLETE), FI_EBADFLAGS as c_int);
    // SAFETY: the objects are open, and stay so.
    unsafe {
        assert_eq!(fi_tinject(looped.ep, null(), 0, 0, 0), -FI_ENOSYS as isize);
        assert_eq!(fi_mr_reg(looped.domain, null(), 0, 0, 0, 0, 0, &mut null_mut(), null_mut()), -FI_ENOSYS);
        for in_use in [looped.cq.cast(), looped.av.cast(), looped.domain.cast(), looped.fabric.cast()] {
            assert_eq!(fi_close(in_use), -FI_EBUSY);
        }
        assert_eq!(fi_av_remove(looped.av, &mut 0, 1, 0), 0);
    }
    assert_eq!(looped.send(b"x", 0, 0, 0), FI_EINVAL);
}

#[test]
fn a_thread_safe_domain_loses_no_completion() {
    const EACH: usize = 2000;
    let looped = &Looped::open(FI_THREAD_SAFE, 0, 1);
    let start = Instant::now();
    let mut seen: Vec<_> = std::thread::scope(|scope| {
        let run = |thread: usize| {
            let mut seen = Vec::new();
            for id in thread * EACH..(thread + 1) * EACH {
                assert_eq!(looped.send(b"x", 0, id, FI_MORE), 0);
                seen.push(looped.next(PATIENCE_MS).unwrap().unwrap().0);
                assert!(start.elapsed() < Duration::from_secs(30));
            }
            seen
        };
        [0, 1, 2, 3]
            .map(|thread| scope.spawn(move || run(thread)))
            .into_iter()
            .flat_map(|run| run.join().unwrap())
            .collect()
    });
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..4 * EACH));
}
