"""OMOP's vocabulary tables. They run to tens of millions of rows, so each is filtered as it is read."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.events.parsing import NULL, as_text, identify
from ehrbert.events.rows import Term
from ehrbert.events.schema import HIERARCHY, no_hierarchy
from ehrbert.events.spelling import known_unit
from ehrbert.readers.files import Table, require
from ehrbert.readers.omop_rows import UNIT_OR, omop_ids

TABLES = ("concept", "concept_relationship", "concept_ancestor")
# From a product towards its ingredients. Each leads one way only, so following them never reaches a sibling.
TOWARDS_INGREDIENT = (
    *("RxNorm has ing", "Consists of", "Tradename of", "Contains", "Form of"),
    *("Quantified form of", "Marketed form of", "Box of", "RxNorm is a"),
)
MAX_STEPS = 10


def select(table: Table | None, columns: list[str], **allowed: Collection[Any]) -> pd.DataFrame:
    """The rows whose columns hold the allowed values. Columns of concept ids come back as integers."""
    found = []
    if table is not None and table.columns and all(map(len, allowed.values())):
        require(table, *(name for name in (*columns, *allowed) if name != "invalid_reason"))
        sets = {name: pa.array(values) for name, values in allowed.items()}
        narrowed = table.where(allowed) if hasattr(table, "where") else table
        for batch in narrowed.batches([*columns, *allowed]):
            for name, values in sets.items():
                chosen = pc.is_in(_typed(name, batch[name]), values)
                batch = type(batch)({other: column.filter(chosen) for other, column in batch.items()})
            found.append(pa.table({name: _typed(name, batch[name]) for name in columns}))
    empty = pa.table({name: _typed(name, pa.array([], pa.string())) for name in columns})
    return pa.concat_tables([empty, *found]).to_pandas()


def _typed(name: str, column: pa.Array) -> pa.Array:
    return pa.array(identify(omop_ids(column))) if "concept_id" in name else as_text(column)


class Vocabulary:
    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._concept, self._relationship, self._ancestor = (tables.get(name) for name in TABLES)
        self.details: dict[str, dict[str, Any]] = {}
        self._used: dict[str, set[str]] = {"condition": set(), "drug": set()}

    def name_terms(self, terms: list[Term]) -> list[Term]:
        """Spell concepts as VOCABULARY/code. One that the vocabulary lacks stays OMOP/id."""
        named = {name for term in terms for name in (term.code, (term.unit or "").partition(UNIT_OR)[0], *term.aliases)}
        named |= {term.answer for term in terms}
        ids = {int(name[5:]) for name in named if name and name.startswith("OMOP/") and name[5:].isdecimal()}
        columns = ["concept_id", "vocabulary_id", "concept_code", "concept_name"]
        found = select(self._concept, columns, concept_id=sorted(number for number in ids if number < -NULL))
        found = found.dropna(subset=columns[:3]).fillna("")
        concepts = {f"OMOP/{row.concept_id}": row for row in found.itertuples()}

        def spell(code: str) -> str:
            return f"{concepts[code].vocabulary_id}/{concepts[code].concept_code}" if code in concepts else code

        def complete(term: Term) -> Term:
            if term.unit and UNIT_OR in term.unit:
                concept, _, text = term.unit.partition(UNIT_OR)
                listed = concepts[concept].concept_code if concept in concepts else None
                term = term._replace(unit=known_unit(concept) or listed or text or concept)
            answer = concepts[term.answer].concept_name if term.answer in concepts else term.answer
            term = term._replace(answer=term.answer and spell(term.answer))
            if not term.code or not term.code.startswith("OMOP/"):
                return term
            self.details[spell(term.code)] = {"concept_id": int(term.code[5:])}
            if term.code not in concepts:
                return term._replace(aliases=(*term.aliases, *map(spell, term.aliases)))
            self._used.get(term.kind, set()).add(concepts[term.code].vocabulary_id)
            return term._replace(
                code=spell(term.code),
                aliases=(term.code, *term.aliases, *map(spell, term.aliases)),
                description=": ".join(filter(None, (concepts[term.code].concept_name, answer))) or None,
            )

        return [complete(term) for term in terms]

    def use(self, terms: list[Term]) -> list[Term]:
        """Note the vocabularies of a source whose codes are spelt already."""
        for term in terms:
            self._used.get(term.kind, set()).add((term.code or "").partition("/")[0])
        return terms

    def hierarchy(self) -> pd.DataFrame:
        """All edges of the vocabularies in use, so that it shows nothing of which codes people hold."""
        used = self._used["condition"] | self._used["drug"]
        if not used or not any(table and table.columns for table in (self._relationship, self._ancestor)):
            return no_hierarchy()
        columns = ["concept_id", "domain_id", "vocabulary_id", "concept_class_id", "concept_code"]
        drug_vocabularies = {"RxNorm", "RxNorm Extension"} if self._used["drug"] else set()
        concepts = select(
            self._concept, columns, vocabulary_id=sorted(used | drug_vocabularies), domain_id=["Condition", "Drug"]
        )
        concepts = concepts.dropna(subset="concept_code").drop_duplicates("concept_id").set_index("concept_id")
        code = concepts.vocabulary_id + "/" + concepts.concept_code
        is_drug = concepts.domain_id == "Drug"
        conditions = concepts.index[~is_drug & concepts.vocabulary_id.isin(self._used["condition"])]
        drugs = concepts.index[is_drug & concepts.vocabulary_id.isin(self._used["drug"])]
        ingredients = concepts.index[is_drug & (concepts.concept_class_id == "Ingredient")]

        ends = ["descendant_concept_id", "ancestor_concept_id"]
        contents = select(self._ancestor, ends, ancestor_concept_id=ingredients.to_numpy()).set_axis(
            ["child", "parent"], axis=1
        )
        follow = TOWARDS_INGREDIENT if contents.empty and len(ingredients) else ()
        links = select(
            self._relationship,
            ["concept_id_1", "concept_id_2", "relationship_id", "invalid_reason"],
            relationship_id=["Is a", *follow],
        ).set_axis(["child", "parent", "relationship", "invalid"], axis=1)
        links = links[~links.invalid.isin(["D", "U"])]
        is_a = links.relationship == "Is a"
        if follow:
            brands = concepts.index[concepts.concept_class_id == "Brand Name"]  # one brand covers unlike products
            contents = _reach(links.loc[~is_a & ~links.parent.isin(brands), ["child", "parent"]], ingredients)
        edges = pd.concat(
            [
                links[is_a & links.child.isin(conditions) & links.parent.isin(conditions)].assign(kind="condition"),
                contents[contents.child.isin(drugs)].assign(kind="drug"),
            ]
        )
        edges = edges.loc[edges.child != edges.parent, ["child", "parent", "kind"]].drop_duplicates()
        edges = edges.sort_values(["child", "parent"], ignore_index=True)
        frame = edges.assign(
            code=code.loc[edges.child].array, concept_id=edges.child, parent=code.loc[edges.parent].array
        )
        return frame[HIERARCHY.names]


def _reach(links: pd.DataFrame, ingredients: pd.Index) -> pd.DataFrame:
    """Pairs of a product and an ingredient that a chain of links joins."""
    links = links[~links.child.isin(ingredients)]
    found = [links[links.parent.isin(ingredients)]]
    while len(found[-1]) and len(found) < MAX_STEPS:
        step = links.rename(columns={"parent": "via"}).merge(found[-1].rename(columns={"child": "via"}))
        found.append(step[["child", "parent"]].drop_duplicates())
    return pd.concat(found)
