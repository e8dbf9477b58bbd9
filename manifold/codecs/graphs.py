"""Writing a lineage graph as Graphviz DOT or GraphML."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import networkx as nx


def to_dot(graph: "nx.DiGraph[str]") -> str:
    """Render a graph whose nodes have a `label` and an `ancestry`, and whose edges a `kind`."""
    lines = ["digraph lineage {", "  node [shape=box, style=rounded];"]
    for node, data in graph.nodes(data=True):
        label = _dot_string(data["label"], data["ancestry"])
        lines.append(f"  {_dot_string(node)} [label={label}];")
    for parent, child, data in graph.edges(data=True):
        ends = f"{_dot_string(parent)} -> {_dot_string(child)}"
        lines.append(f"  {ends} [label={_dot_string(data['kind'])}];")
    return "\n".join([*lines, "}"])


def _dot_string(*lines: str) -> str:
    """Quote lines as a DOT string. Graphviz reads escapes and HTML entities inside quotes too."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'


def to_graphml(graph: "nx.DiGraph[str]") -> str:
    import networkx as nx

    return "\n".join(nx.generate_graphml(graph))
