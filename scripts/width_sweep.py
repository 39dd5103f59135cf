"""How fast does a network approach its infinite-width limit? A study to copy and edit."""

import ntklab

config = ntklab.SweepConfig(
    widths=(32, 64, 128, 256, 512),
    seeds=8,
    model=ntklab.MLP(depth=2, activation="erf"),
    data=ntklab.Data(dim=8, train=16, powers=(0, 0.5, 0.5)),
    training=ntklab.Training(steps=1000, batch_size=1),
)

if __name__ == "__main__":
    run = ntklab.sweep(config, "runs/width_sweep")  # the plots go there too
    end = run.isel(step=-1, drop=True).mean("seed")  # diverged seeds are NaN, and are skipped
    print(end[["test_error", "weight_change", "kernel_drift", "limit_gap"]].to_dataframe())
    print("Diverged seeds:", int(run.diverged.sum()))
