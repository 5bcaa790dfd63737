//! Instants and durations, on whatever clock the platform has.
//!
//! Both types are one word of nanoseconds, since the standard ones cannot be made from a simulated clock, and are slow to
//! scale. Sums and differences saturate: a deadline after [`NEVER`] is never, and the time since a later instant is none.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Div, Mul, Rem, Shl, Sub, SubAssign};

/// A moment, counted from any origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Duration(u64);

/// The deadline of something that is not due.
pub const NEVER: Instant = Instant(u64::MAX);
/// Before any reading of the clock. As a deadline it means at once.
pub const LONG_AGO: Instant = Instant(0);

pub const fn nanos(count: u64) -> Duration {
    Duration(count)
}

pub const fn micros(count: u64) -> Duration {
    Duration(count * 1_000)
}

pub const fn millis(count: u64) -> Duration {
    Duration(count * 1_000_000)
}

pub const fn seconds(count: u64) -> Duration {
    Duration(count * 1_000_000_000)
}

impl Instant {
    /// So long after the origin.
    pub const fn at(time: Duration) -> Instant {
        Instant(time.0)
    }

    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

impl Duration {
    pub const ZERO: Duration = Duration(0);
    pub const MAX: Duration = Duration(u64::MAX);

    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    pub const fn is_zero(self) -> bool {
        self.0 == 0
    }

    pub fn abs_diff(self, other: Duration) -> Duration {
        Duration(self.0.abs_diff(other.0))
    }

    pub fn as_secs_f64(self) -> f64 {
        self.0 as f64 / 1e9
    }
}

macro_rules! operators {
    ($($name:ident::$method:ident($left:ident: $left_type:ty, $right:ident: $right_type:ty) -> $output:ty = $value:expr;)*) => {$(
        impl $name<$right_type> for $left_type {
            type Output = $output;

            #[inline(always)]
            fn $method(self, $right: $right_type) -> $output {
                let $left = self;
                $value
            }
        }
    )*};
}

operators! {
    Add::add(at: Instant, time: Duration) -> Instant = Instant(at.0.saturating_add(time.0));
    Sub::sub(at: Instant, time: Duration) -> Instant = Instant(at.0.saturating_sub(time.0));
    Sub::sub(at: Instant, earlier: Instant) -> Duration = Duration(at.0.saturating_sub(earlier.0));
    Add::add(time: Duration, more: Duration) -> Duration = Duration(time.0.saturating_add(more.0));
    Sub::sub(time: Duration, less: Duration) -> Duration = Duration(time.0.saturating_sub(less.0));
    Mul::mul(time: Duration, factor: u64) -> Duration = Duration(time.0.saturating_mul(factor));
    Mul::mul(factor: u64, time: Duration) -> Duration = time * factor;
    Div::div(time: Duration, divisor: u64) -> Duration = Duration(time.0 / divisor);
    Div::div(time: Duration, unit: Duration) -> u64 = time.0 / unit.0;
    Shl::shl(time: Duration, doublings: u32) -> Duration = time * (1 << doublings.min(32));
    Rem::rem(number: u64, time: Duration) -> Duration = Duration(number % time.0.max(1));
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, time: Duration) {
        *self = *self + time;
    }
}

impl AddAssign for Duration {
    fn add_assign(&mut self, more: Duration) {
        *self = *self + more;
    }
}

impl SubAssign for Duration {
    fn sub_assign(&mut self, less: Duration) {
        *self = *self - less;
    }
}

impl Sum for Duration {
    fn sum<I: Iterator<Item = Duration>>(times: I) -> Duration {
        times.fold(Duration::ZERO, Add::add)
    }
}

impl From<std::time::Duration> for Duration {
    fn from(time: std::time::Duration) -> Duration {
        Duration(time.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

impl From<Duration> for std::time::Duration {
    fn from(time: Duration) -> std::time::Duration {
        std::time::Duration::from_nanos(time.0)
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl fmt::Debug for Duration {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        std::time::Duration::from(*self).fmt(formatter)
    }
}
