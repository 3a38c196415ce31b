"""Annealing under `Trainer`."""

from typing import Any

from transformers import TrainerCallback

from bayesian_transformer.learned_permutations import LearnedPermutationGenerator


class TemperatureAnnealingCallback(TrainerCallback):
    """Anneals every learned permutation in the model, at the end of each epoch."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # on_epoch_end comes after the last step's checkpoint, so a resumed run would miss it.
        if abs(state.epoch - round(state.epoch)) > 1e-9:
            return
        for module in kwargs["model"].modules():
            if isinstance(module, LearnedPermutationGenerator):
                module.anneal_temperature()
