"""Loading scans, making batches, and steps."""

from copy import deepcopy
from itertools import count
from typing import Any

import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.data import list_data_collate

import semiseg
from benchmarks.harness import BUNDLES, get_peak_gigabytes, read_clock
from benchmarks.plain import PlainADMT, PlainMCF
from benchmarks.speed import stock
from benchmarks.speed.bench import Bench, Timing
from common.data.batch import BatchLoader
from common.datasets.index import index_dataset

# The steps that warm up, and those that are timed.
CPU_STEPS, GPU_STEPS = {"paper": (2, 2), "fast": (4, 16)}, (20, 60)


def load_cases(bench: Bench, parser: ConfigParser, only_labeled: bool = False) -> list[Any]:
    cases = [case for case in index_dataset(bench.data).cases if case.label or not only_labeled]
    return parser.get_parsed_content("train#dataset").load(cases)


def time_first_load(bench: Bench) -> Timing:
    bench.parse_training().get_parsed_content("train#dataset")  # Imports.
    return bench.time(lambda: load_cases(bench, bench.parse_training(cache_dir=bench.create_output_path())))


def time_cached_load(bench: Bench) -> Timing:
    return bench.time(lambda: load_cases(bench, bench.parse_training()), warm_ups=1)


def time_batches(bench: Bench, shipped: str | None = None) -> Timing:
    parser = bench.parse_training(shipped)
    settings, augmentation = map(parser.get_parsed_content, ("settings", "train#augmentation"))
    create_batch = BatchLoader(settings, augmentation, *_load_subsets(bench, parser))
    iterations = count()
    return _time_per_batch(bench, lambda: create_batch(next(iterations)))


def time_stock_batches(bench: Bench, shipped: str | None = None) -> Timing:
    parser = bench.parse_training(shipped)
    settings = parser.get_parsed_content("settings")
    transform, random = (
        stock.create_augmentation(settings, is_rotated=shipped == "admt_la"),
        torch.Generator().manual_seed(0),
    )
    labeled, unlabeled = _load_subsets(bench, parser)
    subsets = [
        [{"image": scan.image.to(bench.device), "label": scan.label.to(bench.device)} for scan in labeled],
        [{"image": scan.image.to(bench.device)} for scan in unlabeled],
    ]
    if settings.plan.spatial_dims == 2:
        subsets = [
            [
                {key: scan[key][..., plane] for key in scan}
                for scan in subset
                for plane in range(scan["image"].shape[-1])
            ]
            for subset in subsets
        ]

    def create_batch() -> None:
        for subset, size in zip(subsets, (settings.labeled_batch_size, settings.unlabeled_batch_size), strict=True):
            items = [transform(subset[index]) for index in torch.randint(len(subset), (size,), generator=random)]
            list_data_collate([{key: value.as_tensor() for key, value in item.items()} for item in items])

    return _time_per_batch(bench, create_batch)


def _load_subsets(bench: Bench, parser: ConfigParser) -> tuple[list[Any], list[Any]]:
    scans = load_cases(bench, parser)
    return [scan for scan in scans if scan.label is not None], [scan for scan in scans if scan.label is None]


def _time_per_batch(bench: Bench, create_batch: Any, batch_count: int = 10) -> Timing:
    """Batches differ in what is drawn for them, so the median is one of means."""
    return Timing(bench.time(lambda: [create_batch() for _ in range(batch_count)], warm_ups=1).seconds / batch_count)


class StepTimer:
    """A training handler that reads the clock after each of `iterations`. Between them the host may run ahead."""

    def __init__(self, device: str, *iterations: int) -> None:
        self.device, self.iterations = device, list(iterations)
        self.times: list[float] = []

    def attach(self, trainer: Any) -> None:
        event = Events.ITERATION_COMPLETED(once=self.iterations)
        trainer.add_event_handler(event, lambda: self.times.append(read_clock(self.device)))


def time_step(bench: Bench, shipped: str, recipe: str) -> Timing:
    """The first steps of a long run, so before foreground estimation starts, but with unlabelled scans in all."""
    warm_ups, steps = CPU_STEPS[recipe] if bench.device == "cpu" else GPU_STEPS
    timer = StepTimer(bench.device, warm_ups, warm_ups + steps)
    settings = bench.common_settings | {"recipe": recipe, "num_labeled": bench.kind.labeled, "warmup_share": 0}
    settings |= {"output_dir": bench.create_output_path(), "max_iterations": 10_000, "pause_at": warm_ups + steps}
    settings |= {"train#handlers": [timer], "cuda_graphs": bench.cuda_graphs}
    both_views = {"max_turn": 1} if shipped.startswith("admt") else {}
    semiseg.train(BUNDLES / shipped, **settings, **both_views)
    return Timing((timer.times[-1] - timer.times[0]) / steps, get_peak_gigabytes(bench.device))


def time_plain_step(bench: Bench, shipped: str, recipe: str) -> Timing:
    """It is handed its batch, so it pays nothing for making one."""
    parser = bench.parse_training(shipped, recipe=recipe)
    settings, networks = parser.get_parsed_content("settings"), parser.get_parsed_content("network_def").members
    networks.to(bench.device)
    method = PlainMCF(networks) if shipped.startswith("mcf") else PlainADMT(networks[0], _create_teachers(networks[0]))
    labeled = settings.labeled_batch_size
    images = torch.randn(labeled + settings.unlabeled_batch_size, 1, *settings.plan.patch_size, device=bench.device)
    labels = (images[:labeled, 0] > 1).long()
    return bench.time(lambda: method.step(images, labels, 0), warm_ups=1 if bench.device == "cpu" else GPU_STEPS[0])


def _create_teachers(network: torch.nn.Module) -> list[torch.nn.Module]:
    return [deepcopy(network), deepcopy(network)]
