"""A model of how Ray hands out GPUs, after `NodeResourceInstanceSet::TryAllocate`, explored over every order of starts.

A GPU is a sorted tuple of the names on it, a node a sorted tuple of GPUs, and a cluster a sorted tuple of nodes.
"""

import collections

WHOLE = 10_000
RESERVED = "~"  # begins the name of a reservation


class Raylets:
    def __init__(self, placements):
        self.units = {name: int(each.share * WHOLE) for name, each in placements.items()}  # Ray truncates
        self.reservations = {
            name: [f"{RESERVED}{name} {share}" for share in each.reserved] for name, each in placements.items()
        }
        for names in self.reservations.values():
            self.units |= {name: int(float(name.split()[1]) * WHOLE) for name in names}

    def landings(self, cluster, name):
        """Serve may send it to any node that has room. There it gets the fullest GPU that fits, or any of a tie."""
        for at, node in enumerate(cluster):
            if at and node == cluster[at - 1]:
                continue
            rooms = [WHOLE - sum(self.units[other] for other in gpu) for gpu in node]
            tightest = min((room for room in rooms if room >= self.units[name]), default=None)
            for index in {gpu: index for index, gpu in enumerate(node) if rooms[index] == tightest}.values():
                changed = _replaced(node, index, tuple(sorted((*node[index], name))))
                yield _replaced(cluster, at, changed)

    def outcomes(self, clusters, counts):
        """Every state in which all of `counts` run, from any of `clusters`. Fails if some order leaves one waiting."""
        wanted = collections.Counter({name: count for name, count in counts.items() if self.units[name]})
        wanted.update(each for name in counts for each in self.reservations[name])
        finished, seen, stack = set(), set(clusters), list(clusters)
        while stack:
            cluster = stack.pop()
            waiting = wanted - collections.Counter(name for gpu in gpus_of(cluster) for name in gpu)
            if not waiting:
                finished.add(cluster)
            for name in waiting:
                if any(each in waiting for each in self.reservations.get(name, ())):
                    continue  # Serve starts a deployment's actors before its replicas
                following = set(self.landings(cluster, name))
                assert following, f"{name} never starts after {cluster}"
                stack += following - seen
                seen |= following
        return finished


def empty(*gpus):
    return tuple(sorted(((),) * count for count in gpus))


def gpus_of(cluster):
    return [gpu for node in cluster for gpu in node]


def replicas_of(cluster):
    return [[name for name in gpu if not name.startswith(RESERVED)] for gpu in gpus_of(cluster)]


def after_kills(clusters):
    """The states with one more replica gone."""
    return {
        _replaced(cluster, at, _replaced(node, index, gpu[:place] + gpu[place + 1 :]))
        for cluster in clusters
        for at, node in enumerate(cluster)
        for index, gpu in enumerate(node)
        for place, name in enumerate(gpu)
        if not name.startswith(RESERVED)
    }


def _replaced(items, index, item):
    return tuple(sorted((*items[:index], item, *items[index + 1 :])))
