"""Is this network lazy, and how wide must it be? A study to copy and edit."""

from dataclasses import replace

import ntklab

config = ntklab.SweepConfig(widths=(32, 64, 128, 256, 512), model=ntklab.MLP(depth=2))
studies = {
    "ntk": config,
    "mup": replace(config, model=replace(config.model, parameterization="mup")),  # the control
    "output_scale": replace(config, widths=(128,), scales=(1, 4, 16, 64)),
}

if __name__ == "__main__":
    for name, study in studies.items():
        folder = f"runs/lazy/{name}"
        verdict = ntklab.verify(ntklab.sweep(study, folder))
        print(f"\n{name}: {verdict.verdict}.", *verdict.reasons)
        for claim in verdict.claims:
            print(f"  {claim.status:12} {claim.sentence}")
        print("  Report:", ntklab.write_report(folder))
    print("\n" + ntklab.width_needed("runs/lazy/ntk", tolerance=0.05).statement)
