"""A private PostgreSQL, and the daemons of a cluster on it. By default, everything is on loopback."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from scripted import CTL, until

PASSWORD = "tide-table-7"
LEASE_MS = 1000
_schemas = count()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def schema_of(url):
    return url.rpartition("schema=")[2]


class Postgres:
    """The user `app` owns the database `app`, and has no other rights."""

    def __init__(self, *settings, host="127.0.0.1", primary=None):
        """With a `primary`, it is that one's standby."""
        self.host, self.primary = host, primary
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
        if self.primary is not None:
            self.run("pg_basebackup", "-D", self.data, *self.primary.as_admin(), "-RN", "--checkpoint=fast")
            self.start()
            return self
        self.run(
            "initdb",
            "-D",
            self.data,
            "-U",
            "admin",
            "--auth-host=md5",
            "--auth-local=trust",
            "-E",
            "UTF8",
            "--no-sync",
        )
        with (self.data / "pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet md5\n")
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
        settings = (f"listen_addresses={self.host}", f"port={self.port}", "fsync=off", *self.settings)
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
        place = *self.as_admin(), "-d", on
        return self.run("psql", "-qAtX", "-v", "ON_ERROR_STOP=1", *place, *(f"-c{one}" for one in statements))

    def as_admin(self):
        return "-h", self.folder, "-p", str(self.port), "-U", "admin"

    @contextmanager
    def transaction(self, statement):
        """Stays open until the block ends. The statement must give one row."""
        command = self.command("psql", "-qAtX", *self.as_admin(), "-d", "app")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=self.folder, text=True, **pipes) as psql:
            print(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {statement};", file=psql.stdin, flush=True)
            assert psql.stdout.readline()
            yield

    def url(self, schema=None, port=None):
        """Of a new cluster, unless it names a schema."""
        schema = schema or f"cluster_{next(_schemas)}"
        return f"postgresql://app:{PASSWORD}@{self.host}:{port or self.port}/app?schema={schema}"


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


class Proxy:
    """Carries TCP connections to `port`, through two functions that may change, hold up or end them.

    Each takes the bytes and the connection's own dict, and returns the bytes to pass on. One that raises
    `ConnectionError` ends the connection. At the end of the stream, they get no bytes.
    """

    def __init__(self, port, on_request=None, on_reply=None):
        self.target, self.on_request, self.on_reply = port, on_request, on_reply
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self.listener.accept()[0]], daemon=True).start()

    def _carry(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.target)) as far:
            notes = {}
            replies = threading.Thread(target=self._pump, args=[far, near, "on_reply", notes], daemon=True)
            replies.start()
            self._pump(near, far, "on_request", notes)
            replies.join()

    def _pump(self, source, sink, hook, notes):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                data = source.recv(1 << 16)
                change = getattr(self, hook)
                sink.sendall(change(data, notes) if change else data)
                if not data:
                    break
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class ReplyLoser(Proxy):
    """Lets a statement commit, and ends its connection in place of the reply."""

    def __init__(self, port):
        super().__init__(port, self._note, self._lose)
        self.marker, self.lost = None, 0

    def lose_reply_to(self, marker):
        """Returns when it has lost that of the next statement with these bytes in it."""
        goal, self.marker = self.lost + 1, marker
        until(lambda: self.lost >= goal)

    def _note(self, data, notes):
        if (marker := self.marker) and marker in data:
            notes["is_doomed"], self.marker = True, None
        return data

    def _lose(self, data, notes):
        if not notes.get("is_doomed"):
            return data
        if data.endswith(b"Z\0\0\0\5I") or not data:  # ReadyForQuery, which follows the commit.
            self.lost += 1
            raise ConnectionError
        return b""
