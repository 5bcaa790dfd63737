//! A completion queue, with a tagged endpoint that sends to itself.

use std::io;
use std::ops::Deref;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use libfabric_sys::*;
use seqlane::engine::{Engine, Error, Upcall};
use seqlane::ofi::domain::EndpointType;
use seqlane::ofi::endpoint::{Bindings, enter, ep_ops};
use seqlane::ofi::object::{Object, table};
use seqlane::ofi::provider::{EndpointTypes, entry};
use seqlane::protocol::Peer;
use seqlane::rdm::{self, Caller, Host, MessageHeader, RdmEndpoint, RdmName, ReceiveRequest, Token};
use seqlane::time::{Instant, millis};
use seqlane::waiting::Timer;

use crate::AT_ONCE;
use crate::machine::{self, Model, check, spawn};

struct Process(Arc<Engine<Model>>);

impl Deref for Process {
    type Target = Engine<Model>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Host for Process {
    type Platform = Model;

    fn add_peer(&self, address: &[u8]) -> Result<Peer, Error> {
        self.0.add_peer(address)
    }

    fn close(&mut self, upcall: impl FnMut(Upcall<'_, Token>)) -> Result<(), Error> {
        self.0.close(upcall)
    }

    fn fail_job() -> ! {
        unreachable!("its caller is no MPI")
    }
}

struct Provider;

impl EndpointTypes for Provider {
    const ALL: &[&EndpointType] = &[&rdm::ENDPOINT_TYPE];

    fn clock() -> Instant {
        machine::now()
    }

    fn new_timer() -> io::Result<Arc<dyn Timer>> {
        machine::new_timer()
    }
}

type Endpoint = RdmEndpoint<Process>;

/// It is never closed, since that would only add to the interleavings.
#[derive(Clone, Copy)]
struct Node {
    ep: *mut fid_ep,
    cq: *mut fid_cq,
}

// SAFETY: libfabric's objects may be used from any thread.
unsafe impl Send for Node {}

impl Node {
    /// It has one receive posted.
    fn open() -> (Node, Arc<Engine<Model>>) {
        static FID_OPS: fi_ops = Endpoint::FID_OPS;
        static EP_OPS: fi_ops_ep = ep_ops::<Endpoint>();
        let (mut fabric, mut domain, mut av, mut cq) = (null_mut(), null_mut(), null_mut(), null_mut());
        let (mut info, engine, name) =
            (fi_info::default(), machine::open().0, RdmName::of(&machine::address()).unwrap());
        let mut queue = fi_cq_attr { wait_obj: FI_WAIT_FD, ..Default::default() };
        let receive = ReceiveRequest {
            parts: &[],
            from: 0,
            tag: None,
            ignore: 0,
            context: null_mut(),
            flags: FI_COMPLETION,
        };
        // SAFETY: each call is as its man page asks.
        unsafe {
            assert_eq!(entry::<Provider>().fabric.unwrap()(null_mut(), &mut fabric, null_mut()), 0);
            assert_eq!(fi_domain(fabric, &mut info, &mut domain, null_mut()), 0);
            assert_eq!(fi_av_open(domain, &mut fi_av_attr::default(), &mut av, null_mut()), 0);
            assert_eq!(fi_av_insert(av, name.as_bytes().as_ptr().cast(), 1, null_mut(), 0, null_mut()), 1);
            assert_eq!(fi_cq_open(domain, &mut queue, &mut cq, null_mut()), 0);
            let bindings = Bindings::new(Object::share(domain).unwrap(), &info);
            let endpoint = Endpoint::new(
                bindings,
                Process(engine.clone()),
                name,
                &machine::settings(),
                0,
                Caller::Plain,
            );
            let fid = Object::<Endpoint>::fid(&FID_OPS, null_mut());
            let ep = Object::publish(fid_ep { fid, ops: table(&EP_OPS), ..Default::default() }, endpoint);
            assert_eq!(
                [fi_ep_bind(ep, av.cast(), 0), fi_ep_bind(ep, cq.cast(), FI_SEND | FI_RECV), fi_enable(ep)],
                [0; 3]
            );
            assert_eq!(enter(ep, |ep: &Endpoint| ep.post_receive(&receive)), 0);
            (Node { ep, cq }, engine)
        }
    }

    fn read(self) -> i32 {
        // SAFETY: the queue is open, and there is room for one entry.
        unsafe {
            fi_cq_sread(self.cq, std::ptr::from_mut(&mut fi_cq_entry::default()).cast(), 1, null(), -1) as i32
        }
    }

    fn inject(self) {
        let head = MessageHeader { tag: None, data: None, receipt: None, needs_match: false };
        // SAFETY: the endpoint is open, and the message is empty.
        assert_eq!(unsafe { enter(self.ep, |ep: &Endpoint| ep.inject(null(), 0, 0, head)) }, 0);
    }

    fn signal(self) {
        // SAFETY: the queue is open.
        assert_eq!(unsafe { fi_cq_signal(self.cq) }, 0);
    }
}

#[test]
fn an_entry_that_no_packet_brings_wakes_every_reader() {
    check(2, AT_ONCE, || {
        let (node, _) = Node::open();
        let readers = [(); 2].map(|()| spawn(move || assert_eq!(node.read(), -(FI_EAVAIL as i32))));
        // SAFETY: the endpoint is open.
        assert_eq!(unsafe { fi_cancel(node.ep.cast(), null_mut()) }, 0);
        readers.into()
    });
}

#[test]
fn a_signal_ends_a_read_or_the_next() {
    check(3, AT_ONCE, || {
        let (node, _) = Node::open();
        let reader = spawn(move || assert_eq!(node.read(), -FI_EAGAIN));
        node.signal();
        vec![reader]
    });
}

#[test]
fn a_reader_gets_a_message_whichever_thread_takes_its_packet() {
    check(2, millis(20), || {
        let (node, engine) = Node::open();
        let its_engine = engine.clone();
        let background = spawn(move || its_engine.run_background());
        // By then the background thread has taken over.
        machine::compute(millis(20));
        node.inject();
        assert_eq!(node.read(), 1);
        engine.stop_background();
        vec![background]
    });
}
