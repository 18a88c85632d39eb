//! Measures how long the console's pages take on a site with 100,000 requests and 1,000,000 ledger
//! entries.
//!
//! The ledger entries of the demo's first delivery are copied again and again under new numbers.
//! Its rows are not copied, and its decision is not signed again, so the site would not pass an
//! audit. No page that is timed here reads the rows or the signature.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use icelock_base::Digest;
use icelock_ledger::{Dossier, Entry, Event, Kind, Ledger, Recorded, RequestId, Transaction};
use icelock_site::Layout;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const REQUESTS: u64 = 100_000;
const ENTRIES_PER_REQUEST: usize = 10;
/// The number of requests that stay pending, which is three days' backlog of a busy feed.
const PENDING: u64 = 1000;
const RUNS: usize = 21;
/// The pages that are timed, each with the person who loads it.
const PAGES: [(&str, &str); 16] = [
    ("reviewer1", "/"),
    ("reviewer1", "/requests/I-99900"),
    ("reviewer1", "/requests/I-50000"),
    ("reviewer1", "/requests/E-1"),
    ("reviewer1", "/requests"),
    ("reviewer1", "/requests?state=quarantined&feed=admissions"),
    ("analyst", "/requests"),
    ("operator", "/feeds"),
    ("auditor", "/audit"),
    ("auditor", "/audit?before=500000"),
    ("auditor", "/audit?request=I-50000"),
    (
        "auditor",
        "/audit?actor=reviewer2&feed=admissions&event=decided",
    ),
    ("auditor", "/audit?actor=operator&event=viewed"),
    ("auditor", "/audit?since=1d&event=released"),
    ("auditor", "/tables/hospital.admissions"),
    ("reviewer1", "/feeds/admissions/batch"),
];

fn main() -> Result {
    let site = Path::new(env!("CARGO_TARGET_TMPDIR")).join("console");
    if !site.join("filled").exists() {
        let _ = std::fs::remove_dir_all(&site);
        std::fs::create_dir_all(&site)?;
        icelock(&site, "demo .").output()?;
        fill_ledger(&site)?;
        std::fs::write(site.join("filled"), "")?;
    }

    let mut server = icelock(&site, "serve --listen 127.0.0.1:0")
        .stderr(Stdio::piped())
        .spawn()?;
    let stderr = server.stderr.take().ok_or("no output")?;
    let mut log = BufReader::new(stderr)
        .lines()
        .map_while(std::io::Result::ok);
    log.find(|line| line.starts_with("The console is at"))
        .ok_or("the server did not start")?;

    // The server is stopped even if a page fails.
    let outcome = time_all_pages(&site);
    server.kill()?;
    outcome
}

fn icelock(site: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_icelock"));
    command.args(line.split(' ')).current_dir(site).env_clear();
    command
}

/// Adds [`REQUESTS`] copies of the demo's first delivery to the ledger, a thousand in each
/// transaction.
fn fill_ledger(site: &Path) -> Result {
    let ledger = Ledger::open(&Layout::find(site)?)?;
    let first = ledger.read()?.request("I-1".parse()?)?;
    let dossier = ledger.read()?.dossier(&first)?;
    let mut steps = ledger.read()?.history(first.id)?;
    steps.retain(|recorded| recorded.entry.event.is_step());

    for start in (0..REQUESTS).step_by(1000) {
        ledger.write(|transaction| {
            for number in start..start + 1000 {
                // The last requests stay pending, because they are only received and staged.
                let step_count = if number < REQUESTS - PENDING {
                    steps.len()
                } else {
                    2
                };
                copy_request(transaction, number, &steps[..step_count], &dossier)?;
            }
            Ok(())
        })?;
        eprint!("\r{} requests", start + 1000);
    }
    eprintln!(", {} entries", ledger.read()?.size()?);
    Ok(())
}

/// Records `steps` as a new request, and adds views until it has [`ENTRIES_PER_REQUEST`] entries.
fn copy_request(
    transaction: &mut Transaction<'_>,
    number: u64,
    steps: &[Recorded],
    dossier: &Dossier,
) -> icelock_base::Result<()> {
    let mut opening = steps[0].entry.clone();
    if let Event::Received {
        sequence, manifest, ..
    } = &mut opening.event
    {
        *sequence = Some(number + 4);
        manifest.digest = Digest::of(number.to_string());
    }
    let request = transaction.open(Kind::Import, opening)?;
    let digest = transaction.attach(
        Some(request.id),
        &Dossier {
            request: request.id,
            ..dossier.clone()
        },
    )?;

    for step in &steps[1..] {
        transaction.append(copy_entry(&step.entry, request.id, digest))?;
    }

    let views = ENTRIES_PER_REQUEST - steps.len();
    for reviewer in ["reviewer1", "reviewer2"].into_iter().cycle().take(views) {
        let viewed = Event::Viewed {
            what: "the request".into(),
            disclosed: None,
        };
        transaction.append(Entry::about(&request, viewed).by(reviewer))?;
    }
    Ok(())
}

/// Copies an entry for another request, whose dossier has the digest `new_digest`.
fn copy_entry(entry: &Entry, id: RequestId, new_digest: Digest) -> Entry {
    let mut entry = Entry {
        request: Some(id),
        ..entry.clone()
    };
    if entry.snapshot.is_some() {
        entry.snapshot = Some(id.number.into());
    }
    match &mut entry.event {
        Event::Staged { digest, .. } => *digest = new_digest,
        Event::Decided(decision) => decision.digest = new_digest,
        _ => {}
    }
    entry
}

fn time_all_pages(site: &Path) -> Result {
    for (person, page) in PAGES {
        time_page(site, person, page)?;
    }
    Ok(())
}

/// Signs in as `person`, loads `page` [`RUNS`] times, and prints the median and the slowest time.
fn time_page(site: &Path, person: &str, page: &str) -> Result {
    let link = String::from_utf8(
        icelock(site, &format!("login --key people/{person}"))
            .output()?
            .stdout,
    )?;
    let agent = ureq::Agent::from(
        ureq::Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .build(),
    );
    let redirect = agent.get(link.trim()).call()?;
    let cookie = redirect.headers()["set-cookie"]
        .to_str()?
        .split(';')
        .next()
        .unwrap_or_default();
    let url = std::fs::read_to_string(site.join("state/console.url"))? + page;

    let mut times = Vec::new();
    for _ in 0..RUNS {
        let started = Instant::now();
        let mut response = agent.get(&url).header("cookie", cookie).call()?;
        response.body_mut().read_to_vec()?;
        if response.status() != 200 {
            return Err(format!("{page}: {}", response.status()).into());
        }
        times.push(started.elapsed());
    }

    times.sort();
    println!(
        "median {:4} ms, slowest {:4} ms  {person:10} {page}",
        times[RUNS / 2].as_millis(),
        times[RUNS - 1].as_millis()
    );
    Ok(())
}
