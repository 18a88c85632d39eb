"""A mock of Iceberg's REST catalog, after its OpenAPI specification, with commits that can be made to fail."""

import threading
from urllib.parse import unquote

from rest_access import OAuth, Open, Signing, Vending
from rest_tables import Tables, error
from web import Mock, Reply

# Real servers are mounted below the root.
MOUNT = "/api/catalog"
KINDS = {409: "CommitFailedException", 503: "ServiceUnavailableException"}


class Fault:
    """What becomes of one commit. Without a status, there is no answer until `end` is called."""

    def __init__(self, status=None, applies=False):
        self.status, self.applies = status, applies
        self.ended = threading.Event()
        self.commit = None

    def strike(self, commit):
        self.commit = commit
        if self.applies:
            commit()
        if not self.status:
            self.ended.wait()
        raise error(self.status or 504, KINDS.get(self.status, "CommitStateUnknownException"))

    def end(self):
        self.ended.set()

    def apply_late(self):
        """As a server does that was only slow. Returns the status that the client would have had."""
        try:
            self.commit()
        except Reply as refusal:
            return refusal.status
        return 200


class Catalog(Mock):
    def __init__(self, s3, folder, tls=None):
        super().__init__(tls)
        self.uri = self.url + MOUNT
        self.state = Tables(s3, folder)
        self.lock = threading.RLock()
        self.guard = Open()
        self.delegation = None
        self.warehouse = "lake"
        self.prefix = "6f1c2a9e"
        self.config = {"defaults": {}, "overrides": {"prefix": self.prefix}}
        self.table_config = {}
        self.faults = []
        self.has_transactions = True

    def __exit__(self, *_):
        for fault in self.faults:
            fault.end()
        super().__exit__()

    def fail_next_commit(self, **how):
        self.faults.append(Fault(**how))
        return self.faults[-1]

    def commits(self):
        return [request for request in self.requests if request.method == "POST" and b'"updates"' in request.body]

    def answer(self, request):
        if not request.path.startswith(f"{MOUNT}/v1/"):
            raise error(404, "NotFoundException")
        path = request.path.removeprefix(f"{MOUNT}/")
        if (request.method, path) == ("POST", "v1/oauth/tokens") and isinstance(self.guard, OAuth):
            return self.guard.grant(request)
        self.guard.admit(request)
        if (request.method, path) == ("GET", "v1/config"):
            if request.query.get("warehouse") != self.warehouse:
                raise error(404, "NoSuchWarehouseException")
            return Reply(200, self.config)
        if path == Signing.OLDER_ROUTE and isinstance(self.delegation, Signing) and self.delegation.properties:
            locations = [metadata.location for _, metadata in list(self.state.tables.values())]
            return Reply(200, self.delegation.sign(request, locations))
        if self.has_transactions and path.endswith("/transactions/commit"):
            self.commit(lambda: self.state.commit_all(request.json()["table-changes"]))
            return Reply(204)
        root = "/".join(filter(None, ["v1", self.prefix, "namespaces"]))
        if not f"{path}/".startswith(f"{root}/"):
            raise error(404, "NotFoundException", f"no route {path}")
        parts = [unquote(part) for part in path.removeprefix(root).split("/")[1:]]
        if request.method == "POST" and len(parts) == 3:
            name = (*self.levels(parts[0]), parts[2])
            return Reply(200, self.commit(lambda: self.state.commit(name, request.json())))
        with self.lock:
            result = self.route(request, parts)
        return Reply(204) if result is None or request.method == "HEAD" else Reply(200, result)

    def levels(self, text):
        separator = unquote(self.config["overrides"].get("namespace-separator", "%1F"))
        return tuple(text.split(separator)) if text else ()

    def route(self, request, parts):
        state, levels = self.state, self.levels(parts[0]) if parts else ()
        match [request.method, *parts]:
            case ["GET"]:
                parent = self.levels(request.query.get("parent"))
                if parent:
                    state.namespace(parent)
                return page(request, "namespaces", [name for name in sorted(state.namespaces) if name[:-1] == parent])
            case ["POST"]:
                return state.create_namespace(request.json())
            case ["GET" | "HEAD", _]:
                return state.namespace(levels)
            case ["GET", _, "tables"]:
                state.namespace(levels)
                names = [name[-1] for name in sorted(state.tables) if name[:-1] == levels]
                return page(request, "identifiers", [{"namespace": levels, "name": name} for name in names])
            case ["POST", _, "tables"]:
                return self.delegated(request, state.create(levels, request.json()))
            case ["GET" | "HEAD", _, "tables", table]:
                return self.delegated(request, state.load((*levels, table)))
            case ["DELETE", _, "tables", table]:
                return state.drop((*levels, table))
            case ["GET", _, "tables", table, "credentials"] if isinstance(self.delegation, Vending):
                return {"storage-credentials": [self.delegation.credentials(state.metadata((*levels, table)).location)]}
            case ["POST", _, "tables", table, "sign"] if isinstance(self.delegation, Signing):
                if not self.delegation.properties:
                    return self.delegation.sign(request, [state.metadata((*levels, table)).location])
            case ["POST", _, "tables", _, "metrics"]:
                return None
        raise error(406, "UnsupportedOperationException", f"{request.method} {request.path}")

    def delegated(self, request, loaded):
        wanted = request.headers.get("X-Iceberg-Access-Delegation", "").replace(" ", "").split(",")
        if self.delegation and self.delegation.mechanism in wanted:
            loaded |= self.delegation.delegate(loaded["metadata"]["location"])
        return loaded | {"config": loaded.get("config", {}) | self.table_config}

    def commit(self, change):
        def apply():
            with self.lock:
                return change()

        fault = next((fault for fault in self.faults if not fault.commit), None)
        return fault.strike(apply) if fault else apply()


def page(request, field, items):
    """One item a page. The specification allows pages only to a client that sends `pageToken`, even an empty one."""
    if "pageToken" not in request.query:
        return {field: items, "next-page-token": None}
    start = int(request.query["pageToken"].removeprefix("after +/") or 0)
    following = f"after +/{start + 1}" if start + 1 < len(items) else None
    return {field: items[start : start + 1], "next-page-token": following}
