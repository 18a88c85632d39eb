"""What icelock keeps only to save time never changes a result, and keeps nothing that was purged."""

import contextlib
import shutil
import uuid

import pytest
from partner_site import FORBIDDEN, csv, messages, orders

KEYS = [str(uuid.uuid5(uuid.NAMESPACE_OID, str(number))) for number in range(3000)]


def events(keys, note="first"):
    return csv("id,note", *(f"{key},{note}" for key in keys))


def cached(site, pattern):
    return sorted(path for path in (site.root / "state/cache").glob(pattern) if path.is_file())


def indexes(site):
    return cached(site, "**/*.keys/*")


@pytest.fixture
def keyed(gate):
    columns = [{"name": "id", "physicalType": "uuid", "primaryKey": True}, {"name": "note", "logicalType": "string"}]
    gate.objects = [{"name": "events", "properties": columns}]
    gate.configure()
    gate.approve(gate.send(events(KEYS)))
    return gate


def flip_every_hundredth_byte(path):
    path.write_bytes(bytes(byte ^ (place % 100 == 99) for place, byte in enumerate(path.read_bytes())))


DAMAGE = {
    "none": lambda path: None,
    "lost": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:9000]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": flip_every_hundredth_byte,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_repeated_key_is_found_whatever_became_of_the_index(keyed, damage):
    (index,) = indexes(keyed)
    sound = index.read_bytes()
    DAMAGE[damage](index)
    others = [str(uuid.uuid5(uuid.NAMESPACE_URL, key)) for key in KEYS[:200]]
    refused = keyed.send(events([*others, KEYS[1234]], "again"), "again.csv", "quarantined")
    assert KEYS[1234] in messages(refused)
    assert index.read_bytes() == sound
    keyed.approve(keyed.send(events([str(uuid.uuid4())]), "new.csv"))


def test_an_upsert_by_the_index_shows_its_keys_as_they_were_sent(keyed):
    keyed.configure(mode="upsert")
    request = keyed.send(events(KEYS[5:6], "again"), "again.csv")
    assert request["difference"]["rows"] == [["was", KEYS[5], "first"], ["now", KEYS[5], "again"]]


def test_one_files_index_is_not_taken_for_anothers(keyed):
    (first,) = indexes(keyed)
    others = [str(uuid.uuid4()) for _ in KEYS]
    keyed.approve(keyed.send(events(others), "others.csv"))
    (second,) = set(indexes(keyed)) - {first}
    shutil.copy(first, second)
    assert others[5] in messages(keyed.send(events(others[5:6], "again"), "again.csv", "quarantined"))


@pytest.mark.parametrize("words", [["purge", "I-1"], ["erase", "sales.orders", "--where", f"id={KEYS[0]}"]], ids=str)
def test_no_index_outlasts_its_rows(keyed, words):
    (index,) = indexes(keyed)
    keyed.change(*words)
    assert not index.exists()
    keyed.approve(keyed.send(events(KEYS[:1], "again"), "again.csv"))


def test_no_index_outlasts_a_dropped_table(keyed):
    keyed.settings["maintenance"] = {"dropped": "0s"}
    keyed.configure()
    keyed.change("table", "drop", "sales.orders")
    keyed.run("table", "maintain")
    assert list((keyed.root / "state/warehouse").rglob("*.parquet")) == []
    assert indexes(keyed) == []


def test_compiled_rules_are_used_only_while_they_are_the_sites_own(gate):
    def write_rules(word):
        many = "".join(f'rule r{n} {{ strings: $a = "marker {n} of many" condition: $a }}\n' for n in range(400))
        (gate.root / "rules/starter.yar").write_text(f'{many}rule word {{ strings: $a = "{word}" condition: $a }}')

    def send(number, state):
        gate.send(orders(number) + f"{number + 5},1,{FORBIDDEN}\n".encode(), f"{number}.csv", state)

    write_rules("another-word")
    gate.configure()
    send(10, "pending")
    (lenient,) = cached(gate, "rules/*")
    write_rules(FORBIDDEN)
    send(20, "quarantined")
    (strict,) = set(cached(gate, "rules/*")) - {lenient}
    written = strict.stat().st_mtime_ns
    send(30, "quarantined")
    assert strict.stat().st_mtime_ns == written

    shutil.copy(lenient, strict)
    send(40, "quarantined")
    for number, damage in enumerate(DAMAGE.values(), 5):
        with contextlib.suppress(FileNotFoundError):
            damage(strict)
        send(number * 10, "quarantined")
