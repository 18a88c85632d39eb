//! Generates the hospital admissions that the demo delivers. No row describes a real person.

const ROWS: u32 = 1200;
const WARDS: [&str; 3] = ["cardiology", "maternity", "surgery"];

/// Something that is wrong or unusual in a delivery.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    /// The file is changed after packing. As it is generated, it has nothing wrong with it.
    Tampered,
    /// One cell holds the name of the EICAR anti-virus test string.
    Infected,
    /// Three values break the contract.
    BadValues,
    /// The file meets the contract, but has fewer rows and more notes than the other months.
    Short,
}

/// Returns one month's admissions as CSV. The same arguments always give the same text.
pub fn admissions(month: u32, flaw: Option<Flaw>) -> String {
    let mut random = fastrand::Rng::with_seed(month.into());
    let rows = if flaw == Some(Flaw::Short) {
        ROWS * 6 / 10
    } else {
        ROWS
    };

    let mut csv = "admission_id,patient_id,admitted_at,ward,nights,note\n".to_owned();
    for row in 1..=rows {
        // The burns ward has so few patients that an export must withhold its figures.
        let mut ward = if row % 400 == 0 {
            "burns"
        } else {
            WARDS[random.usize(..WARDS.len())]
        };
        let mut nights = (random.u32(0..15) * random.u32(1..15) / 10).to_string();
        let mut note = String::new();

        match (flaw, row) {
            // The string is put together at run time, so that a scanner does not flag this program.
            // It is only the test string's name, without its code, so that an anti-virus program
            // leaves the demo's files alone.
            (Some(Flaw::Infected), 700) => {
                note = ["EICAR", "STANDARD", "ANTIVIRUS", "TEST", "FILE"].join("-")
            }
            (Some(Flaw::BadValues), 472) => nights = "2.5".to_owned(),
            (Some(Flaw::BadValues), 901) => nights = "-3".to_owned(),
            (Some(Flaw::BadValues), 1033) => ward = "surgry",
            (Some(Flaw::Short), _) if row % 3 == 0 => note = "transferred".to_owned(),
            _ => {}
        }

        let admission = month * 10_000 + row;
        let patient = random.u32(100_000..200_000);
        let day = random.u32(1..=28);
        let hour = random.u32(0..24);
        csv += &format!(
            "{admission},P{patient},2025-{month:02}-{day:02}T{hour:02}:00:00Z,{ward},{nights},{note}\n"
        );
    }
    csv
}
