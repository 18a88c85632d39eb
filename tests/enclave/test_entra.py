"""Signing in through a provider that sends no `email_verified`."""

import pytest
import requests
from cryptography.hazmat.primitives.asymmetric import rsa
from entra import Entra

ADDRESS = "reviewer1@enclave.example"
OBJECT = "5f0c1a9e-7d24-4b63-8e1f-2c9a7b3d4e60"
GUEST = {"idp": "https://partner.example/saml"}
# For each claim: the person's value, the accounts that are that person, and those that only say so.
CASES = {
    "email": (
        ADDRESS,
        [{"email": ADDRESS, "xms_edov": True}],
        [
            {"email": ADDRESS},
            {"email": ADDRESS, "xms_edov": False},
            {"email": ADDRESS, "xms_edov": True, "email_verified": False},
            {"email": "other@enclave.example", "xms_edov": True},
        ],
    ),
    "preferred_username": (ADDRESS, [{"preferred_username": ADDRESS}], [GUEST | {"preferred_username": ADDRESS}]),
    "oid": (OBJECT, [{"oid": OBJECT}, GUEST | {"oid": OBJECT}], [{"oid": "another", "preferred_username": OBJECT}]),
}


@pytest.mark.parametrize("claim", CASES)
def test_only_what_the_tenant_vouches_for_signs_someone_in(site, claim):
    value, genuine, others = CASES[claim]
    with Entra() as entra:
        site.settings["console"] = {"oidc": {"issuer": entra.issuer, "client_id": "icelock", "claim": claim}}
        site.settings["people"]["reviewer1"]["oidc"] = value
        site.init().serve()
        url = (site.root / "state/console.url").read_text()

        def sign_in(account):
            entra.account = account
            with requests.Session() as browser:
                return browser.get(f"{url}/sign-in/oidc", timeout=60)

        for account in genuine:
            page = sign_in(account)
            assert page.status_code == 200 and "reviewer1" in page.text, account
        for account in others:
            assert sign_in(account).status_code == 401, account
    assert len(site.run("audit", "search", "--event", "signed_in")) == len(genuine)


def test_what_providers_vary_in_signs_someone_in_or_names_the_cause(site):
    with Entra() as entra:
        site.settings["console"] = {"oidc": {"issuer": entra.issuer, "client_id": "icelock", "claim": "oid"}}
        site.settings["people"]["reviewer1"]["oidc"] = "7"
        site.init().serve()
        url = (site.root / "state/console.url").read_text()

        def sign_in():
            with requests.Session() as browser:
                return browser.get(f"{url}/sign-in/oidc", timeout=60)

        entra.account = {"oid": "7", "email_verified": "true", "updated_at": "2026-01-02T03:04:05Z"}
        entra.other_keys = [rsa.generate_private_key(65537, 2048)]
        del entra.header["kid"]
        page = sign_in()
        assert page.status_code == 200 and "reviewer1" in page.text

        entra.left_out = ["iat"]
        page = sign_in()
        assert page.status_code != 200 and "missing field" in page.text and "iat" in page.text, page.text

        entra.left_out = []
        entra.key = rsa.generate_private_key(65537, 1024)
        page = sign_in()
        assert page.status_code == 401 and "fewer than 2048 bits" in page.text, page.text
    assert len(site.run("audit", "search", "--event", "signed_in")) == 1
