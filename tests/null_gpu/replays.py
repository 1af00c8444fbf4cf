"""CUDA graphs for the stand-in driver, whose own replays do nothing.

Like a real graph, these repeat the captured operators on the same memory with the same Python
numbers, and run none of the Python between them.
"""

import emulate
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._operators, self._replays = [], 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **keywords or {})
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            fixed = tree_map_only(torch.Tensor, torch.detach, (arguments, keywords or {}, results))
            self._operators.append((function, *fixed))
        return results

    @torch.no_grad()
    def replay(self):
        self._replays += 1
        # Unlike a real capture, this one has done the work once already.
        for function, arguments, keywords, results in self._operators * (self._replays > 1):
            fresh = tree_leaves(function(*arguments, **keywords))
            for old, new in zip(tree_leaves(results), fresh, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def switch_on():
    emulate.switch_on()
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, lambda graph, **_: graph
