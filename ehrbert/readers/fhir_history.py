"""FHIR's life cycle, in the table `resources`: later versions, deletions and merged patients."""

from collections import Counter

import duckdb

MERGE_STEPS = 4  # each doubles the length of the chains that are followed

# Bundles may reuse an id for other people's resources, so only a higher version moves one to another subject.
_OUTDATED = """
SELECT place FROM (
    SELECT rowid AS place, type, id, subject, try_cast(version AS BIGINT) AS number, (
        coalesce(epoch_us(try_cast(updated AS TIMESTAMPTZ)), 0), coalesce(number, 0),
        coalesce(status IN ('entered-in-error', 'corrected', 'amended') OR verification != '', false)
    ) AS age
    FROM resources SEMI JOIN (FROM resources SELECT type, id GROUP BY ALL HAVING count(*) > 1) USING (type, id)
) QUALIFY age < max(age) OVER (PARTITION BY type, id, subject) OR number < max(number) OVER (PARTITION BY type, id)
"""
_DELETED = """
SELECT own.rowid FROM resources AS own
JOIN (
    SELECT regexp_extract(split_part(text ->> '$.request.url', '/_history/', 1), '[^/]+/[^/]+$') AS address,
        try_cast(text ->> '$.response.lastModified' AS TIMESTAMPTZ) AS deleted
    FROM resources WHERE type IS NULL AND (text ->> '$.request.method') = 'DELETE'
) ON address = own.type || '/' || own.id
WHERE NOT coalesce(try_cast(own.updated AS TIMESTAMPTZ) > deleted, false)
"""
_MERGES = """
CREATE TABLE merges AS
WITH items AS (
    SELECT id, unnest(items(text ->> 'link')) AS item FROM resources WHERE type = 'Patient' AND contains(text, '"link"')
), links AS (
    SELECT own.id, item ->> 'type' AS kind, far.target.id AS other
    FROM items AS own
    JOIN far ON far.type = 'Patient' AND far.key = coalesce(
        reference_key(item ->> '$.other.reference'), identifier_key(item ->> '$.other.identifier'))
    UNION ALL  -- the old record may have been left out of the export
    SELECT id, item ->> 'type', reference_key(item ->> '$.other.reference')
    FROM items WHERE (item ->> 'type') = 'replaces'
)
SELECT if(kind = 'replaces', other, id) AS merged, min(if(kind = 'replaces', id, other)) AS survivor
FROM links WHERE kind IN ('replaces', 'replaced-by') AND id != other GROUP BY merged
"""
_FOLLOW = "UPDATE merges SET survivor = later.survivor FROM merges AS later WHERE merges.survivor = later.merged"


def remove_outdated(connection: duckdb.DuckDBPyConnection) -> Counter[tuple[str, str]]:
    """Returns how many resources went, by type and reason."""
    outdated = _remove(connection, f"rowid IN ({_OUTDATED})", "replaced by a later version")
    return outdated + _remove(connection, f"rowid IN ({_DELETED})", "deleted by a later bundle")


def merge_patients(connection: duckdb.DuckDBPyConnection) -> Counter[tuple[str, str]]:
    """Make the table `merges`, from each merged patient's id to the survivor's, and remove the merged ones."""
    connection.execute(_MERGES)
    for _ in range(MERGE_STEPS):
        connection.execute(_FOLLOW)
    connection.execute("DELETE FROM merges WHERE survivor IN (SELECT merged FROM merges)")  # a ring has no survivor
    return _remove(connection, "type = 'Patient' AND id IN (SELECT merged FROM merges)", "merged into another patient")


def _remove(connection: duckdb.DuckDBPyConnection, condition: str, reason: str) -> Counter[tuple[str, str]]:
    gone = connection.execute(f"SELECT type, count(*) FROM resources WHERE {condition} GROUP BY type").fetchall()
    if gone:
        connection.execute(f"DELETE FROM resources WHERE {condition}")
    return Counter({(kind, reason): count for kind, count in gone})
