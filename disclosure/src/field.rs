//! Whole numbers modulo the prime 2^61 - 1. Nothing is ever rounded, and no number grows.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Neg, Sub, SubAssign};

const PRIME: u64 = (1 << 61) - 1;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Number(u64);

impl Number {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(1);

    pub fn random() -> Self {
        Self(fastrand::u64(1..PRIME))
    }

    pub fn is_zero(self) -> bool {
        self.0 == 0
    }

    /// Itself if it is added, and its negative if it is taken away.
    pub fn signed(self, is_added: bool) -> Self {
        if is_added { self } else { -self }
    }

    /// By Fermat's little theorem.
    pub fn inverse(self) -> Self {
        if self == Self::ONE || self == -Self::ONE {
            return self;
        }
        let step =
            |power: Self, bit: u32| if (PRIME - 2) >> bit & 1 == 1 { power * power * self } else { power * power };
        (0..61).rev().fold(Self::ONE, step)
    }
}

impl Add for Number {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        let sum = self.0.wrapping_add(other.0);
        Self(sum.min(sum.wrapping_sub(PRIME)))
    }
}

impl Neg for Number {
    type Output = Self;

    #[inline]
    fn neg(self) -> Self {
        Self::ZERO - self
    }
}

impl Sub for Number {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        let difference = self.0.wrapping_sub(other.0);
        Self(difference.min(difference.wrapping_add(PRIME)))
    }
}

impl Mul for Number {
    type Output = Self;

    #[inline]
    fn mul(self, other: Self) -> Self {
        let product = u128::from(self.0).wrapping_mul(other.0.into());
        Self(product as u64 & PRIME) + Self((product >> 61) as u64)
    }
}

impl AddAssign for Number {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Number {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Number {
    fn sum<I: Iterator<Item = Self>>(numbers: I) -> Self {
        numbers.fold(Self::ZERO, Add::add)
    }
}
