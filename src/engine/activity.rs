//! What is the application doing? Every guess about that is here, and each is that it will go on as it has.
//!
//! | Question | Rule |
//! |---|---|
//! | Is it computing? | It has not polled for a grace period, which is short just after work was left unfinished |
//! | Is it starved? | It has lately waited for a core. The grace period then covers a few such waits |
//! | Is it only late for an exchange? | The first offer of this computation has just come |
//! | Will it poll soon after a burst? | Holding its sends back would have saved more time than it lost |
//! | Is an answer about to come? | The last few silences were short, and so far this one is too |
//! | Is it in a brisk exchange? | Traffic has had no pause for a while. Timers may then be late by an eighth of that while |
//!
//! Any thread may tell or ask, without a lock. A race can only spoil a guess.

use crossbeam_utils::atomic::AtomicCell;

use super::Clock;
use crate::time::{Duration, Instant, LONG_AGO, micros, millis};

/// Taking over costs the application some 80 µs of its core, which few shorter computations repay.
const GRACE: Duration = millis(4);
/// The grace period while work is unfinished. A shorter one would cost polls 3%, in putting the watchdog off.
pub const SHORT_GRACE: Duration = micros(500);
/// How long a wait for a core counts, or work that fell to the background thread. This spans many time slices.
const MEMORY: Duration = millis(200);
const WAITS_IN_A_GRACE: u64 = 4;
const LATENESS: Duration = millis(1);

/// About what a system call for one datagram costs.
const SAVING: Duration = micros(2);
/// By then the background thread has sent what was held: a short grace period, and the watchdog's slack.
const LONGEST_HOLD: Duration = millis(1);
/// Under twice the longest hold, so that one such hold is the last.
const MOST_SAVED: Duration = micros(1900);

/// The doorbell would delay an answer that comes this soon by several percent.
const SHORT_SILENCE: Duration = micros(40);
/// A single exchange between two computations has fewer.
const SHORT_SILENCES_IN_A_HABIT: u8 = 3;

/// A brisk exchange has no pause this long, so a loss that waits for a late timer ends it.
const PAUSE: Duration = micros(250);
const BRISK_TIME_PER_SLACK: u64 = 8;
const LARGEST_SLACK: Duration = millis(1);

#[derive(Default)]
pub struct Activity {
    polled_at: AtomicCell<Instant>,
    sent_at: AtomicCell<Instant>,
    traffic_at: AtomicCell<Instant>,
    brisk_since: AtomicCell<Instant>,
    offered_at: AtomicCell<Instant>,
    hurries_until: AtomicCell<Instant>,
    starves_until: AtomicCell<Instant>,
    wait_for_core: AtomicCell<Duration>,
    /// What holding sends back saves, less the delay that it causes.
    saved: AtomicCell<Duration>,
    /// How many there have been in a row.
    short_silences: AtomicCell<u8>,
}

/// The events.
impl Activity {
    #[inline]
    pub fn note_poll(&self, now: Instant, clock: &impl Clock) {
        let gap = now - self.polled_at();
        self.polled_at.store(now);
        if gap > SHORT_GRACE
            && let Some(wait) = clock.wait_for_core(gap, now)
            // A process that has just had a core sees only short waits, which must not replace a long one.
            && wait >= self.wait_for_core(now) / 2
        {
            self.wait_for_core.store(wait.max(self.wait_for_core(now)));
            self.starves_until.store(now + MEMORY);
        }
    }

    /// A waiter has woken. Its sleep was neither a computation nor a wait for a core.
    pub fn note_waking(&self, now: Instant) {
        self.polled_at.store(now);
    }

    #[inline]
    pub fn note_send(&self, now: Instant) {
        self.sent_at.store(now);
    }

    /// A send could have shared a packet with an earlier one.
    #[inline]
    pub fn note_follower(&self) {
        self.saved.store(MOST_SAVED.min(self.saved.load() + SAVING));
    }

    /// What was held, or could have been, has waited until `now`.
    #[inline]
    pub fn note_flush(&self, now: Instant) {
        self.saved.store(self.saved.load() - LONGEST_HOLD.min(now - self.sent_at()));
    }

    /// A packet last came or went `at`. Call it before `note_poll`: the silence is the time of the polls in vain.
    #[inline]
    pub fn note_traffic(&self, at: Instant) {
        let before = self.traffic_at.load();
        if at != before && self.polled_at() > before {
            let is_short = self.polled_at() < before + SHORT_SILENCE;
            self.short_silences.store(if is_short {
                self.short_silences.load().saturating_add(1)
            } else {
                0
            });
        }
        if at > before + PAUSE {
            self.brisk_since.store(at);
        }
        self.traffic_at.store(at);
    }

    /// A call has left work unfinished. The next poll usually finishes it, so this counts only briefly.
    #[inline]
    pub fn note_unfinished(&self, now: Instant) {
        self.hurries_until.store(self.hurries_until.load().max(now + SHORT_GRACE));
    }

    /// Unfinished work has fallen to the background thread.
    pub fn note_overlap(&self, now: Instant) {
        self.hurries_until.store(now + MEMORY);
    }

    /// The background thread has an offer to read.
    pub fn note_offer(&self, now: Instant) {
        if self.offered_at.load() <= self.polled_at() {
            self.offered_at.store(now);
        }
    }
}

/// The answers.
impl Activity {
    #[inline]
    pub fn polled_at(&self) -> Instant {
        self.polled_at.load()
    }

    #[inline]
    pub fn sent_at(&self) -> Instant {
        self.sent_at.load()
    }

    /// How long after its last poll the application counts as computing.
    #[inline]
    pub fn grace(&self) -> Duration {
        self.scheduling_delay().max(if self.hurries() { SHORT_GRACE } else { GRACE })
    }

    /// How long it may go without a poll although it is not computing.
    #[inline]
    pub fn scheduling_delay(&self) -> Duration {
        (WAITS_IN_A_GRACE * self.wait_for_core(self.polled_at())).clamp(SHORT_GRACE, MEMORY)
    }

    /// Until then the application may only be late for an exchange.
    pub fn late_until(&self) -> Instant {
        self.offered_at.load() + LATENESS
    }

    #[inline]
    pub fn polls_soon_after_bursts(&self) -> bool {
        self.saved.load() >= LONGEST_HOLD
    }

    #[inline]
    pub fn expects_answer(&self, now: Instant) -> bool {
        self.short_silences.load() >= SHORT_SILENCES_IN_A_HABIT
            && now < self.traffic_at.load() + SHORT_SILENCE
    }

    /// No sleeper's timer need fire before this. In a brisk exchange the next packet overtakes each deadline, and
    /// to set the kernel's timer for them would add a fifth to the round trip, or more.
    pub fn timers_rest_until(&self) -> Instant {
        let traffic_at = self.traffic_at.load();
        let slack = LARGEST_SLACK.min((traffic_at - self.brisk_since.load()) / BRISK_TIME_PER_SLACK);
        if self.hurries() { LONG_AGO } else { traffic_at + slack }
    }

    #[inline]
    fn hurries(&self) -> bool {
        self.polled_at() < self.hurries_until.load()
    }

    #[inline]
    fn wait_for_core(&self, now: Instant) -> Duration {
        if now < self.starves_until.load() { self.wait_for_core.load() } else { Duration::ZERO }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::cell::Cell;

    use super::*;

    #[derive(Default)]
    pub struct Host {
        pub is_crowded: Cell<bool>,
        pub watchdog_settings: Cell<usize>,
    }

    impl Clock for Host {
        fn now(&self) -> Instant {
            unreachable!("events bring their own time")
        }

        fn wait_for_core(&self, gap: Duration, _: Instant) -> Option<Duration> {
            self.is_crowded.get().then_some(gap)
        }

        fn set_watchdog(&self, _: Instant) {
            self.watchdog_settings.update(|count| count + 1);
        }

        fn wake_background(&self) {}
    }

    fn grace_after(activity: &Activity, gap: Duration, host: &Host) -> Duration {
        activity.note_poll(activity.polled_at() + gap, host);
        activity.grace()
    }

    #[test]
    fn the_grace_period_is_short_after_unfinished_work_and_for_longer_after_an_overlap() {
        let (activity, host) = (Activity::default(), Host::default());
        let graces = |gaps: [u64; 2]| gaps.map(|gap| grace_after(&activity, micros(gap), &host));
        assert_eq!(graces([1, 10_000]), [GRACE; 2]);
        activity.note_unfinished(activity.polled_at());
        assert_eq!(graces([400, 200]), [SHORT_GRACE, GRACE]);
        activity.note_overlap(activity.polled_at());
        activity.note_unfinished(activity.polled_at());
        assert_eq!(graces([190_000, 20_000]), [SHORT_GRACE, GRACE]);
    }

    #[test]
    fn a_starved_application_has_a_long_grace_period_until_its_waits_are_forgotten() {
        let (activity, host) = (Activity::default(), Host { is_crowded: true.into(), ..Host::default() });
        let graces = |gaps: [u64; 3]| gaps.map(|gap| grace_after(&activity, millis(gap), &host));
        assert_eq!(graces([8, 1, 100]), [32, 32, 200].map(millis));
        assert_eq!(graces([100, 49, 49]), [MEMORY; 3]);
        assert_eq!(graces([49, 49, 49]), [MEMORY, MEMORY, millis(196)]);
        host.is_crowded.set(false);
        assert_eq!(graces([100, 99, 1]), [millis(196), millis(196), GRACE]);
        assert_eq!(activity.scheduling_delay(), SHORT_GRACE);
    }

    #[test]
    fn only_the_first_offer_of_a_computation_waits() {
        let (activity, at) = (Activity::default(), |time| Instant::at(millis(time)));
        let late_until = |time| {
            activity.note_offer(at(time));
            activity.late_until()
        };
        assert_eq!([5, 7].map(late_until), [at(6); 2]);
        activity.note_poll(at(8), &Host::default());
        assert_eq!(late_until(20), at(21));
    }

    #[test]
    fn timers_are_late_only_in_a_brisk_exchange_that_leaves_nothing_unfinished() {
        let activity = Activity::default();
        let slack_after = |packets: usize, gap: u64| {
            for _ in 0..packets {
                let now = activity.polled_at() + micros(gap);
                activity.note_traffic(now);
                activity.note_poll(now, &Host::default());
            }
            activity.timers_rest_until() - activity.polled_at()
        };
        assert_eq!([slack_after(40, 20), slack_after(1000, 20)], [micros(100), LARGEST_SLACK]);
        activity.note_unfinished(activity.polled_at());
        assert_eq!([slack_after(1, 20), slack_after(30, 20)], [Duration::ZERO, LARGEST_SLACK]);
        assert_eq!([slack_after(1, 251), slack_after(100, 251)], [Duration::ZERO; 2]);
    }

    /// Polls each microsecond through `silences`, which repeat. Returns how many of the last round's polls read.
    fn reads(silences: &[u64]) -> usize {
        let (activity, host) = (Activity::default(), Host::default());
        let through = |&length: &u64| {
            let began = activity.polled_at() + millis(1);
            let poll = |&step: &u64| {
                activity.note_traffic(began);
                activity.note_poll(began + micros(step), &host);
                activity.expects_answer(began + micros(step))
            };
            (0..length).filter(poll).count()
        };
        (0..10).fold(0, |_, _| silences.iter().map(through).sum())
    }

    #[test]
    fn answers_are_expected_only_after_several_have_come_soon() {
        assert_eq!(reads(&[15]), 15);
        assert_eq!([reads(&[100]), reads(&[5, 5, 100])], [0; 2]);
        assert_eq!(reads(&[15, 15, 15, 15, 15, 100]), 15 + 15 + 40);
    }
}
