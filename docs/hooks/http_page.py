"""Describe every route in the server's OpenAPI document, the errors and the gateway's headers."""

import inspect
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import manifold
from docs.hooks import python_page
from docs.hooks.text import parse_docstring, prose, table
from manifold.api.gateway.headers import GatewayOptions, header_name
from manifold.api.middleware.guards import ApiKeys
from manifold.api.server.app import create_app
from manifold.operations import OPERATIONS

Json = dict[str, Any]

_COLUMNS = ("Name", "Type", "Meaning")
_USUAL_MEANINGS = {
    "ref": "A name or an id.",
    "selection": "Refs, or patterns such as `conversation/happy*@12`.",
    "model": "A model's name or alias.",
    "layer": "The block whose output a State is, counted from 0. The embedding is -1.",
    "site": "Where in the model a State was read.",
    "policy": "Which token positions a State stands for.",
    "seed": "The seed of any random choice.",
}
"""For a parameter that neither its route nor a Python call describes."""


def generate() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, manifold.open(folder) as store:
        document = create_app(store, ApiKeys()).openapi()
    schemas, calls = document["components"]["schemas"], _python_calls()
    by_tag = defaultdict(list, {each.tag: [] for each in OPERATIONS})
    for path, methods in sorted(document["paths"].items()):
        for method, route in methods.items():
            by_tag[route["tags"][0]].append((f"{method.upper()} {path}", route))
    parts = []
    for tag, routes in by_tag.items():
        parts.append(f"## Routes: {tag}")
        for name, route in routes:
            parts += _route(name, route, schemas, calls.get(name.removesuffix(".svg"), {}))
    yield from parts
    yield "## Objects"
    yield from _objects("\n".join(parts), schemas)


def request_headers() -> str:
    _, meanings = parse_docstring(GatewayOptions.__doc__)
    rows = [(f"`{header_name(name)}`", meanings[name]) for name in GatewayOptions.model_fields]
    return table(("Request header", "Meaning"), rows)


def error_codes() -> str:
    return table(("Code", "Status", "Python", "Meaning"), _errors())


def _errors() -> Iterator[tuple[str, ...]]:
    kinds = [each for each in vars(manifold.errors).values() if hasattr(each, "status")]
    kinds.remove(manifold.ManifoldError)
    for kind in sorted(kinds, key=lambda each: each.status):
        link = f"[`{kind.__name__}`][manifold.errors.{kind.__name__}]"
        yield f"`{kind.code}`", str(kind.status), link, inspect.getdoc(kind).partition("\n")[0]


def _python_calls() -> dict[str, dict[str, Any]]:
    """Find, for each route, the public calls whose source names the route's operation."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for entries in python_page.sections().values():
        for name, call in entries.items():
            used = re.findall(r"backend\.call\(\s*(?:operations\.)?(\w+)", call.source)
            for each in OPERATIONS:
                if call.is_function and each.function.__name__ in used:
                    found[f"{each.method} {each.path}"][name] = call
    return found


def _route(name: str, route: Json, schemas: Json, calls: dict[str, Any]) -> Iterator[str]:
    anchor = re.sub(r"\W+", "-", name.lower()).strip("-")
    yield f"### `{name}` {{ #{anchor} }}"
    yield prose(route["description"])
    # A parameter means what the Python call's argument of the same name does.
    meanings = dict(_USUAL_MEANINGS)
    for call in reversed(calls.values()):
        meanings |= parse_docstring(call.docstring.value)[1]
    rows = [
        _row(each["name"], each["schema"], each["required"], meanings)
        for each in route.get("parameters", ())
    ]
    yield table(("Parameter", *_COLUMNS[1:]), rows).replace(" or null |", " |")  # Not in a URL.
    body = route.get("requestBody", {}).get("content", {})
    if "application/json" in body:
        schema = schemas[_name_of(body["application/json"]["schema"])]
        yield table(("Key of the JSON body", *_COLUMNS[1:]), _fields(schema, meanings))
    sentences = ["The body is a file."] if "application/octet-stream" in body else []
    media, answer = next(iter(route["responses"]["200"].get("content", {"": {}}).items()))
    if media == "application/json":
        sentences.append(f"The answer is {_type(answer['schema'])}.")
    else:
        sentences.append(
            f"The answer is {f'`{media}`' if media else 'the content itself, and not JSON'}."
        )
    if calls:
        links = (f"[`{label}`][{call.path}]" for label, call in calls.items())
        sentences.append(f"In Python, see {' and '.join(links)}.")
    yield " ".join(sentences)


def _objects(routes: str, schemas: Json) -> Iterator[str]:
    """Describe the schemas that the routes link to, and those that these link to in turn."""
    described: dict[str, str] = {}
    pages = [routes]
    for page in pages:
        for name in re.findall(r"\(#object-([\w-]+)\)", page):
            if name not in described:
                text, meanings = parse_docstring(schemas[name].get("description"))
                fields = table(_COLUMNS, _fields(schemas[name], meanings, is_request=False))
                # These would crowd the calls and routes of like names out of a search.
                heading = f"### {name} {{ #object-{name} data-search-exclude }}"
                described[name] = f"{heading}\n\n{prose(text)}\n\n{fields}"
                pages.append(described[name])
    return (described[name] for name in sorted(described))


def _fields(schema: Json, meanings: dict[str, str], is_request: bool = True) -> list[list[str]]:
    required = schema.get("required", ()) if is_request else ()
    properties = schema.get("properties", {})
    return [_row(name, each, name in required, meanings) for name, each in properties.items()]


def _row(name: str, schema: Json, is_required: bool, meanings: dict[str, str]) -> list[str]:
    meaning = prose(schema.get("description") or meanings.get(name, ""))
    if is_required:
        meaning = f"**Required.** {meaning}"
    elif schema.get("default") not in (None, "", [], {}):
        meaning += f" The default is `{json.dumps(schema['default'])}`."
    return [f"`{name}`", _type(schema), meaning]


def _name_of(reference: Json) -> str:
    return reference["$ref"].rpartition("/")[2]


def _type(schema: Json) -> str:
    if "$ref" in schema:
        return f"[{_name_of(schema)}](#object-{_name_of(schema)})"
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(dict.fromkeys(map(_type, choices)))
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return ", ".join(f"`{value}`" for value in values)
    if items := schema.get("items"):
        return f"list of {_type(items)}"
    if items := schema.get("prefixItems"):
        return f"\\[{', '.join(map(_type, items))}]"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"object of {_type(values)}"
    return schema.get("format") or schema.get("type", "any")
