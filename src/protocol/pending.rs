//! An endpoint's unfinished operations, each waiting for the stream to pass some point, or for its answer.

use std::collections::VecDeque;

use super::application::{Application, Event, Failure};
use crate::wire::Offset;

/// A one-sided operation. They complete in the order that they were sent.
pub struct Request<A: Application> {
    /// Where the request ends in our stream.
    pub end: Offset,
    /// Where a get's bulk data goes. A request without one is answered in the stream.
    pub destination: Option<A::Memory>,
    pub is_answered: bool,
    pub result: Result<u64, Failure>,
    token: A::Token,
}

impl<A: Application> Request<A> {
    pub fn new(end: Offset, destination: Option<A::Memory>, token: A::Token) -> Self {
        Request { end, destination, is_answered: false, result: Ok(0), token }
    }

    pub fn awaits_frame(&self) -> bool {
        self.destination.is_none() && !self.is_answered
    }
}

pub struct Pending<A: Application> {
    /// Copied sends, with their ends. They are complete once posted.
    pub copied: VecDeque<(Offset, A::Token)>,
    /// Sends from lent memory, with their ends. They are complete once acknowledged.
    pub lent: VecDeque<(Offset, A::Token)>,
    pub requests: VecDeque<Request<A>>,
    /// Requests are numbered. This is the oldest one's serial.
    first_serial: u64,
    /// So many of the oldest are known to await no frame.
    passed: usize,
}

impl<A: Application> Default for Pending<A> {
    fn default() -> Self {
        let (copied, lent, requests) = Default::default();
        Pending { copied, lent, requests, first_serial: 0, passed: 0 }
    }
}

impl<A: Application> Pending<A> {
    #[inline(always)]
    pub fn complete_sends(&mut self, posted: Offset, acked: Offset, events: &mut VecDeque<Event<A::Token>>) {
        if !self.copied.is_empty() || !self.lent.is_empty() {
            self.complete_reached(posted, acked, events);
        }
    }

    fn complete_reached(&mut self, posted: Offset, acked: Offset, events: &mut VecDeque<Event<A::Token>>) {
        for (sends, reached) in [(&mut self.copied, posted), (&mut self.lent, acked)] {
            while sends.front().is_some_and(|(end, _)| *end <= reached)
                && let Some((_, token)) = sends.pop_front()
            {
                events.push_back(Event::Completed { token, result: Ok(0) });
            }
        }
    }

    pub fn next_serial(&self) -> u64 {
        self.first_serial + self.requests.len() as u64
    }

    /// It must not have completed.
    #[inline(always)]
    pub fn request(&mut self, serial: u64) -> &mut Request<A> {
        &mut self.requests[(serial - self.first_serial) as usize]
    }

    /// The one that the next answer in the stream is for.
    pub fn oldest_awaiting_frame(&mut self) -> Option<&mut Request<A>> {
        self.passed +=
            self.requests.range(self.passed..).take_while(|request| !request.awaits_frame()).count();
        self.requests.get_mut(self.passed)
    }

    pub fn complete_requests(&mut self, events: &mut VecDeque<Event<A::Token>>) {
        while self.requests.front().is_some_and(|request| request.is_answered)
            && let Some(Request { token, result, .. }) = self.requests.pop_front()
        {
            (self.first_serial, self.passed) = (self.first_serial + 1, self.passed.saturating_sub(1));
            events.push_back(Event::Completed { token, result });
        }
    }

    pub fn fail_all(&mut self, failure: Failure, events: &mut VecDeque<Event<A::Token>>) {
        let Pending { copied, lent, requests, .. } = std::mem::take(self);
        events.extend(
            copied.into_iter().chain(lent).map(|(_, token)| Event::Completed { token, result: Err(failure) }),
        );
        events.extend(requests.into_iter().map(|Request { token, is_answered, result, .. }| {
            Event::Completed { token, result: if is_answered { result } else { Err(failure) } }
        }));
    }

    pub fn shrink(&mut self) {
        self.copied.shrink_to_fit();
        self.lent.shrink_to_fit();
        self.requests.shrink_to_fit();
    }
}
