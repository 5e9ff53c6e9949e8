"""Entry point of ``python -m mpsampler.bench``."""

from mpsampler.bench.cli import main

__all__: list[str] = []

if __name__ == "__main__":
    main(prog_name="python -m mpsampler.bench")
