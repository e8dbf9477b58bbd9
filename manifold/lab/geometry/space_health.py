"""The health of a space, in one pass over its States."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from manifold import limits
from manifold.lab.geometry import linalg
from manifold.lab.geometry import selection as geometry_selection
from manifold.lab.geometry.records import Distribution, FlaggedState, OutlierDimension, SpaceHealth
from manifold.lab.geometry.selection import SpaceFilter, in_one_space
from manifold.lab.local import storage_of
from manifold.schemas import hashing, tensors
from manifold.schemas.literals import Policy, Site
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.search import distribution
from manifold.storage import Storage, refs
from manifold.store import Store

OUTLIER_RATIO = 6
_LISTED = 100


class _Survey:
    """What one reading of the States leaves behind."""

    def __init__(self, storage: Storage, states: Sequence[State], width: int) -> None:
        self.sinks = 0
        self.twins: dict[str, list[str]] = defaultdict(list)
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
            self.twins[hashing.content_hash((vector + 0).tobytes())].append(state_id)
            if state_id in sampled:
                self.sample.append(vector)
            yield vector


def health(
    store: Store,
    selection: Refs | None = None,
    *,
    model: str | None = None,
    layer: int | None = None,
    site: Site | None = None,
    policy: Policy | None = None,
) -> SpaceHealth:
    """Norms, outlier dimensions, the background cosine, duplicates and flagged States.

    It sees the space as search does, so a trace is the mean of its rows.
    """
    storage, warnings = storage_of(store), list[str]()
    with storage.read():
        wanted = SpaceFilter.of(storage, model, layer, site, policy)
        states = in_one_space(storage, selection, wanted, warnings)
    states = geometry_selection.sample(states, limits.SELECTED, warnings)
    first, usable = states[0], [state for state in states if not state.flag]
    flagged = [FlaggedState(state=state.id, flag=state.flag) for state in states if state.flag]
    survey = _Survey(storage, usable, first.width)
    deviations = np.sqrt(survey.scatter / max(1, len(usable)))
    sizes = np.hypot(survey.mean, deviations)
    outliers = _outliers(survey.mean, deviations, sizes) if usable else []
    large = [usable[place].id for place in np.flatnonzero(tensors.are_sinks(survey.norms))]
    twins = sorted((ids for ids in survey.twins.values() if len(ids) > 1), key=len, reverse=True)
    sample = np.array(survey.sample, np.float64).reshape(-1, first.width)
    return SpaceHealth(
        model=first.model,
        layer=first.layer,
        site=first.site,
        width=first.width,
        states=len(states),
        norms=linalg.distribution(survey.norms) if usable else None,
        large=len(large),
        large_states=large[:_LISTED],
        outliers=len(outliers),
        outlier_share=sum(each.share for each in outliers),
        outlier_dimensions=outliers[:_LISTED],
        dimension_sizes=sizes.tolist(),
        background=_cosines(sample),
        centered_background=_cosines(sample - survey.mean) if len(survey.twins) > 1 else None,
        duplicates=len(usable) - len(survey.twins),
        duplicate_groups=[ids[:_LISTED] for ids in twins[:_LISTED]],
        flagged=len(flagged),
        flagged_states=flagged[:_LISTED],
        sinks=survey.sinks,
        warnings=warnings + refs.mixed_policy_warnings(states),
    )


def _outliers(means: Array, deviations: Array, sizes: Array) -> list[OutlierDimension]:
    """Largest first. Dimensions that are always zero have no say in the median."""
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


def _cosines(vectors: Array) -> Distribution | None:
    units = linalg.normalize(vectors[vectors.any(axis=1)])
    if len(units) < 2:
        return None
    return linalg.distribution((units @ units.T)[np.triu_indices(len(units), 1)].clip(-1, 1))
