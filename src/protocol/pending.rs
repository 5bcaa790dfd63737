//! An endpoint's unfinished operations, each waiting for the stream to pass some point.

use std::collections::VecDeque;

use super::application::{Application, Event, Failure};

/// A one-sided operation. The peer answers them in the order that they were sent.
pub struct Request<A: Application> {
    /// Where the request ends in our stream.
    pub end: u64,
    /// Where a get's bytes go.
    pub destination: Option<A::Memory>,
    pub filled: usize,
    pub token: A::Token,
}

pub struct Pending<A: Application> {
    /// Copied sends, with their ends. They are complete once posted.
    pub copied: VecDeque<(u64, A::Token)>,
    /// Sends from lent memory, with their ends. They are complete once acknowledged.
    pub lent: VecDeque<(u64, A::Token)>,
    pub requests: VecDeque<Request<A>>,
}

impl<A: Application> Default for Pending<A> {
    fn default() -> Self {
        Pending { copied: VecDeque::new(), lent: VecDeque::new(), requests: VecDeque::new() }
    }
}

impl<A: Application> Pending<A> {
    #[inline(always)]
    pub fn complete_sends(&mut self, posted: u64, acked: u64, events: &mut VecDeque<Event<A::Token>>) {
        if !self.copied.is_empty() || !self.lent.is_empty() {
            self.complete_reached(posted, acked, events);
        }
    }

    fn complete_reached(&mut self, posted: u64, acked: u64, events: &mut VecDeque<Event<A::Token>>) {
        for (sends, reached) in [(&mut self.copied, posted), (&mut self.lent, acked)] {
            while sends.front().is_some_and(|(end, _)| *end <= reached)
                && let Some((_, token)) = sends.pop_front()
            {
                events.push_back(Event::Completed { token, result: Ok(0) });
            }
        }
    }

    /// The stream has lost `len` bytes that ended at `cut_end`.
    pub fn move_up(&mut self, cut_end: u64, len: u64) {
        let sends = self.copied.iter_mut().chain(&mut self.lent).map(|(end, _)| end);
        let ends = sends.chain(self.requests.iter_mut().map(|request| &mut request.end));
        ends.filter(|end| **end >= cut_end).for_each(|end| *end -= len);
    }

    pub fn fail_all(&mut self, failure: Failure, events: &mut VecDeque<Event<A::Token>>) {
        let Pending { copied, lent, requests } = std::mem::take(self);
        let sends = copied.into_iter().chain(lent).map(|(_, token)| token);
        let tokens = sends.chain(requests.into_iter().map(|request| request.token));
        events.extend(tokens.map(|token| Event::Completed { token, result: Err(failure) }));
    }

    pub fn shrink(&mut self) {
        self.copied.shrink_to_fit();
        self.lent.shrink_to_fit();
        self.requests.shrink_to_fit();
    }
}
