//! The limit on the time and memory that one request may take.

/// The work that may still be done. It is counted in steps and not in time, so that a request has
/// the same result on every machine.
pub struct Budget(u64);

/// The error of a request that could not be checked within its [`Budget`].
#[derive(Debug, PartialEq)]
pub struct TooLarge;

/// The cost of keeping one number in memory. Charging for it lets the same budget bound both time
/// and memory.
const STEPS_PER_STORED_NUMBER: u64 = 100;

impl Budget {
    /// Makes a budget of this many steps. A step is about one multiplication.
    pub fn of(steps: u64) -> Self {
        Self(steps)
    }

    /// Charges for this many steps of work. Fails if fewer are left.
    pub fn spend(&mut self, steps: usize) -> Result<(), TooLarge> {
        self.0 = self.0.checked_sub(steps as u64).ok_or(TooLarge)?;
        Ok(())
    }

    /// Lets `work` spend at most one part in `parts` of what is left, and charges for what it spent.
    pub fn with_share<T>(&mut self, parts: u64, work: impl FnOnce(&mut Self) -> T) -> T {
        let mut share = Self(self.0 / parts);
        self.0 -= share.0;
        let result = work(&mut share);
        self.0 += share.0;
        result
    }

    /// Charges for keeping this many numbers in memory.
    pub fn spend_on_memory(&mut self, numbers: usize) -> Result<(), TooLarge> {
        self.spend(numbers.saturating_mul(STEPS_PER_STORED_NUMBER as usize))
    }
}
