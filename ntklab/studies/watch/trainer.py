"""Call a `Watch` from the Trainer of Hugging Face's transformers."""

import inspect
import os
from typing import Any

from ntklab._util import checks
from ntklab.studies.watch.watch import Watch

# The Trainer has a train_loss of its own, so these numbers of a row get other names in its logs.
RENAMED = {"train_loss": "watched_loss", "train_accuracy": "watched_accuracy"}


def trainer_callback(watch: Watch, out: str | os.PathLike[str] | None = None) -> Any:
    """A callback that measures whenever the Trainer logs or evaluates, and after the last step.

    Each row joins that entry of the Trainer's logs, and so reaches `state.log_history`, the console
    and whatever `report_to` names. There the loss and the accuracy on the watched examples are
    `watched_loss` and `watched_accuracy`. Of several processes, only the first measures.

    Args:
        watch: From `Watch.from_torch`, for the Trainer's model before it trains.
        out: A folder in which to save the watch, at the Trainer's checkpoints and at the end.
    """
    checks.instance("watch", watch, Watch)
    from transformers import TrainerCallback

    class WatchCallback(TrainerCallback):
        step: int | None = None
        row: dict[str, float] | None = None  # measured at `step`, and not yet logged

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.step = None
            # A user's callback comes after those that send the logs to TensorBoard and the like,
            # and is given no handle on that order. So it takes one from its caller, and moves to
            # just behind the first callback, which decides when to log.
            caller = inspect.currentframe().f_back.f_locals.get("self")  # type: ignore[union-attr]
            if self in (callbacks := getattr(caller, "callbacks", []))[1:]:
                callbacks.remove(self)
                callbacks.insert(1, self)

        def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            is_due = control.should_log or control.should_evaluate or control.should_training_stop
            if is_due and state.global_step != self.step:
                self.step = state.global_step
                control.should_log |= control.should_training_stop
                self.row = watch(given["model"], self.step) if state.is_world_process_zero else None

        on_epoch_end = on_step_end

        def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if self.row:
                row = {RENAMED.get(name, name): value for name, value in self.row.items()}
                given["logs"].update(row)
                state.log_history[-1].update(row)
                self.row = None

        def on_save(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if out is not None and self.step is not None and state.is_world_process_zero:
                watch.save(out)

        on_train_end = on_save

    return WatchCallback()
