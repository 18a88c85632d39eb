//! Arithmetic on integers modulo the prime 2^61 - 1, in which nothing is ever rounded and no number
//! grows.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Neg, Sub, SubAssign};

const PRIME: u64 = (1 << 61) - 1;

/// An integer modulo the prime. It is always less than the prime.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FieldElement(u64);

impl FieldElement {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(1);

    /// Returns a random element that is not zero.
    pub fn random() -> Self {
        Self(fastrand::u64(1..PRIME))
    }

    pub fn is_zero(self) -> bool {
        self.0 == 0
    }

    /// Returns the element itself if it is added, and its negative if it is subtracted.
    pub fn signed(self, is_added: bool) -> Self {
        if is_added { self } else { -self }
    }

    /// Returns the multiplicative inverse. By Fermat's little theorem, that is the element to the
    /// power `PRIME - 2`.
    pub fn inverse(self) -> Self {
        if self == Self::ONE || self == -Self::ONE {
            return self;
        }

        // Square and multiply, from the highest bit of the exponent down.
        let exponent = PRIME - 2;
        let mut power = Self::ONE;
        for bit in (0..61_u32).rev() {
            power = power * power;
            if (exponent >> bit) & 1 == 1 {
                power = power * self;
            }
        }
        power
    }
}

impl Add for FieldElement {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        // If the sum is below the prime, subtracting the prime wraps to a huge number. So the
        // smaller one is right.
        let sum = self.0.wrapping_add(other.0);
        Self(sum.min(sum.wrapping_sub(PRIME)))
    }
}

impl Neg for FieldElement {
    type Output = Self;

    #[inline]
    fn neg(self) -> Self {
        Self::ZERO - self
    }
}

impl Sub for FieldElement {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        // A negative difference wraps to a huge number, and adding the prime wraps it back. So the
        // smaller one is right.
        let difference = self.0.wrapping_sub(other.0);
        Self(difference.min(difference.wrapping_add(PRIME)))
    }
}

impl Mul for FieldElement {
    type Output = Self;

    #[inline]
    fn mul(self, other: Self) -> Self {
        // 2^61 is 1 modulo the prime, so the bits from the 61st on are simply added to the lower
        // ones.
        let product = u128::from(self.0).wrapping_mul(other.0.into());
        Self(product as u64 & PRIME) + Self((product >> 61) as u64)
    }
}

impl AddAssign for FieldElement {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for FieldElement {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for FieldElement {
    fn sum<I: Iterator<Item = Self>>(numbers: I) -> Self {
        numbers.fold(Self::ZERO, Add::add)
    }
}
