use std::collections::BTreeSet;

use super::{State, next_state};
use crate::{EventKind, Kind};

/// Returns each state to which a request of this kind can come from `start` without the `forbidden`
/// events.
fn reachable(kind: Kind, start: State, forbidden: &[EventKind]) -> BTreeSet<State> {
    let mut reached = BTreeSet::from([start]);
    let mut unvisited = vec![start];
    while let Some(state) = unvisited.pop() {
        for event in EventKind::ALL
            .iter()
            .filter(|event| !forbidden.contains(event))
        {
            if let Some(next) = next_state(kind, state, *event)
                && reached.insert(next)
            {
                unvisited.push(next);
            }
        }
    }
    reached
}

fn words(states: BTreeSet<State>) -> String {
    icelock_base::text::list(states)
}

#[test]
fn each_kind_has_exactly_its_own_states() {
    let states = |kind| words(reachable(kind, State::Checking, &[]));

    assert_eq!(
        states(Kind::Import),
        "checking, pending, quarantined, duplicate, approved, rejected, published, retracted, \
         purged"
    );
    assert_eq!(
        states(Kind::Export),
        "checking, pending, quarantined, approved, returned, rejected, withdrawn, expired, released"
    );
    assert_eq!(
        states(Kind::Change),
        "checking, pending, quarantined, approved, rejected, withdrawn, published"
    );
}

#[test]
fn nothing_is_carried_out_without_approval() {
    for &kind in Kind::ALL {
        let reached = reachable(kind, State::Checking, &[EventKind::Approved]);
        for state in [State::Approved, State::Published, State::Released] {
            assert!(
                !reached.contains(&state),
                "an unapproved {kind} became {state}"
            );
        }
    }
}

#[test]
fn only_a_pending_request_takes_decisions() {
    for &kind in Kind::ALL {
        for &state in State::ALL {
            for event in [EventKind::Decided, EventKind::Approved, EventKind::Rejected] {
                assert_eq!(
                    next_state(kind, state, event).is_some(),
                    state == State::Pending,
                    "{kind} {state} {event}"
                );
            }
        }
    }
}

#[test]
fn a_request_that_has_ended_is_reviewed_again_only_if_it_is_reopened() {
    let ends = [
        State::Duplicate,
        State::Rejected,
        State::Withdrawn,
        State::Expired,
        State::Published,
        State::Released,
        State::Retracted,
        State::Purged,
    ];
    for &kind in Kind::ALL {
        for end in ends {
            assert!(
                !reachable(kind, end, &[EventKind::Reconsidered]).contains(&State::Pending),
                "a {end} {kind} became pending"
            );
            let can_be_reopened = kind == Kind::Import && end == State::Rejected;
            assert_eq!(
                next_state(kind, end, EventKind::Reconsidered).is_some(),
                can_be_reopened
            );
        }
    }
}

#[test]
fn only_a_recheck_takes_a_delivery_out_of_quarantine() {
    assert_eq!(
        words(reachable(
            Kind::Import,
            State::Quarantined,
            &[EventKind::Rechecked]
        )),
        "quarantined, purged"
    );
    assert!(reachable(Kind::Import, State::Quarantined, &[]).contains(&State::Published));
    assert_eq!(
        words(reachable(
            Kind::Export,
            State::Quarantined,
            &[EventKind::Submitted]
        )),
        "quarantined"
    );
}

#[test]
fn a_delivery_can_be_purged_in_any_state_and_only_once() {
    for &state in State::ALL {
        let expected = if state == State::Purged {
            None
        } else {
            Some(State::Purged)
        };
        assert_eq!(
            next_state(Kind::Import, state, EventKind::Purged),
            expected,
            "{state}"
        );
    }
}
