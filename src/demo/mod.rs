//! The whole story on generated data. Each step runs this very program, exactly as it is shown.

mod data;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use icelock_base::{Context as _, Error, Result};
use icelock_review::Gate;

use self::data::Flaw;
use crate::commands::serve::serve;
use crate::context::{Context, Status};
use crate::terminal;

const SITE_FILES: [(&str, &str); 3] = [
    ("icelock.toml", include_str!("icelock.toml")),
    ("contracts/admissions.odcs.yaml", include_str!("admissions.odcs.yaml")),
    ("metrics/ward_activity.yaml", include_str!("ward_activity.yaml")),
];
const PEOPLE: [&str; 5] = ["operator", "reviewer1", "reviewer2", "analyst", "auditor"];

struct Story {
    site: PathBuf,
    program: PathBuf,
}

pub fn run(context: &Context, folder: Option<PathBuf>, is_served: bool, address: Option<SocketAddr>) -> Result<Status> {
    if context.wants_json() {
        return Err(Error::invalid("the demo is a story for people, and has no JSON form").hint("leave out --json"));
    }
    let story = Story { site: choose_folder(folder)?, program: std::env::current_exe()? };
    story.set_up()?;

    story.chapter("1. An operator signs two months of hospital admissions, and they arrive in the inbox")?;
    story.send(1, None, true)?;
    story.send(2, None, false)?;
    story.step("ingest", Status::Done)?;

    story.chapter("2. A reviewer sees what was checked, and approves. Only then does Iceberg's main branch move")?;
    story.step("show I-1 --key people/reviewer1", Status::Done)?;
    story.step("approve I-2 --key people/reviewer1 --reason 'as agreed'", Status::Done)?;
    story.step("approve I-1 --key people/reviewer2 --reason 'as agreed'", Status::Done)?;

    story.chapter("3. March comes on a disk, and one byte was changed after signing")?;
    story.send_on_media("disk1", Flaw::Tampered)?;
    story.chapter("4. It comes again, with the EICAR anti-virus test string in a cell")?;
    story.send_on_media("disk2", Flaw::Infected)?;
    story.chapter("5. And again, with values that break the contract")?;
    story.send_on_media("disk3", Flaw::BadValues)?;

    story.chapter("6. An analyst asks for figures. The burns ward is too small, so its cells are withheld")?;
    story.step(
        "export admissions mean_stay --by month,ward --to health-board --purpose 'bed planning' --key people/analyst",
        Status::Done,
    )?;
    story.step("show E-1 --key people/reviewer1", Status::Done)?;
    story.step("approve E-1 --key people/reviewer1 --reason 'no small cells'", Status::Done)?;
    story.step("approve E-1 --key people/reviewer2 --reason 'no small cells'", Status::Done)?;
    story.step("verify outbox/health-board --signer keys/site.pub", Status::Done)?;

    story.chapter("7. March arrives at last, and an auditor checks everything that has happened")?;
    story.send(3, None, false)?;
    story.step("ingest", Status::Done)?;
    story.step("list --key people/auditor", Status::Done)?;
    story.step("audit verify --key people/auditor", Status::Done)?;
    if !is_served {
        return story.invite().map(|()| Status::Done);
    }
    story.fill_queue()?;
    serve(context, Gate::open(&story.site, context.runtime(), context.monitor.clone())?, [address, None], |_| {
        story.print_links()
    })
}

impl Story {
    fn set_up(&self) -> Result<()> {
        for folder in ["contracts", "metrics", "keys", "sender"] {
            fs_err::create_dir_all(self.site.join(folder))?;
        }
        for (name, content) in SITE_FILES {
            fs_err::write(self.site.join(name), content)?;
        }
        for person in PEOPLE {
            self.quietly(&format!("keygen people/{person}"))?;
            fs_err::copy(self.site.join(format!("people/{person}.pub")), self.site.join(format!("keys/{person}.pub")))?;
        }
        self.quietly("init")?;
        terminal::print(&format!(
            "A new site is in {}. Its data is generated, and every command below is real.\n",
            self.site.display()
        ))
    }

    fn send(&self, month: u32, flawed: Option<(String, Flaw)>, is_shown: bool) -> Result<()> {
        let (out, flaw) = flawed.map_or(("inbox".to_owned(), None), |(folder, flaw)| (folder, Some(flaw)));
        let file = format!("2025-{month:02}.csv");
        fs_err::write(self.site.join("sender").join(&file), data::admissions(month, flaw))?;
        let pack = format!(
            "pack --feed admissions --sequence {month} --label CONFIDENTIAL --key people/operator --out {out} sender/{file}"
        );
        if is_shown { self.step(&pack, Status::Done) } else { self.quietly(&pack) }?;
        if flaw == Some(Flaw::Tampered) {
            let packed = self.site.join(format!("{out}/admissions-{month:06}.{file}"));
            fs_err::write(&packed, fs_err::read_to_string(&packed)?.replacen("P1", "P2", 1))?;
        }
        Ok(())
    }

    fn send_on_media(&self, disk: &str, flaw: Flaw) -> Result<()> {
        self.send(3, Some((format!("media/{disk}"), flaw)), false)?;
        self.step(&format!("ingest media/{disk}"), Status::Refused)
    }

    fn fill_queue(&self) -> Result<()> {
        self.send(4, None, false)?;
        self.send(5, Some(("inbox".to_owned(), Flaw::Short)), false)?;
        self.quietly("ingest")?;
        self.quietly("export admissions bed_nights --by ward --where month>=2025-02 --to health-board --purpose 'winter staffing plan' --key people/analyst")
    }

    fn print_links(&self) -> Result<()> {
        self.chapter("Now you: three deliveries and an export are waiting. Each link works once, within an hour")?;
        for person in ["reviewer1", "reviewer2", "auditor", "operator", "analyst"] {
            let link = self
                .command(&format!("login --for 1h --key people/{person}"))
                .output()
                .or_fault("cannot run icelock")?;
            terminal::print(&format!("\n{person}\n{}", String::from_utf8_lossy(&link.stdout)))?;
        }
        terminal::print(&format!(
            "\nFor another, in {}: icelock login --key people/NAME\nStop with Ctrl-C.\n",
            shell_word(&self.site)
        ))
    }

    fn invite(&self) -> Result<()> {
        self.chapter("Now you: I-6 is waiting for a reviewer")?;
        let on_path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join("icelock") == self.program);
        let alias =
            if on_path { String::new() } else { format!("  alias icelock=\"{}\"\n", shell_word(&self.program)) };
        terminal::print(&format!(
            "{alias}  cd {}
  icelock show I-6 --key people/reviewer1
  icelock approve I-6 --key people/operator --reason mine       # refused: no one approves their own
  icelock approve I-6 --key people/reviewer1 --reason 'as agreed'
  icelock table history hospital.admissions
  icelock audit search --feed admissions
  cat outbox/health-board/*.csv
  icelock serve &
  icelock login --key people/reviewer1                          # a link into the console
",
            shell_word(&self.site)
        ))
    }

    fn chapter(&self, heading: &str) -> Result<()> {
        terminal::print(&format!("\n{}\n", console::style(format!("== {heading}")).bold().green()))
    }

    /// The story stops if a command does not end as the story says.
    fn step(&self, line: &str, expected: Status) -> Result<()> {
        terminal::print(&format!("\n{}\n", console::style(format!("$ icelock {line}")).bold()))?;
        // Messages are part of the story, so they go where the story goes.
        let status = self.command(line).stderr(std::io::stdout()).status().or_fault("cannot run icelock")?;
        if status.code() == Some(expected as i32) {
            Ok(())
        } else {
            Err(Error::fault(format!("the demo stopped: `icelock {line}` ended with {status}")))
        }
    }

    fn quietly(&self, line: &str) -> Result<()> {
        let output = self.command(line).output().or_fault("cannot run icelock")?;
        if output.status.success() {
            return Ok(());
        }
        terminal::say(&String::from_utf8_lossy(&output.stderr));
        Err(Error::fault(format!("the demo stopped: `icelock {line}` ended with {}", output.status)))
    }

    fn command(&self, line: &str) -> Command {
        let pieces = line.split('\'').enumerate();
        let words = pieces.flat_map(
            |(position, piece)| if position % 2 == 1 { vec![piece] } else { piece.split_whitespace().collect() },
        );
        let mut command = Command::new(&self.program);
        command
            .args(words)
            .current_dir(&self.site)
            .env_remove("ICELOCK_SITE")
            .env_remove("ICELOCK_KEY")
            .env_remove("ICELOCK_SERVER")
            .stdin(Stdio::null());
        command
    }
}

fn choose_folder(given: Option<PathBuf>) -> Result<PathBuf> {
    let is_free =
        |folder: &PathBuf| !folder.exists() || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    match given {
        Some(folder) if is_free(&folder) => Ok(folder),
        Some(folder) => Err(Error::invalid(format!("{} is not an empty folder", folder.display()))
            .hint("name a new one; the demo overwrites nothing")),
        None => {
            let mut names = std::iter::once("icelock-demo".to_owned())
                .chain((2..1000).map(|number| format!("icelock-demo-{number}")))
                .map(PathBuf::from);
            names
                .find(is_free)
                .ok_or_else(|| Error::invalid("there are too many demo sites here").hint("name a new folder"))
        }
    }
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        text.into_owned()
    } else {
        format!("'{}'", text.replace('\'', "'\\''"))
    }
}
