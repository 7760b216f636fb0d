"""Opens the database, and brings it to the newest schema from an empty one or an earlier version."""

from pathlib import Path

import sqlalchemy as sql

from graph.storage.db.schema import MIGRATIONS, tables, versions
from stages.errors import BadSetup

DRIVERS = {"sqlite": "sqlite", "postgres": "postgresql+psycopg", "postgresql": "postgresql+psycopg"}
# These timeouts keep an unreachable host from blocking a call for long.
POSTGRES_LIMITS = {"connect_timeout": "10", "tcp_user_timeout": "20000", "keepalives_idle": "10"}
# A deleted prompt does not stay in free pages, and the journal keeps its room on the disk between transactions.
SQLITE_SETTINGS = "PRAGMA secure_delete = ON; PRAGMA journal_mode = PERSIST"
ADVISORY_LOCK = int.from_bytes(b"stagegr")


def connect(address: str) -> sql.Engine:
    """`address` is a URL, or the path of an SQLite file. It may hold a password, so no error quotes it."""
    engine = _engine(address)
    try:
        _migrate(engine)
    except sql.exc.DBAPIError as error:
        raise BadSetup(f"database: cannot be opened: {error.orig}") from None
    finally:
        engine.dispose()
    return engine


def lock(db: sql.Connection) -> None:
    """Makes this transaction wait for the others that lock. Call it before the transaction's first write."""
    on_sqlite = db.dialect.name == "sqlite"
    db.exec_driver_sql("BEGIN IMMEDIATE" if on_sqlite else f"SELECT pg_advisory_xact_lock({ADVISORY_LOCK})")


def _engine(address: str) -> sql.Engine:
    try:
        url = sql.make_url(address) if "://" in address else sql.URL.create("sqlite", database=address)
        url = url.set(drivername=DRIVERS[url.get_backend_name()])
    except (sql.exc.ArgumentError, KeyError, ValueError):
        raise BadSetup("database: must be postgresql://USER:PASSWORD@HOST/NAME, or an SQLite file's path") from None
    if url.drivername != "sqlite":
        url = url.set(query={**POSTGRES_LIMITS, **url.query})
        try:
            return sql.create_engine(url, hide_parameters=True, pool_pre_ping=True)
        except ImportError:
            raise BadSetup("database: PostgreSQL needs its driver: pip install 'stagegraph[postgres]'") from None
    if url.database in (None, "", ":memory:"):
        raise BadSetup("database: must name a file")
    path = Path(str(url.database)).expanduser().absolute()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadSetup(f"database: its folder cannot be made: {error.strerror}") from None
    # Not in WAL mode, which needs room on the disk even to read. Threads wait for the one connection.
    options = {"hide_parameters": True, "pool_size": 1, "max_overflow": 0, "connect_args": {"timeout": 30}}
    engine = sql.create_engine(url.set(database=str(path)), **options)
    sql.event.listen(engine, "connect", lambda connection, _: connection.executescript(SQLITE_SETTINGS))
    return engine


def _migrate(engine: sql.Engine) -> None:
    """Runs in one transaction. Of several replicas that start together, only one migrates."""
    newest = len(MIGRATIONS) + 1
    with engine.begin() as db:
        if _version(db) == newest:
            return
        lock(db)
        if (found := _version(db)) is None:
            tables.create_all(db)
            db.execute(versions.insert().values(version=newest))
        elif found > newest:
            raise BadSetup(f"database: its schema has version {found}, and this stagegraph reads up to {newest}")
        else:
            for migration in MIGRATIONS[found - 1 :]:
                migration(db)
            db.execute(versions.update().values(version=newest))


def _version(db: sql.Connection) -> int | None:
    return db.scalar(sql.select(versions)) if sql.inspect(db).has_table(versions.name) else None
