"""More real servers on loopback: a standby and a pooler for PostgreSQL, MinIO, and rsyslog."""

import json
import os
import signal
import socket
import subprocess

import boto3
import botocore.config
from servers import ACCESS_KEY, BUCKET, REGION, SECRET_KEY, Postgres, Server, free_port, get, installed, unpacked


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def debian_libraries():
    (folder,) = unpacked().glob("usr/lib/*-linux-gnu*")
    return folder


class Standby(Postgres):
    """Follows `primary` by streaming replication."""

    def __init__(self, primary):
        self.primary = primary

    def create_data(self):
        with (self.primary.folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host replication postgres 127.0.0.1/32 trust\n")
        self.primary.psql("-c", "SELECT pg_reload_conf()")
        copy = [
            self.programs / "pg_basebackup",
            "-D",
            "data",
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        ]
        copy += ["-d", self.primary.url("postgres", "postgres")]
        subprocess.run([*self.wrapper, *copy], cwd=self.folder, capture_output=True, check=True, **self.identity)

    def populate(self):
        pass

    def switch_over(self):
        """Becomes the primary. The former primary comes back, at its own port, as a standby that falls behind."""
        # In an orderly stop, a primary first sends its standby all that it has.
        self.primary.stop()
        self.psql("-c", "SELECT pg_promote()")
        (self.primary.folder / "data/standby.signal").touch()
        self.primary.start()


class PgBouncer(Server):
    """Before one server. What `settings` leaves out is at PgBouncer's defaults."""

    def __init__(self, postgres, **settings):
        self.postgres, self.settings = postgres, settings
        self.password = "pooled"

    def prepare(self):
        self.port = free_port()
        settings = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": "", "auth_file": "users"}
        # It refuses to run as root.
        settings |= {"user": "nobody"} if os.geteuid() == 0 else {}
        lines = ["[databases]", f"* = host=127.0.0.1 port={self.postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in (settings | self.settings).items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self.folder / "users").write_text(f'"icelock" "{self.password}"\n')
        self.folder.chmod(0o755)

    def spawn(self, **options):
        command = [unpacked() / "usr/sbin/pgbouncer", "pgbouncer.ini"]
        return subprocess.Popen(command, env={"LD_LIBRARY_PATH": str(debian_libraries())}, **options)

    def ready(self):
        return is_listening(self.port)


class Minio(Server):
    """S3 with versioning, at `endpoint`. Its bucket starts without."""

    def prepare(self):
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"

    def spawn(self, **options):
        command = [installed("minio") / "bin/minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"]
        environment = {"PATH": os.defpath, "HOME": str(self.folder), "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        environment |= {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
        return subprocess.Popen(command, env=environment, **options)

    def ready(self):
        return b"AccessDenied" in (get(self.endpoint) or b"")

    def populate(self):
        config = botocore.config.Config(proxies={})
        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION)
        session.client("s3", endpoint_url=self.endpoint, config=config).create_bucket(Bucket=BUCKET)


class Rsyslog(Server):
    """With its default limits. `addresses` has what a site writes for each transport."""

    stop_signal = signal.SIGTERM

    def __init__(self, authority):
        self.authority = authority

    def prepare(self):
        tcp, udp, relay, tls = (free_port() for _ in range(4))
        self.ports = [tcp, relay, tls]
        self.addresses = {
            "tcp": f"tcp://127.0.0.1:{tcp}",
            "udp": f"udp://127.0.0.1:{udp}",
            "unix": f"unix:{self.folder}/socket",
            "tls-relay": f"tcp://127.0.0.1:{relay}",
        }
        (self.folder / "rsyslog.conf").write_text(f"""
            global(workDirectory="{self.folder}" localHostname="test" net.enableDNS="off"
                   defaultNetstreamDriverCAFile="{self.authority.ca}"
                   defaultNetstreamDriverCertFile="{self.authority.server}"
                   defaultNetstreamDriverKeyFile="{self.authority.server}")
            module(load="imuxsock" sysSock.use="off")
            module(load="imudp")
            module(load="imtcp")
            template(name="fields" type="list" option.jsonf="on") {{
                property(outname="program" name="programname" format="jsonf")
                property(outname="facility" name="syslogfacility" format="jsonf")
                property(outname="text" name="msg" format="jsonf")
            }}
            ruleset(name="keep") {{ action(type="omfile" file="{self.folder}/messages" template="fields") }}
            ruleset(name="relay") {{
                action(type="omfwd" target="127.0.0.1" port="{tls}" protocol="tcp"
                       template="RSYSLOG_SyslogProtocol23Format"
                       streamDriver="ossl" streamDriverMode="1" streamDriverAuthMode="x509/certvalid")
            }}
            input(type="imuxsock" socket="{self.folder}/socket" ruleset="keep")
            input(type="imudp" address="127.0.0.1" port="{udp}" ruleset="keep")
            input(type="imtcp" address="127.0.0.1" port="{tcp}" ruleset="keep")
            input(type="imtcp" address="127.0.0.1" port="{relay}" ruleset="relay")
            input(type="imtcp" address="127.0.0.1" port="{tls}" ruleset="keep"
                  streamDriver.name="ossl" streamDriver.mode="1" streamDriver.authMode="x509/certvalid")
            action(type="omfile" file="{self.folder}/own")
        """)

    def spawn(self, **options):
        command = [unpacked() / "usr/sbin/rsyslogd", "-n", "-iNONE", "-f", self.folder / "rsyslog.conf"]
        command += ["-M", f"{debian_libraries()}/rsyslog/"]
        # Without the second, it would report on itself to this machine's own syslog.
        environment = {"LD_LIBRARY_PATH": str(debian_libraries()), "RSYSLOG_DFLT_LOG_INTERNAL": "1"}
        return subprocess.Popen(command, env=environment, **options)

    def ready(self):
        return (self.folder / "socket").exists() and all(map(is_listening, self.ports))

    def messages(self):
        path = self.folder / "messages"
        lines = path.read_text(errors="replace").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]
