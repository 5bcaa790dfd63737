//! The hand-off between threads, under every interleaving up to a bound. `LOOM_MAX_PREEMPTIONS` raises it.
//!
//! The engine, the queues and the tagged endpoint are the code that ships, on loom's locks.

mod machine;
mod queues;

use std::sync::Arc;

use loom::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use seqlane::engine::{Engine, Threads, Upcall, Urgency};
use seqlane::protocol::Peer;
use seqlane::rdm::Token;
use seqlane::time::{Duration, NEVER, millis, seconds};
use seqlane::waiting::Alarm;

use self::machine::{Model, Thread, check, lose_datagrams, new_timer, open};

const AT_ONCE: Duration = Duration::ZERO;

/// A program of the C API. Its condition is a count that handlers raise, with no ordering of its own.
struct Program {
    engine: Arc<Engine<Model>>,
    peer: Peer,
    count: AtomicUsize,
}

impl Program {
    fn new() -> Arc<Program> {
        let (engine, peer) = open();
        Arc::new(Program { engine, peer, count: AtomicUsize::new(0) })
    }

    fn spawn(self: &Arc<Self>, body: impl FnOnce(&Program) + Send + 'static) -> Thread {
        let program = self.clone();
        machine::spawn(move || body(&program))
    }

    fn send(&self, urgency: Urgency) {
        self.engine.send_copy(self.peer, 0, &[], urgency).unwrap();
    }

    fn raise_and_wake(&self) {
        self.count.fetch_add(1, Relaxed);
        self.engine.wake().unwrap();
    }

    fn handler(&self) -> impl FnMut(Upcall<'_, Token>) {
        |_| _ = self.count.fetch_add(1, Relaxed)
    }

    fn wait_for(&self, count: usize) {
        while self.count.load(Relaxed) < count {
            self.engine.wait(NEVER, self.handler()).unwrap();
        }
    }

    /// The event loop of the manual.
    fn watch_for(&self, count: usize, alarm: &Alarm) {
        while self.count.load(Relaxed) < count {
            alarm.sleep(&self.engine.platform().links().fds, NEVER);
            self.engine.look(self.handler()).unwrap();
        }
    }

    fn descriptor(&self) -> Arc<Alarm> {
        let alarm = Alarm::new(new_timer().unwrap());
        self.engine.assign_descriptor(&alarm).unwrap();
        alarm
    }
}

#[test]
fn a_wake_ends_every_wait() {
    check(2, AT_ONCE, || {
        let program = Program::new();
        let sleepers = [(); 2].map(|()| program.spawn(|it| it.wait_for(1)));
        program.raise_and_wake();
        sleepers.into()
    });
}

#[test]
fn a_handler_on_one_thread_ends_the_wait_of_another() {
    check(3, AT_ONCE, || {
        let program = Program::new();
        let other = program.spawn(|it| it.wait_for(1));
        program.send(Urgency::Normal);
        program.wait_for(1);
        vec![other]
    });
}

#[test]
fn a_handler_may_wait_for_a_thread_that_waits_for_it() {
    check(3, AT_ONCE, || {
        let program = Program::new();
        let handle = |program: &Program| {
            program.count.fetch_add(1, Relaxed);
            program.wait_for(2);
        };
        let answer = move |program: &Program| {
            while program.count.load(Relaxed) == 0 {
                program.engine.sleep(NEVER).unwrap();
                loom::thread::yield_now();
            }
            program.raise_and_wake();
        };
        program.send(Urgency::Normal);
        let other = program.spawn(answer);
        while program.engine.wait(NEVER, |_| handle(&program)).unwrap() == 0 {}
        vec![other]
    });
}

#[test]
fn a_sleeper_sends_what_another_thread_has_left_held() {
    check(3, AT_ONCE, || {
        let program = Program::new();
        let sleeper = program.spawn(|it| it.wait_for(1));
        program.send(Urgency::More);
        vec![sleeper]
    });
}

#[test]
fn a_sleeper_repairs_the_loss_of_another_threads_send() {
    check(3, seconds(1), || {
        let program = Program::new();
        lose_datagrams(1);
        let sleeper = program.spawn(|it| it.wait_for(1));
        program.send(Urgency::Normal);
        vec![sleeper]
    });
}

#[test]
fn no_other_thread_takes_a_wake_up_from_the_descriptor() {
    check(3, AT_ONCE, || {
        let program = Program::new();
        let alarm = program.descriptor();
        let other = program.spawn(|it| {
            it.raise_and_wake();
            it.engine.look(it.handler()).unwrap();
        });
        program.watch_for(1, &alarm);
        vec![other]
    });
}

#[test]
fn the_descriptor_tells_of_a_packet_that_another_thread_takes() {
    check(2, AT_ONCE, || {
        let program = Program::new();
        let alarm = program.descriptor();
        let other = program.spawn(|it| {
            it.send(Urgency::Normal);
            it.engine.look(it.handler()).unwrap();
        });
        program.watch_for(1, &alarm);
        vec![other]
    });
}

#[test]
fn the_background_thread_takes_over_from_a_sleeper_that_leaves() {
    check(2, seconds(1), || {
        let program = Program::new();
        let background = program.spawn(|it| it.engine.run_background());
        // The thread parks during the wait. Only it can then send what is held.
        program.engine.wait(machine::now() + millis(20), |_| {}).unwrap();
        program.send(Urgency::More);
        machine::compute(millis(20));
        assert_eq!(program.engine.counters().unwrap().segments_sent, 1);
        program.engine.stop_background();
        vec![background]
    });
}
