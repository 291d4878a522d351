"""A training handler that tests name in a config, to record the batches, gradients and state of each rank."""

import os
import signal
from pathlib import Path

import torch
from ignite.engine import Events


class RankRecorder:
    """Writes `<output_directory>/<rank>.pt` at the end. With `signal_iteration`, the last rank signals itself then."""

    def __init__(self, output_directory, signal_iteration=None, signal_number=signal.SIGKILL):
        self.rank = int(os.environ["RANK"])
        self.path, self.signal_iteration, self.signal_number = (
            Path(output_directory, f"{self.rank}.pt"),
            signal_iteration,
            signal_number,
        )
        self.record = {"batch_sums": [], "teacher_choices": []}

    def attach(self, trainer):
        trainer.add_event_handler(Events.STARTED, self.instrument_trainer)

    def instrument_trainer(self, trainer):
        losses, parameters = trainer.losses, list(trainer.network.parameters())

        def record_losses(batch):
            terms = losses(batch)
            self.record["batch_sums"].append(batch.images.sum().item())
            self.record["teacher_choices"].append(
                bool(terms["a_teaches"]) if "a_teaches" in terms else trainer.get_active_teacher(batch)
            )
            if "local_gradient" not in self.record:
                self.record["local_gradient"] = flatten_tensors(
                    torch.autograd.grad(terms["loss"], parameters, retain_graph=True)
                )
            return terms

        def record_gradient(*_):
            self.record.setdefault("gradient", flatten_tensors(parameter.grad for parameter in parameters))

        trainer.losses = record_losses
        trainer.optimizer.register_step_pre_hook(record_gradient)
        trainer.add_event_handler(Events.COMPLETED, self.save_record)
        if self.signal_iteration and self.rank == int(os.environ["WORLD_SIZE"]) - 1:
            trainer.add_event_handler(
                Events.ITERATION_STARTED(once=self.signal_iteration), lambda: os.kill(os.getpid(), self.signal_number)
            )

    def save_record(self, trainer):
        networks = [
            trainer.network,
            *(component for component in trainer.checkpointed.values() if isinstance(component, torch.nn.Module)),
        ]
        state = flatten_tensors(tensor for network in networks for tensor in network.state_dict().values())
        torch.save(self.record | {"state": state}, self.path)


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors])
