//! The `demo` command, which walks through deliveries, reviews and an export on generated data.
//!
//! Each step runs this same program as a child process, with exactly the command line that is
//! shown.

mod data;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use icelock_base::{Context as _, Error, Result};
use icelock_review::Gate;

use self::data::Flaw;
use crate::commands::serve::{ListenAddresses, serve};
use crate::context::{Context, Status};
use crate::terminal;

const SITE_FILES: [(&str, &str); 3] = [
    ("icelock.toml", include_str!("icelock.toml")),
    (
        "contracts/admissions.odcs.yaml",
        include_str!("admissions.odcs.yaml"),
    ),
    (
        "metrics/ward_activity.yaml",
        include_str!("ward_activity.yaml"),
    ),
];
const PEOPLE: [&str; 6] = [
    "operator",
    "reviewer1",
    "reviewer2",
    "analyst",
    "reader",
    "auditor",
];

const INBOX: &str = "inbox";

/// What the demo does after its last step.
pub enum Ending {
    /// It prints some commands for the user to try, and exits.
    SuggestCommands,
    /// It serves the console, and prints a sign-in link for each person.
    Serve { address: Option<SocketAddr> },
}

/// Whether a command and its output are shown to the user.
#[derive(Clone, Copy)]
enum Visibility {
    Shown,
    Hidden,
}

struct Demo {
    /// The folder of the demo's site.
    site: PathBuf,
    /// The path of the running icelock.
    program: PathBuf,
}

pub fn run(context: &Context, folder: Option<PathBuf>, ending: Ending) -> Result<Status> {
    if context.wants_json() {
        return Err(
            Error::invalid("the demo is a story for people, and has no JSON form")
                .hint("leave out --json"),
        );
    }

    let demo = Demo {
        site: choose_folder(folder)?,
        program: std::env::current_exe()?,
    };
    demo.set_up()?;
    demo.run_chapters()?;

    match ending {
        Ending::SuggestCommands => {
            demo.suggest_commands()?;
            Ok(Status::Done)
        }
        Ending::Serve { address } => {
            demo.fill_queue()?;
            let gate = Gate::open(&demo.site, context.runtime(), context.monitor.clone())?;
            let addresses = ListenAddresses {
                console: address,
                monitoring: None,
            };
            serve(context, gate, addresses, |_| demo.print_links())
        }
    }
}

impl Demo {
    /// Creates the site, and a key for each person.
    fn set_up(&self) -> Result<()> {
        for folder in ["contracts", "metrics", "keys", "sender"] {
            fs_err::create_dir_all(self.site.join(folder))?;
        }
        for (name, content) in SITE_FILES {
            fs_err::write(self.site.join(name), content)?;
        }
        for person in PEOPLE {
            self.run_hidden(&format!("keygen people/{person}"))?;
            fs_err::copy(
                self.site.join(format!("people/{person}.pub")),
                self.site.join(format!("keys/{person}.pub")),
            )?;
        }
        self.run_hidden("init")?;

        terminal::print(&format!(
            "A new site is in {}. Its data is generated, and every command below is real.\n",
            self.site.display()
        ))
    }

    fn run_chapters(&self) -> Result<()> {
        self.print_heading(
            "1. An operator signs two months of hospital admissions, and they arrive in the inbox",
        )?;
        self.send(1, None, INBOX, Visibility::Shown)?;
        self.send(2, None, INBOX, Visibility::Hidden)?;
        self.run_shown("ingest", Status::Done)?;

        self.print_heading(
            "2. A reviewer sees what was checked, and approves. Only then does Iceberg's main \
             branch move",
        )?;
        self.run_shown("show I-1 --key people/reviewer1", Status::Done)?;
        self.run_shown(
            "approve I-2 --key people/reviewer1 --reason 'as agreed'",
            Status::Done,
        )?;
        self.run_shown(
            "approve I-1 --key people/reviewer2 --reason 'as agreed'",
            Status::Done,
        )?;

        self.print_heading("3. March comes on a disk, and one byte was changed after signing")?;
        self.send_on_media("disk1", Flaw::Tampered)?;
        self.print_heading("4. It comes again, with the EICAR anti-virus test string in a cell")?;
        self.send_on_media("disk2", Flaw::Infected)?;
        self.print_heading("5. And again, with values that break the contract")?;
        self.send_on_media("disk3", Flaw::BadValues)?;

        self.print_heading(
            "6. An analyst asks for figures. The burns ward is too small, so its cells are \
             withheld",
        )?;
        self.run_shown(
            "export admissions mean_stay --by month,ward --to health-board --purpose 'bed \
             planning' --key people/analyst",
            Status::Done,
        )?;
        self.run_shown("show E-1 --key people/reviewer1", Status::Done)?;
        self.run_shown(
            "approve E-1 --key people/reviewer1 --reason 'no small cells'",
            Status::Done,
        )?;
        self.run_shown(
            "approve E-1 --key people/reviewer2 --reason 'no small cells'",
            Status::Done,
        )?;
        self.run_shown(
            "verify outbox/health-board --signer keys/site.pub",
            Status::Done,
        )?;

        self.print_heading(
            "7. March arrives at last, and an auditor checks everything that has happened",
        )?;
        self.send(3, None, INBOX, Visibility::Hidden)?;
        self.run_shown("ingest", Status::Done)?;
        self.run_shown("list --key people/auditor", Status::Done)?;
        self.run_shown("audit verify --key people/auditor", Status::Done)?;

        self.print_heading(
            "8. A reader queries what was published. The patients' ids are above their clearance, \
             so they are masked, and the query goes on the ledger",
        )?;
        self.run_shown(
            "sql 'SELECT ward, count(*) AS admissions, count(patient_id) AS patient_ids FROM \
             hospital.admissions GROUP BY ward ORDER BY ward' --key people/reader",
            Status::Done,
        )
    }

    /// Generates a month's admissions, and packs them as a delivery into the folder `out`.
    fn send(
        &self,
        month: u32,
        flaw: Option<Flaw>,
        out: &str,
        visibility: Visibility,
    ) -> Result<()> {
        let file = format!("2025-{month:02}.csv");
        fs_err::write(
            self.site.join("sender").join(&file),
            data::admissions(month, flaw),
        )?;

        let pack = format!(
            "pack --feed admissions --sequence {month} --label CONFIDENTIAL --key people/operator \
             --out {out} sender/{file}"
        );
        match visibility {
            Visibility::Shown => self.run_shown(&pack, Status::Done)?,
            Visibility::Hidden => self.run_hidden(&pack)?,
        }

        if flaw == Some(Flaw::Tampered) {
            let packed = self
                .site
                .join(format!("{out}/admissions-{month:06}.{file}"));
            let tampered = fs_err::read_to_string(&packed)?.replacen("P1", "P2", 1);
            fs_err::write(&packed, tampered)?;
        }
        Ok(())
    }

    /// Sends a flawed delivery for March on a disk, and shows that it is refused.
    fn send_on_media(&self, disk: &str, flaw: Flaw) -> Result<()> {
        self.send(3, Some(flaw), &format!("media/{disk}"), Visibility::Hidden)?;
        self.run_shown(&format!("ingest media/{disk}"), Status::Refused)
    }

    /// Adds two deliveries and an export for the user to review in the console.
    fn fill_queue(&self) -> Result<()> {
        self.send(4, None, INBOX, Visibility::Hidden)?;
        self.send(5, Some(Flaw::Short), INBOX, Visibility::Hidden)?;
        self.run_hidden("ingest")?;
        self.run_hidden(
            "export admissions bed_nights --by ward --where month>=2025-02 --to health-board \
             --purpose 'winter staffing plan' --key people/analyst",
        )
    }

    fn print_links(&self) -> Result<()> {
        self.print_heading(
            "Now you: three deliveries and an export are waiting. Each link works once, within an \
             hour",
        )?;
        for person in ["reviewer1", "reviewer2", "auditor", "operator", "analyst"] {
            let link = self
                .command(&format!("login --for 1h --key people/{person}"))
                .output()
                .or_fault("cannot run icelock")?;
            terminal::print(&format!(
                "\n{person}\n{}",
                String::from_utf8_lossy(&link.stdout)
            ))?;
        }
        terminal::print(&format!(
            "\nFor another, in {}: icelock login --key people/NAME\nStop with Ctrl-C.\n",
            quote_for_shell(&self.site)
        ))
    }

    fn suggest_commands(&self) -> Result<()> {
        self.print_heading("Now you: I-6 is waiting for a reviewer")?;

        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let is_on_path = std::env::split_paths(&search_path)
            .any(|folder| folder.join("icelock") == self.program);
        let alias = if is_on_path {
            String::new()
        } else {
            format!("  alias icelock=\"{}\"\n", quote_for_shell(&self.program))
        };

        terminal::print(&format!(
            "{alias}  cd {}
  icelock show I-6 --key people/reviewer1
  icelock approve I-6 --key people/operator --reason mine       # refused: no one approves their own
  icelock approve I-6 --key people/reviewer1 --reason 'as agreed'
  icelock table history hospital.admissions
  icelock audit search --feed admissions
  icelock audit search --event read
  cat outbox/health-board/*.csv
  icelock serve &
  icelock login --key people/reviewer1                          # a link into the console
",
            quote_for_shell(&self.site)
        ))
    }

    fn print_heading(&self, heading: &str) -> Result<()> {
        terminal::print(&format!(
            "\n{}\n",
            console::style(format!("== {heading}")).bold().green()
        ))
    }

    /// Shows a command and runs it. Fails, which stops the demo, unless the command ends with the
    /// `expected` status.
    fn run_shown(&self, line: &str, expected: Status) -> Result<()> {
        terminal::print(&format!(
            "\n{}\n",
            console::style(format!("$ icelock {line}")).bold()
        ))?;

        // The command's messages are part of the demo, so they go to standard output with the rest
        // of it.
        let status = self
            .command(line)
            .stderr(std::io::stdout())
            .status()
            .or_fault("cannot run icelock")?;
        if status.code() == Some(expected as i32) {
            Ok(())
        } else {
            Err(Error::fault(format!(
                "the demo stopped: `icelock {line}` ended with {status}"
            )))
        }
    }

    /// Runs a command without showing it. Its messages are shown only if it fails.
    fn run_hidden(&self, line: &str) -> Result<()> {
        let output = self.command(line).output().or_fault("cannot run icelock")?;
        if output.status.success() {
            return Ok(());
        }
        terminal::print_to_stderr(&String::from_utf8_lossy(&output.stderr));
        Err(Error::fault(format!(
            "the demo stopped: `icelock {line}` ended with {}",
            output.status
        )))
    }

    /// Builds the command that runs icelock in the demo's site, whatever site, key or server the
    /// environment names.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(split_words(line))
            .current_dir(&self.site)
            .env_remove("ICELOCK_SITE")
            .env_remove("ICELOCK_KEY")
            .env_remove("ICELOCK_SERVER")
            .stdin(Stdio::null());
        command
    }
}

/// Splits a command line at its spaces. Text between single quotes stays together as one word.
fn split_words(line: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for (position, piece) in line.split('\'').enumerate() {
        let is_quoted = position % 2 == 1;
        if is_quoted {
            words.push(piece);
        } else {
            words.extend(piece.split_whitespace());
        }
    }
    words
}

/// Returns the folder that the user gave, or else the first of `icelock-demo`, `icelock-demo-2` and
/// so on that is free.
fn choose_folder(given: Option<PathBuf>) -> Result<PathBuf> {
    if let Some(folder) = given {
        if !is_new_or_empty(&folder) {
            return Err(
                Error::invalid(format!("{} is not an empty folder", folder.display()))
                    .hint("name a new one; the demo overwrites nothing"),
            );
        }
        return Ok(folder);
    }

    for number in 1..1000 {
        let name = if number == 1 {
            "icelock-demo".to_owned()
        } else {
            format!("icelock-demo-{number}")
        };
        let folder = PathBuf::from(name);
        if is_new_or_empty(&folder) {
            return Ok(folder);
        }
    }
    Err(Error::invalid("there are too many demo sites here").hint("name a new folder"))
}

fn is_new_or_empty(folder: &Path) -> bool {
    !folder.exists()
        || folder
            .read_dir()
            .is_ok_and(|mut entries| entries.next().is_none())
}

/// Writes a path so that a shell reads it as one word, quoting it only if necessary.
fn quote_for_shell(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text
        .chars()
        .all(|c| c.is_alphanumeric() || "/._-".contains(c))
    {
        text.into_owned()
    } else {
        format!("'{}'", text.replace('\'', "'\\''"))
    }
}
