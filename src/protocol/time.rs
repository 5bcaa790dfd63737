//! Time as the protocol sees it: a number that its caller passes in.

/// An instant, counted from any origin, or a duration.
pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1_000;
pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;
/// The deadline of something that is not due.
pub const NEVER: Nanos = Nanos::MAX;
