"""How many examples does a degree-2 target need? A study to copy and edit."""

import ntklab

config = ntklab.CurveConfig(
    samples=(20, 50, 100, 200),
    trials=10,
    widths=(256, 2048),
    model=ntklab.MLP(depth=1),
    data=ntklab.Data(dim=15, powers=(0, 0, 1)),
)

if __name__ == "__main__":
    spectrum = ntklab.sphere_spectrum(config.model, config.data.dim)
    print(ntklab.samples_needed(spectrum, config.data.powers, error=0.05).statement)

    run = ntklab.curve(config, "runs/learning_curve")
    print(ntklab.summarize(run).to_string(index=False))  # width inf is kernel regression
    print("Report:", ntklab.write_report("runs/learning_curve"))
