"""Real PostgreSQL, SeaweedFS and Trino on free loopback ports. This needs only Python's standard library."""

import contextlib
import json
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "icelock"
POSTGRESQL = "postgresql=18.6"
PACKAGES = {"servers": [POSTGRESQL, "seaweedfs=4.18"], "trino": ["trino-server=434"]}
PACKAGES["minio"] = ["minio-server=2025.01.20.14.49.07"]
DEBIAN_PACKAGES = ["pgbouncer", "rsyslog", "rsyslog-openssl"]
ACCESS_KEY = "enclave-access-key"
SECRET_KEY = "enclave-secret-key"
REGION = "us-east-1"
BUCKET = "icelock"
# SeaweedFS puts each gRPC port this far above its HTTP port.
GRPC = 10000
# Seconds until its master takes writes.
WARM_UP = 15
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))

_taken = set()


def installed(name):
    prefix = CACHE / name
    if not all(any(prefix.glob(f"conda-meta/{pin.replace('=', '-')}-*.json")) for pin in PACKAGES[name]):
        install(prefix, PACKAGES[name])
    return prefix


def install(prefix, packages):
    if not shutil.which("micromamba"):
        raise SystemExit(f"micromamba is needed to install {' and '.join(packages)}")
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--override-channels"]
    subprocess.run([*create, "-c", "conda-forge", *packages], check=True, stdout=2)


def unpacked():
    """A folder with the Debian packages and the libraries that they lack. Installing them would start their servers."""
    root = CACHE / "debian"
    if root.exists():
        return root
    CACHE.mkdir(parents=True, exist_ok=True)
    if os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], check=True, stdout=2)
    simulate = ["apt-get", "install", "--simulate", "--reinstall", "--no-install-recommends", *DEBIAN_PACKAGES]
    plan = subprocess.run(simulate, stdout=subprocess.PIPE, text=True, check=True).stdout
    names = [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        subprocess.run(["apt-get", "download", "-qq", *names], cwd=work, check=True, stdout=2)
        for package in Path(work).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, "root"], cwd=work, check=True)
        Path(work, "root").rename(root)
    return root


def free_port():
    """Below the ephemeral range, so that no client takes the port while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(11000, 21000)
        with contextlib.suppress(OSError), socket.socket() as http, socket.socket() as grpc:
            http.bind(("127.0.0.1", port))
            grpc.bind(("127.0.0.1", port + GRPC))
            if port not in _taken:
                _taken.add(port)
                return port


def wait_for(condition, what, patience=180, pause=0.1):
    """The patience only ends a test that would hang."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)
    return result


def get(url):
    """The body of any HTTP answer, or None."""
    try:
        with HTTP.open(url, timeout=10) as answer:
            return answer.read()
    except urllib.error.HTTPError as refusal:
        return refusal.read()
    except OSError:
        return None


class Server:
    """Has a temporary folder for the length of a `with` block. A restart keeps the data and the ports."""

    stop_signal = signal.SIGKILL

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix=f"icelock-{type(self).__name__.lower()}-"))
        self.process = None
        try:
            self.prepare()
            self.start()
            self.populate()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def populate(self):
        pass

    def start(self):
        log = self.folder / "log"
        with log.open("wb") as output:
            # In a session of its own, so that Ctrl-C reaches only the harness, which stops things in order.
            self.process = self.spawn(
                cwd=self.folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

        def ready():
            if self.process.poll() is not None:
                raise RuntimeError(f"{type(self).__name__} ended:\n{log.read_text()[-4000:]}")
            return self.ready()

        wait_for(ready, type(self).__name__)

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()


class Postgres(Server):
    """`postgres` and `icelock` need no password. Every other role does."""

    # A fast shutdown, which breaks off the clients' transactions.
    stop_signal = signal.SIGINT

    def prepare(self):
        self.port = free_port()
        self.programs = installed("servers") / "bin"
        self.wrapper, self.identity = [], {}
        if os.geteuid() == 0:
            self.leave_root()
        self.create_data()

    def create_data(self):
        initdb = [self.programs / "initdb", "-D", "data", "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([*self.wrapper, *initdb], cwd=self.folder, capture_output=True, check=True, **self.identity)
        (self.folder / "data/pg_hba.conf").write_text(
            "host all postgres,icelock 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )

    def leave_root(self):
        """PostgreSQL refuses to run as root, and other users may have no way into root's cache."""
        nobody = pwd.getpwnam("nobody")
        wrapper = ["unshare", "--user", f"--map-user={nobody.pw_uid}", f"--map-group={nobody.pw_gid}"]
        if shutil.which("unshare") and subprocess.run([*wrapper, "true"], capture_output=True).returncode == 0:
            self.wrapper = wrapper
            return
        # A plain copy would not do, since the programs have their prefix written into them.
        install(self.folder / "copy", [POSTGRESQL])
        os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        self.programs = self.folder / "copy/bin"
        self.identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def spawn(self, **options):
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        settings += ["max_connections=300", "fsync=off"]
        command = [self.programs / "postgres", "-D", "data", *(f"--{setting}" for setting in settings)]
        return subprocess.Popen([*self.wrapper, *command], **self.identity, **options)

    def ready(self):
        return (
            subprocess.run([self.programs / "pg_isready", "-q", "-d", self.url("postgres", "postgres")]).returncode == 0
        )

    def populate(self):
        self.psql("-c", "CREATE ROLE icelock LOGIN", "-c", "CREATE DATABASE icelock OWNER icelock")

    def url(self, database="icelock", role="icelock"):
        return f"postgres://{role}@127.0.0.1:{self.port}/{database}"

    def psql(self, *arguments, database="postgres", role="postgres"):
        command = [self.programs / "psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-d", self.url(database, role)]
        return subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout

    def require_tls(self, key_and_certificate):
        data = self.folder / "data"
        for name in ["server.key", "server.crt"]:
            shutil.copy(key_and_certificate, data / name)
            (data / name).chmod(0o600)
            os.chown(data / name, data.stat().st_uid, data.stat().st_gid)
        (data / "pg_hba.conf").write_text((data / "pg_hba.conf").read_text().replace("host ", "hostssl "))
        (data / "postgresql.auto.conf").write_text("ssl = on\n")
        self.restart()

    def dump(self, database):
        command = [self.programs / "pg_dump", "-d", self.url(database, "postgres")]
        return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


class Seaweed(Server):
    """S3 at `endpoint`, and an Iceberg REST catalog at `catalog`. It is killed: an orderly stop takes 30 s."""

    def prepare(self):
        self.weed = installed("servers") / "bin/weed"
        names = ["master.port", "volume.port", "filer.port", "s3.port", "s3.port.iceberg"]
        self.ports = {name: free_port() for name in names}
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.catalog = f"http://127.0.0.1:{self.ports['s3.port.iceberg']}"
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "icelock", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def spawn(self, **options):
        command = [self.weed, "server", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.electionTimeout=1s", "-master.volumeSizeLimitMB=256"]
        command += ["-volume.max=2000", "-volume.preStopSeconds=0", "-s3", "-s3.config=s3.json"]
        command += [f"-{name}={port}" for name, port in self.ports.items()]
        # Each bucket has volumes of its own, and would be given seven at a time.
        environment = {"PATH": os.defpath, "HOME": str(self.folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        return subprocess.Popen(command, env=environment, **options)

    def ready(self):
        return get(self.endpoint) is not None and get(f"{self.catalog}/v1/config") is not None

    def populate(self):
        command = [self.weed, "shell", f"-master=127.0.0.1:{self.ports['master.port']}"]
        command += [f"-filer=127.0.0.1:{self.ports['filer.port']}"]
        script = f"s3.bucket.create -name {BUCKET}\n"
        subprocess.run(command, input=script, cwd=self.folder, capture_output=True, text=True, check=True)
        # A race at its start can leave the master spinning for good (SeaweedFS issue 10892), which takes a whole core.
        for _ in range(3):
            if self.warm_up() < 0.2:
                break
            self.restart()

    def warm_up(self):
        """Returns the share of a core that the server takes while it has no client."""

        def seconds_used():
            user, system = Path(f"/proc/{self.process.pid}/stat").read_text().split()[13:15]
            return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

        before = seconds_used()
        # Most writes hang meanwhile but some pass, so no probe tells when it ends.
        time.sleep(WARM_UP)
        return (seconds_used() - before) / WARM_UP

    def __exit__(self, *_):
        super().__exit__()
        for port in getattr(self, "ports", {}).values():
            for number in (port, port + GRPC):
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    leftover.unlink(missing_ok=True)


class Trino(Server):
    """Only the Iceberg plugin is loaded. Catalogs are added with CREATE CATALOG."""

    def prepare(self):
        self.prefix = installed("trino")
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        (self.folder / "plugin").mkdir()
        (self.folder / "plugin/iceberg").symlink_to(self.prefix / "opt/trino-server/plugin/iceberg")
        settings = {
            "node.environment": "test",
            "node.bind-ip": "127.0.0.1",
            "node.internal-address": "127.0.0.1",
            "http-server.http.port": port,
            "http-server.log.enabled": "false",
            "discovery.uri": self.url,
            "plugin.dir": "plugin",
            "catalog.management": "dynamic",
            "catalog.store": "memory",
        }
        (self.folder / "config.properties").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    def spawn(self, **options):
        # The zone is not UTC, so that a query which leans on the server's zone gives other results.
        flags = ["-Xmx2G", "-XX:+UseG1GC", "-XX:TieredStopAtLevel=1", "-Duser.timezone=Asia/Kolkata"]
        flags += ["-Djdk.attach.allowAttachSelf=true", "-Dconfig=config.properties", f"-Djava.io.tmpdir={self.folder}"]
        classes = ["-cp", self.prefix / "opt/trino-server/lib/*", "io.trino.server.TrinoServer"]
        environment = {"PATH": os.defpath, "HOME": str(self.folder), "LANG": "C.UTF-8", **aws_environment()}
        return subprocess.Popen([self.prefix / "bin/java", *flags, *classes], env=environment, **options)

    def ready(self):
        return b'"starting":false' in (get(f"{self.url}/v1/info") or b"")


def aws_environment():
    """With these, no AWS library goes looking for credentials or a region."""
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
