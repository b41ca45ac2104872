"""With this folder on its path, a priced engine makes fifty useless launches before each replay of a graph."""

import torch

from dspark_plugin.cpu import Graph, LaunchWatcher

create, scratch = LaunchWatcher.__init__, torch.zeros(1)


def create_and_slow_down(watcher):
    create(watcher)
    replay = Graph.replay
    Graph.replay = lambda graph: ([scratch.neg() for _ in range(50)], replay(graph))


LaunchWatcher.__init__ = create_and_slow_down
