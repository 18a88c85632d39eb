//! How long the console's pages take on a site with 100,000 requests and 1,000,000 ledger entries.
//!
//! The demo's first delivery is entered again and again under new numbers. Its rows are not, and its decision's
//! signature is only copied, so the site would not pass an audit; no page that is timed here reads either.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use icelock_ledger::{Dossier, Entry, Event, Kind, Ledger, RequestId};
use icelock_site::Layout;
use icelock_trust::Digest;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const REQUESTS: u64 = 100_000;
const ENTRIES_IN_EACH: usize = 10;
/// Three days' backlog of a busy feed.
const PENDING: u64 = 1000;
const RUNS: usize = 21;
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
    ("auditor", "/audit?actor=reviewer2&feed=admissions&event=decided"),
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
        fill(&site)?;
        std::fs::write(site.join("filled"), "")?;
    }
    let mut server = icelock(&site, "serve --listen 127.0.0.1:0").stderr(Stdio::piped()).spawn()?;
    let mut said = BufReader::new(server.stderr.take().ok_or("no output")?).lines().map_while(std::io::Result::ok);
    said.find(|line| line.starts_with("The console is at")).ok_or("the server did not start")?;
    let timed = PAGES.iter().try_for_each(|(person, page)| time(&site, person, page));
    server.kill()?;
    timed
}

fn icelock(site: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_icelock"));
    command.args(line.split(' ')).current_dir(site).env_clear();
    command
}

fn fill(site: &Path) -> Result {
    let ledger = Ledger::open(&Layout::find(site)?)?;
    let first = ledger.read()?.request("I-1".parse()?)?;
    let (dossier, mut steps) =
        (ledger.read().and_then(|mut read| read.dossier(&first))?, ledger.read()?.history(first.id)?);
    steps.retain(|recorded| recorded.entry.event.is_step());
    for start in (0..REQUESTS).step_by(1000) {
        ledger.write(|transaction| {
            for number in start..start + 1000 {
                let steps = &steps[..if number < REQUESTS - PENDING { steps.len() } else { 2 }];
                let mut opening = steps[0].entry.clone();
                if let Event::Received { sequence, manifest, .. } = &mut opening.event {
                    (*sequence, manifest.digest) = (Some(number + 4), Digest::of(number.to_string()));
                }
                let request = transaction.open(Kind::Import, opening)?;
                let digest =
                    transaction.attach(Some(request.id), &Dossier { request: request.id, ..dossier.clone() })?;
                steps[1..].iter().try_for_each(|step| transaction.append(again(&step.entry, request.id, digest)))?;
                for reviewer in ["reviewer1", "reviewer2"].into_iter().cycle().take(ENTRIES_IN_EACH - steps.len()) {
                    transaction.append(
                        Entry::about(&request, Event::Viewed { what: "the request".into(), disclosed: None })
                            .by(reviewer),
                    )?;
                }
            }
            Ok(())
        })?;
        eprint!("\r{} requests", start + 1000);
    }
    eprintln!(", {} entries", ledger.read()?.size()?);
    Ok(())
}

fn again(entry: &Entry, id: RequestId, new_digest: Digest) -> Entry {
    let mut entry = Entry { request: Some(id), snapshot: entry.snapshot.map(|_| id.number.into()), ..entry.clone() };
    match &mut entry.event {
        Event::Staged { digest, .. } => *digest = new_digest,
        Event::Decided(decision) => decision.digest = new_digest,
        _ => {}
    }
    entry
}

fn time(site: &Path, person: &str, page: &str) -> Result {
    let link = String::from_utf8(icelock(site, &format!("login --key people/{person}")).output()?.stdout)?;
    let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).max_redirects(0).build());
    let entered = agent.get(link.trim()).call()?;
    let cookie = entered.headers()["set-cookie"].to_str()?.split(';').next().unwrap_or_default();
    let url = std::fs::read_to_string(site.join("state/console.url"))? + page;
    let once = |_| {
        let started = Instant::now();
        let mut answer = agent.get(&url).header("cookie", cookie).call()?;
        answer.body_mut().read_to_vec()?;
        if answer.status() == 200 { Ok(started.elapsed()) } else { Err(format!("{page}: {}", answer.status()).into()) }
    };
    let mut times = (0..RUNS).map(once).collect::<Result<Vec<Duration>>>()?;
    times.sort();
    println!(
        "median {:4} ms, slowest {:4} ms  {person:10} {page}",
        times[RUNS / 2].as_millis(),
        times[RUNS - 1].as_millis()
    );
    Ok(())
}
