"""The health of a space: its norms, outlier dimensions, background cosine and duplicates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from manifold import limits
from manifold.lab.geometry import linalg
from manifold.lab.geometry.findings import OUTLIER_RATIO
from manifold.lab.geometry.records import Distribution, FlaggedState, OutlierDimension, SpaceHealth
from manifold.lab.geometry.selection import SpaceFilter, sample_states, select_one_space
from manifold.schemas import hashing, tensors
from manifold.schemas.literals import Policy, Site
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where
from manifold.search import distribution
from manifold.storage import Storage, refs
from manifold.store import Store, local_storage

_MAX_LISTED = 100


def health(
    store: Store,
    selection: Refs | None = None,
    *,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    policy: Policy | None = None,
    where: Where = None,
) -> SpaceHealth:
    """Check a space's norms, outlier dimensions, background cosine, duplicates and flags.

    It sees the vectors that search uses, so a trace counts as the mean of its rows.

    Args:
        store: A local store, from `manifold.open`.
        selection: Refs and patterns. The default is the whole space, sampled if it is large.
        model: The space's model. It is needed only if several spaces fit.
        layer: The space's layer, likewise.
        site: The space's site. The default is the residual, if there is one.
        policy: Use only States of this policy. The default is every policy.
        where: Use only States whose metadata fits, as for `store.search`.

    Returns:
        The statistics, with up to 100 examples of each oddity.

    Raises:
        InvalidInput: Several spaces fit, or the selection is empty.
        NotFound: No State fits.
    """
    storage, warnings = local_storage(store), list[str]()
    with storage.read():
        space_filter = SpaceFilter.parse(storage, model, layer, site, policy, where)
        states = select_one_space(storage, selection, space_filter, warnings)
    states = sample_states(states, limits.SELECTED, warnings)
    first, usable = states[0], [state for state in states if not state.flag]
    flagged = [FlaggedState(state=state.id, flag=state.flag) for state in states if state.flag]
    scan = _SpaceScan(storage, usable, first.width)
    deviations = np.sqrt(scan.scatter / max(1, len(usable)))
    sizes = np.hypot(scan.mean, deviations)
    outliers = _outlier_dimensions(scan.mean, deviations, sizes) if usable else []
    large = [usable[index].id for index in np.flatnonzero(tensors.are_outsized(scan.norms))]
    duplicates = sorted(
        (ids for ids in scan.ids_by_vector.values() if len(ids) > 1), key=len, reverse=True
    )
    sample = np.array(scan.sample, np.float64).reshape(-1, first.width)
    return SpaceHealth(
        model=first.model,
        layer=first.layer,
        site=first.site,
        width=first.width,
        states=len(states),
        norms=linalg.summarize(scan.norms) if usable else None,
        large=len(large),
        large_states=large[:_MAX_LISTED],
        outliers=len(outliers),
        outlier_share=sum(each.share for each in outliers),
        outlier_dimensions=outliers[:_MAX_LISTED],
        dimension_sizes=sizes.tolist(),
        background=_pairwise_cosines(sample),
        centered_background=_pairwise_cosines(sample - scan.mean)
        if len(scan.ids_by_vector) > 1
        else None,
        duplicates=len(usable) - len(scan.ids_by_vector),
        duplicate_groups=[ids[:_MAX_LISTED] for ids in duplicates[:_MAX_LISTED]],
        flagged=len(flagged),
        flagged_states=flagged[:_MAX_LISTED],
        sinks=scan.sinks,
        warnings=warnings + refs.mixed_policy_warnings(states),
    )


class _SpaceScan:
    """Statistics that are gathered in one pass over the States, in bounded memory."""

    def __init__(self, storage: Storage, states: Sequence[State], width: int) -> None:
        self.sinks = 0
        self.ids_by_vector: dict[str, list[str]] = defaultdict(list)
        self.sample: list[Array] = []
        self.mean, self.scatter = np.zeros((2, width))
        norms: list[float] = []
        for block in linalg.in_blocks(self._vectors(storage, states, width)):
            before = len(norms)
            norms += np.sqrt(linalg.squared_norms(block)).tolist()
            # Chan's update, since a dimension's mean can dwarf its deviation.
            centre = block.mean(axis=0)
            step, share = centre - self.mean, len(block) / len(norms)
            self.scatter += linalg.squared_norms((block - centre).T) + step**2 * before * share
            self.mean += step * share
        self.norms = np.array(norms)

    def _vectors(self, storage: Storage, states: Sequence[State], width: int) -> Iterator[Array]:
        ids = [state.id for state in states]
        sampled = set(sorted(ids)[: min(distribution.SAMPLE_SIZE, linalg.VALUES_HELD // width)])
        for state_id, tensor in zip(ids, storage.tensors(ids), strict=True):
            vector, _ = tensors.search_vector(tensor)
            self.sinks += linalg.non_sink_rows(tensor)[1] if len(tensor) > 1 else 0
            # Adding zero turns -0.0 into 0.0.
            self.ids_by_vector[hashing.content_hash((vector + 0).tobytes())].append(state_id)
            if state_id in sampled:
                self.sample.append(vector)
            yield vector


def _outlier_dimensions(means: Array, deviations: Array, sizes: Array) -> list[OutlierDimension]:
    """List the outliers, largest first. The median ignores dimensions that are always zero."""
    median, total = np.median(sizes[sizes > 0]), (sizes**2).sum()
    return [
        OutlierDimension(
            dimension=each,
            mean=means[each],
            deviation=deviations[each],
            times_median=sizes[each] / median,
            share=sizes[each] ** 2 / total,
        )
        for each in np.argsort(-sizes)[: (sizes > OUTLIER_RATIO * median).sum()].tolist()
    ]


def _pairwise_cosines(vectors: Array) -> Distribution | None:
    units = linalg.normalize(vectors[vectors.any(axis=1)])
    if len(units) < 2:
        return None
    return linalg.summarize((units @ units.T)[np.triu_indices(len(units), 1)].clip(-1, 1))
