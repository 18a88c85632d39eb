//! The marker test for files that come in and go out. It has a site of its own, so that the long
//! tour does not have to visit these requests too.

use std::collections::BTreeSet;

use super::markers::{FILE_MARKERS, Kind, Marker, Viewer};
use super::tour::Tour;
use super::{calls, scene, text_under};
use crate::support::{HEADER, Parcel, Running, Site, icelock};

const DESTINATION: &str = "journal = { path = 'outbox/journal', label = 'INTERNAL', files = true }";
const FEED: &str = r#"
[feeds.tools]
kind = "files"
types = ["text"]
label = "CONFIDENTIAL"
signers = ["operator"]
"#;

#[test]
fn no_marker_in_a_file_reaches_anyone_who_may_not_see_it() {
    let site = site_with_files();
    let mut serve = icelock(site.root(), "serve --listen 127.0.0.1:0 --log-level debug");
    let served = site.served_by(Running::start(&mut serve));

    let mut tour = Tour::new(&site, &served);
    for viewer in Viewer::all() {
        tour.get_every_route(viewer);
        tour.get(viewer, &calls::DOWNLOADS);
        tour.post(viewer, calls::posts_on_files());
        tour.run_commands(viewer, &calls::COMMANDS_ON_FILES);
    }
    assert!(tour.leaks.is_empty(), "{:#?}", tour.leaks);
    let readable = FILE_MARKERS
        .iter()
        .filter(|marker| !marker.roles.is_empty());
    let unseen = readable
        .map(|marker| marker.word)
        .filter(|word| !tour.rightly_seen.contains(word));
    assert_eq!(Vec::from_iter(unseen), [""; 0]);

    let stopped = served.stop();
    let logs = stopped.out + &stopped.err + &text_under(&site, "logs");
    let logged = Marker::all_in(&logs).filter(|marker| marker.kind != Kind::Name);
    assert_eq!(Vec::from_iter(logged.map(|marker| marker.word)), [""; 0]);
    let left = text_under(&site, "outbox");
    assert_eq!(
        BTreeSet::from_iter(Marker::all_in(&left).map(|marker| marker.word)),
        ["zq_left"].into()
    );
}

fn site_with_files() -> Site {
    let site = scene::site();
    site.edit(
        "icelock.toml",
        "[destinations]\n",
        &format!("[destinations]\n{DESTINATION}\n"),
    );
    site.write("icelock.toml", site.read("icelock.toml") + FEED);
    site.run("init").exits(0);
    site.publish(&Parcel::new(
        1,
        format!("{HEADER}1,north,1.50,zq_card,2024-01-15T12:00:00Z,\n"),
    ));

    let tools = |sequence, notes: &str, component: &str| {
        let sbom = format!("SPDXVersion: SPDX-2.3\nPackageName: {component}\n");
        let files = vec![
            ("a.txt".to_owned(), notes.into()),
            ("zq_listed.spdx".to_owned(), sbom.into()),
        ];
        Parcel {
            files,
            ..Parcel::new(sequence, "").header("orders", "tools")
        }
    };
    site.publish(&tools(1, "zq_fetched", "plain"));
    site.stage(&tools(2, "zq_unpublished", "zq_component"));

    let submit = |files: &[(&str, &str)], more: &str| {
        let mut line =
            format!("submit --to journal --purpose paper --label INTERNAL --key both {more}");
        for (name, content) in files {
            site.write(name, *content);
            line += &format!(" {name} --describe {name}=zq_described");
        }
        site.run(&line)
    };
    let files = [
        ("a.txt", "zq_submitted"),
        ("b.txt", "zq_card zq_beside_a_value"),
        ("c.txt", "zq_supporting"),
    ];
    submit(&files, "--supporting c.txt").exits(0);
    site.json("vote E-1 a.txt --change zq_to_change --key senior");
    site.json("return E-1 --reason zq_returned --key senior");
    submit(&[("a.txt", "RESTRICTED//PII zq_marked")], "").exits(1);
    submit(
        &[("a.txt", "zq_left"), ("c.txt", "zq_supporting")],
        "--supporting c.txt",
    )
    .exits(0);
    for reviewer in ["senior", "reviewer"] {
        site.json(&format!("approve E-3 --key {reviewer} --reason fine"));
    }
    submit(&files[..2], "").exits(0);
    site
}
