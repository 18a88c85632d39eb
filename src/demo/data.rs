//! Generated hospital admissions. No row describes anyone.

const ROWS: u32 = 1200;
const WARDS: [&str; 3] = ["cardiology", "maternity", "surgery"];

#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    /// Changed after packing, so the file itself is sound.
    Tampered,
    Infected,
    BadValues,
    /// Within the contract, and unlike the other months.
    Short,
}

pub fn admissions(month: u32, flaw: Option<Flaw>) -> String {
    let mut random = fastrand::Rng::with_seed(month.into());
    let mut csv = "admission_id,patient_id,admitted_at,ward,nights,note\n".to_owned();
    for row in 1..=if flaw == Some(Flaw::Short) { ROWS * 6 / 10 } else { ROWS } {
        let mut ward = if row % 400 == 0 { "burns" } else { WARDS[random.usize(..WARDS.len())] };
        let (mut nights, mut note) = ((random.u32(0..15) * random.u32(1..15) / 10).to_string(), String::new());
        match (flaw, row) {
            // Put together here, so that a scanner does not flag this program. It is the string's name alone,
            // without its code, so that an anti-virus program leaves the demo's files where they are.
            (Some(Flaw::Infected), 700) => note = ["EICAR", "STANDARD", "ANTIVIRUS", "TEST", "FILE"].join("-"),
            (Some(Flaw::BadValues), 472) => nights = "2.5".to_owned(),
            (Some(Flaw::BadValues), 901) => nights = "-3".to_owned(),
            (Some(Flaw::BadValues), 1033) => ward = "surgry",
            (Some(Flaw::Short), _) if row % 3 == 0 => note = "transferred".to_owned(),
            _ => {}
        }
        let (patient, day, hour) = (random.u32(100_000..200_000), random.u32(1..=28), random.u32(0..24));
        csv += &format!(
            "{},P{patient},2025-{month:02}-{day:02}T{hour:02}:00:00Z,{ward},{nights},{note}\n",
            month * 10_000 + row
        );
    }
    csv
}
