"""The baseline: the published procedures in plain PyTorch, in float32 and the default memory layout.

They share the networks with the product, and nothing else, so the tests also use them as oracles.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PlainMCF:
    """Two classes, an optimiser for each subnet."""

    def __init__(self, subnets: Sequence[nn.Module], max_iterations: int = 6000) -> None:
        self.subnets = subnets
        self.max_iterations = max_iterations
        self.optimizers = [torch.optim.SGD(net.parameters(), 0.01, momentum=0.9, weight_decay=1e-4) for net in subnets]

    def step(self, images: Tensor, labels: Tensor, iteration: int) -> float:
        labeled, progress = len(labels), iteration / self.max_iterations
        logits = [subnet(images) for subnet in self.subnets]
        soft = [item.softmax(dim=1) for item in logits]
        truth = labels.float()
        disputed = soft[0][:labeled].argmax(dim=1) != soft[1][:labeled].argmax(dim=1)

        dice_losses, losses = [], []
        for subnet_logits, subnet_soft in zip(logits, soft, strict=True):
            foreground = subnet_soft[:labeled, 1]
            dice = 1 - (2 * (foreground * truth).sum() + 1e-5) / (foreground.square().sum() + truth.sum() + 1e-5)
            review = (foreground - truth)[disputed].square().mean() if disputed.any() else 0
            dice_losses.append(dice)
            losses.append(F.cross_entropy(subnet_logits[:labeled], labels) + dice + 0.5 * review)

        teacher = 0 if dice_losses[0] < dice_losses[1] else 1
        powered = soft[teacher][labeled:].detach() ** 10
        weight = 0.1 * math.exp(-5 * (1 - progress) ** 2)
        losses[1 - teacher] += weight * F.mse_loss(soft[1 - teacher][labeled:], powered / powered.sum(1, keepdim=True))

        for optimizer, loss in zip(self.optimizers, losses, strict=True):
            optimizer.param_groups[0]["lr"] = 0.01 * 0.1 ** (iteration * 6000 // self.max_iterations // 2500)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return sum(loss.item() for loss in losses)


class PlainADMT:
    """It is told which teacher is active, and handed the strong view, so it pays nothing for augmentation."""

    def __init__(self, student: nn.Module, teachers: Sequence[nn.Module], max_iterations: int = 15000) -> None:
        self.student = student
        self.teachers = teachers
        self.max_iterations = max_iterations
        self.optimizer = torch.optim.SGD(student.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)

    def step(
        self,
        images: Tensor,
        labels: Tensor,
        iteration: int,
        active_teacher: int = 0,
        strong: Tensor | None = None,
        move: Callable[[Tensor], Tensor] = torch.clone,
    ) -> float:
        weak, progress, is_2d = images[len(labels) :], iteration / self.max_iterations, images.ndim == 4
        threshold, ramp_end, warmup = (0.95, 0.25, 50) if is_2d else (0.8, 0.4, 40)
        with torch.no_grad():
            first, second = (
                net.train(index == active_teacher)(weak).softmax(1) for index, net in enumerate(self.teachers)
            )
        logits = self.student(torch.cat([images, weak if strong is None else strong]))
        on_labeled, on_weak, on_strong = logits.split([len(labels), len(weak), len(weak)])

        student = on_weak.detach().softmax(1)
        weights = [torch.exp(-_compute_entropy(item)) for item in (first, second)]
        ensemble = (weights[0] * first + weights[1] * second) / (weights[0] + weights[1])
        conflict = first.max(1, keepdim=True).indices != second.max(1, keepdim=True).indices
        confidence, targets = torch.where(
            conflict & (_compute_entropy(ensemble) > _compute_entropy(student)), student, ensemble
        ).max(1)
        targets, kept = move(targets), move(confidence >= threshold)

        if is_2d:
            unlabeled = _compute_dice_loss(on_strong, targets, kept)
        else:
            unlabeled = (
                F.cross_entropy(on_strong, targets.masked_fill(~kept, -100)) if kept.any() else student.new_zeros(())
            )
        loss = (F.cross_entropy(on_labeled, labels) + _compute_dice_loss(on_labeled, labels)) / 2
        loss = loss + 2 * math.exp(-5 * (1 - min(progress / ramp_end, 1)) ** 2) * unlabeled
        self.optimizer.param_groups[0]["lr"] = 0.01 * (1 - progress) ** 0.9
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

        decay = 0 if iteration // 2 < warmup else min(0.99, 1 - 1 / (iteration // 2 - warmup + 1))
        averages = self.teachers[active_teacher].state_dict()
        for name, value in self.student.state_dict().items():
            if value.is_floating_point():
                averages[name].mul_(decay).add_(value, alpha=1 - decay)
        return loss.item()


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * torch.log2(probabilities + 1e-30)).sum(1, keepdim=True)


def _compute_dice_loss(logits: Tensor, labels: Tensor, kept: Tensor | None = None) -> Tensor:
    losses, mask = [], labels >= 0 if kept is None else kept
    for index, probability in enumerate(logits.softmax(1).unbind(1)):
        predicted, truth = probability * mask, (labels == index) & mask
        loss = 1 - (2 * (predicted * truth).sum() + 1e-5) / (predicted.square().sum() + truth.sum() + 1e-5)
        losses.append(loss if truth.any() or kept is None else loss.detach())  # See docs/reference/departures.md.
    return torch.stack(losses).mean()


@torch.no_grad()
def predict_sliding_windows(
    subnets: Sequence[nn.Module], image: Tensor, patch: Sequence[int], stride: Sequence[int]
) -> Tensor:
    """The published windows over an image (channels, *size) no smaller than the patch. Returns mean probabilities."""
    starts = [
        [min(index * step, length - width) for index in range(math.ceil((length - width) / step) + 1)]
        for length, width, step in zip(image.shape[1:], patch, stride, strict=True)
    ]
    total, count = image.new_zeros(2, *image.shape[1:]), image.new_zeros(1, *image.shape[1:])
    for corner in itertools.product(*starts):
        window = (slice(None), *(slice(start, start + width) for start, width in zip(corner, patch, strict=True)))
        total[window] += sum(subnet(image[window][None]).softmax(dim=1)[0] for subnet in subnets) / len(subnets)
        count[window] += 1
    return total / count
