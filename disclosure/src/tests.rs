//! Tests of the whole algorithm, on small examples and against an independent calculation of rank.

use super::*;

type Groups = Vec<u32>;

const RULES: Rules = Rules {
    min_units: 10,
    dominance: Some(Dominance { n: 2, k: 90 }),
    p_percent: Some(10),
};

/// Returns the contributions to a count, in which each row is a unit with the value one.
fn counted(rows: &[u64]) -> Contributions {
    let mut shares = Contributions::default();
    for (group, row_count) in rows.iter().enumerate() {
        for _ in 0..*row_count {
            shares.add_row(group as u32, 1.0);
        }
    }
    shares
}

/// Solves a problem about a count in a single snapshot, in which each released cell is a release of
/// its own.
fn outcome(
    rows: &[u64],
    dimensions: &[Vec<u32>],
    released: &[Groups],
    requested: &[Groups],
) -> Outcome {
    let shares = counted(rows);
    let presence = vec![0; rows.len()];
    let presences = [vec![true]];
    let cell = |set: usize| Cell {
        set: set as u32,
        snapshot: 0,
    };
    let problem = Problem {
        bounds: crate::Bounds::Unchecked,
        withheld_earlier: 0,
        guarded: Vec::new(),
        rows,
        dimensions: dimensions.iter().map(Vec::as_slice).collect(),
        presence: &presence,
        presences: &presences,
        judges: vec![Judge {
            rules: RULES.threshold_only(),
            shares: &shares,
            counted: None,
        }],
        sets: [released, requested].concat(),
        released: (0..released.len()).map(|set| (set, cell(set))).collect(),
        withheld: Vec::new(),
        requested: (released.len()..released.len() + requested.len())
            .map(cell)
            .collect(),
    };

    assert!(choose_cells_to_withhold(&problem, &mut Budget::of(10)).is_err());
    choose_cells_to_withhold(&problem, &mut Budget::of(u64::MAX)).unwrap()
}

fn rank(cells: &[&Groups], groups: u32) -> usize {
    let vector_of =
        |cell: &Groups| Vec::from_iter((0..groups).map(|group| i128::from(cell.contains(&group))));
    rank_of(cells.iter().copied().map(vector_of).collect())
}

/// Computes the rank by fraction-free elimination over the integers, which shares nothing with the
/// code under test.
fn rank_of(mut matrix: Vec<Vec<i128>>) -> usize {
    let groups = matrix.first().map_or(0, Vec::len);
    let mut rank = 0;
    let mut divisor = 1;
    for column in 0..groups {
        let Some(found) = (rank..matrix.len()).find(|row| matrix[*row][column] != 0) else {
            continue;
        };
        matrix.swap(rank, found);
        let pivot = matrix[rank].clone();
        for row in &mut matrix[rank + 1..] {
            let factor = row[column];
            for (entry, pivot_entry) in row.iter_mut().zip(&pivot) {
                *entry = (*entry * pivot[column] - factor * pivot_entry) / divisor;
            }
        }
        rank += 1;
        divisor = pivot[column];
    }
    rank
}

#[test]
fn the_smallest_cell_hides_a_small_one_from_the_total() {
    let verdicts = outcome(
        &[3, 20, 50],
        &[],
        &[vec![0, 1, 2]],
        &[vec![1], vec![2], vec![0, 1, 2]],
    )
    .verdicts;
    assert_eq!(
        verdicts,
        [
            CellVerdict::Withheld {
                with: [0].into(),
                reveals: Breach::Few { units: 3 }
            },
            CellVerdict::New,
            CellVerdict::Known
        ]
    );
}

#[test]
fn what_was_given_away_before_is_reported_and_blocks_nothing() {
    let Outcome {
        verdicts, exposed, ..
    } = outcome(&[3, 20, 50], &[], &[vec![0, 1], vec![1]], &[vec![0, 1, 2]]);
    assert_eq!(
        (verdicts, exposed),
        (vec![CellVerdict::New], vec![Breach::Few { units: 3 }])
    );
}

#[test]
fn no_small_cell_of_any_grouping_ever_enters_the_span() {
    let mut withheld = 0;
    let mut released = 0;
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let dimensions =
            [1, 3, 9].map(|stride| Vec::from_iter((0..27).map(|group| group / stride % 3)));
        let rows = Vec::from_iter((0..27).map(|_| {
            if random.u8(..3) > 0 {
                random.u64(1..5)
            } else {
                random.u64(5..40)
            }
        }));

        // This groups by the dimensions whose bits are set in `by`, and returns the safe cells and
        // the small ones.
        let table = |by: u32, keep: &dyn Fn(usize) -> bool| {
            let mut cells = std::collections::BTreeMap::<_, Groups>::new();
            for group in (0..27).filter(|group| keep(*group)) {
                let key = [0, 1, 2].map(|n| dimensions[n][group] * (by >> n & 1));
                cells.entry(key).or_default().push(group as u32);
            }
            cells.into_values().partition::<Vec<_>, _>(|cell| {
                cell.iter().map(|group| rows[*group as usize]).sum::<u64>() >= 10
            })
        };
        let small = Vec::from_iter((0..8).flat_map(|by| table(by, &|_| true).1));

        let mut released_cells = Vec::<Groups>::new();
        for _ in 0..8 {
            let filtered = random.usize(..3);
            let value = random.u32(..5);
            let requested = table(random.u32(..8), &|group| {
                dimensions[filtered][group] != value
            })
            .0;
            let verdicts = outcome(&rows, &dimensions, &released_cells, &requested).verdicts;
            let leaving = Vec::from_iter(
                requested
                    .iter()
                    .zip(verdicts)
                    .filter(|(_, verdict)| !matches!(verdict, CellVerdict::Withheld { .. }))
                    .map(|(cell, _)| cell.clone()),
            );
            withheld += requested.len() - leaving.len();
            released += leaving.len();
            released_cells.extend(leaving.clone());
            assert!(
                outcome(&rows, &dimensions, &released_cells, &leaving)
                    .verdicts
                    .iter()
                    .all(|verdict| *verdict == CellVerdict::Known)
            );
        }

        let known = rank(&Vec::from_iter(&released_cells), 27);
        assert!(
            small
                .iter()
                .all(|cell| rank(&Vec::from_iter(released_cells.iter().chain([cell])), 27) > known),
            "seed {seed}"
        );
    }
    assert!(
        withheld > 100 && released > 2 * withheld,
        "{withheld} withheld, {released} released"
    );
}

/// Rows come, go and come back, and each snapshot is asked for its total or for its three parts.
#[test]
fn no_small_change_between_snapshots_ever_enters_the_span() {
    const GROUPS: usize = 24;
    const SNAPSHOTS: u32 = 10;
    let mut withheld = 0;
    let mut released = 0;
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let rows =
            Vec::from_iter((0..GROUPS).map(|group| if group < 3 { 50 } else { random.u64(1..12) }));
        let presences = Vec::from_iter((0..GROUPS).map(|group| {
            let mut is_in = group < 3 || random.bool();
            let mut pattern = Vec::new();
            for _ in 0..SNAPSHOTS {
                if group >= 3 && random.u8(..6) == 0 {
                    is_in = !is_in;
                }
                pattern.push(is_in);
            }
            pattern
        }));
        let presence = Vec::from_iter(0..GROUPS as u32);
        let parts = Vec::from_iter(presence.iter().map(|group| group % 3));
        let mut sets =
            Vec::from_iter((0..3).map(|part| Vec::from_iter((part..GROUPS as u32).step_by(3))));
        sets.push(presence.clone());
        let vector = |cell: Cell| {
            Vec::from_iter((0..GROUPS).map(|group| {
                i128::from(
                    sets[cell.set as usize].contains(&(group as u32))
                        && presences[group][cell.snapshot as usize],
                )
            }))
        };
        let shares = counted(&rows);

        let mut released_cells = Vec::<(usize, Cell)>::new();
        for snapshot in 0..SNAPSHOTS {
            let requested_sets = if random.bool() { 0..3 } else { 3..4 };
            let requested = Vec::from_iter(requested_sets.map(|set| Cell { set, snapshot }));
            let problem = Problem {
                bounds: crate::Bounds::Unchecked,
                withheld_earlier: 0,
                guarded: Vec::new(),
                rows: &rows,
                dimensions: vec![&parts],
                presence: &presence,
                presences: &presences,
                judges: vec![Judge {
                    rules: RULES.threshold_only(),
                    shares: &shares,
                    counted: None,
                }],
                sets: sets.clone(),
                released: released_cells.clone(),
                withheld: Vec::new(),
                requested: requested.clone(),
            };
            let verdicts = choose_cells_to_withhold(&problem, &mut Budget::of(u64::MAX))
                .unwrap()
                .verdicts;
            for (cell, verdict) in requested.into_iter().zip(verdicts) {
                if matches!(verdict, CellVerdict::Withheld { .. }) {
                    withheld += 1;
                } else {
                    released += 1;
                    released_cells.push((snapshot as usize, cell));
                }
            }
        }

        let matrix = Vec::from_iter(released_cells.iter().map(|(_, cell)| vector(*cell)));
        let known = rank_of(matrix.clone());
        for (set, later) in (0..4).flat_map(|set| (0..SNAPSHOTS).map(move |later| (set, later))) {
            for earlier in 0..later {
                let now = vector(Cell {
                    set,
                    snapshot: later,
                });
                let then = vector(Cell {
                    set,
                    snapshot: earlier,
                });
                let change = Vec::from_iter(now.iter().zip(then).map(|(now, then)| now - then));
                let side = |sign| {
                    change
                        .iter()
                        .zip(&rows)
                        .filter(|(n, _)| **n == sign)
                        .map(|(_, rows)| rows)
                        .sum()
                };
                if (1..RULES.min_units).contains(&u64::max(side(1), side(-1))) {
                    assert!(
                        rank_of([&matrix[..], &[change]].concat()) > known,
                        "seed {seed}"
                    );
                }
            }
        }
    }
    assert!(
        withheld > 100 && released > withheld,
        "{withheld} withheld, {released} released"
    );
}

#[test]
fn a_withheld_change_names_only_the_release_that_it_would_be_subtracted_from() {
    let rows = [50, 20, 20, 3];
    let presences = Vec::from_iter(
        (0..4).map(|first| Vec::from_iter((0..4).map(|snapshot| snapshot >= first))),
    );
    let shares = counted(&rows);
    let problem = Problem {
        rows: &rows,
        presence: &[0, 1, 2, 3],
        presences: &presences,
        judges: vec![Judge {
            rules: RULES.threshold_only(),
            shares: &shares,
            counted: None,
        }],
        sets: vec![vec![0, 1, 2, 3]],
        released: (0..3)
            .map(|snapshot| (snapshot as usize, Cell { set: 0, snapshot }))
            .collect(),
        requested: vec![Cell {
            set: 0,
            snapshot: 3,
        }],
        ..Problem::default()
    };
    let verdicts = choose_cells_to_withhold(&problem, &mut Budget::of(u64::MAX))
        .unwrap()
        .verdicts;
    assert_eq!(
        verdicts,
        [CellVerdict::Withheld {
            with: [2].into(),
            reveals: Breach::Few { units: 3 }
        }]
    );
}

#[test]
fn sums_are_judged_on_each_units_magnitude() {
    let judge = |rules: Rules, values: &[(u32, f64)]| {
        let mut shares = Contributions::default();
        for (position, (unit, value)) in values.iter().enumerate() {
            shares.add_to_unit(position as u32 % 2, Some(*unit), *value);
        }
        Judge {
            rules: Rules {
                min_units: 3,
                ..rules
            },
            shares: &shares,
            counted: None,
        }
        .breach(0..2)
        .0
    };
    assert_eq!(
        judge(RULES, &[(1, 5.0), (1, 5.0), (2, 5.0), (2, 5.0)]),
        Some(Breach::Few { units: 2 })
    );
    assert_eq!(
        judge(RULES, &[(1, -50.0), (2, 40.0), (3, 10.0)]),
        Some(Breach::Dominated)
    );
    assert_eq!(judge(RULES, &[(1, -50.0), (2, 40.0), (3, -11.0)]), None);
    assert_eq!(
        judge(RULES, &[(1, 50.0), (2, 40.0), (3, 40.0), (3, -39.0)]),
        Some(Breach::Dominated)
    );
    assert_eq!(
        judge(
            Rules {
                dominance: None,
                ..RULES
            },
            &[(1, 100.0), (2, 40.0), (3, 9.0)]
        ),
        Some(Breach::Estimable)
    );
    assert_eq!(
        judge(RULES, &[(1, 0.0), (2, 0.0), (3, 0.0)]),
        Some(Breach::Dominated)
    );
    assert_eq!(
        judge(RULES, &[(1, 1.0), (2, 1.0), (3, f64::NAN)]),
        Some(Breach::Dominated)
    );
}

#[test]
fn a_change_is_judged_by_each_units_difference() {
    let change = |rise: f64| {
        let mut shares = Contributions::default();
        for unit in 0..10 {
            shares.add_to_unit(0, Some(unit), 50_000.0);
            shares.add_to_unit(1, Some(unit), 50_001.0 + if unit == 0 { rise } else { 0.0 });
        }
        Judge {
            rules: RULES,
            shares: &shares,
            counted: None,
        }
        .breach_of_change(&[1], &[0])
    };
    assert_eq!(
        (change(0.0), change(20_000.0)),
        (None, Some(Breach::Dominated))
    );
}

/// Each group is a route, whose rows the recipient knows to exist.
fn outcome_with_bounds(
    rows: &[u64],
    released: &[Groups],
    withheld: &[Groups],
    requested: &[Groups],
) -> Outcome {
    outcome_within(u64::MAX, rows, released, withheld, requested).unwrap()
}

fn outcome_within(
    steps: u64,
    rows: &[u64],
    released: &[Groups],
    withheld: &[Groups],
    requested: &[Groups],
) -> Result<Outcome, crate::TooLarge> {
    let shares = counted(rows);
    let routes = Vec::from_iter(0..rows.len() as u32);
    let cell = |set: usize| Cell {
        set: set as u32,
        snapshot: 0,
    };
    let first_requested = released.len() + withheld.len();
    let problem = Problem {
        rows,
        dimensions: vec![&routes],
        presence: &vec![0; rows.len()],
        presences: &[vec![true]],
        judges: vec![Judge {
            rules: RULES.threshold_only(),
            shares: &shares,
            counted: None,
        }],
        sets: [released, withheld, requested].concat(),
        released: (0..released.len()).map(|set| (set, cell(set))).collect(),
        withheld: (released.len()..first_requested).map(cell).collect(),
        withheld_earlier: 0,
        guarded: Vec::new(),
        requested: (0..requested.len())
            .map(|set| cell(first_requested + set))
            .collect(),
        bounds: crate::Bounds::CheckedAndMeasured,
    };
    choose_cells_to_withhold(&problem, &mut Budget::of(steps))
}

#[test]
fn a_total_that_leaves_each_small_part_one_value_is_withheld() {
    let parts = Vec::from_iter((0..10).map(|route| vec![route]));
    let total = [Vec::from_iter(0..10)];

    let pinned = outcome_with_bounds(&[1; 10], &[], &parts, &total);
    let reveals = Breach::Pinned { rows: 1 };
    assert_eq!(
        pinned.verdicts,
        [CellVerdict::Withheld {
            with: [].into(),
            reveals
        }]
    );
    assert_eq!(pinned.narrowest, None);

    let loose = outcome_with_bounds(&[3, 1, 1, 1, 1, 1, 1, 1, 1, 1], &[], &parts, &total);
    assert_eq!(loose.verdicts, [CellVerdict::New]);
    assert_eq!(loose.narrowest, Some([1, 3]));
}

#[test]
fn bounds_from_two_releases_are_combined() {
    // The first total leaves route 0 with 1 or 2 rows. The second has one row for each of the other
    // routes, so the spare row must be route 0's.
    let mut rows = vec![1; 20];
    rows[0] = 2;
    let first = Vec::from_iter(0..10);
    let cells = [vec![0]];
    let alone = outcome_with_bounds(&rows, &[], &cells, std::slice::from_ref(&first));
    assert_eq!(alone.narrowest, Some([1, 2]));

    let others = Vec::from_iter(1..20);
    let together = outcome_with_bounds(&rows, &[first], &cells, &[others]);
    let reveals = Breach::Pinned { rows: 2 };
    assert_eq!(
        together.verdicts,
        [CellVerdict::Withheld {
            with: [0].into(),
            reveals
        }]
    );
}

#[test]
fn a_check_that_outgrows_its_budget_covers_fewer_releases_and_says_so() {
    let released = Vec::from_iter((1..40).map(|ten| Vec::from_iter(ten * 10..ten * 10 + 20)));
    let parts = Vec::from_iter((0..10).map(|route| vec![route]));
    let total = [Vec::from_iter(0..10)];

    let mut scopes = Vec::new();
    for steps in (10..40).rev().map(|power| 1 << power) {
        let Ok(outcome) = outcome_within(steps, &[1; 410], &released, &parts, &total) else {
            continue;
        };
        assert!(matches!(
            outcome.verdicts[..],
            [CellVerdict::Withheld {
                reveals: Breach::Pinned { rows: 1 },
                ..
            }]
        ));
        scopes.push(outcome.bounds_scope);
    }
    assert_eq!(scopes.first(), Some(&crate::Scope::Whole));
    assert!(matches!(scopes.last(), Some(crate::Scope::Newest { .. })));
}
