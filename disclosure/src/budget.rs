/// How much work may still be done. It is counted in steps and not in time, so a request fares alike on every machine.
pub struct Budget(u64);

#[derive(Debug, PartialEq)]
pub struct TooLarge;

/// What keeping one number costs, so that the same budget bounds memory.
const STEPS_TO_KEEP: u64 = 100;

impl Budget {
    /// A step is about one multiplication.
    pub fn of(steps: u64) -> Self {
        Self(steps)
    }

    pub fn spend(&mut self, steps: usize) -> Result<(), TooLarge> {
        self.0 = self.0.checked_sub(steps as u64).ok_or(TooLarge)?;
        Ok(())
    }

    pub fn keep(&mut self, numbers: usize) -> Result<(), TooLarge> {
        self.spend(numbers.saturating_mul(STEPS_TO_KEEP as usize))
    }
}
