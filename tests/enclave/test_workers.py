"""Several `serve` processes share one site."""

import signal

import pytest
from front import keys_of
from servers import wait_for
from sites import ids, rows

FEEDS = ["rows", "second", "third", "fourth", "fifth"]
DELIVERIES = 200


def test_each_delivery_is_staged_once_while_a_worker_dies_and_the_servers_restart(site, place):
    for feed in FEEDS:
        site.add_feed(feed, f"lake.{feed}", partition_by=[])
    site.settings["workers"] = {"lease": "3s"}
    place.house(site).init()
    waiting = [site.pack(rows(n * 2, 2), FEEDS[n % len(FEEDS)], out=f"waiting/{n // 50}") for n in range(DELIVERIES)]
    workers = [site.serve() for _ in range(3)]

    def staged():
        assert all(worker.process.poll() is None for worker in workers)
        return int(place.sql("SELECT count(*) FROM requests WHERE state = 'pending'")[0])

    def kill_a_busy_worker():
        workers.sort(key=lambda worker: worker.log.stat().st_mtime)
        workers.pop().kill()

    # Each upset has a wave of its own, so that it meets work in progress however fast the workers are.
    for wave, upset in enumerate([kill_a_busy_worker, place.postgres.restart, place.seaweed.restart, lambda: None]):
        for path in list((site.root / f"waiting/{wave}").iterdir()):
            path.rename(site.root / "inbox" / path.name)
        wait_for(lambda wave=wave: staged() >= wave * 50 + 10, f"wave {wave}", patience=600, pause=0.3)
        upset()
    wait_for(lambda: staged() >= DELIVERIES and not any((site.root / "inbox").iterdir()), "the rest", 600, 0.5)

    requests = site.run("list")
    assert sorted(request["manifest"]["digest"] for request in requests) == sorted(p["digest"] for p in waiting)
    assert site.events("received") == site.events("staged") == {request["id"]: 1 for request in requests}
    assert sum(bool(worker.verdicts()) for worker in site.running) > 1
    for index, feed in enumerate(FEEDS):
        table = place.table(f"lake.{feed}")
        own = {request["branch"]: request["sequence"] for request in requests if request["feed"] == feed}
        assert set(table.refs()) == set(own)
        for branch, sequence in own.items():
            first = ((sequence - 1) * len(FEEDS) + index) * 2
            assert ids(table, branch) == [first, first + 1]
    site.approve("I-1")
    site.verify()


@pytest.mark.parametrize(
    ("kind", "stalls_at"), [("sql", ".parquet"), ("sql", ".metadata.json"), ("rest", ".parquet"), ("rest", "/snap-")]
)
def test_a_stalled_worker_that_wakes_commits_nothing_and_deletes_nothing(request, site, place, front, kind, stalls_at):
    if kind == "rest":
        request.getfixturevalue("rest")
    else:
        place.house(site, front)

    def table():
        return place.table_in(request.getfixturevalue("catalog")) if kind == "rest" else place.table()

    site.settings["workers"] = {"lease": "2s"}
    site.init().publish(rows(0))
    own = front.issue()
    stalled = site.serve(**own.environment())
    hold = front.hold("PUT", stalls_at, own.key)
    site.pack(rows(6))
    stalled.wait_for(lambda: hold.request, "the middle of the delivery")
    stalled.process.send_signal(signal.SIGSTOP)

    successor = site.serve()
    successor.wait_for_verdicts(1)
    successor.process.terminate()
    successor.process.wait()
    entries, keys, refs = site.run("audit", "search", "--request", "I-2"), place.keys(), table().refs()
    front.requests.clear()
    hold.release()
    stalled.process.send_signal(signal.SIGCONT)

    # One feed's deliveries are taken in order, so the next one shows that it is done with the last.
    site.pack(rows(12))
    stalled.wait_for_verdicts(1)
    assert [verdict["id"] for verdict in stalled.verdicts()] == ["I-3"]
    assert site.run("audit", "search", "--request", "I-2") == entries
    assert {name: ref for name, ref in table().refs().items() if name != "staging_I_3"} == refs
    deletions = [sent for sent in front.requests if sent.method == "DELETE" or "delete" in sent.query]
    assert not keys & {key for sent in deletions for key in keys_of(sent.body, sent.target)}
    site.approve("I-2")
    site.verify()
    assert ids(table()) == list(range(12))
