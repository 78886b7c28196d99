"""The file beside an output that holds a run's results until they are all written."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from mindspeed_reward.errors import RefusedError
from mindspeed_reward.jobs.score.spool import RESULTS_TABLE

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"MSRW", "big")
# Rows of the `fingerprint` table that are notes. Earlier versions wrote neither.
_HAS_IMPORTS = "(imports are listed)"
_WRITTEN = "(the output was written)"


def state_path(output: Path) -> Path:
    return output.with_name(output.name + ".resume")


class ResumeState:
    """An open state file. It is locked, so two runs never write one output."""

    def __init__(self, output: Path) -> None:
        self.path = state_path(output)
        self.database = sqlite3.connect(self.path, timeout=0)
        try:
            self._lock_and_check(output)
        except BaseException:
            self.database.close()
            raise

    def _lock_and_check(self, output: Path) -> None:
        database = self.database
        not_ours = RefusedError(f"{self.path} is damaged, or is not a run's saved state. Move or remove it.")
        # Under an exclusive lock, WAL needs no shared memory, so it also works on network file systems.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        try:
            database.execute("BEGIN EXCLUSIVE")
            is_new = not database.execute("SELECT 1 FROM sqlite_master").fetchall()
            database.commit()
        except sqlite3.OperationalError as error:
            if "locked" in str(error):
                raise RefusedError(f"another run is writing {output}. Wait for it, or choose another -o.") from None
            raise
        except sqlite3.DatabaseError:
            raise not_ours from None
        if not is_new:
            if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise not_ours
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version != FORMAT_VERSION:
                raise RefusedError(
                    f"{self.path} has format {version}, and this mindspeed-reward reads format {FORMAT_VERSION}. "
                    "Upgrade it, or remove the file to start again."
                )
        database.execute("PRAGMA journal_mode = WAL")
        # A pre-empted machine loses what it has not flushed.
        database.execute("PRAGMA synchronous = FULL")
        if is_new:
            database.executescript(f"""
                BEGIN;
                PRAGMA application_id = {_APPLICATION_ID};
                PRAGMA user_version = {FORMAT_VERSION};
                CREATE TABLE fingerprint (part TEXT PRIMARY KEY, digest TEXT NOT NULL);
                {RESULTS_TABLE};
                COMMIT;
            """)

    def count_results(self) -> int:
        return self.database.execute("SELECT count(*) FROM results").fetchone()[0]

    def changed_part(self, fingerprint: dict[str, str], imports: dict[str, str]) -> str | None:
        """The first thing that differs from when the results were saved."""
        saved = self._saved_parts()
        current = fingerprint | imports if _HAS_IMPORTS in saved else fingerprint
        parts = (part for part in current | saved if part not in (_HAS_IMPORTS, _WRITTEN))
        return next((part for part in parts if current.get(part) != saved.get(part)), None)

    def was_written(self) -> bool:
        """Whether the run reached its end, so that its output holds every result that is saved here."""
        return _WRITTEN in self._saved_parts()

    def set_written(self, written: bool) -> None:
        with self.database:
            self.database.execute("DELETE FROM fingerprint WHERE part = ?", (_WRITTEN,))
            if written:
                self.database.execute("INSERT INTO fingerprint VALUES (?, '')", (_WRITTEN,))

    def start_again(self, fingerprint: dict[str, str], imports: dict[str, str]) -> None:
        parts = fingerprint | imports | {_HAS_IMPORTS: ""}
        with self.database:
            self.database.execute("DELETE FROM results")
            self.database.execute("DELETE FROM fingerprint")
            self.database.executemany("INSERT INTO fingerprint VALUES (?, ?)", parts.items())

    def _saved_parts(self) -> dict[str, str]:
        return dict(self.database.execute("SELECT part, digest FROM fingerprint"))

    def close(self, keep: bool) -> bool:
        """Whether the file was kept. One with no results never is."""
        with suppress(sqlite3.Error):
            self.database.rollback()
            keep = keep and self.count_results() > 0
        self.database.close()
        if not keep:
            self.path.unlink(missing_ok=True)
            self.path.with_name(self.path.name + "-wal").unlink(missing_ok=True)
        return keep
