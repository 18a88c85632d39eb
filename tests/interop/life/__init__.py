"""A seeded simulation of a site's whole life, held against a model that is only lists of rows.

Run it from tests/interop, with a binary that has failpoints:

    ICELOCK_BINARY=PATH python -m life --seeds 0-99 --steps 200 --jobs 2
"""
