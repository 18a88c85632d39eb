"""A few short lives of a site. `python -m life` runs more, and longer ones."""

import pytest
from life import files, partner
from life.steps import live

STEPS = 25


@pytest.mark.parametrize("seed", range(3))
def test_the_site_matches_the_model_after_each_step(tmp_path, seed):
    live(tmp_path, seed, STEPS, print, restore_every=10)


def test_a_partners_tables_match_the_model_after_each_step(tmp_path):
    partner.live(tmp_path, 0, 2 * STEPS, print)


def test_files_in_and_out_match_the_model_after_each_step(tmp_path):
    files.live(tmp_path, 0, 2 * STEPS, print)
