// Has the browser make a passkey or sign with one, puts its answer into the form, and sends that.
"use strict";

const form = document.querySelector("form[data-passkey]");
const toBase64 = (buffer) => btoa(String.fromCharCode(...new Uint8Array(buffer)));
const random = () => crypto.getRandomValues(new Uint8Array(32));

async function create({ host, person, site }) {
  const ES256 = -7;
  const { response } = await navigator.credentials.create({
    publicKey: {
      rp: { id: host, name: `icelock ${site}` },
      // With a fixed id, a new passkey would overwrite the one that is declared.
      user: { id: random(), name: person, displayName: person },
      challenge: random(),
      pubKeyCredParams: [{ type: "public-key", alg: ES256 }],
      authenticatorSelection: { residentKey: "required", userVerification: "required" },
    },
  });
  return { public_key: response.getPublicKey() };
}

async function sign({ host, challenge }) {
  const { response } = await navigator.credentials.get({
    publicKey: {
      rpId: host,
      challenge: Uint8Array.from(atob(challenge), (character) => character.charCodeAt(0)),
      userVerification: "required",
    },
  });
  return {
    authenticator_data: response.authenticatorData,
    client_data: response.clientDataJSON,
    signature: response.signature,
  };
}

form?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const button = form.querySelector("button");
  const problem = form.querySelector("[role=alert]");
  button.disabled = true;
  try {
    const answer = await (form.dataset.passkey === "create" ? create : sign)(form.dataset);
    for (const [name, buffer] of Object.entries(answer)) {
      form.elements[name].value = toBase64(buffer);
    }
    form.submit();
  } catch (error) {
    problem.textContent = `The browser did not use a passkey: ${error.message}`;
    problem.hidden = false;
    button.disabled = false;
  }
});
