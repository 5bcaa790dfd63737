//! Packet numbers and offsets. Each is a place in a series, so a count may be added to one, and two differ by a count.

use std::ops::{Add, AddAssign, Sub};

macro_rules! place {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(pub u64);

        /// It saturates, as the count may come from the network.
        impl Add<u64> for $name {
            type Output = $name;

            #[inline(always)]
            fn add(self, count: u64) -> $name {
                $name(self.0.saturating_add(count))
            }
        }

        impl AddAssign<u64> for $name {
            #[inline(always)]
            fn add_assign(&mut self, count: u64) {
                *self = *self + count;
            }
        }

        impl Sub<u64> for $name {
            type Output = $name;

            #[inline(always)]
            fn sub(self, count: u64) -> $name {
                $name(self.0.saturating_sub(count))
            }
        }

        /// 0 if `earlier` is in fact later.
        impl Sub for $name {
            type Output = u64;

            #[inline(always)]
            fn sub(self, earlier: $name) -> u64 {
                self.0.saturating_sub(earlier.0)
            }
        }
    };
}

place! {
    /// A packet's place among those of its path. The wire carries its low 32 bits.
    PacketNumber
}

place! {
    /// A byte's place in a lane: in the stream from 0, or in the bulk data from [`Offset::BULK_START`].
    Offset
}

impl Offset {
    pub const BULK_START: Offset = Offset(1 << 63);
    pub const MAX: Offset = Offset(u64::MAX);

    #[inline(always)]
    pub fn is_bulk(self) -> bool {
        self >= Offset::BULK_START
    }
}

impl PacketNumber {
    /// Just under the wrap of those bits, so that every run exercises it.
    pub const FIRST: PacketNumber = PacketNumber((1 << 32) - 64);

    #[inline(always)]
    pub fn low_bits(self) -> u32 {
        self.0 as u32
    }

    /// The number nearest to this one that ends in `low_bits`.
    #[inline(always)]
    pub fn nearest(self, low_bits: u32) -> PacketNumber {
        PacketNumber(self.0.wrapping_add_signed(i64::from(low_bits.wrapping_sub(self.low_bits()) as i32)))
    }
}
