"""Files that partners sign with their own tools, without a manifest."""

import hashlib
import shutil
import subprocess

import pytest
from conftest import Site, lacking
from partner_site import csv, messages, orders
from partner_tools import Authority, call, ssh_agent, ssh_keygen, ssh_sign

PAST = ("-startdate", "20200101000000Z", "-enddate", "20210101000000Z")
SUBJECT = "CN=feeds,O=Partner"


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path / "ca")


def openpgp(algorithm, *flags, subkey=None):
    def declare(gate, gpg, ca):
        for name in ["partner", "stranger"]:
            gpg.generate(name, algorithm, "cert" if subkey else "sign")
            if subkey:
                gpg.add_subkey(name, subkey, "sign")
        gate.set_key(gpg.public("partner", *flags[:1]))
        return ".asc" if "--armor" in flags else ".sig", lambda name, content: gpg.sign(name, content, *flags)

    return declare


def x509(key, *flags, by_ca=False, is_bare=False):
    def declare(gate, gpg, ca):
        names = {"partner": "feeds", "stranger": "payroll"}
        certificates = [ca.issue(name, key) for name in names.values()]
        gate.set_key(ca.read("ca.pem") if by_ca else certificates[0], subject=SUBJECT if by_ca else None)
        if is_bare:
            return ".sig", lambda name, content: ca.sign_digest(names[name], content)
        return ".p7s", lambda name, content: ca.sign_cms(names[name], content, *flags)

    return declare


def openssh(*kind):
    def declare(gate, gpg, ca):
        gate.set_key(ssh_keygen(gate.root / "partner.ssh", *kind))
        ssh_keygen(gate.root / "stranger.ssh", *kind)
        return ".sig", lambda name, content: ssh_sign(gate.root / f"{name}.ssh", content)

    return declare


KINDS = {
    "OpenPGP RSA": openpgp("rsa2048", "--armor"),
    "OpenPGP ECDSA": openpgp("nistp384"),
    "OpenPGP Ed25519 over text": openpgp("ed25519", "--armor", "--textmode"),
    "OpenPGP subkey": openpgp("ed25519", subkey="nistp256/ecdsa"),
    "CMS RSA": x509(["rsa:2048"]),
    "CMS by a CA": x509(Authority.P256, by_ca=True),
    "CMS as PEM over text": x509(Authority.P256, "-outform", "PEM"),
    "dgst RSA": x509(["rsa:2048"], is_bare=True),
    "dgst ECDSA": x509(Authority.P256, is_bare=True),
    "OpenSSH RSA": openssh("rsa", "-b", "2048"),
    "OpenSSH ECDSA": openssh("ecdsa", "-b", "384"),
    "OpenSSH Ed25519": openssh("ed25519"),
}


@pytest.mark.parametrize("kind", ["OpenPGP RSA", "CMS as PEM over text", "OpenSSH Ed25519"])
def test_keys_and_signatures_may_be_pasted_from_mail(gate, gpg, ca, kind):
    def pasted(text):
        return b"\xef\xbb\xbf" + text.replace(b"\n", b" \r\n")

    suffix, sign = KINDS[kind](gate, gpg, ca)
    gate.set_key(pasted((gate.root / "keys/partner.pub").read_bytes()))
    gate.configure()
    files = {"orders.csv": orders(), f"orders.csv{suffix}": pasted(sign("partner", orders()))}
    request = gate.receive(files)
    gate.approve(request)
    assert gate.evidence(request)[1]["signed_by"].startswith("partner, ")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_taken_and_its_forgeries_are_refused(gate, gpg, ca, kind):
    suffix, sign = KINDS[kind](gate, gpg, ca)
    gate.configure()
    content = orders()
    signature = sign("partner", content)
    # A bare signature does not name its key, so a wrong key and a changed file look alike.
    changed = "changed after signing"
    unknown = "no known key" if kind.startswith("dgst") else "unknown key"

    gate.refuses({"orders.csv": content.replace(b"10", b"11"), f"orders.csv{suffix}": signature}, changed)
    gate.refuses({"orders.csv": content[:-8], f"orders.csv{suffix}": signature}, changed)
    gate.refuses({"orders.csv": content, f"orders.csv{suffix}": signature[: len(signature) // 2]}, "signature")
    gate.refuses({"orders.csv": content, f"orders.csv{suffix}": sign("stranger", content)}, unknown)

    request = gate.receive({"orders.csv": content, f"orders.csv{suffix}": signature})
    assert (request["by"], request["feed"], request["label"], request["rows"]) == ("partner", "orders", "INTERNAL", 3)
    gate.approve(request)
    assert gate.rows() == [(1, 10, "plain"), (2, 20, "plain"), (3, 30, "plain")]

    replay = gate.receive({"renamed.csv": content, f"renamed.csv{suffix}": signature}, "duplicate")
    assert f"the same file as {request['id']}" in messages(replay, "warning")

    folder, evidence = gate.evidence(request)
    assert evidence["signed_by"].startswith("partner, ")
    assert (folder / "manifest.signature").read_bytes() == signature

    # The same key can sign a manifest.
    manifest = csv("# Feed: orders", "# Sequence: 1", f"{hashlib.sha256(orders(4)).hexdigest()}  more.csv")
    listed = gate.receive({"more.csv": orders(4), "1.sha256": manifest, f"1.sha256{suffix}": sign("partner", manifest)})
    assert gate.evidence(listed)[1]["signed_by"] == evidence["signed_by"]
    gate.verify()


def test_an_expired_or_revoked_openpgp_key_is_refused(gate, gpg):
    gpg.generate("old", expires="1y", at="20200101")
    gate.set_key(gpg.public("old"))
    gate.configure()
    gate.refuses({"orders.csv": orders(), "orders.csv.sig": gpg.sign("old", orders(), at="20200601")}, "expired")

    gpg.generate("partner")
    gate.set_key(gpg.public("partner"))
    gate.configure()
    waiting = gate.receive({"orders.csv": orders(), "orders.csv.sig": gpg.sign("partner", orders())})
    late = gpg.sign("partner", orders(4))
    gpg.revoke("partner")
    gate.set_key(gpg.public("partner"))
    gate.configure()
    gate.refuses({"orders.csv": orders(4), "orders.csv.sig": late}, "revoked")
    assert (
        "revoked"
        in gate.run("approve", waiting["id"], "--key", "reviewer1", "--reason", "fine", status=1)["blocked_on"]
    )


def test_a_new_subkey_needs_review_and_a_revoked_one_stops_at_once(gate, gpg):
    gpg.generate("partner", usage="cert")
    gpg.add_subkey("partner", "ed25519", "sign")
    gate.set_key(gpg.public("partner"))
    gate.settings["review"] = {"policy_changes": True}
    gate.configure()
    by_first = gpg.sign("partner", orders())

    gpg.revoke_subkey("partner", 1)
    gpg.add_subkey("partner", "ed25519", "sign")
    gate.set_key(gpg.public("partner"))
    gate.configure()
    gate.refuses({"orders.csv": orders(), "orders.csv.sig": by_first}, "revoked")
    early = gate.refuses({"orders.csv": orders(), "orders.csv.sig": gpg.sign("partner", orders())}, "key")

    gate.approve_edit()
    (again,) = gate.run("recheck", early["id"])
    assert (again["state"], again["by"]) == ("pending", "partner")


@pytest.mark.parametrize("by_ca", [True, False])
def test_an_expired_or_revoked_certificate_is_refused(gate, ca, by_ca):
    def declare(certificate, **more):
        gate.set_key(ca.read("ca.pem") if by_ca else certificate, subject=SUBJECT if by_ca else None, **more)
        gate.configure()

    declare(ca.issue("feeds", period=PAST))
    gate.refuses({"orders.csv": orders(), "orders.csv.p7s": ca.sign_cms("feeds", orders())}, "expired")

    # A CRL is checked against its issuer's certificate, which follows the signer's own.
    chain = ca.issue("feeds") + ca.read("ca.pem")
    (gate.root / "keys/partner.crl").write_bytes(ca.crl())
    declare(chain, crl="keys/partner.crl")
    waiting = gate.receive({"orders.csv": orders(), "orders.csv.p7s": ca.sign_cms("feeds", orders())})

    (gate.root / "keys/partner.crl").write_bytes(ca.run("ca", "-config", "ca.cnf", "-gencrl", "-crldays", 2))
    assert "the CRL for partner is out of date from" in gate.text("doctor")

    ca.revoke("feeds")
    (gate.root / "keys/partner.crl").write_bytes(ca.crl())
    gate.refuses({"orders.csv": orders(4), "orders.csv.p7s": ca.sign_cms("feeds", orders(4))}, "revoked")
    assert (
        "revoked"
        in gate.run("approve", waiting["id"], "--key", "reviewer1", "--reason", "fine", status=1)["blocked_on"]
    )


def test_another_ca_cannot_issue_the_same_subject(gate, ca, tmp_path):
    gate.set_key(ca.read("ca.pem"), subject=SUBJECT)
    gate.configure()
    impostor = Authority(tmp_path / "impostor")
    impostor.issue("feeds")
    request = gate.receive(
        {"orders.csv": orders(), "orders.csv.p7s": impostor.sign_cms("feeds", orders())}, "quarantined"
    )
    assert request["feed"] is None


@pytest.mark.parametrize("ending, cause", [('until = "2020-01-01"', "expired"), ("revoked = true", "revoked")])
def test_an_openssh_key_ends_as_the_configuration_says(gate, ending, cause):
    gate.set_key(ssh_keygen(gate.root / "rsa", "rsa", "-b", "2048"))
    gate.configure()
    settings = gate.root / "icelock.toml"
    ended = f'keys = [{{ file = "keys/partner.pub", {ending} }}]'
    settings.write_text(settings.read_text().replace('key = "keys/partner.pub"', ended))
    gate.refuses({"orders.csv": orders(), "orders.csv.sig": ssh_sign(gate.root / "rsa", orders())}, cause)


def test_weak_algorithms_are_refused_by_name(gate, gpg, ca):
    gpg.generate("small", "rsa1024")
    small_keys = [
        gpg.public("small"),
        ca.issue("small", ["rsa:1024"]),
        ssh_keygen(gate.root / "s", "rsa", "-b", "1024"),
    ]
    for key in small_keys:
        gate.set_key(key)
        assert "RSA of 1024 bits" in gate.configure(status=2)

    gate.set_key(gpg.public(gpg.generate("partner", "rsa2048")))
    gate.configure()
    gate.refuses({"a.csv": orders(), "a.csv.sig": gpg.sign("partner", orders(), "--digest-algo", "SHA1")}, "SHA-1")
    gate.set_key(ca.issue("feeds", ["rsa:2048"]))
    gate.configure()
    cms = ca.sign_cms("feeds", orders(), "-binary", "-outform", "DER", "-md", "sha1")
    gate.refuses({"a.csv": orders(), "a.csv.p7s": cms}, "SHA-1")
    gate.refuses({"a.csv": orders(), "a.csv.sig": ca.sign_digest("feeds", orders(), "-sha1")}, "SHA-1")


def test_the_name_chooses_the_feed_and_gives_its_number_or_date(gate):
    daily = gate.feed | {"table": "sales.daily", "match": "daily_{date}.csv"}
    gate.settings["feeds"]["daily"] = daily
    gate.configure(match="orders_{sequence}.*")

    request = gate.send(orders(), "ORDERS_0002.csv")
    assert (request["feed"], request["sequence"]) == ("orders", 2)
    assert "gap at sequence 1" in messages(request, "warning")
    assert "already used" in messages(gate.send(orders(4), "orders_2.csv", "quarantined"))

    assert gate.send(orders(7), "daily_2026-03-02.csv")["date"] == "2026-03-02"
    assert "is before that of" in messages(gate.send(orders(10), "daily_20260301.csv"), "warning")

    stray = gate.send(orders(13), "weekly.csv", "quarantined")
    assert "fits the `match` of none" in messages(stray)
    daily["match"] = "*ly*"
    gate.configure()
    assert [again["feed"] for again in gate.run("recheck", stray["id"])] == ["daily"]
    gate.verify()


def test_a_file_and_its_signature_may_come_in_any_order_and_in_pieces(gate):
    gate.settings["inbox"]["quiet_time"] = "1h"
    gate.configure()
    files = gate.signed("orders.csv", orders()) | {"orders.csv.md5": hashlib.md5(orders()).hexdigest().encode()}
    for part in [{"orders.csv.sig": files["orders.csv.sig"]}, {"orders.csv": orders()[:20]}]:
        gate.put(part)
        assert gate.run("ingest") == []
    assert gate.receive(files)["rows"] == 3


def test_a_kill_at_any_write_makes_one_delivery_of_a_signed_file(gate):
    gate.configure()
    gate.put(gate.signed("orders.csv", orders()))
    for point in gate.each_kill("ingest"):
        gate.run("ingest")
        assert [request["state"] for request in gate.run("list")] == ["pending"], point
        assert gate.inbox() == [], point
        gate.verify()


def test_a_signed_file_is_verified_without_a_site(gpg, tmp_path):
    (tmp_path / "key.asc").write_bytes(gpg.public(gpg.generate("partner"), "--armor"))
    (tmp_path / "orders.csv.asc").write_bytes(gpg.sign("partner", orders(), "--armor"))
    for content, status in [(orders(), 0), (orders(2), 1)]:
        (tmp_path / "orders.csv").write_bytes(content)
        Site(tmp_path).run("verify", "orders.csv", "--signer", "key.asc", status=status)


@pytest.mark.parametrize("kind", [("rsa", "-b", "2048"), ("ecdsa",)], ids=["RSA", "ECDSA"])
def test_a_reviewer_signs_with_another_openssh_key(gate, kind):
    (gate.root / "reviewer1").unlink()
    (gate.root / "keys/reviewer1.pub").write_bytes(ssh_keygen(gate.root / "reviewer1", *kind))
    gate.configure()
    request = gate.approve(gate.send(orders()))
    assert gate.evidence(request)[1]["approvers"] == ["reviewer1"]
    gate.verify()


def test_a_reviewer_signs_with_a_smart_card_through_the_agent(gate, tmp_path):
    module = "/usr/lib/softhsm/libsofthsm2.so"
    if not shutil.which("softhsm2-util"):
        lacking("softhsm2")
    (tmp_path / "tokens").mkdir()
    (tmp_path / "softhsm.conf").write_text(f"directories.tokendir = {tmp_path}/tokens\n")
    (tmp_path / "pin").write_text("#!/bin/sh\necho 1234\n")
    (tmp_path / "pin").chmod(0o700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOFTHSM2_CONF", str(tmp_path / "softhsm.conf"))
        call("openssl", "genpkey", "-algorithm", "RSA", "-out", tmp_path / "card.pem")
        card = ["--label", "card", "--pin", "1234"]
        call("softhsm2-util", "--init-token", "--free", *card, "--so-pin", "5678")
        call("softhsm2-util", "--import", tmp_path / "card.pem", "--token", "card", *card, "--id", "01")
        (tmp_path / "card.pem").unlink()
        with ssh_agent("-P", "/usr/lib/*") as environment:
            asking = {"SSH_ASKPASS": str(tmp_path / "pin"), "SSH_ASKPASS_REQUIRE": "force"}
            call("ssh-add", "-s", module, env=environment | asking, stdin=subprocess.DEVNULL)
            (gate.root / "keys/reviewer1.pub").write_bytes(call("ssh-add", "-L", env=environment))
            gate.configure()
            request = gate.send(orders())
            words = ["approve", request["id"], "--key", "keys/reviewer1.pub", "--reason", "fine"]
            assert "is published" in gate.text(*words, SSH_AUTH_SOCK=environment["SSH_AUTH_SOCK"])
    gate.verify()


def test_leaving_a_higher_feed_does_not_send_its_files_to_a_lower_one(gate):
    gate.settings["review"] = {"policy_changes": True}
    higher = {"table": "hr.pay", "match": "pay_*", "label": "RESTRICTED", "default_label": "RESTRICTED"}
    gate.settings["feeds"]["pay"] = gate.feed | higher
    gate.configure()
    del gate.settings["feeds"]["pay"]
    gate.configure()
    assert "no `default_label`" in messages(gate.send(orders(), "pay_1.csv", "quarantined"))
    gate.approve_edit()
    assert gate.send(orders(4))["feed"] == "orders"


def test_a_crl_must_be_from_the_ca_that_issued_the_certificate(gate, ca, tmp_path):
    impostor = Authority(tmp_path / "impostor")
    (gate.root / "keys/partner.crl").write_bytes(impostor.crl())
    for appended in [b"", impostor.read("ca.pem")]:
        gate.set_key(ca.issue("feeds") + appended, crl="keys/partner.crl")
        assert "is not signed by a CA in the key's file" in gate.configure(status=2)


@pytest.mark.parametrize("first", ["ORDERS.CSV", "ORDERS.CSV.SIG"])
def test_a_half_that_was_set_aside_is_found_by_the_other(gate, first):
    gate.configure()
    files = {"ORDERS.CSV": orders(), "ORDERS.CSV.SIG": ssh_sign(gate.root / "partner", orders())}
    for lone in [{"other.csv": orders(4)}, {"other.csv.sig": files["ORDERS.CSV.SIG"]}, {first: files.pop(first)}]:
        gate.put(lone)
        assert (gate.run("ingest"), gate.inbox()) == ([], [])
    gate.approve(gate.receive(files))
    assert len(gate.rows()) == 3
    gate.verify()
