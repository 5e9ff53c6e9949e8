"""Check many random sequences of calls, updates, kills, interrupts, streams and pickling.

It is the long form of tests/failures/test_sequences.py. A failure prints the sequence.
"""

import logging
import sys
from pathlib import Path

import click

import mpsampler as mps

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.failures.test_sequences import run_sequences


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--local", default=1000, type=click.IntRange(0), help="Sequences on LocalSampler.")
@click.option("--processes", default=60, type=click.IntRange(0), help="And with worker processes.")
@click.option("--steps", default=40, type=click.IntRange(1), help="The most in a sequence.")
@click.option("--seed", default=1)
def main(local: int, processes: int, steps: int, seed: int) -> None:
    logging.getLogger("mpsampler").setLevel(logging.ERROR)
    for cls, count in (mps.LocalSampler, local), (mps.MultiprocessingSampler, processes):
        if count:
            run_sequences(cls, count, steps, seed)
            click.echo(f"{cls.__name__}: {count} sequences agreed with the model.")


if __name__ == "__main__":
    main()
