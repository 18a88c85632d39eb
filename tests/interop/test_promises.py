"""What a release has offered and stored must hold in every later one. See tests/promises/README.md."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import BINARY, lacking

PROMISES = Path(__file__).parents[1] / "promises"
ENVIRONMENT = {"PATH": os.environ["PATH"], "COLUMNS": "100"}
BY = "--reason fine --key people/"
# In this order, on the demo's site.
COMMANDS = f"""init
keygen people/newcomer
contract lint contracts/admissions.odcs.yaml
check --contract contracts/admissions.odcs.yaml sender/2025-01.csv
pack --feed admissions --sequence 5 --label INTERNAL --key people/operator --out inbox sender/2025-01.csv
verify outbox/health-board --signer keys/site.pub
ingest
recheck I-5
status
doctor
list
queue --key people/reviewer1
show I-6
show I-5
show E-1
metrics list
metrics show admissions
approve I-6 {BY}reviewer1
export admissions --by ward --to health-board --purpose planning --key people/analyst
withdraw E-2 --key people/analyst
feed receipt admissions --to health-board --key people/operator
reject E-3 {BY}reviewer1
trace hospital.admissions --where _record=1
rescan
table hold hospital.admissions --name inquiry --for 7y {BY}auditor
table lift hospital.admissions --name inquiry {BY}auditor
table list
table history hospital.admissions
table maintain
retract I-1 {BY}auditor
audit search
audit verify
audit checkpoint
audit evidence I-1 --out evidence
audit report --out report
backup ../copy
backup ../copy --verify
restore ../copy ../restored --key people/auditor
clock
purge I-2 {BY}auditor
rotate-key --reason yearly""".splitlines()


def printed(line, folder=None):
    ran = subprocess.run([BINARY, *line.split()], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert ran.returncode in (0, 1) and ran.stdout, (line, ran.stderr)
    return ran.stdout


def assert_unchanged(name, text):
    if "ICELOCK_UPDATE_SNAPSHOTS" in os.environ:
        (PROMISES / name).write_text(text)
    assert text.splitlines() == (PROMISES / name).read_text().splitlines()


def test_the_help():
    def pages(words):
        page = printed(f"{words} -h")
        commands = re.findall(r"^  (\S+)", "".join(re.findall(r"Commands:\n(.*?)\n\n", page, re.DOTALL)), re.MULTILINE)
        # The global options are the same everywhere.
        own = page.split("Global options:")[0] if words else page
        below = [pages(f"{words} {command}") for command in commands if command != "help"]
        return f"== icelock{words}\n{own.rstrip()}\n\n" + "".join(below)

    assert_unchanged("help.txt", re.sub(r" +$", "", pages(""), flags=re.MULTILINE).replace(BINARY.name, "icelock"))


def test_the_openapi_document():
    assert_unchanged("openapi.json", printed("openapi"))


def shape(value, path=""):
    """Each path to a value, and that value's type."""
    if isinstance(value, dict):
        # Such a key is a name from the site, not a field.
        return {
            leaf for key, item in value.items() for leaf in shape(item, f"{path}.{key if key.isidentifier() else '*'}")
        }
    if isinstance(value, list):
        return {leaf for item in value for leaf in shape(item, f"{path}[]")} or {f"{path}[]"}
    return {f"{path} {type(value).__name__.replace('NoneType', 'null')}"}


def test_the_json(tmp_path):
    printed("demo site", tmp_path)
    # The very same file would be a duplicate, which has fewer fields than a quarantined delivery.
    with (tmp_path / "site/sender/2025-01.csv").open("a") as again:
        again.write("\n")
    text = ""
    for line in COMMANDS:
        fields = sorted(shape(json.loads(printed(f"{line} --json", tmp_path / "site"))))
        text += f"== icelock {line}\n" + "".join(f"{field}\n" for field in fields)
    assert_unchanged("json.txt", text)


def is_within(then, now):
    """A later release may add fields."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and is_within(item, now[key]) for key, item in then.items())
    if isinstance(then, list):
        return isinstance(now, list) and len(then) == len(now) and all(map(is_within, then, now))
    return then == now


@pytest.mark.parametrize("archive", sorted(PROMISES.glob("site-*.tar.gz")), ids=lambda path: path.name)
def test_a_released_site_opens_whole(archive, tmp_path):
    subprocess.run(["tar", "-xpzf", archive, "--no-same-owner"], cwd=tmp_path, check=True)
    unshare = [shutil.which("unshare") or lacking("unshare"), "--map-root-user", "--mount", "sh", "-c"]

    def run(line, site="site"):
        # Iceberg stores absolute paths.
        script = f'mount --bind "$0" /srv && cd /srv/{site} && exec "$@"'
        ran = subprocess.run(
            [*unshare, script, tmp_path, BINARY, *line.split(), "--json"], env=ENVIRONMENT, capture_output=True
        )
        assert ran.returncode == 0, (line, ran.stderr.decode())
        return json.loads(ran.stdout)

    run("init")
    for line, then in json.loads((tmp_path / "answers.json").read_text()).items():
        now = run(line)
        assert is_within(then, now[: len(then)] if line == "audit search" else now), line
    run("audit verify --checkpoint ../checkpoint.txt")
    for signed in ["outbox/health-board", "../report", *(f"../{path.name}" for path in tmp_path.glob("evidence*"))]:
        run(f"verify {signed} --signer keys/site.1.pub")
    assert run("backup ../backup --verify")["audit"]["verified"]
    assert run("restore ../backup ../restored --key people/auditor")["audit"]["verified"]

    assert [request["state"] for request in run("ingest")] == ["pending"]
    digest = run("show I-6")["digest"]
    assert run(f"approve I-6 --digest {digest} {BY}reviewer1")["state"] == "published"
    metric_file = tmp_path / "site/metrics/ward_activity.yaml"
    if "unit:" not in metric_file.read_text():
        # The upgrade step.
        metric_file.write_text(metric_file.read_text().replace("min_units: 10", "min_units: 10\n  unit: row"))
    export = run("export admissions --by ward --to health-board --purpose planning --key people/analyst")
    assert export["state"] == "pending"
    run("table maintain --keep 0s")
    assert run("table list")[0]["rows"] == 2400
    assert run("audit verify")["verified"]
