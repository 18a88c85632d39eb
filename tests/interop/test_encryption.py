"""Deliveries that GnuPG and age have encrypted, and releases that they decrypt."""

import pytest
from conftest import Site
from partner_site import FORBIDDEN, PartnerSite, csv, orders
from partner_tools import age_encrypt, age_keygen, call


@pytest.fixture
def keyed(gate, gpg):
    """The partner signs with GnuPG, and the site can decrypt what either tool has encrypted."""
    for name in ["site", "elsewhere"]:
        gpg.generate(name, usage="cert")
        gpg.add_subkey(name, "cv25519", "encr")
    (gate.root / "site.asc").write_bytes(gpg.secret("site"))
    gate.recipient = age_keygen(gate.root / "site.age")
    gate.settings["decryption"] = {"keys": ["site.asc", "site.age"]}
    gate.set_key(gpg.public(gpg.generate("partner")))
    gpg.generate("stranger")
    gate.configure()
    return gate


def signed_inside(*flags, name="orders.csv.gpg"):
    return lambda gate, gpg, signer, content: {name: gpg.encrypt("site", content, *flags, signer=signer)}


def signed_outside(encrypt, name):
    def files(gate, gpg, signer, content):
        encrypted = encrypt(gate, gpg, content)
        return {name: encrypted, f"{name}.sig": gpg.sign(signer, encrypted)}

    return files


def content_signed_beside(gate, gpg, signer, content):
    signature = gpg.sign(signer, content, "--armor")
    return {"orders.csv.age": age_encrypt(gate.recipient, content, "--armor"), "orders.csv.asc": signature}


def signed_and_then_encrypted(gate, gpg, signer, content):
    signed = gpg.run("--local-user", f"<{signer}@example.org>", "--sign", input=content)
    return {"orders.csv.gpg.age": age_encrypt(gate.recipient, signed)}


FORMS = {
    "gpg": signed_inside(),
    "gpg with armour": signed_inside("--armor", name="orders.csv.asc"),
    "gpg with bzip2, to a hidden key": signed_inside("--compress-algo", "bzip2", "--throw-keyids"),
    "gpg signed outside": signed_outside(lambda gate, gpg, content: gpg.encrypt("site", content), "orders.csv.pgp"),
    "age signed outside": signed_outside(lambda gate, gpg, content: age_encrypt(gate.recipient, content), "a.csv.age"),
    "age signed beside": content_signed_beside,
    "gpg inside age": signed_and_then_encrypted,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_opened_and_its_damaged_twins_are_refused(keyed, gpg, form):
    content = orders(count=2000)
    files = FORMS[form](keyed, gpg, "partner", content)
    name, encrypted = next(iter(files.items()))
    place = len(encrypted) * 3 // 4
    changed = encrypted[:place] + (b"A" if encrypted[place] != ord("A") else b"B") + encrypted[place + 1 :]

    keyed.refuses(files | {name: changed}, "changed")
    keyed.refuses(files | {name: encrypted[:place]}, "changed")
    keyed.refuses(FORMS[form](keyed, gpg, "stranger", content), "unknown key")
    assert not keyed.vault_has(content)

    request = keyed.approve(keyed.receive(files))
    assert (request["by"], len(keyed.rows())) == ("partner", 2000)
    assert keyed.vault_has(encrypted) and keyed.vault_has(content)
    keyed.receive(files, "duplicate")
    keyed.receive(FORMS[form](keyed, gpg, "partner", content), "duplicate")

    assert keyed.evidence(request)[1]["signed_by"].startswith("partner, ")
    assert keyed.run("rescan")["matching"] == []
    (traced,) = keyed.run("trace", "sales.orders", "--where", "id=7")["deliveries"]
    assert traced["rows"][0]["line"] == 8
    keyed.verify()


def test_gnupg_verifies_the_signature_that_the_evidence_keeps(keyed, gpg):
    request = keyed.receive({"orders.csv.gpg": gpg.encrypt("site", orders(), signer="partner")})
    folder, _ = keyed.evidence(request)
    gpg.run("--verify", folder / "manifest.signature", "-", input=orders())


def test_a_file_for_another_key_is_kept_until_the_site_has_that_key(keyed, gpg):
    refused = keyed.refuses({"orders.csv.gpg": gpg.encrypt("elsewhere", orders(), signer="partner")}, "encrypted to")
    other_age = age_encrypt(age_keygen(keyed.root / "other.age"), orders(4))
    outside = keyed.refuses({"more.csv.age": other_age, "more.csv.age.sig": gpg.sign("partner", other_age)}, "key")

    (keyed.root / "other.asc").write_bytes(gpg.secret("elsewhere"))
    keyed.settings["decryption"]["keys"] += ["other.asc", "other.age"]
    keyed.configure()
    for request in [refused, outside]:
        assert [again["state"] for again in keyed.run("recheck", request["id"])] == ["pending"]
    keyed.verify()


def test_encryption_alone_is_no_signature_and_hides_nothing_from_the_scan(keyed, gpg):
    keyed.refuses({"orders.csv.gpg": gpg.encrypt("site", orders())}, "not signed")
    bad = orders().replace(b"plain", FORBIDDEN.encode())
    request = keyed.receive({"orders.csv.gpg": gpg.encrypt("site", bad, signer="partner")}, "quarantined")
    assert request["findings"][0]["check"] == "scan"

    bomb = gpg.encrypt("site", bytes(3 << 20), signer="stranger")
    keyed.settings["limits"] = {"file_size": "1MiB"}
    keyed.configure()
    keyed.refuses({"orders.csv.gpg": bomb}, "larger than")


def test_an_rsa_key_with_a_passphrase(gate, gpg):
    gpg.generate("site", "rsa2048", "encr", passphrase="open sesame")
    (gate.root / "site.asc").write_bytes(gpg.secret("site", passphrase="open sesame"))
    gate.settings["decryption"] = {"keys": ["site.asc"]}
    assert "passphrase" in gate.configure(status=2)

    (gate.root / "passphrase").write_bytes(b"open sesame\r\n")
    gate.settings["decryption"]["passphrase_file"] = "passphrase"
    gate.configure()
    files = {"a.csv.gpg": gpg.encrypt("site", orders()), "b.csv": orders(4)}
    assert gate.receive(gate.with_manifest(files, "Rows: 6"))["rows"] == 6
    assert gate.holders_of("PRIVATE KEY BLOCK") == []


@pytest.mark.parametrize("form", ["gpg", "age signed outside"])
def test_a_purge_takes_both_the_encrypted_file_and_its_content(keyed, gpg, form):
    content = csv("id,amount,note", "1,10,spilled-word")
    files = FORMS[form](keyed, gpg, "partner", content)
    keyed.change("purge", keyed.approve(keyed.receive(files))["id"])
    keyed.receive(files, "duplicate")
    assert not keyed.vault_has(next(iter(files.values())))
    assert keyed.holders_of("spilled-word") == []
    keyed.verify()


@pytest.mark.parametrize("form", ["gpg", "age signed outside"])
def test_a_kill_at_any_write_leaves_no_content_unaccounted_for(keyed, gpg, form):
    keyed.put(FORMS[form](keyed, gpg, "partner", orders()))
    for point in keyed.each_kill("ingest"):
        keyed.run("ingest")
        assert [request["state"] for request in keyed.run("list")] == ["pending"], point
        assert keyed.inbox() == [], point
        keyed.verify()


def encrypt_releases(gate, key):
    (gate.root / "keys/recipient").write_bytes(key)
    gate.settings["destinations"]["out"] |= {"encrypt_to": ["keys/recipient"], "raw_tables": True}
    gate.configure()


@pytest.mark.parametrize("tool", ["gpg", "age"])
def test_the_recipient_decrypts_a_release_to_a_plain_one(gate, gpg, tmp_path, tool):
    if tool == "gpg":
        gpg.generate("recipient", "rsa2048", "encr")
        encrypt_releases(gate, gpg.public("recipient", "--armor"))
    else:
        encrypt_releases(gate, age_keygen(tmp_path / "identity").encode())
    gate.approve(gate.send(orders()))
    files = gate.release("feed", "receipt", "orders")
    assert not any(b"published" in content for content in files.values())
    gate.run("verify", "outbox/out", "--signer", "keys/site.pub")

    (tmp_path / "opened").mkdir()
    for name, content in files.items():
        if name.endswith(f".{tool}"):
            decrypt = (
                gpg.run
                if tool == "gpg"
                else lambda *words, **more: call("age", *words, "-i", tmp_path / "identity", **more)
            )
            (tmp_path / "opened" / name.removesuffix(f".{tool}")).write_bytes(decrypt("--decrypt", input=content))
    assert "published" in (tmp_path / "opened/out-000001.csv").read_text()
    assert Site(tmp_path).run("verify", "opened", "--signer", gate.root / "keys/site.pub")["unlisted"] == []
    gate.evidence({"id": "E-1"})
    gate.verify()


def test_a_kill_at_any_write_releases_one_set_of_encrypted_files(gate, tmp_path):
    encrypt_releases(gate, age_keygen(tmp_path / "identity").encode())
    asked = gate.run("feed", "receipt", "orders", "--to", "out", "--key", "auditor")
    words = ["approve", asked["id"], "--key", "reviewer1", "--reason", "fine"]
    for point in gate.each_kill(*words):
        gate.attempt(*words)
        assert gate.run("show", asked["id"])["state"] == "released", point
        assert gate.run("verify", "outbox/out", "--signer", "keys/site.pub")["unlisted"] == [], point
        gate.verify()


def test_another_site_takes_an_encrypted_table(gate, tmp_path):
    second = PartnerSite(tmp_path / "second/site")
    encrypt_releases(gate, age_keygen(second.root / "identity").encode())
    gate.settings["destinations"]["out"]["feed"] = "orders"
    gate.configure()
    gate.approve(gate.send(orders()))
    files = gate.release("table", "export", "sales.orders")

    second.set_key((gate.root / "keys/site.pub").read_bytes())
    second.settings["decryption"] = {"keys": ["identity"]}
    second.configure()
    second.approve(second.receive(files))
    assert second.rows() == gate.rows()


def test_nothing_is_encrypted_to_a_revoked_key_or_to_one_that_awaits_review(gate, gpg):
    gate.settings["review"] = {"policy_changes": True}
    gpg.generate("recipient", usage="cert")
    gpg.add_subkey("recipient", "cv25519", "encr")
    encrypt_releases(gate, gpg.public("recipient"))
    gpg.revoke_subkey("recipient", 1)
    gpg.add_subkey("recipient", "cv25519", "encr")
    encrypt_releases(gate, gpg.public("recipient"))

    asked = gate.run("feed", "receipt", "orders", "--to", "out", "--key", "auditor")
    assert "not in force yet" in gate.attempt("approve", asked["id"], "--key", "reviewer1", "--reason", "fine").stderr
    assert list((gate.root / "outbox/out").iterdir()) == []
    gate.approve_edit()
    gate.run("ingest")
    packets = gpg.run("--list-packets", gate.root / "outbox/out/out-000001.csv.gpg").decode()
    assert gpg.fingerprints("recipient")[2][-16:] in packets

    gate.settings["destinations"]["out"]["encrypt_to"] = None
    gate.configure()
    assert "out-000002.csv.gpg" in gate.release("feed", "receipt", "orders")


def test_a_backup_has_no_decryption_key_and_is_restored_without(keyed, gpg, tmp_path):
    keyed.approve(keyed.receive({"orders.csv.gpg": gpg.encrypt("site", orders(), signer="partner")}))
    keyed.run("backup", tmp_path / "backup")
    files = [path for path in (tmp_path / "backup").rglob("*") if path.is_file()]
    assert not any(b"AGE-SECRET-KEY" in path.read_bytes() for path in files)
    restored = Site(tmp_path)
    restored.run("restore", "backup", "restored", "--key", keyed.root / "auditor")
    assert Site(tmp_path / "restored").run("audit", "verify")["verified"]
