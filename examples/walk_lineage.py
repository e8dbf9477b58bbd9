"""Walk a State's lineage, and see how far each ancestor is from it.

    manifold demo --no-serve --store lab
    python examples/walk_lineage.py lab "Manifold Ghost"

The first argument may also be a server's URL.
"""

import sys

import networkx as nx

import manifold


def main(where: str, ref: str) -> None:
    with manifold.connect(where) if "://" in where else manifold.open(where, create=False) as store:
        state = store.get(ref)
        ancestors = store.lineage.ancestors(state)  # Raises rather than guess across a gap.
        steps = nx.shortest_path_length(ancestors.graph(), target=state.id)
        print(f"{state}: ancestry {state.ancestry}")
        for ancestor in ancestors.states:
            cosine = store.compare(state, ancestor).cosine
            place = "" if cosine.percentile is None else f" (percentile {cosine.percentile:.0f})"
            print(f"  {steps[ancestor.id]} up: {ancestor}, cosine {cosine.score:.3f}{place}")
        for root in (a for a in ancestors.states if a.ancestry == "root"):
            print(f"Root {root} has {len(store.lineage.descendants(root).states)} descendants.")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:3])
    except manifold.ManifoldError as error:
        sys.exit(str(error))
