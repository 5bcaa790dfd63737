//! Updates: atomic operations on one number of any common type, and what each makes of the number.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use super::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Datatype {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Min,
    Max,
    Sum,
    Product,
    LogicalOr,
    LogicalAnd,
    BitOr,
    BitAnd,
    LogicalXor,
    BitXor,
    Read,
    Write,
    /// These six write the operand if `compare` stands so to the old value.
    SwapIfEqual,
    SwapIfUnequal,
    SwapIfAtMost,
    SwapIfLess,
    SwapIfAtLeast,
    SwapIfGreater,
    /// Writes those bits of the operand that are set in `compare`.
    MaskedSwap,
}

/// Each value lies in the low bits of a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Update {
    pub datatype: Datatype,
    pub operator: Operator,
    /// The answer is to hold the old value.
    pub fetches: bool,
    pub operand: u64,
    pub compare: u64,
}

/// In the operator's byte.
const FETCHES: u8 = 0x80;

impl Datatype {
    pub fn from_code(code: u8) -> Option<Datatype> {
        use Datatype::*;
        [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64].get(usize::from(code)).copied()
    }

    pub fn size(self) -> usize {
        match self {
            Datatype::I8 | Datatype::U8 => 1,
            Datatype::I16 | Datatype::U16 => 2,
            Datatype::I32 | Datatype::U32 | Datatype::F32 => 4,
            Datatype::I64 | Datatype::U64 | Datatype::F64 => 8,
        }
    }

    pub fn has(self, operator: Operator) -> bool {
        use Operator::*;
        !matches!((self, operator), (Datatype::F32 | Datatype::F64, BitOr | BitAnd | BitXor | MaskedSwap))
    }

    fn unused_bits(self) -> usize {
        64 - 8 * self.size()
    }

    /// `None` if either is not a number.
    fn order(self, left: u64, right: u64) -> Option<Ordering> {
        let (high_left, high_right) = (left << self.unused_bits(), right << self.unused_bits());
        match self {
            Datatype::F32 => f32::from_bits(left as u32).partial_cmp(&f32::from_bits(right as u32)),
            Datatype::F64 => f64::from_bits(left).partial_cmp(&f64::from_bits(right)),
            Datatype::I8 | Datatype::I16 | Datatype::I32 | Datatype::I64 => {
                Some((high_left as i64).cmp(&(high_right as i64)))
            }
            _ => Some(high_left.cmp(&high_right)),
        }
    }

    fn sum(self, left: u64, right: u64) -> u64 {
        match self {
            Datatype::F32 => (f32::from_bits(left as u32) + f32::from_bits(right as u32)).to_bits().into(),
            Datatype::F64 => (f64::from_bits(left) + f64::from_bits(right)).to_bits(),
            _ => left.wrapping_add(right),
        }
    }

    fn product(self, left: u64, right: u64) -> u64 {
        match self {
            Datatype::F32 => (f32::from_bits(left as u32) * f32::from_bits(right as u32)).to_bits().into(),
            Datatype::F64 => (f64::from_bits(left) * f64::from_bits(right)).to_bits(),
            _ => left.wrapping_mul(right),
        }
    }

    fn is_true(self, value: u64) -> bool {
        self.order(value, 0) != Some(Equal)
    }

    fn one_if(self, condition: bool) -> u64 {
        match self {
            Datatype::F32 => f32::from(condition).to_bits().into(),
            Datatype::F64 => f64::from(condition).to_bits(),
            _ => condition.into(),
        }
    }
}

impl Operator {
    pub fn from_code(code: u8) -> Option<Operator> {
        use Operator::*;
        let plain =
            [Min, Max, Sum, Product, LogicalOr, LogicalAnd, BitOr, BitAnd, LogicalXor, BitXor, Read, Write];
        let comparing =
            [SwapIfEqual, SwapIfUnequal, SwapIfAtMost, SwapIfLess, SwapIfAtLeast, SwapIfGreater, MaskedSwap];
        plain.into_iter().chain(comparing).nth(code.into())
    }

    pub fn uses_compare(self) -> bool {
        self as u8 >= Operator::SwapIfEqual as u8
    }
}

impl Update {
    pub fn fetch_add(addend: u64) -> Update {
        Update {
            datatype: Datatype::U64,
            operator: Operator::Sum,
            fetches: true,
            operand: addend,
            compare: 0,
        }
    }

    pub fn compare_swap(compare: u64, value: u64) -> Update {
        Update { operator: Operator::SwapIfEqual, compare, ..Update::fetch_add(value) }
    }

    pub(super) fn codes(&self) -> [u8; 2] {
        [self.datatype as u8, self.operator as u8 | if self.fetches { FETCHES } else { 0 }]
    }

    pub(super) fn parse([datatype, operator]: [u8; 2], operand: u64, compare: u64) -> Result<Update, Error> {
        let fetches = operator & FETCHES != 0;
        let known = Datatype::from_code(datatype).zip(Operator::from_code(operator & !FETCHES));
        let (datatype, operator) =
            known.filter(|(datatype, operator)| datatype.has(*operator)).ok_or(Error::Malformed)?;
        Ok(Update { datatype, operator, fetches, operand, compare })
    }

    /// The value that replaces `old`. Integers wrap.
    pub fn apply(&self, old: u64) -> u64 {
        let &Update { datatype, operand, compare, .. } = self;
        let operand_if = |condition| if condition { operand } else { old };
        let compared = || datatype.order(compare, old);
        let new = match self.operator {
            Operator::Min => operand_if(datatype.order(operand, old) == Some(Less)),
            Operator::Max => operand_if(datatype.order(operand, old) == Some(Greater)),
            Operator::Sum => datatype.sum(old, operand),
            Operator::Product => datatype.product(old, operand),
            Operator::LogicalOr => datatype.one_if(datatype.is_true(old) || datatype.is_true(operand)),
            Operator::LogicalAnd => datatype.one_if(datatype.is_true(old) && datatype.is_true(operand)),
            Operator::LogicalXor => datatype.one_if(datatype.is_true(old) != datatype.is_true(operand)),
            Operator::BitOr => old | operand,
            Operator::BitAnd => old & operand,
            Operator::BitXor => old ^ operand,
            Operator::Read => old,
            Operator::Write => operand,
            Operator::SwapIfEqual => operand_if(compared() == Some(Equal)),
            Operator::SwapIfUnequal => operand_if(compared() != Some(Equal)),
            Operator::SwapIfAtMost => operand_if(compared().is_some_and(Ordering::is_le)),
            Operator::SwapIfLess => operand_if(compared() == Some(Less)),
            Operator::SwapIfAtLeast => operand_if(compared().is_some_and(Ordering::is_ge)),
            Operator::SwapIfGreater => operand_if(compared() == Some(Greater)),
            Operator::MaskedSwap => (operand & compare) | (old & !compare),
        };
        new & (u64::MAX >> datatype.unused_bits())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Frame, MAX_FRAME_HEADER};

    #[test]
    fn only_defined_pairs_of_codes_parse_and_each_comes_back() {
        let mut defined = 0;
        for codes in (0..=u16::MAX).map(u16::to_le_bytes) {
            let Ok(update) = Update::parse(codes, 1 << 63, 7) else { continue };
            assert_eq!(update.codes(), codes);
            let (frame, buffer) = (Frame::Update { key: !0, offset: 3, update }, &mut [0; MAX_FRAME_HEADER]);
            let bytes = frame.write(buffer);
            assert_eq!(Frame::parse(bytes), Ok(Some((frame, bytes.len()))));
            assert_eq!(Frame::parse(&bytes[..bytes.len() - 1]), Ok(None));
            defined += 1;
        }
        assert_eq!(defined, 2 * (8 * 19 + 2 * 15));
    }

    #[test]
    fn bits_beyond_the_type_neither_count_nor_survive() {
        let apply = |datatype, operator, operand, old| {
            Update { datatype, operator, fetches: false, operand, compare: 0x100 }.apply(old)
        };
        assert_eq!(apply(Datatype::U8, Operator::Sum, 0xff, 2), 1);
        assert_eq!(apply(Datatype::U8, Operator::Max, 0x101, 2), 2);
        assert_eq!(apply(Datatype::I8, Operator::Min, 0x80, 2), 0x80);
        assert_eq!(apply(Datatype::U8, Operator::SwapIfEqual, 0x105, 0), 5);
    }
}
