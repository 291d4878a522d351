import pytest
import torch
from torch import nn

from common.training.muon import Muon, Orthogonalizer


def test_orthogonalising_keeps_the_singular_vectors_and_equalises_the_singular_values():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(12, 40), full_matrices=False)
    matrices = torch.stack([left @ torch.logspace(0, -1.5, 12).diag() @ right, 1000 * torch.randn(12, 40)])
    Orthogonalizer(matrices, torch.float32)()
    inner = left.T @ matrices[0] @ right.T
    assert torch.allclose(inner, inner.diag().diag(), atol=1e-4)
    assert 0.6 < inner.diag().min() < inner.diag().max() < 1.25


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_kernel_updates_match_pytorchs_muon_and_other_updates_match_adamw(memory_format):
    torch.manual_seed(0)
    inner, head = (
        nn.Parameter(torch.randn(8, 16, 3, 3).to(memory_format=memory_format)),
        nn.Parameter(torch.randn(2, 8)),
    )
    matrix, other_head = nn.Parameter(inner.detach().flatten(1).clone()), nn.Parameter(head.detach().clone())
    start = matrix.detach().clone()
    optimizers = [
        Muon([inner, head], lr=0.1, momentum=0.9, weight_decay=0.05),
        torch.optim.Muon([matrix], lr=0.1, momentum=0.9, weight_decay=0.05, ns_steps=4),
        torch.optim.AdamW([other_head], lr=0.1, weight_decay=0),
    ]
    for _ in range(3):
        inner.grad, head.grad = torch.randn_like(inner), torch.randn_like(head)
        matrix.grad, other_head.grad = inner.grad.flatten(1).clone(), head.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (inner.flatten(1) - matrix).norm() < 0.05 * (matrix - start).norm()  # PyTorch's works in bfloat16.
    assert torch.allclose(head, other_head, atol=1e-6)


def test_kernels_of_one_shape_are_updated_as_each_would_be_alone_also_when_one_has_no_gradient():
    torch.manual_seed(0)
    together = [nn.Parameter(torch.randn(shape)) for shape in [(8, 8, 3, 3), (16, 8, 2, 2), (8, 8, 3, 3)]]
    alone = [nn.Parameter(kernel.detach().clone()) for kernel in together]
    optimizers = [Muon(kernels, 0.1, 0.9, 0.05) for kernels in (together, *([kernel] for kernel in alone))]
    for step in range(4):
        for index, (kernel, copy) in enumerate(zip(together, alone, strict=True)):
            if (step, index) != (2, 0):
                kernel.grad = 10**index * torch.randn_like(kernel)
                copy.grad = kernel.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


def test_the_state_of_an_inactive_channel_decays_to_zero_without_becoming_subnormal():
    kernel, bias = nn.Parameter(torch.ones(8, 8, 1, 1)), nn.Parameter(torch.ones(8))
    optimizer = Muon([kernel, bias], 0.01, 0.5, 0)
    for step in range(200):  # 0.5 ** 127 is the first subnormal power.
        kernel.grad, bias.grad = torch.ones_like(kernel), torch.ones_like(bias)
        kernel.grad[0], bias.grad[0], bias.grad[1] = step == 0, step == 0, 1e-20
        optimizer.step()
        values = torch.cat([value.flatten() for state in optimizer.state.values() for value in state.values()])
        assert not ((values != 0) & (values.abs() < torch.finfo().tiny)).any()
    assert not optimizer.state[kernel]["momentum"][0].any()
