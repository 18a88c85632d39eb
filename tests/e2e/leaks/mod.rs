//! The marker test, which checks that classified text reaches only those who may see it.
//!
//! A unique word, the marker, is planted in each place that can hold classified text. Then each
//! role, at each clearance, calls every route, command and tool on requests in every state, and the
//! output is searched for markers.
//!
//! When you add such a place, list its marker in `markers` and plant it in `scene`. When you add a
//! route, a command or a tool, a test here fails until you list it in `calls`.

mod calls;
mod files;
mod markers;
mod scene;
mod tour;

use std::collections::BTreeSet;

use serde_json::json;

use self::markers::{Kind, MARKERS, Marker, Viewer};
use self::tour::Tour;
use crate::support::{Running, Site, files_under, icelock};

#[test]
fn no_marker_reaches_anyone_who_may_not_see_it() {
    let site = scene::site();
    let mut serve = icelock(site.root(), "serve --listen 127.0.0.1:0 --log-level debug");
    let served = site.served_by(Running::start(&mut serve));
    scene::populate(&site, &served);
    let listed = site.json("list");
    let states = BTreeSet::from_iter(
        listed
            .as_array()
            .unwrap()
            .iter()
            .map(|request| request["state"].as_str().unwrap()),
    );
    assert_eq!(
        states,
        // Only files are returned, and those have a test of their own.
        BTreeSet::from_iter(
            every_state(&site)
                .iter()
                .map(String::as_str)
                .filter(|state| *state != "returned")
        )
    );

    let mut tour = Tour::new(&site, &served);
    for viewer in Viewer::all() {
        tour.get_every_route(viewer);
        tour.run_commands(viewer, &calls::READING_COMMANDS);
    }
    for viewer in Viewer::all() {
        tour.ask_the_catalog(viewer);
        tour.call_every_tool(viewer);
        tour.post(viewer, calls::posts());
        tour.post_on(viewer, &calls::FORM_REQUESTS, calls::forms());
    }
    for viewer in Viewer::all() {
        tour.run_commands(viewer, &calls::WRITING_COMMANDS);
        tour.post(viewer, calls::LAST_POSTS.map(|path| (path, String::new())));
    }
    assert!(tour.leaks.is_empty(), "{:#?}", tour.leaks);

    // Someone must have seen each readable marker. Otherwise it may not have been planted where it
    // should be.
    let readable = MARKERS.iter().filter(|marker| !marker.roles.is_empty());
    assert_eq!(
        tour.rightly_seen,
        BTreeSet::from_iter(readable.map(|marker| marker.word))
    );

    let stopped = served.stop();
    let logs = stopped.out + &stopped.err + &text_under(&site, "logs");
    assert!(logs.contains("zq_stray") && site.read("logs/notices").contains("I-1"));
    let logged = Marker::all_in(&logs).filter(|marker| marker.kind != Kind::Name);
    assert_eq!(Vec::from_iter(logged.map(|marker| marker.word)), [""; 0]);

    let left = text_under(&site, "outbox");
    assert_eq!(
        Vec::from_iter(Marker::all_in(&left).map(|marker| marker.word)),
        ["zq_released"]
    );
}

#[test]
fn without_the_masking_function_the_markers_come_out() {
    let site = scene::site();
    scene::populate(&site, &site.serve());
    let mut serve = icelock(site.root(), "serve --listen 127.0.0.1:0");
    let served = site.served_by(Running::start(serve.env("ICELOCK_FAILPOINT", "unmask")));
    let mut tour = Tour::new(&site, &served);

    let mut masked = vec![
        "zq_card",
        "zq_bad_card",
        "zq_pattern",
        "zq_header",
        "zq_was",
        "zq_above_its_feed",
        "zq_stray",
        "zq_pending",
        "zq_withdrawn",
        "zq_withheld",
        "zq_joined",
        "zq_row_filter",
        "zq_reason",
        "zq_new_pattern",
        "zq_denial",
        "zq_call",
        "zq_key",
        "zq_query",
        "zq_question",
        "zq_reported",
    ];
    for viewer in Viewer::all() {
        tour.get_every_route(viewer);
        masked.retain(|word| !tour.leaked.contains(word));
        if masked.is_empty() {
            break;
        }
    }
    assert_eq!(masked, [""; 0]);
}

#[test]
fn every_route_command_and_tool_is_called() {
    let posted = calls::posts()
        .into_iter()
        .chain(calls::forms())
        .chain(calls::posts_on_files())
        .map(|(path, _)| path)
        .chain(calls::LAST_POSTS)
        .chain(calls::TOOL_ROUTES);
    let routes = icelock_server::served_routes();
    assert_eq!(
        BTreeSet::from_iter(posted.map(|path| format!("POST {path}"))),
        BTreeSet::from_iter(
            routes
                .into_iter()
                .filter(|route| !route.starts_with("GET "))
        ),
    );

    let site = Site::embedded();
    let lines = [
        &calls::READING_COMMANDS[..],
        &calls::WRITING_COMMANDS,
        &calls::AGENT_COMMANDS,
        &calls::COMMANDS_ON_FILES,
    ]
    .concat();
    let is_called = |command: &str| {
        lines
            .iter()
            .any(|line| format!("{line} ").starts_with(&format!("{command} ")))
    };
    let commands = commands_under(&site, "");
    let uncalled = BTreeSet::from_iter(
        commands
            .iter()
            .map(String::as_str)
            .filter(|command| !is_called(command)),
    );
    assert_eq!(uncalled, BTreeSet::from(calls::COMMANDS_OF_NO_ROLE));

    let offered =
        site.run("openapi").exits(0).json()["components"]["schemas"]["Tool"]["enum"].clone();
    assert_eq!(offered, json!(calls::TOOLS));
    let called = calls::tool_calls().into_iter().map(|(tool, _)| tool);
    assert_eq!(BTreeSet::from_iter(called), BTreeSet::from(calls::TOOLS));
}

/// Lists the commands under `parent` that have no subcommands of their own, by reading the help
/// text.
fn commands_under(site: &Site, parent: &str) -> Vec<String> {
    let help = site.run(&format!("{parent} --help")).exits(0).out;
    let Some((_, listing)) = help.split_once("Commands:\n") else {
        return vec![parent.trim().to_owned()];
    };

    // A line that is indented further continues the description of the command above it.
    let lines = listing
        .lines()
        .take_while(|line| !line.is_empty())
        .filter(|line| !line.starts_with("   "));
    let mut commands = Vec::new();
    for name in lines.map(|line| line.split_whitespace().next().unwrap()) {
        match name {
            "help" => commands.push(name.to_owned()),
            _ => commands.extend(commands_under(site, &format!("{parent} {name}"))),
        }
    }
    commands
}

/// Lists the states of a request, by reading the help text of `list --state`.
fn every_state(site: &Site) -> Vec<String> {
    let help = site.run("list -h").exits(0).out;
    let (_, rest) = help.split_once("--state <STATE>").unwrap();
    let (names, _) = rest.split_once("--kind").unwrap();
    names
        .split([',', ' ', '\n'])
        .filter(|word| !["", "or"].contains(word))
        .map(str::to_owned)
        .collect()
}

/// Returns the text of all files under `folder`, joined together.
fn text_under(site: &Site, folder: &str) -> String {
    let mut text = String::new();
    for name in files_under(&site.path(folder)) {
        let content = site.bytes(&format!("{folder}/{name}"));
        text.push_str(&String::from_utf8_lossy(&content));
    }
    text
}
