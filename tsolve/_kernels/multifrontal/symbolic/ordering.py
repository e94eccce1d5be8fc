"""A fill-reducing order, by approximate minimum degree (Amestoy, Davis and Duff, 1996).

Eliminating an unknown joins its neighbours into a clique. The graph keeps such a clique as a list of its members, not
as edges, so it never grows. Unknowns with the same neighbours are merged into one of greater weight, and a degree is
bounded by adding up cliques as if they overlapped only inside the newest.
"""

import math

import numpy as np

from ..compiling import NONE, inline, kernel
from ..layout import Array
from .graphs import Graph

# Records, since an unknown's fields are read together and unknowns are visited at random.
_UNKNOWN = np.dtype(
    [
        ("start", np.int64),  # Of its links: first the cliques that it is in, then its other neighbours.
        ("cliques", np.int32),
        ("links", np.int32),
        ("weight", np.int32),  # How many unknowns it stands for. Zero once it is merged or eliminated.
        ("degree", np.int32),
        ("newest", np.int32),  # The last clique that it joined.
        ("next", np.int32),  # In its bucket: by degree, or by fingerprint while it is in the newest clique.
        ("previous", np.int32),
        ("fingerprint", np.int32),
        ("follower", np.int32),  # The unknowns that it stands for form a ring.
        ("listed_by", np.int32),  # The unknown whose links are being compared with others', if they include it.
        ("is_held", np.bool_),  # Held back, so never in a bucket and never merged.
    ],
    align=True,
)

# A clique has the number of the unknown whose elimination made it.
_CLIQUE = np.dtype(
    [
        ("start", np.int64),
        ("members", np.int32),
        ("weight", np.int32),  # Zero once a newer clique contains it.
        ("outside", np.int32),  # The weight of its members that are not in the clique `compared_with`.
        ("compared_with", np.int32),
    ],
    align=True,
)


def hubs_of(graph: Graph) -> Array:
    """A mask of the nodes that are left to the end. Each would be in most cliques and in most separators, and scanning
    its links each time would take quadratic time."""
    return np.diff(graph.starts) > max(16, 10 * math.isqrt(graph.n))


def minimum_degree(graph: Graph, held_back: Array | None = None) -> Array:
    """The unknowns in the order of their elimination. Those held back come last as they are, but count in degrees."""
    n, is_hub, last = graph.n, hubs_of(graph), np.empty(0, np.int64) if held_back is None else held_back
    unknowns, cliques = np.zeros(n, _UNKNOWN), np.zeros(n, _CLIQUE)
    unknowns["weight"], unknowns["is_held"][last] = ~is_hub, True
    last, order = np.concatenate((last[~is_hub[last]], np.flatnonzero(is_hub))), np.empty(n, np.int32)
    order[n - len(last) :] = last
    # The living cliques never have more members than the graph had links.
    members = np.empty(len(graph.neighbours) + 2 * n, np.int32)
    by_degree, by_fingerprint = np.full(n + 1, NONE, np.int32), np.full(1 << n.bit_length(), NONE, np.int32)
    _start(graph.starts, unknowns, cliques, by_degree)
    _eliminate(unknowns, graph.neighbours.copy(), cliques, members, by_degree, by_fingerprint, order[: n - len(last)])
    return order


@inline
def _enqueue(unknowns: Array, by_degree: Array, number: int) -> None:
    unknown = unknowns[number]
    unknown.previous, unknown.next = NONE, by_degree[unknown.degree]
    if unknown.next != NONE:
        unknowns[unknown.next].previous = number
    by_degree[unknown.degree] = number


@inline
def _dequeue(unknowns: Array, by_degree: Array, number: int) -> None:
    unknown = unknowns[number]
    if unknown.next != NONE:
        unknowns[unknown.next].previous = unknown.previous
    if unknown.previous != NONE:
        unknowns[unknown.previous].next = unknown.next
    else:
        by_degree[unknown.degree] = unknown.next


@kernel
def _start(starts: Array, unknowns: Array, cliques: Array, by_degree: Array) -> None:
    for number in range(len(unknowns)):
        unknown = unknowns[number]
        unknown.start, unknown.follower = starts[number], number
        unknown.links = unknown.degree = starts[number + 1] - starts[number]
        unknown.newest = unknown.listed_by = cliques[number].compared_with = NONE
        if unknown.weight and not unknown.is_held:
            _enqueue(unknowns, by_degree, number)


@inline
def _absorb(unknowns: Array, number: int, other: int) -> None:
    """Let one unknown stand for another too. Swapping two followers joins their rings."""
    kept, gone = unknowns[number], unknowns[other]
    kept.weight, gone.weight = kept.weight + gone.weight, 0
    kept.follower, gone.follower = gone.follower, kept.follower


@inline
def _compact(cliques: Array, members: Array, eliminated: Array) -> int:
    """Close the gaps that absorbed cliques have left, and return where the free space begins."""
    end = 0
    for at in range(len(eliminated)):
        clique = cliques[eliminated[at]]
        if clique.weight:
            for member in range(clique.members):
                members[end + member] = members[clique.start + member]
            clique.start = end
            end += clique.members
    return end


@inline
def _gather(unknowns: Array, links: Array, cliques: Array, members: Array, pivot: int, found: Array) -> int:
    """List the pivot's neighbours in `found`, and count them. Their clique absorbs those that the pivot was in."""
    unknown, count = unknowns[pivot], 0
    unknown.newest = pivot
    for link in range(unknown.cliques + 1):
        source, begin, end = links, unknown.start + unknown.cliques, unknown.start + unknown.links
        if link < unknown.cliques:
            clique = cliques[links[unknown.start + link]]
            source, begin, end = members, clique.start, clique.start + clique.members
            clique.weight = 0
        for at in range(begin, end):
            neighbour = unknowns[source[at]]
            if neighbour.weight and neighbour.newest != pivot:
                neighbour.newest, found[count] = pivot, source[at]
                count += 1
    return count


@inline
def _measure_overlaps(unknowns: Array, links: Array, cliques: Array, pivot: int, number: int) -> None:
    unknown = unknowns[number]
    for at in range(unknown.start, unknown.start + unknown.cliques):
        clique = cliques[links[at]]
        if clique.compared_with != pivot:
            clique.compared_with, clique.outside = pivot, clique.weight
        clique.outside -= unknown.weight


@inline
def _relink(unknowns: Array, links: Array, cliques: Array, pivot: int, number: int) -> tuple[int, int]:
    """Replace the links that the pivot's clique makes redundant, of which there is at least one, by a link to it.

    Returns a bound on the weight of the unknown's neighbours outside that clique, and the sum of its other links.
    """
    unknown = unknowns[number]
    start = end = unknown.start
    outside = checksum = 0
    for at in range(start, start + unknown.cliques):
        clique = cliques[links[at]]
        if clique.outside > 0:
            links[end] = links[at]
            outside, checksum, end = outside + clique.outside, checksum + links[at], end + 1
        else:
            clique.weight = 0
    middle = end
    for at in range(start + unknown.cliques, start + unknown.links):
        neighbour = unknowns[links[at]]
        if neighbour.weight and neighbour.newest != pivot:
            links[end] = links[at]
            outside, checksum, end = outside + neighbour.weight, checksum + links[at], end + 1
    links[end] = links[middle]
    links[middle] = links[start]
    links[start] = pivot
    unknown.cliques, unknown.links = middle + 1 - start, end + 1 - start
    return outside, checksum


@inline
def _merge_twins(unknowns: Array, links: Array, number: int) -> None:
    """Merge the unknowns with equal links in the bucket that starts with this one."""
    while number != NONE:
        unknown = unknowns[number]
        other = unknown.next if unknown.weight else NONE
        if other != NONE:
            for at in range(unknown.start, unknown.start + unknown.links):
                unknowns[links[at]].listed_by = number
        while other != NONE:
            twin = unknowns[other]
            if twin.weight and twin.links == unknown.links:
                at, end = twin.start, twin.start + twin.links
                while at < end and unknowns[links[at]].listed_by == number:
                    at += 1
                if at == end:
                    _absorb(unknowns, number, other)
            other = twin.next
        if unknown.weight and unknown.next != NONE:
            for at in range(unknown.start, unknown.start + unknown.links):
                unknowns[links[at]].listed_by = NONE
        number = unknown.next


@kernel
def _eliminate(
    unknowns: Array, links: Array, cliques: Array, members: Array, by_degree: Array, by_fingerprint: Array, order: Array
) -> None:
    placed = free = lowest = np.int64(0)
    while placed < len(order):
        while by_degree[lowest] == NONE:
            lowest += 1
        pivot = np.int64(by_degree[lowest])
        _dequeue(unknowns, by_degree, pivot)
        if free + len(unknowns) - placed > len(members):
            free = _compact(cliques, members, order[:placed])
        joined = members[free:]
        count = _gather(unknowns, links, cliques, members, pivot, joined)

        for at in range(count):
            if not unknowns[joined[at]].is_held:
                _dequeue(unknowns, by_degree, np.int64(joined[at]))
            _measure_overlaps(unknowns, links, cliques, pivot, np.int64(joined[at]))
        weight = 0
        for at in range(count):
            number = np.int64(joined[at])
            unknown = unknowns[number]
            outside, checksum = _relink(unknowns, links, cliques, pivot, number)
            if unknown.is_held:
                weight += 1
                continue
            if outside == 0:  # It can go with the pivot, at no further fill.
                _absorb(unknowns, pivot, number)
                continue
            weight += unknown.weight
            unknown.degree = min(np.int64(unknown.degree), outside)
            unknown.fingerprint = checksum & (len(by_fingerprint) - 1)
            unknown.next, by_fingerprint[unknown.fingerprint] = by_fingerprint[unknown.fingerprint], number

        number = pivot
        for _ in range(unknowns[pivot].weight):
            order[placed], number = number, np.int64(unknowns[number].follower)
            placed += 1
        unknowns[pivot].weight = 0

        clique = cliques[pivot]
        clique.start, clique.weight = free, weight
        for at in range(count):
            unknown = unknowns[joined[at]]
            if unknown.weight and not unknown.is_held:
                _merge_twins(unknowns, links, np.int64(by_fingerprint[unknown.fingerprint]))
                by_fingerprint[unknown.fingerprint] = NONE
            if unknown.weight and not unknown.is_held:
                unknown.degree = min(unknown.degree + weight, len(unknowns) - placed) - unknown.weight
                lowest = min(lowest, np.int64(unknown.degree))
                _enqueue(unknowns, by_degree, np.int64(joined[at]))
            if unknown.weight:
                joined[clique.members] = joined[at]
                clique.members += 1
        free += clique.members
