"""What deploy/ holds, put to the tools that will read it. The bundle has only what git tracks."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tarfile
import time
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from conftest import BINARY, lacking
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
UNIT = DEPLOY / "systemd/icelock.service"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("ICELOCK_")}


def tool(name):
    return shutil.which(name) or lacking(name)


def attempt(program, *arguments, cwd=ROOT, **variables):
    command = [program if isinstance(program, Path) else tool(program), *arguments]
    return subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True, check=False)


def run(*command, **options):
    ran = attempt(*command, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def without_network(*command, **options):
    isolated = ["unshare", "--map-root-user", "--net"]
    if attempt(*isolated, "true").returncode:
        lacking("a network namespace")
    return run(*isolated, "sh", "-c", f'{tool("ip")} link set lo up && exec "$@"', "sh", *command, **options)


def keygen(path):
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
    return path


def unpacked_bundle(folder, *options):
    archive = folder / "bundle.tar"
    run(DEPLOY / "bundle", archive, "--key", keygen(folder / "release"), "--binary", BINARY, *options)
    with tarfile.open(archive) as packed:
        assert {(member.uid, member.uname, member.mode) for member in packed} == {(0, "", 0o644), (0, "", 0o755)}
    run("tar", "-xf", archive, cwd=folder)
    archive.unlink()
    (top,) = folder.glob("icelock-*")
    return top


def verify(bundle):
    """With the manual's own commands."""
    manual = (ROOT / "docs/guides/install.md").read_text()
    (commands,) = [block for block in re.findall(r"```sh\n(.*?)```", manual, re.DOTALL) if "SHA256SUMS.sig" in block]
    return attempt("bash", "-c", commands, cwd=bundle, HOME=str(bundle.parent))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    top = unpacked_bundle(tmp_path_factory.mktemp("bundle"))
    yield top
    shutil.rmtree(top)


def test_the_bundle_verifies_and_is_complete(bundle):
    assert verify(bundle).returncode == 0
    copied = re.findall(r"^COPY (.+) \S+$", (DEPLOY / "Containerfile").read_text(), re.MULTILINE)
    shared = ["man/man1/icelock.1", "man/man1/icelock-serve.1", "bash-completion/*/*", "zsh/*/_icelock", "fish/*/*"]
    installed = ["docs/guides/install.md", "deploy/systemd/*", *(f"share/{n}" for n in shared)]
    for name in [*" ".join(copied).split(), *installed]:
        assert any(path.stat().st_size for path in bundle.glob(name)), name
    assert not (bundle / "source").exists()


def test_the_bundles_binary_runs_the_demo_with_only_loopback(bundle, tmp_path):
    assert [link["ifname"] for link in json.loads(without_network(tool("ip"), "-json", "link", "show", "up"))] == ["lo"]
    without_network(bundle / "bin/icelock", "demo", tmp_path / "demo", cwd=tmp_path)
    without_network(bundle / "bin/icelock", "audit", "verify", cwd=tmp_path / "demo")


@pytest.mark.parametrize("change", ["edited", "edited and listed", "signed by another", "removed", "added"])
def test_a_tampered_bundle_fails_verification(bundle, tmp_path, change):
    shutil.copy(bundle.parent / "release.pub", tmp_path)
    top = shutil.copytree(bundle, tmp_path / "bundle", copy_function=os.link)
    name = "deploy/systemd/icelock.service"

    def replace(path, text):
        # The files are hard links to those of the sound bundle.
        path.unlink()
        path.write_text(text)

    if change == "removed":
        (top / name).unlink()
    elif change == "added":
        (top / "deploy/kubernetes/more.yaml").write_text("")
    else:
        listed = run("sha256sum", name, cwd=top)
        replace(top / name, UNIT.read_text().replace("User=icelock", "User=root"))
        if change != "edited":
            manifest = top / "SHA256SUMS"
            replace(manifest, manifest.read_text().replace(listed, run("sha256sum", name, cwd=top)))
        if change == "signed by another":
            (top / "SHA256SUMS.sig").unlink()
            run("ssh-keygen", "-Y", "sign", "-n", "file", "-f", keygen(tmp_path / "another"), top / "SHA256SUMS")

    ran = verify(top)
    shutil.rmtree(top)
    complaint = {"edited": f"{name}: FAILED", "removed": f"{name}: FAILED open", "added": "more.yaml"}
    assert ran.returncode != 0
    assert complaint.get(change, "Could not verify signature") in ran.stdout + ran.stderr


def test_a_bundle_that_cannot_be_signed_is_not_written(tmp_path):
    (tmp_path / "key").write_text("not a key")
    ran = attempt(DEPLOY / "bundle", tmp_path / "bundle.tar", "--key", tmp_path / "key", "--binary", BINARY)
    assert ran.returncode == 1 and "error: `ssh-keygen" in ran.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["key"]


def test_the_sbom_is_cyclonedx_and_names_what_is_linked(bundle):
    text = (bundle / "sbom.cdx.json").read_text()
    validator = JsonStrictValidator(SchemaVersion.V1_6)
    assert validator.validate_str(text) is None
    assert validator.validate_str(text.replace('"purl"', '"purll"', 1)) is not None

    sbom = json.loads(text)
    program, components = sbom["metadata"]["component"], sbom["components"]
    assert f"{program['hashes'][0]['content']}  bin/icelock\n" in (bundle / "SHA256SUMS").read_text()
    used = {reference for entry in sbom["dependencies"] for reference in entry["dependsOn"]}
    assert sorted(used) == sorted(component["bom-ref"] for component in components)
    names = {component["name"] for component in components}
    assert {"iceberg", "yara-x", "sqlite", "rust-std"} <= names
    assert not {"cc", "serde_derive", "syn", "windows-sys", "libfuzzer-sys"} & names

    # Panic messages name the source files of whatever was compiled in.
    paths = run("grep", "-aoE", r"/registry/src/[^/]+/[A-Za-z0-9_.+-]+/", BINARY, LC_ALL="C")
    compiled = {path.split("/")[-2] for path in paths.split()}
    assert len(compiled) > 100
    assert compiled - {f"{component['name']}-{component['version']}" for component in components} == set()

    notices = (bundle / "THIRD-PARTY-NOTICES.txt").read_text()
    assert all(f"\n{c['bom-ref']}: " in notices for c in components if c.get("purl", "").startswith("pkg:cargo/"))
    assert "The Apache Software Foundation" in notices
    assert not re.search(r'://|"/', text)
    assert not any(f"{folder}/" in notices for folder in [ROOT, Path.home()])


def test_the_sources_resolve_with_no_network_and_no_cache(tmp_path):
    top = unpacked_bundle(tmp_path, "--with-sources")
    assert verify(top).returncode == 0
    source = top / "source"
    command = [tool("cargo"), "metadata", "--offline", "--locked", "--all-features", "--format-version=1"]
    metadata = json.loads(without_network(*command, cwd=source, CARGO_HOME=str(tmp_path / "empty")))
    assert all(Path(package["manifest_path"]).is_relative_to(source) for package in metadata["packages"])
    assert "/" not in (source / ".cargo/config.toml").read_text()
    shutil.rmtree(top)


def test_licences_sources_and_bans():
    run("cargo", "fetch", "--locked")
    run("cargo-deny", "--locked", "--offline", "check", "licenses", "sources", "bans")


def test_systemd_accepts_the_unit_and_finds_it_hardened(bundle, tmp_path):
    def complaints(text):
        (tmp_path / UNIT.name).write_text(text.replace("/usr/local", str(bundle)))
        ran = attempt("systemd-analyze", "verify", "--man=no", tmp_path / UNIT.name)
        # An unknown key is only a warning, and this machine's own units may have some.
        return ran.returncode, [line for line in ran.stderr.splitlines() if UNIT.name in line]

    assert complaints(UNIT.read_text()) == (0, [])
    assert complaints(UNIT.read_text().replace("ProtectHome", "ProtectHouse")) != (0, [])
    # Exposure, out of 100.
    run("systemd-analyze", "security", "--offline=true", "--threshold=15", UNIT)


def setting(name):
    return re.findall(rf"^{name}=(.*)$", UNIT.read_text(), re.MULTILINE)


def system_calls(names):
    calls = {name for name in names if not name.startswith("@")}
    for group in set(names) - calls:
        listed = run("systemd-analyze", "syscall-filter", group).splitlines()[1:]
        calls |= system_calls([line.strip() for line in listed if line.strip() and "#" not in line])
    return calls


def fetch_when_up(url, process, wanted):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            with opener.open(url, timeout=60) as response:
                if re.search(wanted, text := response.read().decode()):
                    return text
        except OSError:
            pass
        time.sleep(0.2)
    pytest.fail(f"{url} never gave {wanted!r}")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The system calls of the demo and of a `serve` on its site, and the metrics of that."""
    folder = tmp_path_factory.mktemp("served")
    site, strace = folder / "site", [tool("strace"), "--follow-forks", "--summary-only", "--summary-columns=name", "-o"]
    run(*strace, folder / "demo.calls", BINARY, "demo", site)
    with (site / "icelock.toml").open("a") as settings:
        settings.write('\n[monitoring]\nledger_file = "ledger.jsonl"\n')
    run(BINARY, "init", cwd=site)
    for reviewer in ["reviewer1", "reviewer2"]:
        run(BINARY, "approve", "C-1", "--reason", "agreed", "--key", f"people/{reviewer}", cwd=site)
    assert attempt(
        BINARY, "export", "no_such", "--to", "nowhere", "--purpose", "test", "--key", "people/operator", cwd=site
    ).returncode
    with socket.create_server(("127.0.0.1", 0)) as free:
        monitor = f"127.0.0.1:{free.getsockname()[1]}"
    command = [*strace, folder / "serve.calls", BINARY, "serve", "--listen", "127.0.0.1:0", "--monitor", monitor]
    with subprocess.Popen(command, cwd=site, env=ENVIRONMENT, start_new_session=True) as process:
        try:
            for manifest in resources("Deployment"):
                for name, probe in manifest["spec"]["template"]["spec"]["containers"][0].items():
                    if name.endswith("Probe"):
                        fetch_when_up(f"http://{monitor}{probe['httpGet']['path']}", process, "")
            metrics = fetch_when_up(
                f"http://{monitor}/metrics", process, r"\nicelock_last_pass_timestamp_seconds [1-9]"
            )
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    summaries = "".join(path.read_text() for path in folder.glob("*.calls"))
    # Only the table's rows: above it, strace names any thread that ended within a call.
    return set(re.findall(r"^(\w+) *$", summaries, re.MULTILINE)) - {"syscall", "total"}, metrics


def test_the_units_filter_allows_every_call_that_icelock_makes(served):
    allowed = set()
    for line in setting("SystemCallFilter"):
        calls = system_calls(line.removeprefix("~").split())
        allowed = allowed - calls if line.startswith("~") else allowed | calls
    made, _ = served
    assert {"landlock_restrict_self", "seccomp", "inotify_add_watch", "accept4"} <= made
    # SQLite hands its journals to the database's owner only when it runs as root, which the unit never does.
    assert made - allowed <= ({"fchown"} if os.geteuid() == 0 else set())
    assert not {"mount", "ptrace", "bpf", "setuid"} & allowed


def test_the_alert_rules_fire_as_described():
    run("promtool", "check", "rules", "alerts.yml", cwd=DEPLOY / "prometheus")
    run("promtool", "test", "rules", "alerts.test.yml", cwd=DEPLOY / "prometheus")
    rules, tests = (
        yaml.safe_load((DEPLOY / "prometheus" / name).read_text()) for name in ["alerts.yml", "alerts.test.yml"]
    )
    fired = {
        check["alertname"] for test in tests["tests"] for check in test["alert_rule_test"] if "exp_alerts" in check
    }
    assert fired == {rule["alert"] for group in rules["groups"] for rule in group["rules"]}


def test_the_alert_rules_name_only_metrics_and_labels_that_are_served(served):
    _, metrics = served
    rules = (DEPLOY / "prometheus/alerts.yml").read_text()
    assert set(re.findall(r"icelock_\w+", rules)) - set(re.findall(r"^icelock_\w+", metrics, re.MULTILINE)) == set()
    for labels, name in re.findall(r"max by \(job, (.+?)\) \((icelock_\w+)", rules):
        for label in labels.split(", "):
            assert re.search(rf'^{name}{{(.*,)?{label}="', metrics, re.MULTILINE), (name, label)


def resources(*kinds):
    found = [each for path in DEPLOY.glob("kubernetes/*.yaml") for each in yaml.safe_load_all(path.read_text())]
    return [each for each in found if not kinds or each["kind"] in kinds]


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_manifests_fit_the_schemas_of_kubernetes(version):
    for resource in resources():
        assert kubernetes_validate.validate(resource, version, strict=True) == version
    (misspelt,) = resources("Deployment")
    context = misspelt["spec"]["template"]["spec"]["containers"][0]["securityContext"]
    context["readOnlyRootFileSystem"] = context.pop("readOnlyRootFilesystem")
    with pytest.raises(kubernetes_validate.ValidationError) as refused:
        kubernetes_validate.validate(misspelt, version, strict=True)
    assert "readOnlyRootFileSystem" in refused.value.message


def test_the_pods_are_restricted_and_the_network_is_closed():
    version = run(BINARY, "--version").split()[1]
    for pod in [each["spec"].get("template", each)["spec"] for each in resources("Deployment", "Pod")]:
        context, (container,) = pod["securityContext"], pod["containers"]
        assert context["runAsNonRoot"] and context["seccompProfile"] == {"type": "RuntimeDefault"}
        assert f"\nUSER {context['runAsUser']}:{context['runAsGroup']}\n" in (DEPLOY / "Containerfile").read_text()
        assert container["image"].endswith(f":{version}")
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }
        assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in pod["volumes"]}
        assert all(set(volume) <= {"name", "persistentVolumeClaim", "emptyDir", "secret"} for volume in pod["volumes"])

    policies = [policy["spec"] for policy in resources("NetworkPolicy")]
    assert {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]} in policies
    # A rule without peers, or without ports, opens them all.
    for rule in [rule for policy in policies for rule in policy.get("ingress", []) + policy.get("egress", [])]:
        assert rule["ports"] and (rule.get("from") or rule.get("to"))
