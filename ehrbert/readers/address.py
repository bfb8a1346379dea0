"""Where a database is, and messages about it that hold no password."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ehrbert.errors import EHRBertError
from ehrbert.readers.files import without_values

ENGINES = {
    "duckdb": "duckdb",
    "sqlite": "sqlite",
    "postgres": "postgres",
    "postgresql": "postgres",
    "bigquery": "bigquery",
    "spark": "spark",
    "pyspark": "spark",
    "sc": "spark",
}


@dataclasses.dataclass(frozen=True)
class Address:
    """A database's file or URL. `name` is the part that is safe to print."""

    engine: str
    name: str
    url: str = dataclasses.field(default="", repr=False)
    secrets: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def parse(cls, source: Any) -> "Address":
        if isinstance(source, Path):
            if not source.is_file():
                raise EHRBertError(f"{source}: no such file")
            with source.open("rb") as file:
                return cls("sqlite" if file.read(6) == b"SQLite" else "duckdb", str(source), str(source))
        if not isinstance(source, str):
            return cls("spark", "the Spark session")
        scheme, _, rest = source.partition("://")
        scheme = scheme.lower().removeprefix("jdbc:").partition("+")[0]
        if scheme not in ENGINES:
            raise EHRBertError(f"{scheme}:// is not supported; a URL starts with one of {', '.join(ENGINES)}")
        if ENGINES[scheme] in ("duckdb", "sqlite"):
            # sqlite:///a.db is /a.db to Ibis, and a.db to SQLAlchemy.
            return cls.parse(Path(rest) if Path(rest).exists() else Path(rest.removeprefix("/")))
        login, _, place = rest.rpartition("@")
        if re.search(r"[@/?#\s]", login):
            raise EHRBertError(
                f"{scheme}:// URL: write @ / ? # and spaces in a name or password as %40 %2F %3F %23 %20"
            )
        settings = re.findall(r"(?i)(?:password|pwd|token|secret|key)[\w.]*=([^&;]+)", place)
        secrets = [
            spelt for secret in (login.partition(":")[2], *settings) for spelt in (secret, unquote(secret)) if spelt
        ]
        return cls(ENGINES[scheme], f"{scheme}://{re.split('[?;&#]', place)[0]}", f"{scheme}://{rest}", tuple(secrets))

    @contextmanager
    def explaining(self, *, rows: bool = False) -> Iterator[None]:
        """Each driver has its own errors. Some quote the URL, and while `rows` are read, some quote a value."""
        try:
            yield
        except (EHRBertError, MemoryError):
            raise
        except ImportError:
            raise EHRBertError(
                f"{self.name}: its driver is missing; run pip install 'ehrbert[{self.engine}]'"
            ) from None
        except Exception as error:
            cause = str(error).strip() or type(error).__name__
            for secret in sorted(self.secrets, key=len, reverse=True):
                cause = cause.replace(secret, "***")
            cause = cause.splitlines()[0]
            raise EHRBertError(f"{self.name}: {(without_values(cause) if rows else cause)[:300]}") from None
