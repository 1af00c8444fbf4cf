import pytest
import torch
import torch.distributed as dist
from process_group import on_ranks
from torch.nn import functional as F

from crossfuse.models.batch_norm import GlobalBatchNorm
from crossfuse.pipeline.tables.collectives import Collectives


def normalise(x, upstream, sizes):
    own, own_upstream = (t.split(sizes)[dist.get_rank()].clone() for t in (x, upstream))
    layer = GlobalBatchNorm(x.shape[1]).double()
    layer.sum_over_workers = Collectives(torch.device("cpu"), torch.float32).summed
    output = layer(own.requires_grad_())
    output.backward(own_upstream)
    return [t.detach().numpy() for t in (output, own.grad, layer.weight.grad, layer.running_var)]


@pytest.mark.parametrize("shape", [(9, 5), (9, 3, 4, 4)])
def test_uneven_workers_equal_torchs_batch_norm_on_the_whole_batch(shape):
    torch.manual_seed(0)
    x, upstream = 100 + torch.randn(shape).double(), torch.randn(shape).double()
    ranks = on_ranks(3, normalise, x, upstream, [8, 0, 1])
    outputs, x_grads, weight_grads, variances = (
        list(map(torch.from_numpy, part)) for part in zip(*ranks, strict=True)
    )

    weight = torch.ones(shape[1], dtype=torch.float64, requires_grad=True)
    expected = F.batch_norm(x.requires_grad_(), None, None, weight, training=True)
    expected.backward(upstream)
    torch.testing.assert_close(
        [torch.cat(outputs), torch.cat(x_grads), sum(weight_grads)], [expected, x.grad, weight.grad]
    )
    for variance in variances:
        torch.testing.assert_close(variance, x.transpose(0, 1).flatten(1).var(1, correction=0))


def test_a_short_last_batch_barely_moves_the_running_statistics():
    layer = GlobalBatchNorm(1)
    for _ in range(20):
        layer(torch.zeros(1000, 1))
    layer(torch.full((1, 1), 10.0))
    assert layer.running_mean.item() < 0.01
