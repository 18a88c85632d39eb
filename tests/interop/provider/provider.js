// A real OpenID provider on a free port of this machine. It takes any name with any password, and prints its address.
import { createServer } from "node:http";
import Provider from "oidc-provider";

const [redirect, secret] = process.argv.slice(2);
const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [{ client_id: "icelock", client_secret: secret, redirect_uris: [redirect] }],
    pkce: { required: () => true },
  });
  server.on("request", provider.callback());
  console.log(issuer);
});
