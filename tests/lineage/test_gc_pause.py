import gc

import pytest

import manifold


def test_a_walk_leaves_the_collector_as_it_found_it(local):
    state = local.add([1.0, 2.0], "m", 0)
    with pytest.raises(manifold.NoAncestry):
        local.lineage.ancestors(state)
    assert gc.isenabled()
    gc.disable()
    try:
        local.lineage.descendants(state)
        assert not gc.isenabled()
    finally:
        gc.enable()
