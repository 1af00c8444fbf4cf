"""Makes each worker of `large_run.py` note the step in which every row of its batches trains.

A step that is repeated after a kill writes the same numbers again. The ledger's last two entries
are the latest step, and whether any row came in two steps or twice in one.
"""

import os

import wrapt


@wrapt.when_imported("crossfuse.pipeline.train.learner")
def audit(module):
    import numpy as np

    ledger = np.memmap(os.environ["ROW_LEDGER"], np.int32, "r+")
    create, step = module.Learner.__init__, module.Learner.step

    def creating(self, setup, spec, *arguments, **options):
        create(self, setup, spec, *arguments, **options)
        self.scaling = np.array([(each.std, each.mean) for each in spec.encoders.scaled]).T

    def stepping(self, moved, number, rate_factor):
        std, mean = self.scaling
        high, low = np.rint(moved.batch.numbers[:, :2, 0].numpy() * std + mean).astype(int).T
        earlier = ledger[rows := np.sort((high << 14) + low)]
        if (rows[1:] == rows[:-1]).any() or ((earlier != 0) & (earlier != number)).any():
            ledger[-1] = 1
        ledger[rows] = ledger[-2] = number
        return step(self, moved, number, rate_factor)

    module.Learner.__init__, module.Learner.step = creating, stepping
