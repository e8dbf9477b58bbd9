"""A griffe extension that lists all of a class's fields and properties under Attributes."""

from pkgutil import resolve_name

import griffe

from docs.hooks.text import parse_docstring


class RecordFields(griffe.Extension):
    """Rewrites each class's Attributes section, so that it names every field."""

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        cls.docstring = cls.docstring or griffe.Docstring("", parent=cls)
        meanings = _meanings(cls)
        sections = [each for each in cls.docstring.parsed if each.kind.value != "attributes"]
        attributes = [
            griffe.DocstringAttribute(
                name, annotation=field.annotation, description=meanings.get(name, "")
            )
            for name, field in fields(cls).items()
            # An argument that is kept under its own name is described once, as an argument.
            if name in meanings or (field.annotation and "Args:" not in cls.docstring.value)
        ]
        if attributes:
            cls.docstring.parsed[:] = [*sections, griffe.DocstringSectionAttributes(attributes)]


def fields(cls: griffe.Class) -> dict[str, griffe.Attribute]:
    """Return the public attributes and properties, with those that are inherited."""
    return {
        name: member
        for name, member in cls.all_members.items()
        if member.is_attribute and not name.startswith(("_", "model_config"))
    }


def _meanings(cls: griffe.Class) -> dict[str, str]:
    """Gather what the attributes' docstrings, their `Field`s and the classes' docstrings say."""
    found = {name: each.docstring.value for name, each in fields(cls).items() if each.docstring}
    lineage = [*reversed(cls.mro()), cls]
    if lineage[0].name == "Record":
        declared = resolve_name(cls.path).model_fields
        found |= {name: each.description for name, each in declared.items() if each.description}
    for each in lineage:
        if each.docstring and "Attributes:" in each.docstring.value:
            found |= parse_docstring(each.docstring.value)[1]
    return found
