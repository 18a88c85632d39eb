"""A kill leaves the page cache whole, so only a trace shows what a power cut would lose."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import BINARY, lacking
from soak import Soak

CALLS = "openat,write,pwrite64,copy_file_range,fsync,fdatasync,rename,renameat,renameat2,mkdir,unlink,unlinkat"
# Nothing depends on these, but for a draft that is renamed out of the scratch folder.
PASSING = re.compile(r"/state/(scratch|locks|last-faults)|-shm$")
DATABASE = re.compile(r"/(ledger|catalog)\.db")


def traced(root, *words):
    """Each call that succeeded, as its name, its paths and its text, in the order in which they ended."""
    strace, log = shutil.which("strace") or lacking("strace"), root.parent / "trace"
    command = [strace, "-f", "-y", "-s0", "-qq", "--successful-only", "-e", f"trace={CALLS}", "-o", log, BINARY, *words]
    subprocess.run(command, cwd=root, check=True, capture_output=True)
    calls = []
    for name, arguments in re.findall(r"^\d+ +(\w+)\((.*)\) += ", log.read_text(), re.MULTILINE):
        named = re.findall(r'(?:<([^>]*)>, )?"([^"]+)"', arguments)
        paths = [str(Path(folder or root, path)) for folder, path in named] or re.findall(r"<([^>]*)>", arguments)
        calls += [(name, paths, arguments)] if paths and paths[-1].startswith(str(root.parent)) else []
    return calls


def breaches(calls, root):
    """Each moment at which something came to depend on what was not on the disk yet."""
    contents, names, found = set(), set(), []
    for name, paths, arguments in calls:
        path, is_removal = paths[-1], name.startswith("unlink")
        is_commit = name == "pwrite64" and DATABASE.search(path) and path.startswith(f"{root}/state")
        leaves_inbox = is_removal and "/inbox/" in path
        is_announced = name.startswith("rename") and path.endswith((".sha256.sig", "/backup.json"))
        if (is_commit and not PASSING.search(path)) or leaves_inbox or is_announced:
            # SQLite orders its own writes, so only the other database counts.
            own = DATABASE.search(path).group() if is_commit else "\0"
            unsynced = {other for other in contents | names if not PASSING.search(other) and own not in other}
            found += [(path, other) for other in unsynced - set(paths)]
        if name.endswith("sync"):
            contents.discard(path)
            names -= {other for other in names if str(Path(other).parent) == path}
        elif name.startswith("rename"):
            found += [(path, paths[0])] * (paths[0] in contents)
            names = names - {paths[0]} | {path}
        elif is_removal:
            contents.discard(path)
            names.discard(path)
        elif name == "mkdir" or (name == "openat" and "O_CREAT" in arguments and not DATABASE.search(path)):
            names.add(path)
        elif name != "openat":
            contents.add(path)
    return found


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    root = tmp_path_factory.mktemp("traced") / "site"
    subprocess.run([BINARY, "demo", root], check=True, capture_output=True)

    def by(person):
        return ["--key", f"people/{person}", "--reason", "fine"]

    def prepare(*words):
        subprocess.run([BINARY, *words], cwd=root, check=True, capture_output=True)

    (root / "more.csv").write_text("".join((root / "sender/2025-03.csv").read_text().splitlines(keepends=True)[:9]))
    prepare(*"pack --feed admissions --sequence 4 --label INTERNAL --key people/operator --out inbox more.csv".split())
    found = {"import": traced(root, "ingest"), "publish": traced(root, "approve", "I-7", *by("reviewer1"))}
    prepare(*"export admissions --to health-board --purpose test --key people/analyst".split())
    prepare("approve", "E-2", *by("reviewer1"))
    found["release"] = traced(root, "approve", "E-2", *by("reviewer2"))
    prepare("retract", "I-1", *by("auditor"))
    found["change"] = traced(root, "approve", "C-1", *by("reviewer2"))
    found["maintenance"] = traced(root, "table", "maintain", "--keep", "0s")
    found["backup"] = traced(root, "backup", root.parent / "copy")
    return root, found


@pytest.mark.parametrize("operation", ["import", "publish", "release", "change", "maintenance", "backup"])
def test_nothing_depends_on_what_is_not_synced(traces, operation):
    root, found = traces
    assert any(name == "pwrite64" and paths[0].endswith("ledger.db-wal") for name, paths, _ in found[operation])
    assert breaches(found[operation], root) == []


@pytest.mark.parametrize("ending", [".parquet", ".part", "/metadata", "/data", "ledger.db-wal", "/health-board"])
def test_a_missing_sync_would_be_seen(traces, ending):
    root, found = traces
    calls = found["release" if ending == "/health-board" else "import"]
    kept = [call for call in calls if not (call[0].endswith("sync") and call[1][0].endswith(ending))]
    assert len(kept) < len(calls) and breaches(kept, root)


def test_a_short_soak(site):
    soak = Soak(site.root, 60, seed=1)
    assert soak.run()["published"] > 0
    assert soak.kills["ingest"] > 0
