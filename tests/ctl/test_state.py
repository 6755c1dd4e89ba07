"""backup, journal verify and journal salvage, on both halves of a state folder."""

import itertools
import os
import shutil
import signal
import socket
import sqlite3
import stat
import subprocess
import threading
import unittest
from contextlib import closing
from pathlib import Path
from typing import Any

from harness import BIN, CTL, PATIENCE_S, wait_for
from stored import Stored, contents

PAGE = 4096
LARGE = 3_000_000


def query(database: Path, sql: str) -> list[Any]:
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


def wipe_page(database: Path, number: int) -> None:
    """Pages count from 1."""
    with database.open("r+b") as file:
        file.seek((number - 1) * PAGE)
        file.write(b"\xff" * PAGE)


def root_page(database: Path, table: str) -> int:
    return query(database, f"SELECT rootpage FROM sqlite_master WHERE name = '{table}'")[0][0]


def counts(report: dict[str, Any]) -> list[int]:
    return [report[name] for name in ("sessions", "keys", "payloads", "runs")]


class Backups(Stored):
    def setUp(self) -> None:
        super().setUp()
        self.start(self.state)

    def test_it_is_private_and_opens_with_both_halves(self) -> None:
        self.add("a", "b")
        self.add("large", size=LARGE)
        self.assertEqual(counts(self.ctl_json("backup", "copy")), [3, 3, 3, 3])
        self.assertRegex(self.ctl("backup", "second"), r"keys +3\npayloads +3\nruns +3")
        self.add("later")
        copy = self.folder / "copy"
        self.assertEqual({stat.S_IMODE(path.stat().st_mode) for path in copy.iterdir()}, {0o600})
        self.stop()
        self.start(copy)
        self.assertEqual(self.sizes("a", "large", "later"), [100, LARGE, -1])
        self.assertEqual(self.keys(), {"a", "b", "large"})

    def test_under_load_every_session_has_the_payload_that_was_written_before_it(self) -> None:
        done = threading.Event()
        writer, sender = self.spawn(BIN / "payloads"), self.spawn(CTL, "send")

        def load() -> None:
            for number in itertools.takewhile(lambda _: not done.is_set(), range(10_000)):
                self.ask(writer, f"put k{number} text 9000".encode())
                self.ask(sender, {"session": f"k{number}", "open": "survey"})

        loader = threading.Thread(target=load)
        loader.start()
        self.addCleanup(loader.join)
        self.addCleanup(done.set)
        wait_for(self.keys)
        for number in range(3):
            for command in (("backup", f"copy{number}"), ("journal", "verify", "state")):
                report = self.ctl_json(*command)
                self.assertIn(report["payloads"] - report["sessions"], (0, 1))
        done.set()
        loader.join()
        self.stop()
        self.start(self.folder / "copy2")
        self.assertEqual(set(self.sizes(*self.keys())), {9000})

    def test_a_copy_that_is_cut_short_never_opens(self) -> None:
        self.add("large", size=LARGE)
        self.stop()
        for name, command in (("salvage", ("journal", "salvage", "state")), ("backup", ("backup",))):
            if name == "backup":
                self.start(self.state)
            for limit in (1, 100_000, LARGE // 2):
                copy = self.folder / f"{name}{limit}"
                done = subprocess.run(
                    ["prlimit", f"--fsize={limit}", "--core=0", CTL, *command, copy],
                    env=self.env,
                    cwd=self.folder,
                    capture_output=True,
                    check=False,
                )
                self.assertNotEqual(done.returncode, 0)
                self.assertIn("was interrupted", self.refusal(copy))
                self.assertIn("was interrupted", self.ctl("journal", "verify", copy, code=1))
                self.assertIn("was interrupted", self.ctl("--folder", copy, "sessions", code=1))
        self.assertIn("verified", self.ctl("backup", "whole"))  # The daemon has let go of its store.

    def test_a_store_that_was_copied_after_the_daemon_hung_up_is_not_trusted(self) -> None:
        relay = self.folder / "relay"
        for suffix in (".lock", ".status"):
            relay.with_suffix(suffix).symlink_to(self.socket.with_suffix(suffix))
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as daemon:
            listener.settimeout(PATIENCE_S)
            listener.bind(str(relay))
            listener.listen()
            process = self.spawn(CTL, "--socket", relay, "backup", self.folder / "copy")
            with listener.accept()[0] as peer:
                daemon.connect(str(self.socket))
                daemon.sendall(peer.recv(4096))
                reply, descriptors, _, _ = socket.recv_fds(daemon, 4096, 8)
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                socket.send_fds(peer, [reply], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        process.send_signal(signal.SIGCONT)
        self.assertEqual(process.wait(PATIENCE_S), 3)
        self.assertIn(b"hung up before its payload store was copied", process.stderr.read())
        self.assertIn("was interrupted", self.refusal(self.folder / "copy"))

    def test_backups_at_once_take_turns(self) -> None:
        self.add("large", size=10 * LARGE)
        processes = [self.spawn(CTL, "backup", self.folder / f"copy{number}") for number in range(4)]
        self.assertEqual([process.wait(PATIENCE_S) for process in processes], [0] * 4)

    def test_one_that_found_no_daemon_does_not_open_and_can_be_tried_again(self) -> None:
        self.stop()
        self.ctl("backup", "copy", code=3)
        self.assertIn("was interrupted", self.refusal(self.folder / "copy"))
        self.start(self.state)
        self.assertIn("verified", self.ctl("backup", "copy"))

    def test_a_runtime_with_a_store_of_its_own_is_refused(self) -> None:
        (self.state / "own-store").touch()
        self.assertIn("store of its own", self.ctl("--folder", "state", "backup", "copy", code=1))
        self.assertFalse((self.folder / "copy").exists())


class OldFolders(Stored):
    def setUp(self) -> None:
        super().setUp()
        self.old = self.copy_old_folder()
        # A killed program leaves its last payloads in the log.
        database = self.old / "payloads.sqlite"
        with closing(sqlite3.connect(database, isolation_level=None)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("INSERT INTO payloads VALUES ('logged', 'text', x'00ff')")
            self.rows = connection.execute("SELECT * FROM payloads").fetchall()
            files = {path: path.read_bytes() for path in (database, self.old / "payloads.sqlite-wal")}
        for path, data in files.items():
            path.write_bytes(data)

    def assert_has_old_payloads(self, folder: str) -> None:
        database = self.folder / folder / "payloads.sqlite"
        self.assertEqual(query(database, "SELECT * FROM payloads"), self.rows)
        self.assertEqual(query(database, "PRAGMA user_version"), [(1,)])
        self.assertEqual(query(database, "PRAGMA application_id"), [(int.from_bytes(b"agpu", "big"),)])

    def test_both_layouts_are_verified_and_not_changed(self) -> None:
        before = contents(self.old)
        report = self.ctl_json("journal", "verify", "old")
        self.assertEqual((report["old_payloads"], report["payloads"]), (len(self.rows), 0))
        self.assertGreater(report["sessions"], 0)
        self.assertEqual(self.ctl_json("journal", "verify", "old/journal")["sessions"], report["sessions"])
        self.assertEqual(contents(self.old), before)

    def test_a_backup_and_a_salvage_carry_the_old_payloads(self) -> None:
        before = contents(self.old)
        self.assertNotIn("warning", self.ctl_json("journal", "salvage", "old", "new"))
        self.assertEqual(contents(self.old), before)
        self.ctl("--folder", "old", "backup", "idle")
        self.start(self.old)
        self.ctl("backup", "running")
        for folder in ("new", "idle", "running"):
            self.assert_has_old_payloads(folder)

    def test_payloads_that_were_taken_in_are_not_copied(self) -> None:
        query(self.old / "payloads.sqlite", "PRAGMA user_version = 2")
        self.assertNotIn("old_payloads", self.ctl_json("--folder", "old", "backup", "copy"))
        self.assertFalse((self.folder / "copy" / "payloads.sqlite").exists())

    def test_damaged_ones_fail_a_backup_and_not_a_salvage(self) -> None:
        query(self.old / "payloads.sqlite", "PRAGMA wal_checkpoint(TRUNCATE)")
        wipe_page(self.old / "payloads.sqlite", 2)
        self.assertIn("payloads.sqlite", self.ctl("journal", "verify", "old", code=1))
        self.assertRegex(self.ctl("--folder", "old", "backup", "copy", code=1), "no use.*payloads.sqlite")
        self.assertIn("a payload may be missing", self.ctl("journal", "salvage", "old", "new"))


class Mismatches(Stored):
    """`state` has the keys a and b, and `earlier` is what it was with only a."""

    def setUp(self) -> None:
        super().setUp()
        self.start(self.state)
        self.add("a")
        self.ctl("backup", "earlier")
        self.add("b")
        self.store("put b more 1")  # The store now knows of the session.
        self.stop()

    def take(self, pattern: str, source: str) -> None:
        for path in self.state.glob(pattern):
            path.unlink()
        for path in (self.folder / source).glob(pattern):
            shutil.copy(path, self.state)

    def expect(self, cause: str, sessions: set[str], sizes: list[int]) -> None:
        before = contents(self.state)
        self.assertRegex(self.ctl("journal", "verify", "state", code=1), f"{cause}.*journal salvage")
        self.assertRegex(self.ctl("journal", "salvage", "state", "new"), f"(?s){cause}.*WARNING")
        self.assertEqual(contents(self.state), before)
        self.start(self.folder / "new")
        self.assertEqual((self.keys(), self.sizes("a", "b")), (sessions, sizes))
        self.add("c")
        self.stop()
        self.assertIn("is intact", self.ctl("journal", "verify", "new"))

    def test_an_older_store(self) -> None:
        self.take("store.*", "earlier")
        self.expect("store is older than the journal", {"a", "b"}, [100, -1])

    def test_an_older_journal(self) -> None:
        self.take("journal-*", "earlier")
        self.expect("journal is older than the payload store", {"a"}, [100, 100])

    def test_a_missing_store(self) -> None:
        self.take("store.*", "nowhere")
        self.expect("store is missing", {"a", "b"}, [-1, -1])

    def test_a_missing_journal(self) -> None:
        self.take("journal-*", "nowhere")
        self.expect("(no journal|journal is missing)", set(), [100, 100])

    def test_another_folders_journal(self) -> None:
        self.start(self.folder / "other")
        self.add("x")
        self.stop()
        self.take("journal-*", "other")
        self.expect("different folders", {"x"}, [100, 100])

    def test_a_salvage_has_an_identity_of_its_own(self) -> None:
        self.assertNotIn("warning", self.ctl_json("--folder", "state", "journal", "salvage", "new"))
        self.take("journal-*", "new")
        self.assertIn("different folders", self.refusal(self.state))
        for path in (self.folder / "new").glob("journal-*"):
            path.unlink()
        self.assertIn("journal is missing", self.refusal(self.folder / "new"))

    def test_a_killed_daemons_log_is_read_and_left_as_it_is(self) -> None:
        self.start(self.state)
        self.add("c")
        self.assertIn("a daemon is using state", self.ctl("journal", "salvage", "state", "new", code=1))
        self.stop(signal.SIGKILL)
        before = contents(self.state)
        self.assertTrue(before[self.state / "store.sqlite-wal"])
        for command in (("verify", "state"), ("salvage", "state", "new")):
            self.assertEqual(counts(self.ctl_json("journal", *command)), [3, 3, 4, 3])
        self.assertEqual(contents(self.state), before)


class DamagedStores(Stored):
    KEYS = tuple(f"key{number:03}." for number in range(120))

    def setUp(self) -> None:
        super().setUp()
        self.start(self.state)
        self.add(*self.KEYS[:60], size=500)
        self.add("large", size=LARGE)
        self.add(*self.KEYS[60:], size=500)
        self.stop()
        self.database = self.state / "store.sqlite"

    def salvage(self, cause: str) -> tuple[list[int], int]:
        """Returns the sizes of the small payloads and of the large one, which are never wrong in content."""
        before = contents(self.state)
        self.assertRegex(self.ctl("journal", "verify", "state", code=1), "store.*journal salvage")
        self.assertRegex(self.ctl("journal", "salvage", "state", "new"), cause)
        self.assertEqual(contents(self.state), before)
        self.start(self.folder / "new")
        self.add("afterwards")
        self.assertEqual(self.ctl_json("journal", "verify", "new")["sessions"], len(self.KEYS) + 2)
        return self.sizes(*self.KEYS), self.sizes("large")[0]

    def test_a_bad_page_costs_only_its_own_rows(self) -> None:
        data = self.database.read_bytes()
        page = data.index(b"key030." * 9) // PAGE
        lost = {key for key in self.KEYS if key.encode() * 9 in data[page * PAGE : (page + 1) * PAGE]}
        wipe_page(self.database, page + 1)
        expected = [-1 if key in lost else 500 for key in self.KEYS]
        self.assertEqual(self.salvage("some payloads can't be read"), (expected, LARGE))

    def test_a_large_payload_that_has_lost_a_piece_is_left_out(self) -> None:
        data = self.database.read_bytes()
        middle = (data.index(b"large" * 99) + data.rindex(b"large" * 99)) // 2
        wipe_page(self.database, middle // PAGE + 1)
        self.assertEqual(self.salvage("lost a part"), ([500] * len(self.KEYS), -1))

    def test_a_bad_header_costs_nothing(self) -> None:
        wipe_page(self.database, 1)
        self.assertEqual(self.salvage("header is damaged"), ([500] * len(self.KEYS), LARGE))

    def test_the_table_of_namespaces_is_read_from_its_index(self) -> None:
        wipe_page(self.database, root_page(self.database, "spaces"))
        self.assertEqual(self.salvage("is damaged"), ([500] * len(self.KEYS), LARGE))

    def test_a_lost_identity(self) -> None:
        wipe_page(self.database, root_page(self.database, "folder"))
        self.assertEqual(self.salvage("identity can't be read"), ([500] * len(self.KEYS), LARGE))

    def test_a_file_that_has_lost_its_end(self) -> None:
        data = self.database.read_bytes()
        self.database.write_bytes(data[: data.index(b"key110." * 9) // PAGE * PAGE])
        sizes, large = self.salvage("can't be read")
        self.assertEqual((sizes[:50], sizes[110], large), ([500] * 50, -1, LARGE))

    def test_a_file_of_noise(self) -> None:
        self.database.write_bytes(b"noise" * 50_000)
        self.assertEqual(self.salvage("header is damaged"), ([-1] * len(self.KEYS), -1))

    def test_wrong_sums_and_orphans_are_mended(self) -> None:
        query(self.database, "UPDATE folder SET last_id = 1")
        self.assertIn("given out again", self.ctl("journal", "verify", "state", code=1))
        query(self.database, "DELETE FROM keys WHERE key = 'large'")
        self.assertIn("but its rows have", self.ctl("journal", "verify", "state", code=1))
        self.assertEqual(self.salvage("salvaged"), ([500] * len(self.KEYS), -1))
        self.stop()
        rows = query(self.folder / "new" / "store.sqlite", "SELECT count(*) FROM payloads")
        self.assertEqual(rows, [(len(self.KEYS) + 1,)])

    def test_a_newer_format_is_not_taken_for_damage(self) -> None:
        query(self.database, "PRAGMA user_version = 99")
        self.assertIn("format version 99", self.ctl("journal", "salvage", "state", "new", code=1))


if __name__ == "__main__":
    unittest.main()
