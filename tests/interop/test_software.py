"""Software comes in with its bills of materials, as its real makers and signers write them."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import BINARY, ROOT
from file_site import osv, tarred, tree
from partner_site import FORBIDDEN, messages, zipped
from test_deploy import DEPLOY, keygen, run, tool, without_network

# A registry serves on loopback, in a network namespace that has nothing else.
MAKE_IMAGES = """
set -e
crane registry serve --address 127.0.0.1:5055 2>/dev/null &
trap 'kill $!' EXIT
registry=127.0.0.1:5055
until crane catalog $registry 2>/dev/null; do sleep 0.1; done
cosign generate-key-pair
sign='--yes --key cosign.key --use-signing-config=false --tlog-upload=false'
for name in old new unsigned; do crane append --oci-empty-base -f layer.tar -t $registry/$name:1; done
crane append --oci-empty-base -f bad.tar -t $registry/bad:1
digest=$(crane digest $registry/old:1)
cosign sign $sign --new-bundle-format=false $registry/old@$digest
cosign save $registry/old:1 --dir old
cosign sign $sign $registry/new@$digest
oras cp -r --from-plain-http --to-oci-layout $registry/new:1 new:1
crane pull --format oci $registry/unsigned:1 unsigned
crane pull --format oci $registry/bad:1 bad
crane pull $registry/unsigned:1 docker.tar
cosign sign-blob $sign --bundle layer.tar.sigstore.json layer.tar
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    (folder / "layer.tar").write_bytes(tarred({"bin/true": Path("/bin/true").read_bytes(), "etc/motd": b"hello\n"}))
    (folder / "bad.tar").write_bytes(tarred({"opt/notes.zip": zipped({"note": FORBIDDEN})}))
    tool("cosign")
    without_network("sh", "-c", MAKE_IMAGES, cwd=folder, HOME=str(folder), COSIGN_PASSWORD="")
    return folder


def test_an_image_has_its_digests_checked_and_its_layers_scanned(files, images):
    files.add_feed("images", ["oci"], executables=True)
    layout = tree(images / "unsigned")
    request = files.bring("images", {"app.tar": tarred(layout), "docker.tar": (images / "docker.tar").read_bytes()})
    assert [file["type"] for file in request["file_set"]["files"]] == ["oci", "oci"]

    layer = max(layout, key=lambda name: len(layout[name]))
    files.turns_away("images", {"app.tar": tarred(layout | {layer: layout[layer][:-1] + b"x"})}, "SHA-256")
    files.turns_away("images", {"app.tar": tarred({name: layout[name] for name in layout if name != layer})}, "lacks")
    request = files.turns_away("images", {"app.tar": tarred(tree(images / "bad"))}, "word")
    assert request["findings"][0]["file"].endswith("opt/notes.zip/note")


def test_cosign_signatures_are_verified_offline(files, images):
    shutil.copy(images / "cosign.pub", files.root / "keys")
    feed = files.add_feed("images", ["oci", "tar"], executables=True, cosign_keys=["keys/cosign.pub"])
    signed = {f"{name}.tar": tarred(tree(images / name)) for name in ["old", "new"]}
    blob = {name: (images / name).read_bytes() for name in ["layer.tar", "layer.tar.sigstore.json"]}
    files.bring("images", signed | blob)
    files.turns_away("images", {"app.tar": tarred(tree(images / "unsigned"))}, "no valid signature")
    files.turns_away("images", blob | {"layer.tar": tarred({"other": b"text"})}, "no valid signature")

    run("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-out", files.root / "other.key")
    run("openssl", "ec", "-in", files.root / "other.key", "-pubout", "-out", files.root / "keys/other.pub")
    feed["cosign_keys"] = ["keys/other.pub"]
    files.configure()
    assert messages(files.bring("images", signed, "quarantined")).count("no valid signature") == 2


def sbom_by_syft(folder, form, **versions):
    source = folder / "source"
    source.mkdir(exist_ok=True)
    (source / "requirements.txt").write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))
    options = {"HOME": str(folder), "SYFT_CHECK_FOR_APP_UPDATE": "false"}
    return without_network(tool("syft"), "scan", f"dir:{source}", "--quiet", "--output", form, **options).encode()


def changes(request):
    listed = request["file_set"]["software"]["changes"]
    return {change["name"]: (change["change"], change["version_before"], change["version"]) for change in listed}


def test_bills_of_materials_are_compared_and_looked_up_in_the_osv_feed(files, tmp_path):
    files.add_feed("osv", ["osv"])
    files.add_feed("tools", ["text"], requires=["sbom"])
    files.turns_away("tools", {"tool.txt": b"0"}, "requires a file of the type sbom")
    old = {"jinja2": "3.1.2", "six": "1.16.0", "idna": "3.7"}
    files.approve(files.bring("tools", {"sbom": sbom_by_syft(tmp_path, "cyclonedx-json", **old)}))
    records = {"a.json": osv("TEST-1", "PyPI", "Jinja2", "3.1.3"), "b.json": osv("TEST-2", "PyPI", "idna", "3.7")}
    files.approve(files.bring("osv", {"all.zip": zipped(records)}))
    assert "TEST-1" in files.attempt("rescan").stdout + files.attempt("rescan").stderr

    new = {"jinja2": "3.1.3rc1", "idna": "3.7", "rich": "13.0.0"}
    for form in ["cyclonedx-json", "cyclonedx-xml", "spdx-json", "spdx-tag-value"]:
        sbom = sbom_by_syft(tmp_path, form, **new)
        request = files.bring("tools", {"sbom": sbom})
        assert changes(request) == {
            "jinja2": ("changed", "3.1.2", "3.1.3rc1"),
            "six": ("removed", "1.16.0", ""),
            "rich": ("added", "", "13.0.0"),
        }
        assert [found["id"] for found in request["file_set"]["software"]["vulnerabilities"]] == ["TEST-1"]
        assert "the newest OSV record is from 2024-01-11" in messages(request, "warning")
    files.bring("tools", {"sbom": sbom_by_syft(tmp_path, "cyclonedx-json", **old)[:-200]}, "quarantined")


def test_two_versions_of_icelocks_own_bundle_pass_the_starter_rules(files, tmp_path):
    shutil.copy(ROOT / "site/starter/starter.yar", files.root / "rules")
    files.add_feed("icelock", ["tar"], requires=["sbom"], executables=True)
    # Without its debugging information, the binary is a fifth of the size.
    subprocess.run(["strip", "-o", tmp_path / "icelock", BINARY], check=True)
    run(DEPLOY / "bundle", tmp_path / "1.tar", "--key", keygen(tmp_path / "release"), "--binary", tmp_path / "icelock")
    bundle = (tmp_path / "1.tar").read_bytes()
    first = files.approve(files.bring("icelock", {"icelock.tar": bundle}))
    assert files.run("show", first["id"])["file_set"]["software"]["components"] > 300

    # The next version has one crate raised, under another licence.
    run("tar", "-xf", "1.tar", cwd=tmp_path)
    (top,) = tmp_path.glob("icelock-*")
    sbom = json.loads((top / "sbom.cdx.json").read_text())
    (crate,) = [component for component in sbom["components"] if component["name"] == "roaring"]
    before = crate["version"]
    crate |= {"version": "9.0.0", "purl": "pkg:cargo/roaring@9.0.0", "licenses": [{"expression": "AGPL-3.0-only"}]}
    members = {f"{top.name}/{name}": content for name, content in tree(top).items() if name != "bin/icelock"}
    members[f"{top.name}/sbom.cdx.json"] = json.dumps(sbom).encode()
    second = files.bring("icelock", {"icelock.tar": tarred(members)})
    assert changes(second) == {"roaring": ("changed", before, "9.0.0")}
    licences = second["file_set"]["software"]["licences"]
    assert {"licence": "AGPL-3.0-only", "components": 1, "change": "added"} in licences

    files.turns_away("icelock", {"icelock.tar": bundle[:100_000]}, "end a tar archive")
    key = {f"{top.name}/bin/helper": Path("/bin/true").read_bytes() + (tmp_path / "release").read_bytes()}
    files.turns_away("icelock", {"icelock.tar": tarred(members | key)}, "private_key")
