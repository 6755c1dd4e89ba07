"""A private PostgreSQL, and the daemons of a cluster on it. Everything is on loopback."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from itertools import count
from pathlib import Path

from scripted import CTL, until

PASSWORD = "tide-table-7"
LEASE_MS = 1000
_schemas = count()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    """The user `app` owns the database `app`, and has no other rights."""

    def __init__(self, *settings):
        self.programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
        self.folder = Path(tempfile.mkdtemp(prefix="agentgpu-pg-"))
        self.data, self.port, self.settings = self.folder / "data", free_port(), settings
        self.as_user = []
        if os.geteuid() == 0:  # PostgreSQL refuses root.
            user = pwd.getpwnam("nobody")
            self.as_user = [f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
            os.chown(self.folder, user.pw_uid, user.pw_gid)
        self.process = None

    def __enter__(self):
        self.run("initdb", "-D", self.data, "-U", "admin", "--auth-host=md5", "-E", "UTF8", "--no-sync")
        self.start()
        self.sql(
            "SET password_encryption = md5", f"CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'", on="postgres"
        )
        self.sql("CREATE DATABASE app OWNER app", on="postgres")
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def command(self, program, *arguments):
        return ["setpriv", *self.as_user, "--pdeathsig=QUIT", self.programs / program, *arguments]

    def run(self, program, *arguments):
        return subprocess.check_output(self.command(program, *arguments), cwd=self.folder, text=True).strip()

    def start(self):
        settings = ("listen_addresses=127.0.0.1", f"port={self.port}", "fsync=off", *self.settings)
        command = self.command(
            "postgres", "-D", self.data, "-k", self.folder, *(f"--{one}" for one in settings)
        )
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=log)
        status = self.data / "postmaster.pid"
        until(lambda: status.exists() and {"ready", "standby"} & set(status.read_text().split()))

    def kill(self):
        if self.process is not None:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    def sql(self, *statements, on="app"):
        """As the superuser."""
        place = "-h", self.folder, "-p", str(self.port), "-U", "admin", "-d", on
        return self.run("psql", "-qAtX", "-v", "ON_ERROR_STOP=1", *place, *(f"-c{one}" for one in statements))

    def url(self, schema=None, port=None):
        """Of a new cluster, unless it names a schema."""
        schema = schema or f"cluster_{next(_schemas)}"
        return f"postgresql://app:{PASSWORD}@127.0.0.1:{port or self.port}/app?schema={schema}"


class Machine:
    """A daemon, with a folder that stands for its disk."""

    def __init__(self, url, *flags, lease_ms=LEASE_MS, prefix=()):
        self.folder = Path(tempfile.mkdtemp(prefix="agentgpu-"))
        self.socket = self.folder / "socket"
        self.url = url
        self.command = [*prefix, CTL.with_name("agentgpud"), "--engine=cpu", "--until-stdin-closes"]
        self.command += ["--socket", self.socket, "--cluster=-", f"--lease-ms={lease_ms}", *flags]
        if not any(str(flag).startswith("--advertise") for flag in flags):
            self.command.append("--advertise=127.0.0.1:0")
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        with (self.folder / "log").open("wb") as log:
            environment = os.environ | {"AGENTGPU_CLUSTER": self.url}
            self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stderr=log, env=environment)
        until(lambda: "listening on" in self.log() or self.process.poll() is not None)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        code = self.process.wait()
        self.process.stdin.close()
        return code

    def log(self):
        return (self.folder / "log").read_text()

    def await_leader(self):
        until(lambda: "in touch with the leader" in self.log())
        return self
