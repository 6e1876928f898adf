"""Run the benchmarks, print their tables, and keep the results in `benchmarks/.cache`."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import ablation, measure, memory, pools, queries, race, study, survey
from benchmarks.measure import Rows


@dataclass(frozen=True)
class Section:
    run: Callable[[bool], Rows]
    report: Callable[[Rows], str]
    #: An optional package without which the section is skipped.
    needs: str | None = None


def _pyro(model: str, quick: bool) -> Rows:
    from benchmarks import pyro_peer

    return pyro_peer.run(model, quick)


def _plot(name: str, rows: Rows, folder: Path) -> None:
    from benchmarks import plots

    folder.mkdir(parents=True, exist_ok=True)
    getattr(plots, name)(rows, folder)


SECTIONS = {
    "references": Section(study.references, study.report_references),
    "study": Section(study.run, study.report),
    "growth": Section(queries.growth, queries.report_growth),
    "lone": Section(queries.lone, queries.report_lone),
    "ladder": Section(study.ladder, study.report_ladder),
    "race-logistic": Section(partial(race.run, "logistic"), race.report),
    "race-linear": Section(partial(race.run, "linear"), race.report),
    "pyro-logistic": Section(partial(_pyro, "logistic"), race.report, "pyro"),
    "pyro-linear": Section(partial(_pyro, "linear"), race.report, "pyro"),
    "pools": Section(pools.run, pools.report),
    "steps": Section(pools.steps, pools.report_steps),
    "memory": Section(memory.run, memory.report),
    "ablation": Section(ablation.run, ablation.report),
    "survey": Section(survey.run, survey.report),
    "fits": Section(survey.fits, survey.report_fits),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check the code")
    parser.add_argument("--cached", action="store_true", help="reuse the last results")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw the figures there")
    options = parser.parse_args(arguments)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is named {unknown.pop()}. Choose from {', '.join(SECTIONS)}.")
    print(measure.hardware())
    for name in options.sections or SECTIONS:
        section, key = SECTIONS[name], name + "-quick" * options.quick
        if section.needs and not find_spec(section.needs):
            print(f"\n## {name}\n\nSkipped: install the `peers` extra for {section.needs}.")
            continue
        rows, took = measure.load(key) if options.cached else None, "cached"
        if rows is None:
            with torch.no_grad():
                rows, seconds = measure.timed(partial(section.run, options.quick))
            measure.save(key, rows)
            took = measure.duration(seconds)
        print(f"\n## {name} ({took})\n\n{section.report(rows)}", flush=True)
        if options.plots and name in ("study", "ladder"):
            _plot(name, rows, options.plots)


if __name__ == "__main__":
    main()
